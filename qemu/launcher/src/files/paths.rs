//! The calls that take a path. Each works on one name in a directory that the view has opened, and
//! lets Linux follow no link.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use cap_std::fs::Dir;
use rustix::fs::{
    self, Access, AtFlags, CWD, FileType, Mode, OFlags, PROC_SUPER_MAGIC, RenameFlags,
};
use rustix::io::Errno;

use super::handle::{Handle, Kind};
use super::view::{Entry, Grant, Node, View};
use super::{Result, errno};
use crate::memfd;

/// The flags of `open` that are passed on to Linux.
const PASSED_FLAGS: OFlags =
    OFlags::RWMODE.union(OFlags::APPEND).union(OFlags::TRUNC).union(OFlags::SYNC);

/// A path that the guest has named, and the directory from which it starts if it is relative.
#[derive(Clone, Copy)]
pub struct Named<'a> {
    pub view: &'a View,
    pub start: &'a Path,
    pub path: &'a [u8],
}

/// A name that the guest may create, remove or rename.
struct Changeable<'a> {
    path: PathBuf,
    parent: Dir,
    name: OsString,
    grant: &'a Grant,
}

/// A guest cannot make a file set-user-ID or set-group-ID.
pub fn permissions(mode: u64) -> Mode {
    Mode::from_bits_truncate(mode as u32 & 0o1777)
}

fn file_with(text: &str) -> io::Result<File> {
    let mut file = memfd::create("made-up")?;
    file.write_all(text.as_bytes())?;
    fs::fchmod(&file, Mode::from_bits_truncate(0o444))?;
    Ok(file)
}

/// A handle of what is at `entry`, which gives no access to its contents.
fn find(path: PathBuf, entry: &Entry<'_>) -> Result<Handle> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let copy = |file: &File| file.try_clone().map(OwnedFd::from).map_err(errno);
    let node = match entry {
        Entry::Missing => return Err(Errno::NOENT),
        Entry::MadeUp(node) => node,
        Entry::Host { parent, name, grant } => {
            let fd = fs::openat(parent, name, flags, Mode::empty())?;
            let kind = Kind::File(FileType::from_raw_mode(fs::fstat(&fd)?.st_mode));
            return Ok(Handle {
                path,
                may_change: grant.is_writable,
                ..Handle::new(kind, Some(fd))
            });
        }
    };
    let fd = match node {
        Node::Grant(_) | Node::Directory { .. } | Node::Link(_) => None,
        Node::File(file) => Some(copy(file)?),
        Node::Device(device) => Some(fs::open(*device, flags, Mode::empty())?),
        Node::Text(text, file) => Some(match file.get() {
            Some(file) => copy(file)?,
            None => {
                file_with(text).map_err(errno).and_then(|new| copy(file.get_or_init(|| new)))?
            }
        }),
    };
    Ok(Handle { path, ..Handle::new(Kind::File(node.kind()), fd) })
}

/// Fails unless the guest may open `handle` for its contents.
fn check_contents(handle: &Handle, entry: &Entry<'_>, writes: bool) -> Result<()> {
    let Kind::File(kind) = handle.kind else { return Err(Errno::BADF) };
    match (kind, entry) {
        (_, Entry::MadeUp(Node::Device(_))) => Ok(()),
        (FileType::Symlink, _) => Err(Errno::LOOP),
        (FileType::Directory, _) if writes => Err(Errno::ISDIR),
        _ if writes && !handle.may_change => Err(Errno::ROFS),
        (_, Entry::MadeUp(_)) => Ok(()),
        // The host's /proc would give away the launcher's own memory.
        (FileType::Directory | FileType::RegularFile, _)
            if fs::fstatfs(handle.fd()?)?.f_type != PROC_SUPER_MAGIC =>
        {
            Ok(())
        }
        // A device, a FIFO or a socket leads to something that was not granted.
        _ => Err(Errno::ACCESS),
    }
}

/// `access`, for a file that has been found.
pub fn check_access(handle: &Handle, access: Access) -> Result<()> {
    let is_device = handle.kind == Kind::File(FileType::CharacterDevice);
    if access.contains(Access::WRITE_OK) && !handle.may_change && !is_device {
        return Err(Errno::ROFS);
    }
    handle.own_link().map_or(Ok(()), |link| fs::access(link, access))
}

impl<'a> Named<'a> {
    fn resolve(self, follow: bool) -> Result<(PathBuf, Entry<'a>)> {
        let path = self.view.resolve(self.start, self.path, follow)?;
        let entry = self.view.entry(&path)?;
        Ok((path, entry))
    }

    pub fn find(self, follow: bool) -> Result<Handle> {
        self.resolve(follow).and_then(|(path, entry)| find(path, &entry))
    }

    pub fn read_link(self) -> Result<Vec<u8>> {
        self.resolve(false)?.1.link_target()
    }

