//! The guest's record of the outstanding receives of one SRQ.
//!
//! They complete on any CQ and in any order, so free slots form a list, and posts and polls take a
//! lock. The low bits of a receive's sequence number are the index of its slot.

use core::mem;
use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use kernel_verbs_abi::Handle;

use super::circular::Circular;
use super::segment::SegmentList;
use crate::biased_lock::{BiasedLock, Guard};
use crate::in_use::{Requests, Usage};
use crate::request_id::{SHARED, SharedQueueIds};
use crate::sync::AtomicU32;

const SEQUENCE_MASK: u64 = SharedQueueIds::SEQUENCE_MASK;

#[derive(Default)]
struct Slot {
    /// The receive's identifier, which has the bit `SHARED`. In a free slot, the next free index.
    link: u64,
    user_id: u64,
    segments: SegmentList,
    /// The slot's part of `SharedQueue::uses` that the receive has filled.
    uses: Range<u64>,
}

struct Slots {
    slots: Circular<Slot>,
    /// The list ends with the index `depth`.
    first_free: u64,
    /// The next sequence number, without a slot's index.
    lap: u64,
}

pub(super) struct SharedQueue {
    /// The part of an identifier above the sequence number.
    index_bits: u64,
    pub depth: u32,
    pub max_sge: u32,
    /// For each slot, `max_sge` serial numbers of regions, or zeros. A search needs no lock.
    uses: Circular<AtomicU32>,
    slots: BiasedLock<Slots>,
}

impl SharedQueue {
    pub fn new(first_id: u64, depth: u32, max_sge: u32) -> Self {
        let mut slots = Circular::<Slot>::new(depth as usize);
        (0..depth.into()).for_each(|index| slots.at_mut(index).link = index + 1);
        let lap = (first_id & SEQUENCE_MASK).next_multiple_of(slots.len());
        Self {
            index_bits: first_id & !SEQUENCE_MASK,
            depth,
            max_sge,
            uses: Circular::new(depth as usize * max_sge as usize),
            slots: BiasedLock::new(Slots { slots, first_free: 0, lap }),
        }
    }

    /// Its index among the SRQs of its context.
    pub fn index(&self) -> usize {
        SharedQueueIds::index(self.index_bits)
    }

    /// The first identifier that it has not used, without the bit `SHARED`.
    pub fn next_id(&self) -> u64 {
        self.index_bits | self.slots.lock().lap & SEQUENCE_MASK
    }

    /// Starts a post, if a slot is free.
    #[inline(always)]
    pub fn begin_post(&self) -> Option<NewReceive<'_>> {
        let slots = self.slots.lock();
        let (index, first_use) = (slots.first_free, slots.first_free * u64::from(self.max_sge));
        let id = SHARED | self.index_bits | (slots.lap + index) & SEQUENCE_MASK;
        (index != u64::from(self.depth)).then_some(NewReceive {
            queue: self,
            slots,
            id,
            uses: first_use..first_use,
        })
    }

    /// Retires the receive that `id` names, and moves its segments to `segments`. Returns the user's
    /// identifier, or nothing if the completion is stale.
    #[inline(always)]
    pub fn retire(&self, id: u64, segments: &mut SegmentList) -> Option<u64> {
        let mut slots = self.slots.lock();
        (slots.slots.at(id).link == id).then(|| self.free(&mut slots, id, segments))
    }

    /// Retires all that is outstanding. Call it once the host has let go of the receives.
    pub fn retire_all(&self, segments: &mut SegmentList) {
        let mut slots = self.slots.lock();
        for index in 0..self.depth.into() {
            if slots.slots.at(index).link & SHARED != 0 {
                self.free(&mut slots, index, segments);
            }
        }
    }

    #[inline(always)]
    fn free(&self, slots: &mut Slots, id: u64, segments: &mut SegmentList) -> u64 {
        let index = id & (slots.slots.len() - 1);
        let slot = slots.slots.at_mut(index);
        slot.link = mem::replace(&mut slots.first_free, index);
        segments.append(mem::take(&mut slot.segments));
        slot.uses.clone().for_each(|position| self.uses.at(position).store(0, Release));
        slot.user_id
    }
}

impl Requests for SharedQueue {
    fn find_use(&self, serial: u32) -> Option<u64> {
        (0..self.uses.len()).find(|&position| self.is_outstanding(position, serial))
    }

    fn is_outstanding(&self, position: u64, serial: u32) -> bool {
        self.uses.at(position).load(Acquire) == serial
    }
}

/// A receive that has a slot, and is not in the queue yet. It keeps the queue locked.
pub(super) struct NewReceive<'a> {
    queue: &'a SharedQueue,
    slots: Guard<'a, Slots>,
    pub id: u64,
    uses: Range<u64>,
}

impl NewReceive<'_> {
    /// Keeps `region` alive until the receive is retired. Call it at most `max_sge` times.
    #[inline(always)]
    pub fn record_use(&mut self, owner: Handle, region: &Usage) {
        region.note_post(owner);
        self.queue.uses.at(self.uses.end).store(region.serial(), Relaxed);
        self.uses.end += 1;
    }

    /// Adds the receive to the queue. Do this before the proxy can see it.
    #[inline(always)]
    pub fn finish(mut self, user_id: u64, segments: SegmentList) {
        let Slots { slots, first_free, lap } = &mut *self.slots;
        *lap += slots.len();
        let filled = Slot { link: self.id, user_id, segments, uses: self.uses };
        let free = mem::replace(slots.at_mut(*first_free), filled);
        *first_free = free.link;
        // A free slot has no segments, so this only leaves out the code that would drop them.
        mem::forget(free);
    }
}
