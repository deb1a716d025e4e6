//! What a guest has open, and what it may do with it.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use hermit_app_abi::files::{OWNER, Status};
use rustix::fs::{FileType, fstat};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

use super::Result;
use super::job::Marker;
use super::memory::Buffer;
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
    /// A listener, with its place among the `--listen` flags. That of a job has none.
    Listener(Option<usize>),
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
    /// In a made-up directory, the number of the next entry.
    pub next_entry: usize,
    /// Where a standard stream stood at the start. What lies before that is not the guest's.
    pub first_offset: u64,
    /// Opens a listener to the other guests of its job.
    pub marker: Option<Marker>,
}

impl Handle {
    /// A handle that can be neither read nor written.
    pub fn new(kind: Kind, fd: Option<OwnedFd>) -> Self {
        let (path, next_entry, first_offset, marker) = Default::default();
        let (may_read, may_write, may_change) = (false, false, false);
        Self { kind, fd, path, may_read, may_write, may_change, next_entry, first_offset, marker }
    }

    pub fn check_offset(&self, offset: Option<u64>) -> Result<()> {
        if offset.is_some_and(|offset| offset < self.first_offset) {
            Err(Errno::INVAL)
        } else {
            Ok(())
        }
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

    /// Stores the next entries of a directory, and returns their length.
    pub fn read_directory(&mut self, view: &View, output: &Buffer) -> Result<usize> {
        if !self.is_directory() {
            return Err(Errno::NOTDIR);
        } else if !self.may_read {
            return Err(Errno::BADF);
        } else if let Ok(fd) = self.fd() {
            return output.read_entries_from(fd);
        }
        let parent = self.path.parent().unwrap_or(&self.path);
        let dots = [(&*self.path, "."), (parent, "..")];
        let dots = dots.map(|(path, name)| (path, FileType::Directory, OsStr::new(name)));
        let children = view.children(&self.path);
        let children =
            children.map(|(path, node)| (path, node.kind(), path.file_name().unwrap_or_default()));

        let mut records = Vec::new();
        for (path, kind, name) in dots.into_iter().chain(children).skip(self.next_entry) {
            let record = directory_entry(view.inode(path), self.next_entry + 1, kind, name);
            if records.len() + record.len() > output.len() {
                return if records.is_empty() {
                    Err(Errno::INVAL)
                } else {
                    Ok(output.fill(&records))
                };
            }
            records.extend(record);
            self.next_entry += 1;
        }
        Ok(output.fill(&records))
    }
}

/// A `linux_dirent64`. `next` is the position of the entry that follows.
fn directory_entry(inode: u64, next: usize, kind: FileType, name: &OsStr) -> Vec<u8> {
    let length = (ENTRY_HEADER_BYTES + name.len() + 1).next_multiple_of(8);
    let mut record = [inode, next as u64].map(u64::to_le_bytes).concat();
    record.extend((length as u16).to_le_bytes());
    record.push((kind.as_raw_mode() >> 12) as u8);
    record.extend(name.as_encoded_bytes());
    record.resize(length, 0);
    record
}
