//! Keeping the regions, the page tables and the frames in step.

use alloc::vec::Vec;
use core::ops::Range;

use hermit_app::kernel::flush_translations;

use super::frames::{self, Frames};
use super::page_table::{self, PAGE_BYTES, Protection};
use super::pins::Pins;
use super::regions::{Backing, Region, Regions};
use crate::errno::{Errno, Result, ensure};

/// A page fault fills the aligned block of this size around it, since each fault is dear, and for a
/// file takes a trip to the host.
const BLOCK_BYTES: usize = 64 << 10;

/// Why the program cannot use an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Unmapped,
    Protected,
    /// The page lies behind the end of its file, or the file cannot be read.
    NotInFile,
    OutOfMemory,
}

impl From<Fault> for Errno {
    fn from(fault: Fault) -> Self {
        if fault == Fault::OutOfMemory { Self::ENOMEM } else { Self::EFAULT }
    }
}

pub struct Space {
    regions: Regions,
    frames: Frames,
    pins: Pins,
    /// Holds a block of a file on its way into frames.
    block: Vec<u8>,
}

impl Space {
    pub const fn new() -> Self {
        Self {
            regions: Regions::new(),
            frames: Frames::new(),
            pins: Pins::new(),
            block: Vec::new(),
        }
    }

    pub fn regions(&self) -> &Regions {
        &self.regions
    }

    pub fn free_bytes(&self) -> u64 {
        self.frames.free_bytes()
    }

    /// Where the byte at `address` lies, if the program may use it so. Its page has a frame
    /// afterwards.
    pub fn physical_address(
        &mut self,
        address: usize,
        access: Protection,
    ) -> core::result::Result<u64, Fault> {
        let region = self.regions.at(address).ok_or(Fault::Unmapped)?;
        if !region.protection.allows(access) {
            return Err(Fault::Protected);
        }
        let entry = page_table::entry(address, &mut self.frames).ok_or(Fault::OutOfMemory)?;
        let mut failure = Fault::NotInFile;
        if entry.frame().is_none() {
            let block = address / BLOCK_BYTES * BLOCK_BYTES;
            let Range { start, end } = region.addresses;
            let part = region.part(block.max(start), (block + BLOCK_BYTES).min(end));
            // What counts is whether this page got a frame, not whether all the others did.
            failure = self.fill(&part).err().unwrap_or(failure);
        }
        let frame = entry.frame().ok_or(failure)?;
        if access.contains(Protection::WRITE) {
            entry.mark_dirty();
        }
        Ok(frame + (address % PAGE_BYTES) as u64)
    }

    /// Gives a frame to each page of `part` that has none, up to the end of its file.
    fn fill(&mut self, part: &Region) -> core::result::Result<(), Fault> {
        let mut contents = None;
        if let Some((file, offset)) = part.file_at(part.addresses.start) {
            self.block.resize(BLOCK_BYTES, 0);
            let block = &mut self.block[..part.addresses.len()];
            let length = file.read_at(offset, block).map_err(|_| Fault::NotInFile)?;
            contents = Some(block[..length].chunks(PAGE_BYTES));
        }
        for address in part.addresses.clone().step_by(PAGE_BYTES) {
            let page = contents.as_mut().map_or(Some(&[][..]), Iterator::next);
            let page = page.ok_or(Fault::NotInFile)?;
            let entry = page_table::entry(address, &mut self.frames).ok_or(Fault::OutOfMemory)?;
            if entry.frame().is_none() {
                entry.map(self.frames.allocate(page).ok_or(Fault::OutOfMemory)?, part.protection);
            }
        }
        Ok(())
    }

    /// Gives a frame to every page of `range`.
    pub fn populate(&mut self, range: Range<usize>, access: Protection) -> Result<()> {
        for address in range.step_by(PAGE_BYTES) {
            self.physical_address(address, access)?;
        }
        Ok(())
    }

    /// Adds a region, in place of whatever was at its addresses.
    pub fn map(&mut self, region: Region) -> Result<()> {
        ensure(Regions::can_hold(&region.addresses), Errno::ENOMEM)?;
        self.unmap(region.addresses.clone());
        self.regions.insert(region);
        Ok(())
    }

    pub fn unmap(&mut self, range: Range<usize>) {
        for region in self.regions.remove(range) {
            self.release(&region);
        }
    }

