//! The program's entries in the runtime's page tables.
//!
//! The regions keep clear of the runtime's addresses, so the two never share a last-level entry.
#![allow(unsafe_code)]

use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use hermit_app::kernel::ram_at;
use x86_64::registers::control::Cr3;

use super::frames::Frames;

pub const PAGE_BYTES: usize = 4096;

const PRESENT: u64 = 1;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
const DIRTY: u64 = 1 << 6;
const NO_EXECUTE: u64 = 1 << 63;
const FRAME: u64 = 0x000f_ffff_ffff_f000;
/// For each level above the last, the logarithm of the bytes that one of its entries covers.
const LEVELS: [u32; 3] = [39, 30, 21];

bitflags::bitflags! {
    /// What the program may do with a page. The values are those of `mmap`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Protection: usize {
        const READ = 1;
        const WRITE = 2;
        const EXECUTE = 4;
    }
}

impl Protection {
    /// The processor lets a program read any page that it can use at all.
    pub fn allows(self, access: Self) -> bool {
        !self.is_empty() && (self | Self::READ).contains(access)
    }

    /// A page without any permission keeps its frame, and is only hidden from user mode.
    fn entry_bits(self) -> u64 {
        let bit = |is_set: bool, bit| if is_set { bit } else { 0 };
        bit(!self.is_empty(), USER)
            | bit(self.contains(Self::WRITE), WRITABLE)
            | bit(!self.contains(Self::EXECUTE), NO_EXECUTE)
    }
}

/// The entry of one page. Processors set bits in it at any time.
#[derive(Clone, Copy)]
pub struct Entry(&'static AtomicU64);

impl Entry {
    pub fn frame(self) -> Option<u64> {
        let bits = self.0.load(Relaxed);
        (bits & PRESENT != 0).then_some(bits & FRAME)
    }

    pub fn map(self, frame: u64, protection: Protection) {
        self.0.store(frame | PRESENT | protection.entry_bits(), SeqCst);
    }

    /// Empties the entry, and says whether its page has been written.
    pub fn unmap(self) -> bool {
        self.0.swap(0, SeqCst) & DIRTY != 0
    }

    /// Gives this entry's page to `other`.
    pub fn move_to(self, other: Self) {
        other.0.store(self.0.swap(0, SeqCst), SeqCst);
    }

    pub fn protect(self, protection: Protection) {
        let change = |bits| bits & !(USER | WRITABLE | NO_EXECUTE) | protection.entry_bits();
        self.0.update(SeqCst, SeqCst, change);
    }

    /// Records a write that did not go through this entry.
    pub fn mark_dirty(self) {
        if self.0.load(Relaxed) & DIRTY == 0 {
            self.0.fetch_or(DIRTY, SeqCst);
        }
    }

    /// Whether the page has been written since the last call.
    pub fn take_dirty(self) -> bool {
        self.0.fetch_and(!DIRTY, SeqCst) & DIRTY != 0
    }
}

fn root() -> u64 {
    Cr3::read().0.start_address().as_u64()
}

/// The entry for `address` in the table that `parent` leads to.
fn slot(parent: u64, address: usize, level: u32) -> &'static AtomicU64 {
    let table = ram_at(parent & FRAME).cast::<AtomicU64>();
    // SAFETY: the callers pass the root, or a present entry above the last level. Either leads to a
    // table of 512 entries in RAM, and no table is ever freed.
    unsafe { &*table.add(address >> level & 511) }
}

/// The entry of the page at `address`. It adds the tables that are missing, if RAM allows.
pub fn entry(address: usize, frames: &mut Frames) -> Option<Entry> {
    let mut parent = root();
    for level in LEVELS {
        let slot = slot(parent, address, level);
        parent = slot.load(Relaxed);
        // A table that the runtime made is closed to user mode. Its own pages stay so.
        if parent & USER == 0 {
            let table = if parent == 0 { frames.allocate(&[])? } else { parent };
            parent = table | PRESENT | WRITABLE | USER;
            slot.store(parent, SeqCst);
        }
    }
    Some(Entry(slot(parent, address, PAGE_BYTES.ilog2())))
}

/// The address, entry and frame of each page in `range` that has a frame. It skips what has no
/// table, so a large reservation takes no time.
pub fn mapped(range: Range<usize>) -> impl Iterator<Item = (usize, Entry, u64)> {
    let (mut next, root) = (range.start, root());
    core::iter::from_fn(move || {
        'pages: while next < range.end {
            let (address, mut parent) = (next, root);
            for level in LEVELS {
                parent = slot(parent, address, level).load(Relaxed);
                if parent == 0 {
                    next = ((address >> level) + 1) << level;
                    continue 'pages;
                }
            }
            next += PAGE_BYTES;
            let entry = Entry(slot(parent, address, PAGE_BYTES.ilog2()));
            if let Some(frame) = entry.frame() {
                return Some((address, entry, frame));
            }
        }
        None
    })
}

/// Lets the program use the large page of the device that the runtime has mapped at `address`.
pub fn show_device_page(address: usize) {
    LEVELS
        .into_iter()
        .fold(root(), |parent, level| slot(parent, address, level).fetch_or(USER, SeqCst));
}
