//! The process's mappings, from `/proc`. The program may unmap or move pinned pages without telling
//! anyone, so only the kernel knows where they are. Nothing here allocates.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{Mode, OFlags, fstat, makedev, open};
use rustix::io::{Errno, Result, read, retry_on_intr};
use rustix::mm::ProtFlags;

/// A file's device and inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FileId(u64, u64);

impl FileId {
    pub fn of(file: impl AsFd) -> Result<Self> {
        fstat(file).map(|status| Self(status.st_dev, status.st_ino))
    }
}

/// Adjacent pages, and their place in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub address: usize,
    pub length: usize,
    pub offset: u64,
    pub protection: ProtFlags,
}

impl Extent {
    pub fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.length
    }

    pub fn offsets(&self) -> Range<u64> {
        self.offset..self.offset + self.length as u64
    }

    /// The part of it that lies at `offsets`, which are among its own.
    pub fn at_offsets(&self, offsets: Range<u64>) -> Self {
        let address = self.address + (offsets.start - self.offset) as usize;
        let length = (offsets.end - offsets.start) as usize;
        Self { address, length, offset: offsets.start, ..*self }
    }

    /// The part of it that lies within `addresses`, if any does.
    pub fn within(&self, addresses: &Range<usize>) -> Option<Self> {
        let part = self.address.max(addresses.start)..self.addresses().end.min(addresses.end);
        let offset = self.offset + (part.start - self.address) as u64;
        (!part.is_empty()).then(|| Self {
            address: part.start,
            length: part.len(),
            offset,
            ..*self
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Mapping {
    pub extent: Extent,
    pub is_shared: bool,
    pub file: FileId,
}

/// The mappings in the order of their addresses. Those that have been read may be changed meanwhile.
pub(super) struct Mappings {
    file: OwnedFd,
    /// Its size also keeps a caller's variables out of the lowest page of the main stack. That page
    /// must stay as it is, or the stack could not grow.
    buffer: [u8; 8192],
    unread: Range<usize>,
}

impl Mappings {
    pub fn open() -> Result<Self> {
        // Those of `self` are empty once the main thread has ended.
        let file = open(c"/proc/thread-self/maps", OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { file, buffer: [0; _], unread: 0..0 })
    }

    fn read_line(&mut self) -> Result<Option<Mapping>> {
        // The fields before the path fit in this.
        let (mut start, mut length) = ([0; 128], 0);
        loop {
            let Some(index) = self.unread.next() else {
                self.unread = 0..retry_on_intr(|| read(&self.file, &mut self.buffer))?;
                if self.unread.is_empty() {
                    return Ok(None);
                }
                continue;
            };
            match self.buffer[index] {
                b'\n' => return parse(&start[..length]).map(Some).ok_or(Errno::PROTO),
                byte if length < start.len() => (start[length], length) = (byte, length + 1),
                _ => {}
            }
        }
    }
}

impl Iterator for Mappings {
    type Item = Result<Mapping>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_line().transpose()
    }
}

/// Reads `START-END PERMISSIONS OFFSET MAJOR:MINOR INODE`, and ignores what follows.
fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ').map(str::from_utf8);
    let mut field = || fields.next()?.ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let ((start, end), permissions) = (field()?.split_once('-')?, field()?);
    let (offset, (major, minor)) = (hex(field()?)?, field()?.split_once(':')?);
    let file = FileId(makedev(hex(major)? as u32, hex(minor)? as u32), field()?.parse().ok()?);

    let mut protection = ProtFlags::empty();
    protection.set(ProtFlags::READ, permissions.contains('r'));
    protection.set(ProtFlags::WRITE, permissions.contains('w'));
    protection.set(ProtFlags::EXEC, permissions.contains('x'));
    let (address, end) = (hex(start)? as usize, hex(end)? as usize);
    let extent = Extent { address, length: end - address, offset, protection };
    Some(Mapping { extent, is_shared: permissions.contains('s'), file })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_is_read_whatever_its_path() {
        let line = b"7f00a000-7f00c000 rw-s 00003000 00:1a 77     /memfd:a b-\xff: (deleted)";
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let extent = Extent { address: 0x7f00_a000, length: 0x2000, offset: 0x3000, protection };
        let file = FileId(makedev(0, 0x1a), 77);
        assert_eq!(parse(line), Some(Mapping { extent, is_shared: true, file }));
        assert_eq!(parse(b"1000-2000 ---p 00000000 00:00 0 ").map(|m| m.is_shared), Some(false));
    }
}
