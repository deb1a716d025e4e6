//! A circular array that shares no cache line with other allocations.
#![allow(unsafe_code)]

use alloc::boxed::Box;

use kernel_verbs_abi::shared::LINE_BYTES;

pub(super) struct Circular<T> {
    /// A power of two of items, with a cache line of unused ones at each end.
    items: Box<[T]>,
    mask: u64,
}

impl<T: Default> Circular<T> {
    const PADDING: usize = LINE_BYTES.div_ceil(size_of::<T>());

    /// At least `count` items.
    pub fn new(count: usize) -> Self {
        let count = count.next_power_of_two();
        let items = (0..count + 2 * Self::PADDING).map(|_| T::default()).collect();
        Self { items, mask: count as u64 - 1 }
    }

    #[inline(always)]
    pub fn len(&self) -> u64 {
        self.mask + 1
    }

    /// The item at `position`, modulo the length.
    #[inline(always)]
    pub fn at(&self, position: u64) -> &T {
        // SAFETY: `new` made more than `mask + PADDING` items.
        unsafe { self.items.get_unchecked(Self::PADDING + (position & self.mask) as usize) }
    }

    /// As [`at`](Self::at), to change it.
    #[inline(always)]
    pub fn at_mut(&mut self, position: u64) -> &mut T {
        // SAFETY: `new` made more than `mask + PADDING` items.
        unsafe { self.items.get_unchecked_mut(Self::PADDING + (position & self.mask) as usize) }
    }
}
