//! The guest's record of the outstanding requests of one send queue or receive queue.
//!
//! A queue has a *credit* for each further request that it can take. A post uses one, and fills a
//! slot with the user's identifier and the request's segments. A poll *retires* the request: it
//! empties the slot and returns the credit. Requests complete in order, so a completion also retires
//! the unsignalled requests before it.
//!
//! One thread may post while another polls. Each publishes its progress in a counter of its own.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use core::mem;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use kernel_verbs_abi::Handle;

use super::circular::Circular;
use super::segment::SegmentList;
use super::use_log::UseLog;
use crate::in_use::{Requests, Usage};
use crate::request_id::WorkQueueIds;
use crate::sync::{AtomicU64, UnsafeCell};

const SEQUENCE_MASK: u64 = WorkQueueIds::SEQUENCE_MASK;

#[derive(Default)]
struct Slot {
    user_id: u64,
    segments: SegmentList,
}

/// The size of a queue.
#[derive(Clone, Copy)]
pub(super) struct Size {
    pub depth: u32,
    /// The most regions, windows and address handles that one request names.
    pub objects: u32,
}

#[repr(align(64))]
pub(super) struct WorkQueue {
    /// The part of an identifier above the sequence number.
    index_bits: u64,
    depth: u64,
    /// The slots from `credits_end - depth` to `posted` belong to the poller, and the rest to the
    /// poster. Those of the poster hold no segments.
    slots: Circular<UnsafeCell<Slot>>,
    /// The sequence number of the next request.
    posted: AtomicU64,
    /// The first sequence number that has no credit. It is the only field that the poller writes.
    credits_end: AtomicU64,
    /// One past the last signalled request.
    signalled_end: AtomicU64,
    /// One past the last request that owns segments. Most polls need not look at the slots.
    segments_end: AtomicU64,
    /// Where the queue's last request ends in its submission ring.
    pub ring_position: AtomicU64,
    uses: UseLog,
}

// SAFETY: each slot belongs to either the one poster or the one `Retirer`. It passes between them
// by a release store of `posted` or `credits_end`, which the other side loads with acquire ordering.
unsafe impl Sync for WorkQueue {}

impl WorkQueue {
    /// A queue of the queue pair `owner`, and the only handle that retires its requests.
    pub fn new(
        owner: Handle,
        first_id: u64,
        Size { depth, objects }: Size,
    ) -> (Arc<Self>, Retirer) {
        let start = first_id & SEQUENCE_MASK;
        let queue = Arc::new(Self {
            index_bits: first_id & !SEQUENCE_MASK,
            depth: depth.into(),
            slots: Circular::new(depth as usize),
            posted: AtomicU64::new(start),
            credits_end: AtomicU64::new(start + u64::from(depth)),
            signalled_end: AtomicU64::new(start),
            segments_end: AtomicU64::new(start),
            ring_position: AtomicU64::new(0),
            uses: UseLog::new(owner, depth as usize * objects as usize),
        });
        (queue.clone(), Retirer(queue))
    }

    pub fn depth(&self) -> u32 {
        self.depth as u32
    }

    /// How many more requests it takes.
    #[inline(always)]
    pub fn credits(&self) -> u32 {
        // In this order, other threads' progress cannot make the difference negative.
        let posted = self.posted.load(Acquire);
        (self.credits_end.load(Acquire) - posted).min(self.depth) as u32
    }

    /// The identifier of the request that has the number `sequence`.
    #[inline(always)]
    pub fn id(&self, sequence: u64) -> u64 {
        self.index_bits | sequence & SEQUENCE_MASK
    }

    /// The identifier of the next request.
    pub fn next_id(&self) -> u64 {
        self.id(self.posted.load(Relaxed))
    }

    pub fn is_retired(&self, sequence: u64) -> bool {
        sequence + self.depth < self.credits_end.load(Acquire)
    }

