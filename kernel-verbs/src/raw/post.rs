//! Posting one request to a queue pair: its checks, its credit, and its slots in the ring.
#![allow(unsafe_code)]

use core::mem;
use core::sync::atomic::Ordering::Relaxed;

use kernel_verbs_abi::submission::{Head, RECEIVE};
use kernel_verbs_abi::verbs::SendFlags;

use super::awaited::AwaitedRequest;
use super::qp::QueuePair;
use super::sg_list::SgList;
use super::work_queue::{NewRequest, WorkQueue};
use crate::error::PostError;
use crate::in_use::Usage;
use crate::request_id::AWAITED;
use crate::submit::{self, LockedRing, Ring};

/// The request's sequence number, or else the reason for its refusal and its memory.
pub(crate) type Posted<M> = Result<u64, (PostError, M)>;

bitflags::bitflags! {
    /// How a request is posted.
    #[derive(Clone, Copy)]
    pub(crate) struct PostFlags: u8 {
        /// The proxy sees it now, with all before it. Otherwise it waits for the end of its list.
        const PUBLISH = 1;
        /// A send is signalled if the queue would otherwise stay full for ever.
        const SIGNAL_WHEN_FULL = 1 << 1;
        /// Its completion goes to an [`AwaitedRequest`].
        const AWAITED = 1 << 2;
    }
}

/// What a send has beside its local memory.
pub(crate) struct SendHead {
    /// It has the user's identifier.
    pub head: Head,
    /// For an atomic or a bind.
    pub operands: [u64; 2],
}

