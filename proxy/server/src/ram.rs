//! A guest's RAM, and checking the page runs that the guest names in it.

use std::os::fd::{AsFd, OwnedFd};

use kernel_verbs_abi::PAGE_BYTES;
use kernel_verbs_abi::command::PageRun;
use rustix::fs::{SealFlags, fcntl_get_seals, fstat, fstatfs};
use univerbs_device::{Errno, Error, Mapping, Result};

use crate::protocol::Segment;

/// With this much for each of the most guests, the proxy's address space is half full.
const MAX_BYTES: u64 = 256 << 30;
const MAX_SEGMENTS: usize = 16;

pub(crate) struct Ram {
    file: OwnedFd,
    segments: Vec<Segment>,
    whole: Mapping,
}

/// A checked range of guest memory.
pub(crate) struct Range {
    /// Offsets and lengths in the RAM file.
    extents: Vec<(u64, usize)>,
    offset: usize,
    length: usize,
}

impl Range {
    /// How many mappings of its own it needs.
    pub fn mappings(&self) -> u64 {
        if self.extents.len() > 1 { self.extents.len() as u64 } else { 0 }
    }

    pub fn page_bytes(&self) -> u64 {
        ((self.offset + self.length) as u64).next_multiple_of(PAGE_BYTES)
    }
}

impl Ram {
    pub fn new(file: OwnedFd, segments: Vec<Segment>) -> std::result::Result<Self, String> {
        // A file that shrinks, or that runs out of huge pages, would end the proxy with SIGBUS.
        let sealed = fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || !fstatfs(&file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC) {
            return Err("the guest's RAM must be a memfd that is sealed against shrinking".into());
        }
        let size = fstat(&file).map_err(|error| error.to_string())?.st_size as u64;
        if size > MAX_BYTES || segments.len() > MAX_SEGMENTS {
            return Err(format!(
                "the guest's RAM is over {MAX_BYTES} bytes or {MAX_SEGMENTS} segments"
            ));
        }
        for segment @ Segment { address, offset, length } in &segments {
            let inside = offset.checked_add(*length).is_some_and(|end| end <= size);
            if !inside
                || address.checked_add(*length).is_none()
                || (address | offset | length) % PAGE_BYTES != 0
            {
                return Err(format!(
                    "{segment:?} is not whole pages within the RAM's {size} bytes"
                ));
            }
        }
        let whole = Mapping::of_extents(file.as_fd(), &[(0, size as usize)])
            .map_err(|error| format!("cannot map the guest's RAM of {size} bytes: {error}"))?;
        Ok(Self { file, segments, whole })
    }

    pub fn len(&self) -> u64 {
        self.whole.len() as u64
    }

    fn file_offset(&self, address: u64, length: u64) -> Result<u64> {
        let within = |segment: &Segment| {
            let start = address.checked_sub(segment.address)?;
            (start.checked_add(length)? <= segment.length).then(|| segment.offset + start)
        };
        self.segments.iter().find_map(within).ok_or_else(|| {
            let hint = format!(
                "{length} bytes at physical address {address:#x} are not in the guest's RAM"
            );
            Error::new(Errno::EFAULT, hint)
        })
    }

    pub fn read_word(&self, address: u64) -> Result<u64> {
        let mut word = [0; 8];
        // The offset lies in a segment, and so in the file.
        let _ = self.whole.read(self.file_offset(address, 8)? as usize, &mut word);
        Ok(u64::from_le_bytes(word))
    }

    /// Checks that `runs` are exactly the pages under `length` bytes that start `offset` bytes into
    /// the first of them.
    pub fn check(&self, runs: &[PageRun], offset: u64, length: u64) -> Result<Range> {
        let mut extents = Vec::<(u64, usize)>::new();
        let mut pages = 0;
        for run in runs {
            if run.pages == 0 || run.address % PAGE_BYTES != 0 {
                return Err(Error::invalid(format!("{run:x?} is empty or not aligned to a page")));
            }
            let bytes = run.pages.saturating_mul(PAGE_BYTES);
            let start = self.file_offset(run.address, bytes)?;
            match extents.last_mut() {
                Some((last, length)) if *last + *length as u64 == start => {
                    *length += bytes as usize
                }
                _ => extents.push((start, bytes as usize)),
            }
            pages += run.pages;
        }
        if offset >= PAGE_BYTES
            || length == 0
            || offset.saturating_add(length).div_ceil(PAGE_BYTES) != pages
        {
            let hint =
                format!("{pages} pages do not hold exactly {length} bytes at offset {offset}");
            return Err(Error::invalid(if length == 0 {
                "the length is zero".into()
            } else {
                hint
            }));
        }
        // A page may be listed many times, and must not buy address space that way.
        if pages * PAGE_BYTES > self.len() {
            return Err(Error::invalid(format!("{length} bytes are more than the guest's RAM")));
        }
        Ok(Range { extents, offset: offset as usize, length: length as usize })
    }

    pub fn map(&self, range: &Range) -> Result<Mapping> {
        let mapping = match range.extents[..] {
            [(start, _)] => self.whole.slice(start as usize + range.offset, range.length),
            _ => Mapping::of_extents(self.file.as_fd(), &range.extents)
                .map_err(|error| {
                    Error::new(Errno::ENOMEM, format!("cannot map the pages: {error}"))
                })?
                .slice(range.offset, range.length),
        };
        mapping.ok_or_else(|| Error::new(Errno::EFAULT, "the range is not in the guest's RAM"))
    }
}
