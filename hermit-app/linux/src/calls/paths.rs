//! The calls that name a file. The file server resolves the path, and decides what is allowed.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use hermit_app::kernel::Call;
use hermit_app_abi::files::{
    MAX_PATH_BYTES, Operation, Status, TIME_NOW, TIME_UNCHANGED, WORKING_DIRECTORY,
};
use linux_raw_sys::general as linux;

use crate::errno::{Errno, Result, ensure};
use crate::files::{self, HostFile, TABLE};
use crate::time::Pair;
use crate::user;

const HERE: usize = linux::AT_FDCWD as usize;
const EMPTY_PATH: usize = linux::AT_EMPTY_PATH as usize;
const NO_FOLLOW: usize = linux::AT_SYMLINK_NOFOLLOW as usize;
const STATFS_BYTES: usize = size_of::<linux::statfs>();

/// The permissions that new files do not get. The launcher's own mask applies too.
static UMASK: AtomicU32 = AtomicU32::new(0o022);

pub fn dispatch(number: u32, [a, b, c, d, e, _]: [usize; 6]) -> Option<Result> {
    use Operation::*;

    let at = Place::at;
    let creating = (linux::O_CREAT | linux::O_WRONLY | linux::O_TRUNC) as usize;
    Some(match number {
        linux::__NR_open => open(at(HERE, a), b, c),
        linux::__NR_creat => open(at(HERE, a), creating, b),
        linux::__NR_openat => open(at(a, b), c, d),
        linux::__NR_stat => output(at(HERE, a), Status, 0, b),
        linux::__NR_lstat => output(at(HERE, a), Status, NO_FOLLOW, b),
        linux::__NR_fstat => fstat(a, b),
        linux::__NR_newfstatat => fstatat(a, b, c, d),
        linux::__NR_statfs => output(at(HERE, a), FileSystemStatus, 0, b),
        linux::__NR_fstatfs => output(Place::of(a), FileSystemStatus, EMPTY_PATH, b),
        linux::__NR_access => run(at(HERE, a), Access, [0, b]),
        linux::__NR_faccessat => run(at(a, b), Access, [0, c]),
        linux::__NR_faccessat2 => run(at(a, b), Access, [d, c]),
        linux::__NR_readlink => read_link(at(HERE, a), b, c as i32),
        linux::__NR_readlinkat => read_link(at(a, b), c, d as i32),
        linux::__NR_getcwd => getcwd(a, b),
        linux::__NR_chdir => run(at(HERE, a), ChangeDirectory, [0]),
        linux::__NR_fchdir => run(Place::of(a), ChangeDirectory, [EMPTY_PATH]),
        linux::__NR_umask => Ok(UMASK.swap(a as u32 & 0o777, Relaxed) as usize),
        linux::__NR_mkdir => run(at(HERE, a), MakeDirectory, [masked(b)]),
        linux::__NR_mkdirat => run(at(a, b), MakeDirectory, [masked(c)]),
        linux::__NR_rmdir => run(at(HERE, a), Remove, [linux::AT_REMOVEDIR as usize]),
        linux::__NR_unlink => run(at(HERE, a), Remove, [0]),
        linux::__NR_unlinkat => run(at(a, b), Remove, [c]),
        linux::__NR_rename => run_on_two(at(HERE, a), at(HERE, b), Rename, 0),
        linux::__NR_renameat => run_on_two(at(a, b), at(c, d), Rename, 0),
        linux::__NR_renameat2 => run_on_two(at(a, b), at(c, d), Rename, e),
        linux::__NR_link => run_on_two(at(HERE, a), at(HERE, b), Link, 0),
        linux::__NR_linkat => run_on_two(at(a, b), at(c, d), Link, e),
        linux::__NR_symlink => symlink(a, at(HERE, b)),
        linux::__NR_symlinkat => symlink(a, at(b, c)),
        linux::__NR_chmod => run(at(HERE, a), SetMode, [0, b]),
        linux::__NR_fchmod => run(Place::of(a), SetMode, [EMPTY_PATH, b]),
        linux::__NR_fchmodat => run(at(a, b), SetMode, [0, c]),
        linux::__NR_utimensat if b == 0 => set_times(Place::of(a), c, EMPTY_PATH),
        linux::__NR_utimensat => set_times(at(a, b), c, d),
        linux::__NR_truncate => truncate(at(HERE, a), b),
        // `ls` takes this quietly for a file system without extended attributes.
        linux::__NR_setxattr..=linux::__NR_fremovexattr => Err(Errno::EOPNOTSUPP),
        _ => return None,
    })
}

fn masked(mode: usize) -> usize {
    (mode as u32 & !UMASK.load(Relaxed)) as usize
}

/// A path, and the directory from which it starts, unless that is the working directory.
struct Place {
    /// Holding it keeps its handle from being closed, and given to another file, during the call.
    start: Option<Arc<HostFile>>,
    path: Vec<u8>,
}

impl Place {
    fn at(directory: usize, path: usize) -> Result<Self> {
        let path = user::read_path(path)?;
        if path.starts_with(b"/") || directory as i32 == linux::AT_FDCWD {
            return Ok(Self { start: None, path });
        }
        Ok(Self { path, ..Self::of(directory)? })
    }

