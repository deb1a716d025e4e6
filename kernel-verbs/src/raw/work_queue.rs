//! The guest's record of outstanding requests: their credits, identifiers and memory.
//!
//! The identifier that travels is the queue's index above a sequence number. Sequence numbers go on
//! across a reset and across reuse of an index, so a stale completion matches nothing.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::{mem, ptr};

use super::segment::SegmentList;
use crate::PostError;
use crate::object::Object;

const SEQUENCE_BITS: u32 = 42;
const SEQUENCE_MASK: u64 = (1 << SEQUENCE_BITS) - 1;
const NO_SLOT: u64 = u64::MAX;

#[derive(Default)]
struct Slot {
    user_id: Cell<u64>,
    segments: Cell<SegmentList>,
    pin_count: Cell<usize>,
    /// In a shared queue: the occupant's sequence number, or else the next free slot.
    link: Cell<u64>,
    occupied: Cell<bool>,
}

/// The shape of a queue.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub depth: u32,
    /// The most shared objects that one request keeps alive.
    pub pins: u32,
    /// A shared receive queue's requests complete in any order.
    pub shared: bool,
}

pub(crate) struct WorkQueue {
    tag: u64,
    shape: Shape,
    slots: Box<[Slot]>,
    pins: Box<[Cell<Option<Rc<Object>>>]>,
    posted: Cell<u64>,
    /// The first sequence number that an ordered queue has no credit for.
    credits_end: Cell<u64>,
    /// One past the last signalled request.
    signalled: Cell<u64>,
    /// One past the last request whose slot holds a buffer or a pin.
    holding: Cell<u64>,
    latest: LatestPin,
    first_free: Cell<u64>,
}

/// A run of requests from one region shares one reference, which lasts until the last of them.
struct LatestPin {
    object: Cell<Option<Rc<Object>>>,
    address: Cell<*const Object>,
    used_by: Cell<u64>,
}

/// Takes over the memory of one request. Public only so that sealed traits can name it.
pub struct Holder<'a> {
    pub(crate) segments: SegmentList,
    /// The queue, whether it is shared, and the request's sequence number.
    request: Option<(&'a WorkQueue, bool, u64)>,
}

impl Holder<'_> {
    /// Collects the buffers of a refused request, and keeps nothing alive.
    pub(crate) fn for_refusal(segments: SegmentList) -> Self {
        Self { segments, request: None }
    }

    #[inline(always)]
    pub(crate) fn pin(&mut self, object: &Rc<Object>) {
        let Some((queue, shared, sequence)) = self.request else { return };
        if shared {
            return queue.pin_in_slot(sequence, object.clone());
        }
        let latest = &queue.latest;
        if latest.address.get() != Rc::as_ptr(object) {
            latest.address.set(Rc::as_ptr(object));
            if let Some(earlier) = latest.object.replace(Some(object.clone())) {
                queue.pin_in_slot(latest.used_by.get(), earlier);
            }
        }
        latest.used_by.set(sequence);
    }
}

impl WorkQueue {
    fn new(index: usize, first_sequence: u64, shape: Shape) -> Self {
        let count = (shape.depth as usize).next_power_of_two();
        let slots: Box<[Slot]> = (0..count).map(|_| Slot::default()).collect();
        for (next, slot) in (1..).zip(&slots) {
            slot.link.set(if next < u64::from(shape.depth) { next } else { NO_SLOT });
        }
        let start = first_sequence.next_multiple_of(count as u64);
        Self {
            tag: (index as u64) << SEQUENCE_BITS,
            shape,
            slots,
            pins: (0..count * shape.pins as usize).map(|_| Cell::new(None)).collect(),
            posted: start.into(),
            credits_end: (start + u64::from(shape.depth)).into(),
            signalled: start.into(),
            holding: start.into(),
            latest: LatestPin {
                object: None.into(),
                address: ptr::null::<Object>().into(),
                used_by: NO_SLOT.into(),
            },
            first_free: Cell::new(if shape.depth == 0 { NO_SLOT } else { 0 }),
        }
    }

    /// How many more requests an ordered queue takes.
    #[inline(always)]
    pub fn credits(&self) -> u32 {
        (self.credits_end.get() - self.posted.get()) as u32
    }

    #[inline(always)]
    fn retired(&self) -> u64 {
        self.credits_end.get() - u64::from(self.shape.depth)
    }

    /// The sequence number of the next request, if the queue has room for it.
    #[inline(always)]
    pub fn next(&self, shared: bool) -> Result<u64, PostError> {
        let posted = self.posted.get();
        match shared {
            true if self.first_free.get() != NO_SLOT => Ok(posted + self.first_free.get()),
            false if posted != self.credits_end.get() => Ok(posted),
            _ => Err(PostError::QueueFull(self.shape.depth)),
        }
    }

    /// Notes whether the send is signalled. It has to be if it takes the last credit and no
    /// completion is due that would return any.
    #[inline(always)]
    pub fn settle_signal(&self, sequence: u64, wanted: bool) -> bool {
        let signalled = wanted
            || sequence + 1 == self.credits_end.get() && self.signalled.get() <= self.retired();
        if signalled {
            self.signalled.set(sequence + 1);
        }
        signalled
    }

    /// The identifier that travels with a request.
    #[inline(always)]
    pub fn id(&self, sequence: u64) -> u64 {
        self.tag | sequence & SEQUENCE_MASK
    }