    /// Takes away the frames of `range`, so that it shows zeros or its file again.
    pub fn discard(&mut self, range: Range<usize>) {
        for part in self.regions.within(range).collect::<Vec<_>>() {
            if !matches!(part.backing, Backing::SharedZeros) {
                self.release(&part);
            }
        }
    }

    fn release(&mut self, part: &Region) {
        let pages = page_table::mapped(part.addresses.clone());
        let pages: Vec<_> =
            pages.map(|(address, entry, frame)| (address, frame, entry.unmap())).collect();
        if pages.is_empty() {
            return;
        }
        flush_translations();
        for (address, frame, is_dirty) in pages {
            if is_dirty {
                // As on Linux, only `msync` reports such a failure.
                let _ = write_back(part, address, frame);
            }
            if self.pins.holds(frame) {
                self.pins.keep(frame);
            } else {
                self.frames.free(frame);
            }
        }
    }

    /// Writes the changed pages of shared files in `range` to those files.
    pub fn sync(&mut self, range: Range<usize>) -> Result<()> {
        for part in self.regions.within(range).filter(Region::is_shared_file) {
            let pages = page_table::mapped(part.addresses.clone());
            let dirty: Vec<_> = pages.filter(|(_, entry, _)| entry.take_dirty()).collect();
            // A processor sets the bit again only if it has forgotten the entry.
            flush_translations();
            let mut outcome = Ok(());
            for (address, entry, frame) in dirty {
                outcome = outcome.and_then(|()| write_back(&part, address, frame));
                // The device's writes set no bit.
                if outcome.is_err() || self.pins.holds(frame) {
                    entry.mark_dirty();
                }
            }
            outcome?;
        }
        Ok(())
    }

    pub fn protect(&mut self, range: Range<usize>, protection: Protection) -> Result<()> {
        ensure(self.regions.covers(&range), Errno::ENOMEM)?;
        let is_allowed = |part: Region| match part.file_at(part.addresses.start) {
            Some((file, _)) if part.is_shared_file() => file.is_writable(),
            _ => true,
        };
        let writes = protection.contains(Protection::WRITE);
        ensure(!writes || self.regions.within(range.clone()).all(is_allowed), Errno::EACCES)?;

        let mut is_stale = false;
        for region in self.regions.remove(range) {
            for (_, entry, _) in page_table::mapped(region.addresses.clone()) {
                entry.protect(protection);
                // A translation that allows too little only causes a fault, which renews it.
                is_stale |= !protection.contains(region.protection);
            }
            self.regions.insert(Region { protection, ..region });
        }
        if is_stale {
            flush_translations();
        }
        Ok(())
    }

    /// Moves `from`, which is part of a region, to the addresses `to`, which are at least as many.
    /// Its frames go with it.
    pub fn relocate(&mut self, from: Region, to: Range<usize>) -> Result<()> {
        ensure(Regions::can_hold(&to), Errno::ENOMEM)?;
        self.unmap(to.clone());
        // All tables come first, so that a failure changes nothing.
        let moves = page_table::mapped(from.addresses.clone()).map(|(address, entry, _)| {
            let address = address - from.addresses.start + to.start;
            Some((entry, page_table::entry(address, &mut self.frames)?))
        });
        let moves: Vec<_> = moves.collect::<Option<_>>().ok_or(Errno::ENOMEM)?;
        moves.into_iter().for_each(|(old, new)| old.move_to(new));
        flush_translations();
        self.regions.remove(from.addresses.clone());
        self.regions.insert(Region { addresses: to, ..from });
        Ok(())
    }

    /// Gives every page of `range` a frame, which serves nothing else until [`unpin`](Self::unpin).
    pub fn pin(&mut self, range: Range<usize>, access: Protection) -> Result {
        self.populate(range.clone(), access)?;
        Ok(self.pins.add(page_table::mapped(range).map(|(_, _, frame)| frame)))
    }

    pub fn unpin(&mut self, handle: usize) -> Result<()> {
        self.pins.remove(handle, |frame| self.frames.free(frame)).ok_or(Errno::EINVAL)
    }
}

/// Writes a page to its file, if `region` is shared with one.
fn write_back(region: &Region, address: usize, frame: u64) -> Result<()> {
    match region.file_at(address) {
        Some((file, offset)) if region.is_shared_file() => {
            file.write_back(offset, &frames::contents(frame))
        }
        _ => Ok(()),
    }
}
