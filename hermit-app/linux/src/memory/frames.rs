//! The pages of RAM that the program uses, by their physical addresses.
#![allow(unsafe_code)]

use alloc::alloc::{Layout, alloc};
use alloc::collections::BinaryHeap;
use core::cmp::Reverse;
use core::ops::Range;

use hermit_app::kernel::{heap_bytes, ram_at};

const FRAME_BYTES: usize = 4096;
/// Frames are taken from the runtime's heap in pieces of this size, and never given back.
const PIECE_BYTES: usize = 256 << 10;

/// The RAM for the program's pages. The rest of the heap is for this layer's own needs.
pub fn total_bytes() -> u64 {
    let heap = heap_bytes();
    (heap - (heap / 64 + (16 << 20)).min(heap / 4)) as u64
}

pub struct Frames {
    /// The lowest is used first, so that a buffer tends to be physically contiguous. A registration
    /// can name only so many pieces.
    freed: BinaryHeap<Reverse<u64>>,
    /// What is left of the latest piece of the heap.
    fresh: Range<usize>,
    used_bytes: u64,
}

impl Frames {
    pub const fn new() -> Self {
        Self { freed: BinaryHeap::new(), fresh: 0..0, used_bytes: 0 }
    }

    pub fn free_bytes(&self) -> u64 {
        total_bytes().saturating_sub(self.used_bytes)
    }

    /// A frame that starts with `contents`, and is zero behind them.
    pub fn allocate(&mut self, contents: &[u8]) -> Option<u64> {
        if self.free_bytes() < FRAME_BYTES as u64 {
            return None;
        }
        let frame = self.freed.pop().map(|Reverse(frame)| frame).or_else(|| self.take_fresh())?;
        self.used_bytes += FRAME_BYTES as u64;
        // SAFETY: the frame is a page of a piece from the heap, and nothing else has it now.
        let bytes = unsafe { &mut *ram_at(frame).cast::<[u8; FRAME_BYTES]>() };
        let (start, rest) = bytes.split_at_mut(contents.len());
        start.copy_from_slice(contents);
        rest.fill(0);
        Some(frame)
    }

    fn take_fresh(&mut self) -> Option<u64> {
        if self.fresh.is_empty() {
            // SAFETY: the size is not zero.
            let piece = unsafe { alloc(Layout::from_size_align(PIECE_BYTES, FRAME_BYTES).ok()?) };
            let start = core::ptr::NonNull::new(piece)?.as_ptr().expose_provenance();
            self.fresh = start..start + PIECE_BYTES;
        }
        self.fresh.start += FRAME_BYTES;
        hermit_app::memory::physical_address(self.fresh.start - FRAME_BYTES)
    }

    /// Takes back a frame that no processor and no device can reach any more.
    pub fn free(&mut self, frame: u64) {
        self.used_bytes -= FRAME_BYTES as u64;
        self.freed.push(Reverse(frame));
    }
}

/// A copy of what a frame holds.
pub fn contents(frame: u64) -> [u8; FRAME_BYTES] {
    // SAFETY: every frame is a page of RAM, and any bytes are valid.
    unsafe { ram_at(frame).cast::<[u8; FRAME_BYTES]>().read() }
}
