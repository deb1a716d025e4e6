//! What a guest has open, and what it may do with it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use hermit_app_abi::files::{OWNER, Status};
use rustix::fs::{FileType, fstat};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

use super::Result;
use super::view::View;

/// The user and the group of every file that is not the launcher's own.
const NOBODY: u32 = 65534;
/// `linux_dirent64` has an inode, a position, a length and a type before its name.
const ENTRY_HEADER_BYTES: usize = 19;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Something that was found by its path.
    File(FileType),
    /// One of the launcher's standard streams. Other processes share it, so its flags must stay as
    /// they are, and it blocks.
    Standard,
    /// A granted listener, by its place among the `--listen` flags.
    Listener(usize),
    Connection,
}

pub struct Handle {
    pub kind: Kind,
    /// A made-up directory or link has none.
    pub fd: Option<OwnedFd>,
    /// Where the guest found it.
    pub path: PathBuf,
    pub may_read: bool,
    pub may_write: bool,
    /// Whether it lies in a `--dir-rw`. Linux lets a file's owner change its mode and times through
    /// any descriptor, so `may_write` does not settle that.
    pub may_change: bool,
    pub listing: Listing,
}

/// A directory's entries, as they were when the guest began to read them.
#[derive(Default)]
pub struct Listing {
    /// Each is a `linux_dirent64`.
    entries: Option<Vec<Vec<u8>>>,
    next: usize,
}

impl Handle {
    /// A handle that can be neither read nor written.
    pub fn new(kind: Kind, fd: Option<OwnedFd>) -> Self {
        let (path, listing) = Default::default();
        Self { kind, fd, path, may_read: false, may_write: false, may_change: false, listing }
    }

    pub fn is_directory(&self) -> bool {
        self.kind == Kind::File(FileType::Directory)
    }

    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        self.fd.as_ref().map(AsFd::as_fd).ok_or(Errno::INVAL)
    }

    /// A path that leads to this very file, whatever has been renamed since it was opened.
    pub fn own_link(&self) -> Result<String> {
        Ok(format!("/proc/self/fd/{}", self.fd()?.as_raw_fd()))
    }

    pub fn status(&self, view: &View) -> Result<Status> {
        let Some(fd) = &self.fd else {
            let (kind, links, permissions) = match self.is_directory() {
                true => (FileType::Directory, 2, 0o555),
                false => (FileType::Symlink, 1, 0o777),
            };
            let (inode, mode) = (view.inode(&self.path), kind.as_raw_mode() | permissions);
            return Ok(Status { inode, links, mode, block_size: 4096, ..Status::default() });
        };
        let host = fstat(fd)?;
        let owner = |is_ours| if is_ours { OWNER } else { NOBODY };
        Ok(Status {
            device: host.st_dev,
            inode: host.st_ino,
            links: host.st_nlink,
            mode: host.st_mode,
            user: owner(host.st_uid == geteuid().as_raw()),
            group: owner(host.st_gid == getegid().as_raw()),
            special_device: host.st_rdev,
            size: host.st_size as u64,
            block_size: host.st_blksize as u64,
            blocks: host.st_blocks as u64,
            times: [
                [host.st_atime, host.st_atime_nsec as i64],
                [host.st_mtime, host.st_mtime_nsec as i64],
                [host.st_ctime, host.st_ctime_nsec as i64],
            ],
            ..Status::default()
        })
    }

    /// The next entries of a directory that fit into `room` bytes.
    pub fn read_directory(&mut self, view: &View, room: usize) -> Result<Vec<u8>> {
        if !self.is_directory() {
            return Err(Errno::NOTDIR);
        } else if !self.may_read {
            return Err(Errno::BADF);
        }
        if self.listing.entries.is_none() {
            self.listing.entries = Some(self.list(view)?);
        }
        let mut records = Vec::new();
        for entry in self.listing.entries.iter().flatten().skip(self.listing.next) {
            if records.len() + entry.len() > room {
                return if records.is_empty() { Err(Errno::INVAL) } else { Ok(records) };
            }
            records.extend(entry);
            self.listing.next += 1;
        }
        Ok(records)
    }

    /// Goes to the entry with this number. Going to the first also shows what has changed.
    pub fn seek_directory(&mut self, position: usize) {
        self.listing.next = position;
        self.listing.entries.take_if(|_| position == 0);
    }

    pub fn directory_position(&self) -> usize {
        self.listing.next
    }

    fn list(&self, view: &View) -> Result<Vec<Vec<u8>>> {
        let mut entries = Vec::new();
        let mut add = |inode: u64, kind: FileType, name: &[u8]| {
            let length = (ENTRY_HEADER_BYTES + name.len() + 1).next_multiple_of(8);
            let mut record = [inode, entries.len() as u64 + 1].map(u64::to_le_bytes).concat();
            record.extend((length as u16).to_le_bytes());
            record.push(if kind == FileType::Unknown {
                0
            } else {
                (kind.as_raw_mode() >> 12) as u8
            });
            record.extend(name);
            record.resize(length, 0);
            entries.push(record);
        };
        if let Some(fd) = &self.fd {
            for entry in rustix::fs::Dir::read_from(fd)? {
                let entry = entry?;
                add(entry.ino(), entry.file_type(), entry.file_name().to_bytes());
            }
        } else {
            add(view.inode(&self.path), FileType::Directory, b".");
            add(view.inode(self.path.parent().unwrap_or(&self.path)), FileType::Directory, b"..");
            for (path, node) in view.children(&self.path) {
                let name = path.file_name().unwrap_or_default();
                add(view.inode(path), node.kind(), name.as_encoded_bytes());
            }
        }
        Ok(entries)
    }
}
