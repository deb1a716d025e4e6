//! Second views of heap pages, at addresses of their own.
//!
//! The heap is mapped in one piece, with large pages. Memory that needs a gap beside it or its
//! pages in another order is mapped again in a window. No such mapping is ever removed, so no
//! processor can hold a stale translation.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::ops::Range;

use crate::layout::{self, RAM_BASE};
use crate::machine;
use crate::sync::Mutex;

pub(crate) static SCATTERED: Window = Window::new(layout::SCATTERED);
pub(crate) static THREAD_STACKS: Window = Window::new(layout::THREAD_STACKS);

/// A range of addresses that is filled from its start.
pub(crate) struct Window {
    addresses: Range<usize>,
    /// Sorted by address.
    extents: Mutex<Vec<Extent>>,
}

struct Extent {
    addresses: Range<usize>,
    /// Where it starts in the RAM file.
    offset: u64,
}

impl Window {
    const fn new(addresses: Range<usize>) -> Self {
        Self { addresses, extents: Mutex::new(Vec::new()) }
    }

    /// Leaves `gap` bytes unmapped, and maps `pieces` of the heap side by side behind them. Gives
    /// the address of the first piece, or Linux's `errno`.
    ///
    /// # Safety
    /// The pieces are whole pages, which the caller owns. Those that get mapped are never freed.
    pub unsafe fn map(
        &self,
        gap: usize,
        pieces: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<usize, i32> {
        let mut extents = self.extents.lock();
        let start = extents.last().map_or(self.addresses.start, |last| last.addresses.end) + gap;
        let mut address = start;
        for piece in pieces {
            let offset = piece.start as u64 - RAM_BASE;
            // SAFETY: the address is past every earlier extent, and the caller owns the pages.
            unsafe { machine::map_ram(address, offset, piece.len()) }?;
            extents.push(Extent { addresses: address..address + piece.len(), offset });
            address += piece.len();
        }
        Ok(start)
    }

    /// Where the byte at `address` lies in the RAM file, if this window shows it.
    pub fn ram_offset(&self, address: usize) -> Option<u64> {
        if !self.addresses.contains(&address) {
            return None;
        }
        let extents = self.extents.lock();
        let extent = extents.get(extents.partition_point(|each| each.addresses.end <= address))?;
        Some(extent.offset + address.checked_sub(extent.addresses.start)? as u64)
    }
}