    pub fn open(self, flags: OFlags, mode: Mode) -> Result<Handle> {
        if flags.contains(OFlags::TMPFILE) {
            return Err(Errno::OPNOTSUPP);
        }
        let only_finds = flags.contains(OFlags::PATH);
        let creates = flags.contains(OFlags::CREATE) && !only_finds;
        let is_exclusive = creates && flags.contains(OFlags::EXCL);
        if creates && flags.contains(OFlags::DIRECTORY) {
            return Err(Errno::INVAL);
        }
        let (path, entry) = self.resolve(!flags.contains(OFlags::NOFOLLOW) && !is_exclusive)?;
        let access = flags & OFlags::RWMODE;
        let may_read = access == OFlags::RDONLY || access == OFlags::RDWR;
        let may_write = access == OFlags::WRONLY || access == OFlags::RDWR;
        let passed = flags & PASSED_FLAGS | OFlags::CLOEXEC;

        if creates && self.path.ends_with(b"/") {
            return Err(Errno::ISDIR);
        }
        if let (true, Entry::Host { parent, name, grant }) = (creates, &entry)
            && grant.is_writable
        {
            match fs::openat(parent, name, passed | OFlags::CREATE | OFlags::EXCL, mode) {
                Err(Errno::EXIST) => {}
                created => {
                    let new = Handle::new(Kind::File(FileType::RegularFile), Some(created?));
                    return Ok(Handle { path, may_read, may_write, may_change: true, ..new });
                }
            }
        }

        let mut handle = match find(path, &entry) {
            Err(Errno::NOENT) if creates => return Err(Errno::ROFS),
            Ok(_) if is_exclusive => return Err(Errno::EXIST),
            found => found?,
        };
        if flags.contains(OFlags::DIRECTORY) && !handle.is_directory() {
            return Err(Errno::NOTDIR);
        } else if only_finds {
            return Ok(handle);
        }
        let writes = access != OFlags::RDONLY || flags.contains(OFlags::TRUNC);
        check_contents(&handle, &entry, writes || creates && handle.is_directory())?;
        if let Ok(link) = handle.own_link() {
            handle.fd = Some(fs::open(link, passed, Mode::empty())?);
        }
        Ok(Handle { may_read, may_write, ..handle })
    }

    /// The path without the slashes at its end, so that a link before them is not followed.
    fn trimmed(self) -> Self {
        let end = self.path.iter().rposition(|&byte| byte != b'/').map_or(1, |last| last + 1);
        Self { path: &self.path[..end.min(self.path.len())], ..self }
    }

    fn last_name(self) -> &'a [u8] {
        self.trimmed().path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }

    fn changeable(self) -> Result<Changeable<'a>> {
        match self.trimmed().resolve(false)? {
            (path, Entry::Host { parent, mut name, grant }) if grant.is_writable => {
                // The calls that change a name follow no link, not even before a slash.
                if self.path.ends_with(b"/") {
                    name.push("/");
                }
                Ok(Changeable { path, parent, name, grant })
            }
            _ => Err(Errno::ROFS),
        }
    }

    /// For a name that is to be created. Linux reports one that exists before a read-only place.
    fn new_name(self) -> Result<Changeable<'a>> {
        match self.trimmed().resolve(false)?.1.kind()? {
            Some(_) => Err(Errno::EXIST),
            None => self.changeable(),
        }
    }

    /// For a name that is to go away.
    fn old_name(self) -> Result<Changeable<'a>> {
        let old = self.changeable()?;
        let is_dots = matches!(self.last_name(), b"." | b"..");
        if is_dots || self.view.holds_grant(&old.path) { Err(Errno::BUSY) } else { Ok(old) }
    }

    pub fn make_directory(self, mode: Mode) -> Result<()> {
        self.new_name().and_then(|new| fs::mkdirat(new.parent, new.name, mode))
    }

    pub fn remove(self, flags: AtFlags) -> Result<()> {
        match (self.last_name(), flags) {
            (_, flags) if !AtFlags::REMOVEDIR.contains(flags) => Err(Errno::INVAL),
            (b".", AtFlags::REMOVEDIR) => Err(Errno::INVAL),
            (b"..", AtFlags::REMOVEDIR) => Err(Errno::NOTEMPTY),
            (b"." | b"..", _) => Err(Errno::ISDIR),
            _ => self.old_name().and_then(|old| fs::unlinkat(old.parent, old.name, flags)),
        }
    }

    /// Returns both paths, without links.
    pub fn rename(self, to: Self, flags: RenameFlags) -> Result<[PathBuf; 2]> {
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let (from, to) = (self.old_name()?, to.old_name()?);
        if !std::ptr::eq(from.grant, to.grant) {
            return Err(Errno::XDEV);
        }
        fs::renameat_with(from.parent, from.name, to.parent, to.name, flags)?;
        Ok([from.path, to.path])
    }

    /// Both names must lie in one grant, or a read-only file could gain a writable name.
    pub fn link(self, to: Self, follow: bool) -> Result<()> {
        let (path, from) = self.resolve(follow)?;
        let (file, to) = (find(path, &from)?, to.new_name()?);
        match from {
            Entry::Host { grant, .. } if std::ptr::eq(grant, to.grant) => {
                fs::linkat(CWD, file.own_link()?, to.parent, to.name, AtFlags::SYMLINK_FOLLOW)
            }
            _ => Err(Errno::XDEV),
        }
    }

    pub fn make_link(self, target: &[u8]) -> Result<()> {
        self.new_name().and_then(|new| fs::symlinkat(target, new.parent, new.name))
    }
}
