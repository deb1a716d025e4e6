//! Pinning. An HCA keeps the pages of a region, whatever becomes of their addresses.

use std::fs;

use rustix::mm::{MremapFlags, mremap_fixed};
use univerbs_device::{Errno, Error, Mapping, Result};

const PAGE_BYTES: usize = 4096;

/// Zeros, which take memory only where they are touched.
pub fn blank(length: usize) -> Result<Mapping> {
    Mapping::zeroed(length).map_err(|_| Error::new(Errno::ENOMEM, ""))
}

/// A second mapping of the pages under a range. Only shared pages can have one.
pub fn pin(start: *mut u8, length: usize) -> Result<Mapping> {
    let fault = || Error::new(Errno::EFAULT, "");
    let offset = start.addr() % PAGE_BYTES;
    let (first, end) =
        (start.addr() - offset, (start.addr() + length).next_multiple_of(PAGE_BYTES));
    let (pinned, mut next) = (blank(end - first)?, first);
    // Each call of `mremap` can duplicate only a part of one mapping.
    for line in fs::read_to_string("/proc/self/maps").map_err(|_| fault())?.lines() {
        let mut bounds =
            line.split(['-', ' ']).map_while(|word| usize::from_str_radix(word, 16).ok());
        let (Some(low), Some(high)) = (bounds.next(), bounds.next()) else { continue };
        if next < end && (low..high).contains(&next) {
            let (from, to) = (start.with_addr(next), pinned.as_ptr().wrapping_add(next - first));
            let bytes = high.min(end) - next;
            // SAFETY: an old length of 0 leaves the source alone, and the target lies in `pinned`.
            unsafe { mremap_fixed(from.cast(), 0, bytes, MremapFlags::MAYMOVE, to.cast()) }
                .map_err(|_| fault())?;
            next += bytes;
        }
    }
    pinned.slice(offset, length).filter(|_| next == end).ok_or_else(fault)
}
