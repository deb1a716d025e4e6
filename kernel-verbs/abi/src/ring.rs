//! What the two kinds of ring share.
//!
//! A slot's first word starts with a stamp that changes on every lap, so a consumer finds work by
//! looking at the slot itself: one cache line crosses cores per entry, and no shared index does.
//! The consumer's index is read only when the producer's cached room runs out.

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
