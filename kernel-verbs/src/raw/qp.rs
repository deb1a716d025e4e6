//! Queue pairs: their life, and the checks of a post.

use alloc::rc::Rc;
use core::cell::Cell;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{
    AttachMulticast, CreateQp, DetachMulticast, Membership, ModifyQp, ObjectKind, QueryQp,
};
use kernel_verbs_abi::submission::Head;
use kernel_verbs_abi::verbs::{
    Errno, Gid, QpAttr, QpAttrMask, QpCapacity, QpState, QpType, SendFlags,
};

use super::segment::SegmentList;
use super::sg_list::SgList;
use super::work_queue::{Holder, QueueTable, Shape, WorkQueue};
use super::{CompletionQueue, ReceiveQueue, SharedReceiveQueue};
use crate::object::Object;
use crate::{Context, Error, PostError, ProtectionDomain, Result};

/// What a queue pair is made of (`ibv_qp_init_attr`).
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct QpInit<'a> {
    /// Its transport.
    pub transport: QpType,
    /// Where sends complete.
    pub send_cq: &'a CompletionQueue,
    /// Where receives complete.
    pub recv_cq: &'a CompletionQueue,
    /// Its shared receive queue.
    pub srq: Option<&'a SharedReceiveQueue>,
    /// The sizes of its queues. It gets exactly these.
    pub capacity: QpCapacity,
    /// Whether every send completes, whatever its flags.
    pub sq_sig_all: bool,
}

impl<'a> QpInit<'a> {
    /// Sends and receives complete on `cq`, and only signalled sends do.
    pub fn new(transport: QpType, cq: &'a CompletionQueue, capacity: QpCapacity) -> Self {
        Self { transport, send_cq: cq, recv_cq: cq, srq: None, capacity, sq_sig_all: false }
    }
}

/// How a send is posted.
#[derive(Clone, Copy)]
pub(crate) struct Manner {
    /// A send that would leave the queue full for good is signalled.
    pub self_signalling: bool,
    /// It is published, and not left to the end of its list.
    pub at_once: bool,
}

/// A queue pair (`ibv_qp`).
pub struct QueuePair {
    object: Object,
    number: u32,
    pub(super) transport: QpType,
    capacity: QpCapacity,
    sq_sig_all: bool,
    /// The last that was asked for. An error shows in completions, and posts then flush.
    state: Cell<QpState>,
    sends: Rc<WorkQueue>,
    receives: Option<ReceiveQueue<false>>,
    released: Cell<bool>,
    _parents: ([CompletionQueue; 2], Option<SharedReceiveQueue>),
}

impl QueuePair {
    /// Creates a queue pair in the reset state.
    pub fn create(pd: &ProtectionDomain, init: &QpInit<'_>) -> Result<Self> {
        let (context, capacity) = (pd.context(), init.capacity);
        let owners = [init.send_cq.context(), init.recv_cq.context()];
        if !owners
            .into_iter()
            .chain(init.srq.map(|srq| srq.context()))
            .all(|owner| owner.is(context))
        {
            return Err(Error::verb(
                "create_qp",
                Errno::EINVAL,
                "a queue belongs to another context",
            ));
        }
        let created = context.call(&CreateQp {
            pd: pd.0.handle(),
            send_cq: init.send_cq.object().handle(),
            recv_cq: init.recv_cq.object().handle(),
            srq: init.srq.map_or(Handle::NONE, |srq| srq.0.object.handle()),
            capacity,
            transport: init.transport,
            reserved: [0; 3],
        })?;
        context.0.qp_numbers.borrow_mut().insert(created.handle, created.number);
        // Beside its memory a send pins an address handle, or a window and its region.
        let pins = (capacity.max_send_sge + 1).max(2);
        Ok(Self {
            object: Object::in_pd(&pd.0, ObjectKind::QP, created.handle),
            number: created.number,
            transport: init.transport,
            capacity,
            sq_sig_all: init.sq_sig_all,
            state: QpState::RESET.into(),
            sends: context.0.queues.add(Shape { depth: capacity.max_send_wr, pins, shared: false }),
            receives: init.srq.is_none().then(|| {
                ReceiveQueue::new(
                    context,
                    created.handle,
                    capacity.max_recv_wr,
                    capacity.max_recv_sge,
                )
            }),
            released: Cell::new(false),
            _parents: ([init.send_cq.clone(), init.recv_cq.clone()], init.srq.cloned()),
        })
    }

    /// Its number on the fabric.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The sizes of its queues.
    pub fn capacity(&self) -> QpCapacity {
        self.capacity
    }

    /// How many more sends it takes before a completion is polled.
    #[inline(always)]
    pub fn send_credits(&self) -> u32 {
        self.sends.credits()
    }

    /// Sets the fields of `attr` that `mask` names. A reset discards what is outstanding, along
    /// with its completions.
    pub fn modify(&self, attr: &QpAttr, mask: QpAttrMask) -> Result<()> {
        self.modify_and_reclaim(attr, mask).map(drop)
    }

    /// Its state and attributes.
    pub fn query(&self) -> Result<QpAttr> {
        self.context().call(&QueryQp { qp: self.object.handle() })
    }

    /// Joins a multicast group. Destroying the queue pair leaves it.
    pub fn attach_multicast(&self, gid: Gid, lid: u16) -> Result<()> {
        self.context().call(&AttachMulticast { membership: self.membership(gid, lid) })
    }

