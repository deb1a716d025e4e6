//! Which addresses are in use, and what they show.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::mem::discriminant;
use core::ops::Range;

use hermit_app::kernel::reserved_addresses;

use super::page_table::Protection;
use crate::errno::Result;

/// The lowest address that can be mapped, as on Linux. Below it a null pointer always faults.
const START: usize = 0x1_0000;
/// The end of the addresses that can be mapped.
pub const END: usize = 0x7fff_ffff_f000;
/// Mappings whose address the program leaves open are placed here, from the top down.
const CHOSEN: Range<usize> = 0x1000_0000_0000..0x7f00_0000_0000;

/// A file that can be mapped.
pub trait Contents: Send + Sync {
    /// Fills `bytes`, or as much of them as the file has.
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result;
    /// Writes as much of `bytes` as lies within the file.
    fn write_back(&self, offset: u64, bytes: &[u8]) -> Result<()>;
    fn is_writable(&self) -> bool;
    fn path(&self) -> &str;
}

#[derive(Clone)]
pub enum Backing {
    Zeros,
    /// As `Zeros`, but `madvise` leaves its contents alone.
    SharedZeros,
    File {
        contents: Arc<dyn Contents>,
        /// Where the region starts in the file.
        offset: u64,
        /// Whether the program's changes go to the file.
        is_shared: bool,
    },
}

#[derive(Clone)]
pub struct Region {
    /// Whole pages.
    pub addresses: Range<usize>,
    pub protection: Protection,
    pub backing: Backing,
}

impl Region {
    /// The file that it shows, and the offset there of `address`.
    pub fn file_at(&self, address: usize) -> Option<(&dyn Contents, u64)> {
        let Backing::File { contents, offset, .. } = &self.backing else { return None };
        Some((&**contents, offset + (address - self.addresses.start) as u64))
    }

    pub fn is_shared_file(&self) -> bool {
        matches!(self.backing, Backing::File { is_shared: true, .. })
    }

    /// The same from `start` to `end`, where `start` is one of its addresses.
    pub fn part(&self, start: usize, end: usize) -> Self {
        let mut backing = self.backing.clone();
        if let Backing::File { offset, .. } = &mut backing {
            *offset += (start - self.addresses.start) as u64;
        }
        Self { addresses: start..end, protection: self.protection, backing }
    }

    /// Whether `next` starts where it ends, and the two can be one region.
    fn goes_on_in(&self, next: &Self) -> bool {
        let end = self.addresses.end;
        let same_contents = || match (self.file_at(end), next.file_at(end)) {
            (None, None) => discriminant(&self.backing) == discriminant(&next.backing),
            (Some((file, offset)), Some((next_file, next_offset))) => {
                core::ptr::addr_eq(file, next_file)
                    && offset == next_offset
                    && self.is_shared_file() == next.is_shared_file()
            }
            _ => false,
        };
        end == next.addresses.start && self.protection == next.protection && same_contents()
    }
}

/// By their first addresses. No two overlap, and no two neighbours could be one.
pub struct Regions(BTreeMap<usize, Region>);

impl Regions {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Whether the program may have a region at these addresses.
    pub fn can_hold(range: &Range<usize>) -> bool {
        let avoids = |other: &Range<usize>| range.end <= other.start || other.end <= range.start;
        START <= range.start && range.end <= END && reserved_addresses().iter().all(avoids)
    }

    pub fn at(&self, address: usize) -> Option<&Region> {
        let (_, region) = self.0.range(..=address).next_back()?;
        (address < region.addresses.end).then_some(region)
    }

    /// The parts of regions that lie in `range`.
    pub fn within(&self, range: Range<usize>) -> impl Iterator<Item = Region> {
        let first = self.at(range.start).map_or(range.start, |region| region.addresses.start);
        let parts = self.0.range(first..range.end).map(move |(&start, region)| {
            region.part(start.max(range.start), region.addresses.end.min(range.end))
        });
        parts.filter(|part| !part.addresses.is_empty())
    }

    pub fn is_free(&self, range: &Range<usize>) -> bool {
        Self::can_hold(range) && self.within(range.clone()).next().is_none()
    }

    /// Whether every page of `range` is in a region.
    pub fn covers(&self, range: &Range<usize>) -> bool {
        self.within(range.clone()).map(|part| part.addresses.len()).sum::<usize>() == range.len()
    }

    /// The start of `length` free bytes.
    pub fn find_free(&self, length: usize) -> Option<usize> {
        let mut end = CHOSEN.end;
        for (&start, region) in self.0.range(..CHOSEN.end).rev() {
            if end.saturating_sub(region.addresses.end) >= length {
                break;
            }
            end = start;
        }
        end.checked_sub(length).filter(|&start| start >= CHOSEN.start)
    }

    /// Adds a region at free addresses.
    pub fn insert(&mut self, mut region: Region) {
        let end = region.addresses.end;
        if let Some(next) = self.0.get(&end).filter(|next| region.goes_on_in(next)) {
            region.addresses.end = next.addresses.end;
            self.0.remove(&end);
        }
        match self.0.range_mut(..region.addresses.start).next_back() {
            Some((_, before)) if before.goes_on_in(&region) => {
                before.addresses.end = region.addresses.end;
            }
            _ => _ = self.0.insert(region.addresses.start, region),
        }
    }

    /// Takes out what lies in `range`.
    pub fn remove(&mut self, range: Range<usize>) -> Vec<Region> {
        self.split_at(range.start);
        self.split_at(range.end);
        self.0.extract_if(range, |_, _| true).map(|(_, region)| region).collect()
    }

    fn split_at(&mut self, address: usize) {
        if let Some((_, region)) = self.0.range_mut(..address).next_back()
            && address < region.addresses.end
        {
            let rest = region.part(address, region.addresses.end);
            region.addresses.end = address;
            self.0.insert(address, rest);
        }
    }
}

/// One line for each region, as in `/proc/self/maps`.
impl fmt::Display for Regions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for region in self.0.values() {
            let Range { start, end } = region.addresses;
            write!(f, "{start:08x}-{end:08x} ")?;
            for (permission, letter) in Protection::all().iter().zip(["r", "w", "x"]) {
                f.write_str(if region.protection.contains(permission) { letter } else { "-" })?;
            }
            let sharing = if region.is_shared_file() { 's' } else { 'p' };
            let (path, offset) =
                region.file_at(start).map_or(("", 0), |(file, offset)| (file.path(), offset));
            writeln!(f, "{sharing} {offset:08x} 00:00 0 {path}")?;
        }
        Ok(())
    }
}
