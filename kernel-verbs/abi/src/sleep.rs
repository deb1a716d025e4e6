//! Sleeping without losing a wake-up.
//!
//! The sleeper announces itself, fences, and looks for work once more. The waker publishes work,
//! fences, and looks for an announcement. At least one of them sees the other. Each word has one
//! writer, so neither side needs a read-modify-write instruction.

use core::cell::Cell;
use core::sync::atomic::Ordering::Relaxed;

use crate::shared::Word;

wire_flags! {
    /// What a sleeper wants to be woken for, and what a waker has done.
    pub struct Activity(u64) {
        /// For the guest, the reply to a hypercall. For the proxy, any work: a hypercall, a request,
        /// or room in a completion ring that was full.
        const CALL = 1;
        /// Any completion.
        const COMPLETION = 1 << 1;
        /// A solicited or failed completion, or an overrun.
        const SOLICITED = 1 << 2;
        /// A peer changed the guest's memory.
        const MEMORY = 1 << 3;
        /// The proxy freed submission slots.
        const ROOM = 1 << 4;
        /// An event was queued, or a stream became ready.
        const NOTICE = 1 << 5;
        /// The proxy set the ready bit of a watched completion queue.
        const READY = 1 << 6;
    }
}

/// Above the activities, a sleep word counts the sleeps, so that a waker can signal once for each.
const EPOCH_SHIFT: u32 = 16;

/// The side that sleeps.
#[derive(Debug, Default)]
pub struct Sleeper {
    epoch: u64,
}

impl Sleeper {
    /// A sleeper that has never slept.
    pub const fn new() -> Self {
        Self { epoch: 0 }
    }

    /// Announces a sleep. The caller must look for work again before it blocks.
    #[inline]
    pub fn announce<W: Word>(&mut self, word: &W, interest: Activity) {
        self.epoch += 1;
        word.store(self.epoch << EPOCH_SHIFT | interest.bits(), Relaxed);
        W::full_fence();
    }

    /// Says that the sleep is over.
    #[inline]
    pub fn retract<W: Word>(&self, word: &W) {
        word.store(0, Relaxed);
    }
}

/// The side that wakes.
#[derive(Debug, Default)]
pub struct Waker {
    answered: Cell<u64>,
}

impl Waker {
    /// Whether to signal the other side, after publishing `activity`. True once per sleep.
    #[inline(always)]
    pub fn must_wake<W: Word>(&self, word: &W, activity: Activity) -> bool {
        W::full_fence();
        let announced = word.load(Relaxed);
        announced & activity.bits() != 0 && self.answered.replace(announced) != announced
    }
}