impl QueuePair {
    /// Posts a send. `name_targets` is called only if it is accepted, and passes its argument the
    /// objects beside `memory` that must outlive the request.
    #[inline(always)]
    pub(crate) fn post_one_send<M: SgList>(
        &self,
        SendHead { mut head, operands }: SendHead,
        memory: M,
        flags: PostFlags,
        name_targets: impl FnOnce(UseRecorder<'_>),
    ) -> Posted<M> {
        head.flags.set(SendFlags::INLINE, memory.is_inline());
        (head.count, head.queue) = (memory.count(), self.handle());
        let begun = self.begin_post(
            &self.sends.queue,
            &head,
            #[inline(always)]
            || self.check_send(&head, &memory),
        );
        let (ring, request) = match begun {
            Ok(begun) => begun,
            Err(error) => return Err((error, memory)),
        };
        let mut signalled = head.flags.contains(SendFlags::SIGNALLED) || self.sq_sig_all;
        if flags.contains(PostFlags::SIGNAL_WHEN_FULL) {
            signalled = request.decide_signal(signalled);
        }
        head.flags.set(SendFlags::SIGNALLED, signalled);
        name_targets(UseRecorder(&request));
        let operands = (head.operand_words() != 0).then_some(operands);
        Ok(self.finish_post(ring, request, head, operands, memory, flags))
    }

    #[inline(always)]
    fn check_send(&self, head: &Head, memory: &impl SgList) -> Result<(), PostError> {
        let (count, state, capacity) = (head.count, self.state(), &self.capacity);
        if !state.takes_sends() {
            return Err(PostError::WrongState(state));
        } else if !memory.is_inline() {
            if count > capacity.max_send_sge {
                return Err(PostError::TooManyEntries { count, max: capacity.max_send_sge });
            }
        } else if !head.opcode.carries_data() {
            return Err(PostError::NotInlinable(head.opcode));
        } else if count > capacity.max_inline_data {
            return Err(PostError::InlineTooLong { length: count, max: capacity.max_inline_data });
        }
        if head.opcode.is_atomic()
            && (count != 1 || memory.bytes() != 8 || !head.target.is_multiple_of(8))
        {
            return Err(PostError::BadAtomic);
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn post_one_receive<M: SgList>(
        &self,
        id: u64,
        memory: M,
        flags: PostFlags,
    ) -> Posted<M> {
        let Some(receives) = &self.receives else {
            return Err((PostError::UsesSharedQueue, memory));
        };
        let (count, queue) = (memory.count(), self.handle());
        let head = Head { opcode: RECEIVE, count, queue, id, ..Head::default() };
        let begun = self.begin_post(
            &receives.queue,
            &head,
            #[inline(always)]
            || match (self.state(), self.capacity.max_recv_sge) {
                (state, _) if !state.takes_receives() => Err(PostError::WrongState(state)),
                (_, max) if count > max => Err(PostError::TooManyEntries { count, max }),
                _ => Ok(()),
            },
        );
        match begun {
            Ok((ring, request)) => Ok(self.finish_post(ring, request, head, None, memory, flags)),
            Err(error) => Err((error, memory)),
        }
    }

    /// Locks the ring, and finds room and a credit for a request that passes `check`.
    #[inline(always)]
    fn begin_post<'a>(
        &'a self,
        queue: &'a WorkQueue,
        head: &Head,
        check: impl Fn() -> Result<(), PostError>,
    ) -> Result<(LockedRing<'a>, NewRequest<'a>), PostError> {
        loop {
            let ring = self.ring.lock(|old| self.leave_ring(old));
            // Under the lock, because another thread may be resetting the queue pair.
            check()?;
            if ring.producer.begin(head.slots(), head.id) {
                // SAFETY: only one thread at a time holds the queue pair's ring, and `finish_post`
                // ends the request before it unlocks the ring.
                let request = unsafe { queue.begin_post() };
                return match request {
                    Some(request) => Ok((ring, request)),
                    None => Err(PostError::QueueFull(queue.depth())),
                };
            }
            if !submit::wait_for_room(ring, head.slots()) {
                return Err(PostError::RingFull);
            }
        }
    }

    /// `head` has the user's identifier. Returns the request's sequence number.
    #[inline(always)]
    fn finish_post(
        &self,
        ring: LockedRing<'_>,
        request: NewRequest<'_>,
        mut head: Head,
        operands: Option<[u64; 2]>,
        memory: impl SgList,
        flags: PostFlags,
    ) -> u64 {
        let awaited = if flags.contains(PostFlags::AWAITED) { AWAITED } else { 0 };
        let user_id = mem::replace(&mut head.id, request.id() | awaited);
        let (queue, sequence) = (request.queue(), request.sequence);
        let end = ring.producer.write(
            &head,
            #[inline(always)]
            |payload| {
                if let Some([first, second]) = operands {
                    payload.word(first);
                    payload.word(second);
                }
                memory.describe(payload);
                memory.for_each_region(&mut |region| request.record_use(region));
                request.finish(user_id, memory.into_segments());
            },
            flags.contains(PostFlags::PUBLISH),
        );
        queue.ring_position.store(end, Relaxed);
        if flags.contains(PostFlags::PUBLISH) {
            submit::announce(ring);
        }
        sequence
    }

    /// Agrees to a move from the `old` ring if the proxy has taken all of this queue pair's requests.
    fn leave_ring(&self, old: &Ring) -> bool {
        let positions = || self.queues().map(|bound| &bound.queue.ring_position);
        let are_taken = positions().all(|end| old.producer.has_been_taken(end.load(Relaxed)));
        if are_taken {
            positions().for_each(|end| end.store(0, Relaxed));
        }
        are_taken
    }

    /// The handle of a send that was posted with [`PostFlags::AWAITED`].
    pub(crate) fn awaited_send(&self, sequence: u64) -> AwaitedRequest {
        AwaitedRequest::new(&self.sends.cq, &self.sends.queue, sequence)
    }

    /// The handle of a receive that was posted with [`PostFlags::AWAITED`].
    pub(crate) fn awaited_receive(&self, sequence: u64) -> AwaitedRequest {
        let receives = self.receives.as_ref().expect("the receive was accepted");
        AwaitedRequest::new(&receives.cq, &receives.queue, sequence)
    }
}

/// Takes the objects that a send names beside its memory.
pub(crate) struct UseRecorder<'a>(&'a NewRequest<'a>);

impl UseRecorder<'_> {
    /// Keeps `object` alive until the request is retired.
    #[inline(always)]
    pub fn record(&self, object: &Usage) {
        self.0.record_use(object);
    }
}
