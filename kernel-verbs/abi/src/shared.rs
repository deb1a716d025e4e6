//! Memory that the other side may write at any moment, seen only as atomic words.
#![allow(unsafe_code)]

use core::ptr::NonNull;
use core::sync::atomic::{AtomicU64, Ordering};

/// Words in a cache line.
pub const LINE_WORDS: usize = 8;
/// Bytes in a cache line.
pub const LINE_BYTES: usize = 64;

const CONTROL_LINES: usize = crate::CONTROL_BYTES / LINE_BYTES;

/// An atomic word. A trait so that a model checker can stand in for the machine.
pub trait Word {
    /// An atomic load.
    fn load(&self, order: Ordering) -> u64;
    /// An atomic store.
    fn store(&self, value: u64, order: Ordering);
    /// Orders earlier stores before later loads.
    fn full_fence();
}

impl Word for AtomicU64 {
    #[inline(always)]
    fn load(&self, order: Ordering) -> u64 {
        AtomicU64::load(self, order)
    }

    #[inline(always)]
    fn store(&self, value: u64, order: Ordering) {
        AtomicU64::store(self, value, order);
    }

    #[inline(always)]
    fn full_fence() {
        // The compiler's own fence is a locked instruction, for which TCG calls a helper.
        // SAFETY: every x86-64 processor has `mfence`, and it changes no register and no memory.
        unsafe { core::arch::asm!("mfence", options(nostack, preserves_flags)) };
    }
}

/// A power-of-two number of cache lines.
pub trait Lines: Copy {
    /// The kind of word.
    type Word: Word;
    /// The kind of the lines before a ring's slots.
    type Control: Lines<Word = Self::Word> + core::fmt::Debug;
    /// The base 2 logarithm of their number.
    fn order(&self) -> u32;
    /// How many lines there are.
    #[inline(always)]
    fn count(&self) -> u64 {
        1 << self.order()
    }
    /// The line at `index` modulo the count, so no index is out of range.
    fn line(&self, index: u64) -> &[Self::Word; LINE_WORDS];
    /// The half of a line at `index`, modulo twice the count.
    #[inline(always)]
    fn half_line(&self, index: u64) -> &[Self::Word; LINE_WORDS / 2] {
        &self.line(index / 2).as_chunks().0[index as usize % 2]
    }
}

/// Cache lines in memory shared between a guest and the proxy. A `COUNT` other than zero fixes
/// their number, which saves two loads at each use.
#[derive(Clone, Copy, Debug)]
pub struct SharedLines<const COUNT: usize = 0> {
    start: NonNull<[AtomicU64; LINE_WORDS]>,
    mask: u64,
    order: u32,
}

// SAFETY: the memory is reached only through atomics, and `new`'s caller keeps it mapped.
unsafe impl<const COUNT: usize> Send for SharedLines<COUNT> {}
// SAFETY: a shared reference gives out only atomics, which any number of threads may use at once.
unsafe impl<const COUNT: usize> Sync for SharedLines<COUNT> {}

impl<const COUNT: usize> SharedLines<COUNT> {
    /// Views `count` lines at `start`.
    ///
    /// # Safety
    /// `count` is a power of two. `start` is aligned to 8 bytes, and that many lines stay readable
    /// and writable for as long as the value or a copy of it is used.
    pub unsafe fn new(start: NonNull<u8>, count: usize) -> Self {
        assert!(count.is_power_of_two() && (COUNT == 0 || COUNT == count));
        Self { start: start.cast(), mask: count as u64 - 1, order: count.ilog2() }
    }
}

impl<const COUNT: usize> Lines for SharedLines<COUNT> {
    type Word = AtomicU64;
    type Control = SharedLines<CONTROL_LINES>;

    #[inline(always)]
    fn order(&self) -> u32 {
        if COUNT == 0 { self.order } else { COUNT.ilog2() }
    }

    #[inline(always)]
    fn line(&self, index: u64) -> &[AtomicU64; LINE_WORDS] {
        let mask = if COUNT == 0 { self.mask } else { COUNT as u64 - 1 };
        // SAFETY: the mask keeps the line inside what `new` was promised, and atomics tolerate
        // any concurrent write.
        unsafe { self.start.add((index & mask) as usize).as_ref() }
    }

    #[inline(always)]
    fn half_line(&self, index: u64) -> &[AtomicU64; LINE_WORDS / 2] {
        // SAFETY: `mask + 1` lines have this many halves, which lie inside what `new` was promised.
        unsafe { self.start.cast().add((index & (2 * self.mask + 1)) as usize).as_ref() }
    }
}

impl<const COUNT: usize> crate::RingMemory<SharedLines<COUNT>> {
    /// Views a ring at `start`: [`CONTROL_BYTES`](crate::CONTROL_BYTES), then `lines` of slots.
    ///
    /// # Safety
    /// As for [`SharedLines::new`], for the whole ring.
    pub unsafe fn at(start: NonNull<u8>, lines: usize) -> Self {
        // SAFETY: the caller keeps the whole ring mapped, both parts lie inside it, and both start
        // a multiple of 8 bytes after `start`.
        unsafe {
            Self {
                control: SharedLines::new(start, CONTROL_LINES),
                slots: SharedLines::new(start.add(crate::CONTROL_BYTES), lines),
            }
        }
    }
}

/// The first 8 of `bytes` as a little-endian word, padded with zeros if there are fewer.
#[inline(always)]
pub(crate) fn word_from(bytes: &[u8]) -> u64 {
    let length = bytes.len();
    // Two loads that may overlap cover any shorter length without a loop.
    if let Some(whole) = bytes.first_chunk() {
        u64::from_le_bytes(*whole)
    } else if let (Some(low), Some(high)) = (bytes.first_chunk(), bytes.last_chunk()) {
        u64::from(u32::from_le_bytes(*low))
            | u64::from(u32::from_le_bytes(*high)) << (8 * (length - 4))
    } else if let (Some(low), Some(&high)) = (bytes.first_chunk(), bytes.last()) {
        u64::from(u16::from_le_bytes(*low)) | u64::from(high) << (8 * (length - 1))
    } else {
        bytes.first().map_or(0, |&byte| byte.into())
    }
}
