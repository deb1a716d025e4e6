//! The ready bits, which tell a guest where to look so that it need not scan its objects.
//!
//! Each *source* of events, such as a completion queue or a listener, maps to one bit, and several may
//! share it. The proxy sets the bit after each change. The bit stays set until the guest clears it,
//! which it does when it wants to hear of the next change; it then looks at the source.
//!
//! A *summary* has one bit for each word of ready bits, so that a guest finds the changed words at a
//! glance. The proxy updates the summary, and wakes the guest, only if the ready bit was clear. So a
//! queue that one thread is busy polling does not keep waking another that sleeps.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed};

use crate::shared::{LINE_WORDS, Lines, Word};

/// The mailbox's line with one bit for each word of ready bits that has gained a bit.
const SUMMARY_LINE: u64 = 12;
const SUMMARY_WORDS: usize = 4;
const FIRST_LINE: u64 = 32;
const WORDS: u32 = 64 * SUMMARY_WORDS as u32;

/// A word that both sides change.
pub trait BitWord: Word {
    /// Sets `bits`, and returns the old value.
    fn fetch_or(&self, bits: u64, order: Ordering) -> u64;
    /// Keeps only `bits`, and returns the old value.
    fn fetch_and(&self, bits: u64, order: Ordering) -> u64;
}

impl BitWord for AtomicU64 {
    #[inline(always)]
    fn fetch_or(&self, bits: u64, order: Ordering) -> u64 {
        AtomicU64::fetch_or(self, bits, order)
    }

    #[inline(always)]
    fn fetch_and(&self, bits: u64, order: Ordering) -> u64 {
        AtomicU64::fetch_and(self, bits, order)
    }
}

/// The ready bits in the lines of a mailbox.
#[derive(Clone, Copy, Debug)]
pub struct ReadyBits<L>(pub L);

impl<L: Lines<Word: BitWord>> ReadyBits<L> {
    /// Proxy: sets a bit, after publishing the change that it stands for. Returns whether it was
    /// clear, in which case a sleeping guest must be woken.
    #[inline]
    pub fn set(&self, bit: u32) -> bool {
        let (word, mask) = (bit / 64 % WORDS, 1 << (bit % 64));
        let was_clear = self.word(word).fetch_or(mask, AcqRel) & mask == 0;
        if was_clear {
            self.summary()[word as usize / 64].fetch_or(1 << (word % 64), AcqRel);
        }
        was_clear
    }

    /// Guest: whether a bit is set.
    #[inline]
    pub fn is_set(&self, bit: u32) -> bool {
        self.word(bit / 64).load(Acquire) >> (bit % 64) & 1 == 1
    }

    /// Guest: clears a bit. Look at its sources afterwards.
    pub fn clear(&self, bit: u32) {
        self.word(bit / 64).fetch_and(!(1 << (bit % 64)), AcqRel);
    }

    /// Guest: whether a bit has been set since the last [`take_changes`](Self::take_changes).
    #[inline]
    pub fn has_changes(&self) -> bool {
        self.summary().iter().any(|word| word.load(Relaxed) != 0)
    }

    /// Guest: calls `each` for every word that has gained a bit since the last call, with the
    /// number of the word's first bit and with all the bits that it now has.
    pub fn take_changes(&self, mut each: impl FnMut(u32, u64)) {
        for (index, summary) in (0..).zip(self.summary()) {
            let mut words =
                if summary.load(Relaxed) == 0 { 0 } else { summary.fetch_and(0, AcqRel) };
            while words != 0 {
                let word = 64 * index + words.trailing_zeros();
                each(64 * word, self.word(word).load(Acquire));
                words &= words - 1;
            }
        }
    }

    fn summary(&self) -> &[L::Word] {
        &self.0.line(SUMMARY_LINE)[..SUMMARY_WORDS]
    }

    fn word(&self, index: u32) -> &L::Word {
        let index = (index % WORDS) as usize;
        &self.0.line(FIRST_LINE + (index / LINE_WORDS) as u64)[index % LINE_WORDS]
    }
}