    /// Fills the slot that [`next`](Self::next) named.
    #[inline(always)]
    pub fn push(
        &self,
        shared: bool,
        sequence: u64,
        user_id: u64,
        hold: impl FnOnce(&mut Holder<'_>),
    ) {
        let slot = self.slot(sequence);
        slot.user_id.set(user_id);
        if shared {
            self.first_free.set(slot.link.replace(self.id(sequence)));
            slot.occupied.set(true);
            self.posted.set(self.posted.get() + self.slots.len() as u64);
        } else {
            self.posted.set(sequence + 1);
        }
        let mut holder =
            Holder { segments: SegmentList::new(), request: Some((self, shared, sequence)) };
        hold(&mut holder);
        if !holder.segments.is_empty() {
            // Retirement emptied the slot.
            mem::forget(slot.segments.replace(holder.segments));
            self.holding.set(sequence + 1);
        }
    }

    /// A request has a place for each of its pins, whether or not it used it at the post.
    #[inline(always)]
    fn pin_in_slot(&self, sequence: u64, object: Rc<Object>) {
        let count = &self.slot(sequence).pin_count;
        let place =
            self.index(sequence) * self.shape.pins as usize + count.replace(count.get() + 1);
        // Retirement emptied the place.
        mem::forget(self.pins[place].replace(Some(object)));
        self.holding.set(self.holding.get().max(sequence + 1));
    }

    /// Retires the request that `id` names and, in an ordered queue, all before it. Returns the
    /// user's identifier, or nothing for a stale one.
    #[inline(always)]
    fn retire(&self, id: u64, segments: &mut SegmentList) -> Option<u64> {
        let slot = self.slot(id);
        if self.shape.shared {
            if !slot.occupied.get() || slot.link.get() != id {
                return None;
            }
            slot.occupied.set(false);
            slot.link.set(self.first_free.replace(self.index(id) as u64));
            self.empty(id, segments);
            return Some(slot.user_id.get());
        }
        let (first, depth) = (self.retired(), u64::from(self.shape.depth));
        let end = first + (id.wrapping_sub(first) & SEQUENCE_MASK) + 1;
        if end > self.posted.get() {
            return None;
        }
        self.credits_end.set(end + depth);
        if self.holding.get() > first {
            (first..end).for_each(
                #[inline(always)]
                |sequence| self.empty(sequence, segments),
            );
        }
        if self.latest.used_by.get() < end {
            self.release_latest();
        }
        Some(slot.user_id.get())
    }

    /// Takes back all that is outstanding, once the host has confirmed that it lets go.
    pub fn reclaim(&self) -> SegmentList {
        let (mut segments, oldest) = (SegmentList::new(), self.retired());
        self.credits_end.set(self.posted.get() + u64::from(self.shape.depth));
        (oldest..oldest + self.slots.len() as u64)
            .for_each(|sequence| self.empty(sequence, &mut segments));
        self.release_latest();
        segments
    }

    #[inline(always)]
    fn release_latest(&self) {
        self.latest.used_by.set(NO_SLOT);
        self.latest.address.set(ptr::null());
        drop(self.latest.object.take());
    }

    #[inline(always)]
    fn empty(&self, sequence: u64, segments: &mut SegmentList) {
        let slot = self.slot(sequence);
        segments.append(slot.segments.take());
        if slot.pin_count.get() > 0 {
            let first = self.index(sequence) * self.shape.pins as usize;
            for place in first..first + slot.pin_count.take() {
                drop(self.pins[place].take());
            }
        }
    }

    #[inline(always)]
    fn index(&self, sequence: u64) -> usize {
        sequence as usize & (self.slots.len() - 1)
    }

    #[inline(always)]
    fn slot(&self, sequence: u64) -> &Slot {
        &self.slots[self.index(sequence)]
    }
}

/// A context's work queues, by the index in their identifiers.
#[derive(Default)]
pub(crate) struct QueueTable {
    queues: RefCell<Vec<Option<Rc<WorkQueue>>>>,
    /// Unused indices, each with its next sequence number.
    free: RefCell<Vec<(usize, u64)>>,
}

impl QueueTable {
    pub fn add(&self, shape: Shape) -> Rc<WorkQueue> {
        let mut queues = self.queues.borrow_mut();
        let (index, sequence) = self.free.borrow_mut().pop().unwrap_or_else(|| {
            queues.push(None);
            (queues.len() - 1, 0)
        });
        queues[index].insert(Rc::new(WorkQueue::new(index, sequence, shape))).clone()
    }

    /// A queue that is never removed keeps its memory out of use for good.
    pub fn remove(&self, queue: &WorkQueue) -> SegmentList {
        let index = (queue.tag >> SEQUENCE_BITS) as usize;
        self.queues.borrow_mut()[index] = None;
        self.free.borrow_mut().push((index, queue.posted.get() & SEQUENCE_MASK));
        queue.reclaim()
    }

    /// Moves the buffers of a completed request to `buffers`, and returns the user's identifier.
    #[inline(always)]
    pub fn retire(&self, id: u64, segments: &mut SegmentList) -> Option<u64> {
        self.queues.borrow().get((id >> SEQUENCE_BITS) as usize)?.as_ref()?.retire(id, segments)
    }

    /// Keeps a queue that the host did not let go of, even after its context is dropped.
    pub fn leak(queue: &Rc<WorkQueue>) {
        mem::forget(queue.clone());
    }
}
