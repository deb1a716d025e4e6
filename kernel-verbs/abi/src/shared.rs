//! Memory that the other side may write at any moment, seen only as atomic words.
#![allow(unsafe_code)]

use core::ptr::NonNull;
use core::sync::atomic::{AtomicU64, Ordering};

/// Words in a cache line.
pub const LINE_WORDS: usize = 8;
/// Bytes in a cache line.
pub const LINE_BYTES: usize = 64;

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
        core::sync::atomic::fence(Ordering::SeqCst);
    }
}

/// A power-of-two number of cache lines.
pub trait Lines {
    /// The kind of word.
    type Word: Word;
    /// How many lines there are.
    fn count(&self) -> u64;
    /// The line at `index` modulo the count, so no index is out of range.
    fn line(&self, index: u64) -> &[Self::Word; LINE_WORDS];
}

/// Cache lines in memory shared between a guest and the proxy.
#[derive(Clone, Copy, Debug)]
pub struct SharedLines {
    start: NonNull<[AtomicU64; LINE_WORDS]>,
    mask: u64,
}

// SAFETY: the memory is reached only through atomics, and `new`'s caller keeps it mapped.
unsafe impl Send for SharedLines {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedLines {}

impl SharedLines {
    /// Views `count` lines at `start`.
    ///
    /// # Safety
    /// `count` is a power of two. `start` is aligned to 8 bytes, and that many lines stay readable
    /// and writable for as long as the value or a copy of it is used.
    pub unsafe fn new(start: NonNull<u8>, count: usize) -> Self {
        debug_assert!(count.is_power_of_two());
        Self { start: start.cast(), mask: count as u64 - 1 }
    }
}

impl Lines for SharedLines {
    type Word = AtomicU64;

    #[inline(always)]
    fn count(&self) -> u64 {
        self.mask + 1
    }

    #[inline(always)]
    fn line(&self, index: u64) -> &[AtomicU64; LINE_WORDS] {
        // SAFETY: the mask keeps the line inside what `new` was promised, and atomics tolerate
        // any concurrent write.
        unsafe { self.start.add((index & self.mask) as usize).as_ref() }
    }
}

impl crate::RingMemory<SharedLines> {
    /// Views a ring at `start`: [`CONTROL_BYTES`](crate::CONTROL_BYTES), then `lines` of slots.
    ///
    /// # Safety
    /// As for [`SharedLines::new`], for the whole ring.
    pub unsafe fn at(start: NonNull<u8>, lines: usize) -> Self {
        // SAFETY: both parts lie inside the range that the caller vouches for.
        unsafe {
            Self {
                control: SharedLines::new(start, crate::CONTROL_BYTES / LINE_BYTES),
                slots: SharedLines::new(start.add(crate::CONTROL_BYTES), lines),
            }
        }
    }
}

/// The little-endian word that up to 8 `bytes` begin.
#[inline(always)]
pub(crate) fn word_from(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(whole) => u64::from_le_bytes(*whole),
        None => bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}
