//! What the submission and completion rings have in common.
//!
//! A ring is an array of slots that a producer fills in order, starting again at the first after the
//! last. The first byte of a slot is its *stamp*: the number of the lap on which it was written. A
//! consumer knows which lap it is on, so it finds new work by looking at the next slot alone. That
//! moves one cache line between cores for each entry, where a shared index would move two.
//!
//! The consumer also publishes how many slots it has taken. The producer reads that count only when
//! it has used up the room that it knew of.

use core::sync::atomic::Ordering::{Acquire, Release};

use crate::shared::{Lines, Word};

/// Bytes before a ring's first slot.
pub const CONTROL_BYTES: usize = 256;

// Two lines apart, because processors fetch lines in pairs.
const CONSUMER_LINE: u64 = 0;
const PRODUCER_LINE: u64 = 2;

/// The memory of one ring. It must be zero when the ring starts.
#[derive(Clone, Copy, Debug)]
pub struct RingMemory<M: Lines> {
    /// Four lines for the consumer's index and the producer's flags.
    pub control: M::Control,
    /// The slots.
    pub slots: M,
}

impl<M: Lines> RingMemory<M> {
    #[inline(always)]
    pub(crate) fn consumed(&self) -> u64 {
        self.control.line(CONSUMER_LINE)[0].load(Acquire)
    }

    #[inline(always)]
    pub(crate) fn set_consumed(&self, position: u64) {
        self.control.line(CONSUMER_LINE)[0].store(position, Release);
    }

    #[inline(always)]
    pub(crate) fn producer_flags(&self) -> &M::Word {
        &self.control.line(PRODUCER_LINE)[0]
    }
}

/// The stamp of the slot at `position` in a ring of 2^`order` slots. The first lap has stamp 1.
#[inline(always)]
pub(crate) fn stamp(position: u64, order: u32) -> u8 {
    ((position >> order) as u8).wrapping_add(1)
}
