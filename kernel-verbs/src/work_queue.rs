//! The guest's record of outstanding requests: their credits, identifiers and memory.
//!
//! The identifier that travels is the queue's index above a sequence number. Sequence numbers go on
//! across a reset and across reuse of an index, so a stale completion matches nothing.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::mem;

use crate::object::Object;
use crate::{Buffers, PostError};

const SEQUENCE_BITS: u32 = 42;
const SEQUENCE_MASK: u64 = (1 << SEQUENCE_BITS) - 1;
const NO_SLOT: u64 = u64::MAX;

#[derive(Default)]
struct Slot {
    user_id: Cell<u64>,
    buffers: Cell<Buffers>,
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
    retired: Cell<u64>,
    /// One past the last signalled request.
    signalled: Cell<u64>,
    first_free: Cell<u64>,
}

/// Takes over the memory of one request. Public only so that sealed traits can name it.
pub struct Holder<'a> {
    pub(crate) buffers: Buffers,
    pins: core::slice::Iter<'a, Cell<Option<Rc<Object>>>>,
    pin_count: usize,
}

impl Holder<'_> {
    /// Collects the buffers of a refused request, and keeps nothing alive.
    pub(crate) fn for_refusal(buffers: Buffers) -> Self {
        Self { buffers, pins: [].iter(), pin_count: 0 }
    }

    #[inline(always)]
    pub(crate) fn pin(&mut self, object: &Rc<Object>) {
        if let Some(place) = self.pins.next() {
            // Retirement emptied the place.
            mem::forget(place.replace(Some(object.clone())));
            self.pin_count += 1;
        }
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
            retired: start.into(),
            signalled: start.into(),
            first_free: Cell::new(if shape.depth == 0 { NO_SLOT } else { 0 }),
        }
    }

    /// How many more requests an ordered queue takes.
    #[inline(always)]
    pub fn credits(&self) -> u32 {
        self.shape.depth - (self.posted.get() - self.retired.get()) as u32
    }

    #[inline(always)]
    pub fn check_credit(&self, shared: bool) -> Result<(), PostError> {
        let full = if shared { self.first_free.get() == NO_SLOT } else { self.credits() == 0 };
        if full { Err(PostError::QueueFull(self.shape.depth)) } else { Ok(()) }
    }

    /// Notes whether the next send is signalled. It has to be if it takes the last credit and no
    /// completion is due that would return any.
    #[inline(always)]
    pub fn settle_signal(&self, wanted: bool) -> bool {
        let signalled = wanted || self.credits() == 1 && self.signalled.get() <= self.retired.get();
        if signalled {
            self.signalled.set(self.posted.get() + 1);
        }
        signalled
    }

    /// The identifier that travels with the next request.
    #[inline(always)]
    pub fn next_id(&self, shared: bool) -> u64 {
        let sequence = self.posted.get() + if shared { self.first_free.get() } else { 0 };
        self.tag | sequence & SEQUENCE_MASK
    }

    /// Fills the slot that [`next_id`](Self::next_id) named.
    #[inline(always)]
    pub fn push(&self, shared: bool, user_id: u64, hold: impl FnOnce(&mut Holder<'_>)) {
        let id = self.next_id(shared);
        let index = self.index(id);
        let slot = &self.slots[index];
        if shared {
            self.first_free.set(slot.link.replace(id));
            slot.occupied.set(true);
            self.posted.set(self.posted.get() + self.slots.len() as u64);
        } else {
            self.posted.set(self.posted.get() + 1);
        }
        let mut holder =
            Holder { buffers: Buffers::new(), pins: self.pins_of(index).iter(), pin_count: 0 };
        hold(&mut holder);
        slot.user_id.set(user_id);
        slot.pin_count.set(holder.pin_count);
        // Retirement emptied the slot.
        mem::forget(slot.buffers.replace(holder.buffers));
    }

    /// Retires the request that `id` names and, in an ordered queue, all before it. Returns the
    /// user's identifier, or nothing for a stale one.
    #[inline(always)]
    fn retire(&self, id: u64, buffers: &mut Buffers) -> Option<u64> {
        let slot = &self.slots[self.index(id)];
        if self.shape.shared {
            if !slot.occupied.get() || slot.link.get() != id {
                return None;
            }
            slot.occupied.set(false);
            slot.link.set(self.first_free.replace(self.index(id) as u64));
            self.empty(self.index(id), buffers);
        } else {
            let first = self.retired.get();
            let last = first + (id.wrapping_sub(first) & SEQUENCE_MASK);
            if last >= self.posted.get() {
                return None;
            }
            self.retired.set(last + 1);
            for sequence in first..last + 1 {
                self.empty(self.index(sequence), buffers);
            }
        }
        Some(slot.user_id.get())
    }

    /// Takes back all that is outstanding, once the host has confirmed that it lets go.
    pub fn reclaim(&self) -> Buffers {
        let mut buffers = Buffers::new();
        let oldest = self.retired.replace(self.posted.get());
        for sequence in oldest..oldest + self.slots.len() as u64 {
            self.empty(self.index(sequence), &mut buffers);
        }
        buffers
    }

    #[inline(always)]
    fn empty(&self, index: usize, buffers: &mut Buffers) {
        let slot = &self.slots[index];
        buffers.append(slot.buffers.take());
        let first = index * self.shape.pins as usize;
        for place in first..first + slot.pin_count.take() {
            drop(self.pins[place].take());
        }
    }

    #[inline(always)]
    fn index(&self, sequence: u64) -> usize {
        sequence as usize & (self.slots.len() - 1)
    }

    #[inline(always)]
    fn pins_of(&self, index: usize) -> &[Cell<Option<Rc<Object>>>] {
        let stride = self.shape.pins as usize;
        self.pins.get(index * stride..(index + 1) * stride).unwrap_or_default()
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
    pub fn remove(&self, queue: &WorkQueue) -> Buffers {
        let index = (queue.tag >> SEQUENCE_BITS) as usize;
        self.queues.borrow_mut()[index] = None;
        self.free.borrow_mut().push((index, queue.posted.get() & SEQUENCE_MASK));
        queue.reclaim()
    }

    /// Moves the buffers of a completed request to `buffers`, and returns the user's identifier.
    #[inline(always)]
    pub fn retire(&self, id: u64, buffers: &mut Buffers) -> Option<u64> {
        self.queues.borrow().get((id >> SEQUENCE_BITS) as usize)?.as_ref()?.retire(id, buffers)
    }

    /// Keeps a queue that the host did not let go of, even after its context is dropped.
    pub fn leak(queue: &Rc<WorkQueue>) {
        mem::forget(queue.clone());
    }
}