    /// Leaves a multicast group.
    pub fn detach_multicast(&self, gid: Gid, lid: u16) -> Result<()> {
        self.context().call(&DetachMulticast { membership: self.membership(gid, lid) })
    }

    /// Destroys it, as dropping it does, and says whether its requests' memory is free to use.
    pub fn destroy(self) -> Result<()> {
        self.release().map(drop)
    }

    pub(crate) fn handle(&self) -> Handle {
        self.object.handle()
    }

    fn membership(&self, gid: Gid, lid: u16) -> Membership {
        Membership { qp: self.object.handle(), gid, lid, reserved: 0 }
    }

    fn queues(&self) -> impl Iterator<Item = &Rc<WorkQueue>> {
        core::iter::once(&self.sends).chain(self.receives.as_ref().map(|receives| &receives.queue))
    }

    #[inline(always)]
    pub(crate) fn context(&self) -> &Context {
        &self.object.context
    }

    pub(crate) fn modify_and_reclaim(
        &self,
        attr: &QpAttr,
        mask: QpAttrMask,
    ) -> Result<SegmentList> {
        self.context().call(&ModifyQp { qp: self.object.handle(), mask, attr: *attr })?;
        if !mask.contains(QpAttrMask::STATE) {
            return Ok(SegmentList::new());
        }
        self.state.set(attr.state);
        let mut segments = SegmentList::new();
        if attr.state == QpState::RESET {
            self.queues().for_each(|queue| segments.append(queue.reclaim()));
        }
        Ok(segments)
    }

    pub(crate) fn release(&self) -> Result<SegmentList> {
        if self.released.replace(true) {
            return Ok(SegmentList::new());
        }
        let context = &self.context().0;
        context.qp_numbers.borrow_mut().remove(&self.object.handle());
        self.object.destroy().inspect_err(|_| self.queues().for_each(QueueTable::leak))?;
        let mut segments = SegmentList::new();
        self.queues().for_each(|queue| segments.append(context.queues.remove(queue)));
        Ok(segments)
    }

    /// Writes a send to the ring, or gives `memory` back. `head` has the user's identifier.
    #[inline(always)]
    pub(crate) fn stage_send<M: SgList>(
        &self,
        mut head: Head,
        operands: [u64; 2],
        memory: M,
        manner: Manner,
        pin: impl FnOnce(&mut Holder<'_>),
    ) -> Result<(), (PostError, M)> {
        let (submitter, sends) = (&self.context().0.submitter, &*self.sends);
        head.flags.set(SendFlags::INLINE, memory.is_inline());
        (head.count, head.queue) = (memory.count(), self.object.handle());
        let checked =
            self.check_send(&head, &memory).and_then(|()| submitter.reserve(head.slots()));
        let sequence = match checked.and_then(|()| sends.next(false)) {
            Ok(sequence) => sequence,
            Err(error) => return Err((error, memory)),
        };
        let wanted = head.flags.contains(SendFlags::SIGNALLED) || self.sq_sig_all;
        let signalled =
            if manner.self_signalling { sends.settle_signal(sequence, wanted) } else { wanted };
        head.flags.set(SendFlags::SIGNALLED, signalled);
        let user_id = core::mem::replace(&mut head.id, sends.id(sequence));

        // The proxy can start on it while the books are kept.
        submitter.ring.write(
            &head,
            #[inline(always)]
            |payload| {
                if head.operand_words() != 0 {
                    payload.word(operands[0]);
                    payload.word(operands[1]);
                }
                memory.describe(payload);
            },
            manner.at_once,
        );
        sends.push(
            false,
            sequence,
            user_id,
            #[inline(always)]
            |holder| {
                pin(holder);
                memory.hand_over(holder);
            },
        );
        if manner.at_once {
            submitter.announce();
        }
        Ok(())
    }

    #[inline(always)]
    fn check_send(&self, head: &Head, memory: &impl SgList) -> Result<(), PostError> {
        let (count, state) = (head.count, self.state.get());
        if !state.takes_sends() {
            return Err(PostError::WrongState(state));
        } else if !memory.is_inline() {
            if count > self.capacity.max_send_sge {
                return Err(PostError::TooManyEntries { count, max: self.capacity.max_send_sge });
            }
        } else if !head.opcode.carries_data() {
            return Err(PostError::NotInlinable(head.opcode));
        } else if count > self.capacity.max_inline_data {
            return Err(PostError::InlineTooLong {
                length: count,
                max: self.capacity.max_inline_data,
            });
        }
        if head.opcode.is_atomic()
            && (count != 1 || memory.bytes() != 8 || !head.target.is_multiple_of(8))
        {
            return Err(PostError::BadAtomic);
        }
        Ok(())
    }

    /// Writes a receive to the ring, or gives `memory` back.
    #[inline(always)]
    pub(crate) fn stage_receive<M: SgList>(
        &self,
        id: u64,
        memory: M,
        at_once: bool,
    ) -> Result<(), (PostError, M)> {
        match (&self.receives, self.state.get()) {
            (None, _) => Err((PostError::UsesSharedQueue, memory)),
            (_, state) if !state.takes_receives() => Err((PostError::WrongState(state), memory)),
            (Some(receives), _) => receives.stage(self.context(), id, memory, at_once),
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