    /// Starts a post, if the queue has a credit.
    ///
    /// # Safety
    /// No other [`NewRequest`] of this queue exists, and the end of the last one happened before
    /// this call.
    #[inline(always)]
    pub unsafe fn begin_post(&self) -> Option<NewRequest<'_>> {
        let (sequence, credits_end) = (self.posted.load(Relaxed), self.credits_end.load(Acquire));
        (sequence != credits_end).then_some(NewRequest { queue: self, sequence, credits_end })
    }

    /// # Safety
    /// The caller is the queue's [`Retirer`]. `oldest` is the oldest outstanding request, and an
    /// acquire load of `posted` has given `end` or more.
    #[inline(always)]
    unsafe fn retire_range(&self, oldest: u64, end: u64, segments: &mut SegmentList) {
        if self.segments_end.load(Relaxed) > oldest {
            for sequence in oldest..end {
                // SAFETY: these requests are posted and not retired, so their slots are the caller's.
                let slot = unsafe { &mut *self.slots.at(sequence).get() };
                segments.append(mem::take(&mut slot.segments));
            }
        }
        self.credits_end.store(end + self.depth, Release);
    }
}

impl Requests for WorkQueue {
    fn find_use(&self, serial: u32) -> Option<u64> {
        let oldest = self.credits_end.load(Acquire) - self.depth;
        self.uses.find(serial, oldest..self.posted.load(Acquire))
    }

    fn is_outstanding(&self, sequence: u64, _: u32) -> bool {
        !self.is_retired(sequence)
    }
}

/// A request that has a credit, and is not in the queue yet.
pub(super) struct NewRequest<'a> {
    queue: &'a WorkQueue,
    pub sequence: u64,
    credits_end: u64,
}

impl<'a> NewRequest<'a> {
    #[inline(always)]
    pub fn queue(&self) -> &'a WorkQueue {
        self.queue
    }

    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.queue.id(self.sequence)
    }

    /// Decides whether a send is signalled. Credits come back only with a completion. So a send
    /// that takes the last one is signalled, unless an outstanding request is.
    #[inline(always)]
    pub fn decide_signal(&self, wanted: bool) -> bool {
        let WorkQueue { signalled_end, depth, .. } = self.queue;
        let signalled = wanted
            || self.sequence + 1 == self.credits_end
                && signalled_end.load(Relaxed) + depth <= self.credits_end;
        if signalled {
            signalled_end.store(self.sequence + 1, Relaxed);
        }
        signalled
    }

    /// Keeps `object` alive until the request is retired.
    #[inline(always)]
    pub fn record_use(&self, object: &Usage) {
        self.queue.uses.record(self.sequence, object);
    }

    /// Adds the request to the queue. Do this before the proxy can see it, since another thread
    /// may poll its completion at once.
    #[inline(always)]
    pub fn finish(self, user_id: u64, segments: SegmentList) {
        let Self { queue, sequence, .. } = self;
        // SAFETY: the request has a credit, so its slot belongs to the poster, and the caller of
        // `begin_post` is the only one.
        let slot = unsafe { &mut *queue.slots.at(sequence).get() };
        slot.user_id = user_id;
        if !segments.is_empty() {
            // The old list is empty, so this only leaves out the code that would drop it.
            mem::forget(mem::replace(&mut slot.segments, segments));
            queue.segments_end.store(sequence + 1, Relaxed);
        }
        queue.posted.store(sequence + 1, Release);
    }
}

/// The poller's end of a [`WorkQueue`].
pub(super) struct Retirer(Arc<WorkQueue>);

impl Retirer {
    /// Retires the request that `id` names and all before it, and moves their segments to
    /// `segments`. Returns the user's identifier, or nothing if the completion is stale.
    #[inline(always)]
    pub fn retire(&mut self, id: u64, segments: &mut SegmentList) -> Option<u64> {
        let queue = &*self.0;
        let oldest = queue.credits_end.load(Relaxed) - queue.depth;
        let last = oldest + (id.wrapping_sub(oldest) & SEQUENCE_MASK);
        if last >= queue.posted.load(Acquire) {
            return None;
        }
        // SAFETY: the request is posted and not retired, so its slot belongs to the one `Retirer`.
        let user_id = unsafe { (*queue.slots.at(last).get()).user_id };
        // SAFETY: this is the one `Retirer`, and `posted` has just been seen beyond `last`.
        unsafe { queue.retire_range(oldest, last + 1, segments) };
        Some(user_id)
    }

    /// Retires all that is outstanding. Call it once the host has let go of the requests.
    pub fn retire_all(&mut self, segments: &mut SegmentList) {
        let oldest = self.0.credits_end.load(Relaxed) - self.0.depth;
        // SAFETY: this is the one `Retirer`, and the end is `posted` itself.
        unsafe { self.0.retire_range(oldest, self.0.posted.load(Acquire), segments) };
    }
}