    /// The open file itself, for a call with `AT_EMPTY_PATH`.
    fn of(fd: usize) -> Result<Self> {
        let file = files::get(fd)?.downcast().ok_or(Errno::ENOTDIR)?;
        Ok(Self { start: Some(file), path: Vec::new() })
    }

    fn handle(&self) -> u32 {
        self.start.as_ref().map_or(WORKING_DIRECTORY, |file| file.handle.number)
    }

    /// Makes a call whose arguments are 32 bits wide.
    fn call<const N: usize>(&self, operation: Operation, arguments: [usize; N]) -> Call {
        Call::new(operation, self.handle(), arguments.map(|argument| u64::from(argument as u32)))
    }
}

fn run<const N: usize>(
    place: Result<Place>,
    operation: Operation,
    arguments: [usize; N],
) -> Result {
    let place = place?;
    Ok(place.call(operation, arguments).send(&place.path)? as usize)
}

fn run_on_two(
    from: Result<Place>,
    to: Result<Place>,
    operation: Operation,
    flags: usize,
) -> Result {
    let (mut from, to) = (from?, to?);
    from.path.extend([0].iter().chain(&to.path));
    run(Ok(from), operation, [to.handle() as usize, flags])
}

/// Makes a call that fills the `stat` or the `statfs` at `address`.
fn output(place: Result<Place>, operation: Operation, flags: usize, address: usize) -> Result {
    let place = place?;
    let room = size_of::<Status>().max(STATFS_BYTES);
    let (length, bytes) = place.call(operation, [flags]).exchange(&place.path, room)?;
    user::write_bytes(address, &bytes[..length as usize]).map(|()| 0)
}

fn open(place: Result<Place>, flags: usize, mode: usize) -> Result {
    let (place, flags) = (place?, flags as u32 | linux::O_LARGEFILE);
    let description = files::open(place.handle(), &place.path, flags, masked(mode) as u32)?;
    TABLE.lock().add(0, description, flags)
}

fn fstat(fd: usize, address: usize) -> Result {
    user::write(address, &files::get(fd)?.object.status()?).map(|()| 0)
}

fn fstatat(directory: usize, path: usize, address: usize, flags: usize) -> Result {
    let known = linux::AT_EMPTY_PATH | linux::AT_SYMLINK_NOFOLLOW | linux::AT_NO_AUTOMOUNT;
    let is_open_file = flags & EMPTY_PATH != 0 && directory as i32 != linux::AT_FDCWD;
    if is_open_file && user::read::<u8>(path)? == 0 {
        return fstat(directory, address);
    }
    ensure(flags as u32 & !known == 0, Errno::EINVAL)?;
    output(Place::at(directory, path), Operation::Status, flags, address)
}

fn read_link(place: Result<Place>, address: usize, room: i32) -> Result {
    ensure(room > 0, Errno::EINVAL)?;
    let (place, room) = (place?, MAX_PATH_BYTES.min(room as usize));
    let (length, target) = place.call(Operation::ReadLink, []).exchange(&place.path, room)?;
    user::write_bytes(address, &target[..length as usize]).map(|()| length as usize)
}

fn getcwd(address: usize, room: usize) -> Result {
    let call = Call::new(Operation::Path, WORKING_DIRECTORY, []);
    let (length, path) = call.exchange(&[], MAX_PATH_BYTES + 1)?;
    // The zero behind it belongs to it.
    let path = path.get(..=length as usize).ok_or(Errno::ENAMETOOLONG)?;
    ensure(path.len() <= room, Errno::ERANGE)?;
    user::write_bytes(address, path).map(|()| path.len())
}

fn symlink(target: usize, place: Result<Place>) -> Result {
    let (target, mut place) = (user::read_path(target)?, place?);
    place.path = [target, place.path].join(&0);
    run(Ok(place), Operation::SymbolicLink, [])
}

fn set_times(place: Result<Place>, times: usize, flags: usize) -> Result {
    const SECOND: i64 = 1_000_000_000;
    const NOW: i64 = linux::UTIME_NOW as i64;
    const OMIT: i64 = linux::UTIME_OMIT as i64;

    let encode = |[seconds, nanoseconds]: Pair| match nanoseconds {
        NOW => Ok(TIME_NOW),
        OMIT => Ok(TIME_UNCHANGED),
        0..SECOND => {
            let time = seconds.saturating_mul(SECOND).saturating_add(nanoseconds);
            Ok(time.clamp(TIME_UNCHANGED + 1, TIME_NOW - 1))
        }
        _ => Err(Errno::EINVAL),
    };
    let [accessed, modified] = user::read_optional(times)?.unwrap_or([[0, NOW]; 2]).map(encode);
    let (arguments, place) =
        ([u64::from(flags as u32), accessed? as u64, modified? as u64], place?);
    Ok(Call::new(Operation::SetTimes, place.handle(), arguments).send(&place.path)? as usize)
}

fn truncate(place: Result<Place>, length: usize) -> Result {
    let place = place?;
    let file = HostFile::open(place.handle(), &place.path, linux::O_WRONLY, 0)?;
    Ok(file.handle.call(Operation::Truncate, [length as u64]).run()? as usize)
}
