//! One guest's open files, and the meaning of each of its calls.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hermit_app_abi::files::{
    AT_POSITION, MAX_PATH_BYTES, Operation, Request, SocketAddress, TIME_NOW, TIME_UNCHANGED,
    WORKING_DIRECTORY,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{
    self, Access, AtFlags, CWD, FallocateFlags, FileType, FlockOperation, OFlags, RenameFlags,
    SeekFrom, Timestamps,
};
use rustix::io::Errno;
use rustix::net::{self, Shutdown, sockopt};
use slab::Slab;
use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

use super::Result;
use super::grants::Grants;
use super::handle::{Handle, Kind};
use super::job::Marker;
use super::memory::{Buffer, Memory};
use super::network::{self, Network};
use super::paths::{self, Named};
use super::view::View;

/// More than a Linux program has descriptors, since a mapped file keeps its handle too.
const MAX_HANDLES: usize = 4096;
/// Each can hold a backlog of connections in the host's kernel.
const MAX_JOB_LISTENERS: usize = 32;

pub struct Session {
    view: View,
    network: Network,
    handles: Slab<Handle>,
    /// The events that the guest waits for, by handle.
    awaited: BTreeMap<u32, PollFlags>,
}

/// A request whose buffers have been found to lie in the guest's RAM.
struct Call {
    handle: u32,
    arguments: [u64; 3],
    input: Buffer,
    output: Buffer,
}

impl Call {
    fn path(&self) -> Result<Vec<u8>> {
        self.input.to_vec(MAX_PATH_BYTES).ok_or(Errno::NAMETOOLONG)
    }

    fn two_paths(&self) -> Result<[Vec<u8>; 2]> {
        let mut first = self.input.to_vec(2 * MAX_PATH_BYTES + 1).ok_or(Errno::NAMETOOLONG)?;
        let end = first.iter().position(|&byte| byte == 0).ok_or(Errno::INVAL)?;
        let second = first.split_off(end + 1);
        first.pop();
        Ok([first, second])
    }

    fn address(&self) -> Result<std::net::SocketAddr> {
        let bytes = self.input.to_vec(size_of::<SocketAddress>()).unwrap_or_default();
        SocketAddress::read_from_bytes(&bytes).map(Into::into).map_err(|_| Errno::INVAL)
    }

    fn offset(&self) -> Option<u64> {
        Some(self.arguments[0]).filter(|&offset| offset != AT_POSITION)
    }
}

/// Those of `events` that hold now, and any error or hang-up.
fn ready(fd: BorrowedFd<'_>, events: PollFlags) -> Result<PollFlags> {
    let mut fds = [PollFd::from_borrowed_fd(fd, events)];
    rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default())))?;
    Ok(fds[0].revents())
}

/// Writes what a standard stream takes without blocking the server. A pipe that is ready has room
/// for a page.
fn write_standard(fd: BorrowedFd<'_>, input: &Buffer, offset: Option<u64>) -> Result<usize> {
    if offset.is_some() || FileType::from_raw_mode(fs::fstat(fd)?.st_mode).is_file() {
        return input.write_to(fd, offset);
    }
    let mut written = 0;
    while let Some(part) = input.part(written, libc::PIPE_BUF) {
        let is_full = ready(fd, PollFlags::OUT)?.is_empty();
        match if is_full { Err(Errno::AGAIN) } else { part.write_to(fd, None) } {
            Ok(count @ 1..) => written += count,
            Err(error) if written == 0 => return Err(error),
            _ => break,
        }
    }
    Ok(written)
}

/// Linux ignores the offset of a write to a file that is open for appending.
fn write_in_place(fd: BorrowedFd<'_>, call: &Call) -> Result<usize> {
    let flags = fs::fcntl_getfl(fd)?;
    fs::fcntl_setfl(fd, flags - OFlags::APPEND)?;
    let written = call.input.write_to(fd, call.offset());
    fs::fcntl_setfl(fd, flags).and(written)
}

fn time_stamp(nanoseconds: u64) -> Timespec {
    const SECOND: i64 = 1_000_000_000;
    match nanoseconds as i64 {
        TIME_NOW => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
        TIME_UNCHANGED => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        time => Timespec { tv_sec: time.div_euclid(SECOND), tv_nsec: time.rem_euclid(SECOND) },
    }
}

/// Linux's `struct statfs`. What is made up lies on an empty, read-only tmpfs.
fn file_system_status(handle: &Handle) -> Result<[u64; 15]> {
    let read_only = if handle.may_change { 0 } else { libc::ST_RDONLY };
    let Some(fd) = &handle.fd else {
        let kind = libc::TMPFS_MAGIC as u64;
        return Ok([kind, 4096, 0, 0, 0, 0, 0, 0, 255, 4096, read_only, 0, 0, 0, 0]);
    };
    let host = fs::fstatfs(fd)?;
    let mut words = [0; 15];
    words[..2].copy_from_slice(&[host.f_type as u64, host.f_bsize as u64]);
    words[2..7].copy_from_slice(&[
        host.f_blocks,
        host.f_bfree,
        host.f_bavail,
        host.f_files,
        host.f_ffree,
    ]);
    let flags = host.f_flags as u64 | read_only;
    words[8..11].copy_from_slice(&[host.f_namelen as u64, host.f_frsize as u64, flags]);
    Ok(words)
}

impl Session {
    pub fn new(Grants { view, network, .. }: Grants) -> io::Result<Self> {
        let mut handles = Slab::new();
        let streams = [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()]
            .map(|stream| stream.try_clone_to_owned());
        for (number, stream) in streams.into_iter().enumerate() {
            let stream = stream?;
            let first_offset = fs::tell(&stream).unwrap_or(0);
            let handle = Handle { first_offset, ..Handle::new(Kind::Standard, Some(stream)) };
            handles.insert(Handle { may_read: number == 0, may_write: number > 0, ..handle });
        }
        let directory = Handle::new(Kind::File(FileType::Directory), None);
        handles.insert(Handle { path: view.first_directory.clone(), ..directory });
        Ok(Self { view, network, handles, awaited: BTreeMap::new() })
    }

    /// The descriptors that the guest waits for, each with its events.
    pub fn awaited(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.awaited.iter().filter_map(|(&handle, &events)| {
            Some(PollFd::from_borrowed_fd(self.handle(handle).ok()?.fd().ok()?, events))
        })
    }

    /// After a notice, the guest asks again for whatever it still wants.
    pub fn forget_awaited(&mut self) {
        self.awaited.clear();
    }

    /// Carries out `request`, which is the guest's and may hold anything.
    pub fn serve(&mut self, request: Request, memory: &Memory) -> Result<u64> {
        let operation = Operation::try_read_from_bytes(request.operation.as_bytes())
            .map_err(|_| Errno::NOSYS)?;
        let (input, output) = (memory.buffer(request.input)?, memory.buffer(request.output)?);
        let call = Call { handle: request.handle, arguments: request.arguments, input, output };
        let outcome = self.carry_out(operation, &call);

        let awaited = match (operation, outcome) {
            (Operation::Read | Operation::Accept, Err(Errno::AGAIN)) => PollFlags::IN,
            (Operation::Write, Err(Errno::AGAIN)) => PollFlags::OUT,
            // A short transfer tells the same as `EAGAIN`, and edge-triggered waiters count on that.
            (Operation::Read, Ok(count)) if self.is_short(&call, count, &call.output) => {
                PollFlags::IN
            }
            (Operation::Write, Ok(count)) if self.is_short(&call, count, &call.input) => {
                PollFlags::OUT
            }
            // After an error or a hang-up nothing more is to come, and `poll` would not wait.
            (Operation::Poll, Ok(ready)) if ready as i16 & (libc::POLLERR | libc::POLLHUP) == 0 => {
                PollFlags::from_bits_truncate(call.arguments[0] as u16 & !ready as u16)
            }
            _ => return outcome.map(|result| result as u64),
        };
        *self.awaited.entry(call.handle).or_insert(awaited) |= awaited;
        outcome.map(|result| result as u64)
    }

    /// Whether `count` bytes are some but not all of `buffer`, on a stream.
    fn is_short(&self, call: &Call, count: usize, buffer: &Buffer) -> bool {
        let is_stream = |handle: &Handle| matches!(handle.kind, Kind::Standard | Kind::Connection);
        (1..buffer.len()).contains(&count) && self.handle(call.handle).is_ok_and(is_stream)
    }

    fn carry_out(&mut self, operation: Operation, call: &Call) -> Result<usize> {
        let ([first, second, third], output) = (call.arguments, &call.output);
        let done = |()| 0;
        match operation {
            Operation::Open => self.open(call),
            Operation::Close if call.handle == WORKING_DIRECTORY => Err(Errno::BADF),
            Operation::Close => {
                self.awaited.remove(&call.handle);
                self.handles.try_remove(call.handle as usize).map(|_| 0).ok_or(Errno::BADF)
            }
            Operation::Read => self.read(call),
            Operation::Write => {
                let handle = self.writable(call)?;
                handle.check_offset(call.offset())?;
                match handle.kind {
                    Kind::File(_) if second != 0 => write_in_place(handle.fd()?, call),
                    Kind::Standard => write_standard(handle.fd()?, &call.input, call.offset()),
                    _ => call.input.write_to(handle.fd()?, call.offset()),
                }
            }
            Operation::Seek => self.seek(call),
            Operation::Status => {
                self.with_file(call, |file| Ok(output.fill(file.status(&self.view)?.as_bytes())))
            }
            Operation::ReadDirectory => {
                let handle = self.handles.get_mut(call.handle as usize).ok_or(Errno::BADF)?;
                handle.read_directory(&self.view, output)
            }
            Operation::ReadLink => {
                Ok(output.fill(&self.named(call.handle, &call.path()?)?.read_link()?))
            }
            Operation::Access => {
                let access = Access::from_bits(second as _).filter(|_| second < 8);
                let access = access.ok_or(Errno::INVAL)?;
                self.with_file(call, |file| paths::check_access(file, access)).map(done)
            }
            Operation::FileSystemStatus => {
                Ok(output.fill(self.with_file(call, file_system_status)?.as_bytes()))
            }
            Operation::ChangeDirectory => {
                let path = self.with_file(call, |file| match file.is_directory() {
                    true => paths::check_access(file, Access::EXEC_OK).map(|()| file.path.clone()),
                    false => Err(Errno::NOTDIR),
                })?;
                self.handles[WORKING_DIRECTORY as usize].path = path;
                Ok(0)
            }
            Operation::Path => {
                Ok(output.fill(self.handle(call.handle)?.path.as_os_str().as_encoded_bytes()))
            }
            Operation::MakeDirectory => {
                let mode = paths::permissions(first);
                self.named(call.handle, &call.path()?)?.make_directory(mode).map(done)
            }
            Operation::Remove => {
                let flags = AtFlags::from_bits_retain(first as u32);
                self.named(call.handle, &call.path()?)?.remove(flags).map(done)
            }
            Operation::Rename => self.rename(call).map(done),
            Operation::Link => {
                let [from, to] = call.two_paths()?;
                let follow = second & u64::from(AtFlags::SYMLINK_FOLLOW.bits()) != 0;
                self.named(call.handle, &from)?
                    .link(self.named(first as u32, &to)?, follow)
                    .map(done)
            }
            Operation::SymbolicLink => {
                let [target, path] = call.two_paths()?;
                self.named(call.handle, &path)?.make_link(&target).map(done)
            }
            Operation::SetMode => {
                self.change(call, |link| fs::chmod(link, paths::permissions(second)))
            }
            Operation::SetTimes => {
                let [last_access, last_modification] = [second, third].map(time_stamp);
                let times = Timestamps { last_access, last_modification };
                self.change(call, |link| fs::utimensat(CWD, link, &times, AtFlags::empty()))
            }
            Operation::Truncate => {
                fs::ftruncate(self.resizable(call).ok_or(Errno::INVAL)?, first).map(done)
            }
            Operation::Allocate => {
                let flags = FallocateFlags::from_bits_retain(first as u32);
                fs::fallocate(self.resizable(call).ok_or(Errno::BADF)?, flags, second, third)
                    .map(done)
            }
            Operation::Sync => fs::fsync(self.handle(call.handle)?.fd()?).map(done),
            Operation::Lock => {
                let operation = match first as i32 & !libc::LOCK_NB {
                    libc::LOCK_SH => FlockOperation::NonBlockingLockShared,
                    libc::LOCK_EX => FlockOperation::NonBlockingLockExclusive,
                    libc::LOCK_UN => FlockOperation::NonBlockingUnlock,
                    _ => return Err(Errno::INVAL),
                };
                match self.handle(call.handle)? {
                    // The lock would be that of whoever has opened the stream.
                    Handle { kind: Kind::Standard, .. } => Err(Errno::NOLCK),
                    handle => fs::flock(handle.fd()?, operation).map(done),
                }
            }
            Operation::SetAppend => match self.handle(call.handle)? {
                Handle { kind: Kind::File(_), may_write: true, fd: Some(fd), .. } => {
                    let flags = if first == 0 { OFlags::empty() } else { OFlags::APPEND };
                    fs::fcntl_setfl(fd, flags).map(done)
                }
                _ => Ok(0),
            },
            Operation::Query => {
                output.query(self.handle(call.handle)?.fd().map_err(|_| Errno::NOTTY)?, first)
            }
            Operation::Poll => {
                let events = PollFlags::from_bits_truncate(first as u16);
                Ok(ready(self.handle(call.handle)?.fd()?, events)?.bits().into())
            }
            Operation::Bind => {
                let of_job = self.handles.iter().filter(|(_, it)| it.marker.is_some());
                if of_job.count() >= MAX_JOB_LISTENERS {
                    return Err(Errno::NOBUFS);
                }
                let is_taken = |number| {
                    self.handles.iter().any(|(_, it)| it.kind == Kind::Listener(Some(number)))
                };
                let listener = self.network.bind(call.address()?, is_taken)?;
                self.insert(listener)
            }
            Operation::Connect => {
                let socket = self.network.connect(call.address()?)?;
                self.insert_connection(socket)
            }
            Operation::Accept => {
                let handle = self.handle(call.handle)?;
                let Kind::Listener(_) = handle.kind else { return Err(Errno::INVAL) };
                handle.marker.iter().for_each(Marker::drain);
                let (socket, peer) = network::accept(handle.fd()?)?;
                output.fill(peer.as_bytes());
                self.insert_connection(socket)
            }
            Operation::ShutDown => {
                let ways = [Shutdown::Read, Shutdown::Write, Shutdown::Both];
                let how = *ways.get(first as usize).ok_or(Errno::INVAL)?;
                net::shutdown(self.connection(call)?, how).map(done)
            }
            Operation::Address => {
                let handle = self.handle(call.handle)?;
                if matches!(handle.kind, Kind::File(_) | Kind::Standard) {
                    return Err(Errno::NOTSOCK);
                }
                Ok(output.fill(network::address(handle.fd()?, first != 0)?.as_bytes()))
            }
            Operation::TakeError => sockopt::socket_error(self.connection(call)?)?.map(done),
            Operation::Time => {
                Ok(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as usize)
            }
            Operation::Random => output.fill_randomly(),
            Operation::OwnAddresses => Ok(output.fill(self.network.own_addresses.as_bytes())),
        }
    }

    fn handle(&self, handle: u32) -> Result<&Handle> {
        self.handles.get(handle as usize).ok_or(Errno::BADF)
    }

    fn writable(&self, call: &Call) -> Result<&Handle> {
        Some(self.handle(call.handle)?).filter(|handle| handle.may_write).ok_or(Errno::BADF)
    }

    /// A standard stream is not, so that the guest cannot erase the log to which it is appended.
    fn resizable(&self, call: &Call) -> Option<BorrowedFd<'_>> {
        self.writable(call).ok().filter(|handle| handle.may_change)?.fd().ok()
    }

    fn connection(&self, call: &Call) -> Result<BorrowedFd<'_>> {
        let handle = self.handle(call.handle)?;
        if handle.kind == Kind::Connection { handle.fd() } else { Err(Errno::NOTCONN) }
    }

    fn insert(&mut self, handle: Handle) -> Result<usize> {
        if self.handles.len() < MAX_HANDLES {
            Ok(self.handles.insert(handle))
        } else {
            Err(Errno::NFILE)
        }
    }

    fn insert_connection(&mut self, socket: std::os::fd::OwnedFd) -> Result<usize> {
        let handle = Handle::new(Kind::Connection, Some(socket));
        self.insert(Handle { may_read: true, may_write: true, ..handle })
    }

    fn named<'a>(&'a self, directory: u32, path: &'a [u8]) -> Result<Named<'a>> {
        let start = match self.handle(directory) {
            _ if path.starts_with(b"/") => Path::new("/"),
            Ok(handle) if handle.is_directory() => &handle.path,
            other => return Err(other.err().unwrap_or(Errno::NOTDIR)),
        };
        Ok(Named { view: &self.view, start, path })
    }

    /// Finds the file of an operation on a path.
    fn with_file<T>(&self, call: &Call, then: impl FnOnce(&Handle) -> Result<T>) -> Result<T> {
        let (path, flags) = (call.path()?, AtFlags::from_bits_retain(call.arguments[0] as u32));
        let path = match path.is_empty() && flags.contains(AtFlags::EMPTY_PATH) {
            true if call.handle == WORKING_DIRECTORY => &b"."[..],
            true => return then(self.handle(call.handle)?),
            false => &path,
        };
        then(&self.named(call.handle, path)?.find(!flags.contains(AtFlags::SYMLINK_NOFOLLOW))?)
    }

    fn change(&self, call: &Call, by: impl FnOnce(String) -> Result<()>) -> Result<usize> {
        self.with_file(call, |file| match file.may_change {
            true => by(file.own_link()?).map(|()| 0),
            false => Err(Errno::ROFS),
        })
    }

    fn open(&mut self, call: &Call) -> Result<usize> {
        let flags = OFlags::from_bits_retain(call.arguments[0] as u32);
        let mode = paths::permissions(call.arguments[1]);
        let handle = self.named(call.handle, &call.path()?)?.open(flags, mode)?;
        let (status, path) = (handle.status(&self.view)?, handle.path.as_os_str());
        call.output.fill(&[status.as_bytes(), path.as_encoded_bytes(), &[0]].concat());
        self.insert(handle)
    }

    fn read(&self, call: &Call) -> Result<usize> {
        let handle = self.handle(call.handle)?;
        handle.check_offset(call.offset())?;
        match handle.kind {
            _ if !handle.may_read => Err(Errno::BADF),
            Kind::File(FileType::Directory) => Err(Errno::ISDIR),
            Kind::Standard if ready(handle.fd()?, PollFlags::IN)?.is_empty() => Err(Errno::AGAIN),
            Kind::Connection if call.arguments[1] & libc::MSG_PEEK as u64 != 0 => {
                call.output.peek_from(handle.fd()?)
            }
            _ => call.output.read_from(handle.fd()?, call.offset()),
        }
    }

    fn seek(&mut self, call: &Call) -> Result<usize> {
        let handle = self.handles.get_mut(call.handle as usize).ok_or(Errno::BADF)?;
        let offset = call.arguments[0];
        let target = match call.arguments[1] as i32 {
            libc::SEEK_SET => SeekFrom::Start(offset),
            libc::SEEK_CUR => SeekFrom::Current(offset as i64),
            libc::SEEK_END => SeekFrom::End(offset as i64),
            libc::SEEK_DATA => SeekFrom::Data(offset),
            libc::SEEK_HOLE => SeekFrom::Hole(offset),
            _ => return Err(Errno::INVAL),
        };
        if let Ok(fd) = handle.fd() {
            let (before, position) = (fs::tell(fd)?, fs::seek(fd, target)?);
            let go_back = |_: &Errno| _ = fs::seek(fd, SeekFrom::Start(before));
            return handle
                .check_offset(Some(position))
                .inspect_err(go_back)
                .map(|()| position as usize);
        }
        match target {
            SeekFrom::Start(position) if position <= i64::MAX as u64 => {
                handle.next_entry = position as usize;
            }
            SeekFrom::Current(0) => {}
            _ => return Err(Errno::INVAL),
        }
        Ok(handle.next_entry)
    }

    fn rename(&mut self, call: &Call) -> Result<()> {
        let ([from, to], [directory, flags, _]) = (call.two_paths()?, call.arguments);
        let flags = RenameFlags::from_bits_retain(flags as u32);
        let [from, to] =
            self.named(call.handle, &from)?.rename(self.named(directory as u32, &to)?, flags)?;
        // A relative path starts from its directory's path, so that must follow the rename.
        let moved = |path: &Path, from: &Path, to: &Path| -> Option<PathBuf> {
            Some(to.iter().chain(path.strip_prefix(from).ok()?).collect())
        };
        // A path that is too long to use is left, or renames could make it grow without end.
        let paths = self.handles.iter_mut().map(|(_, handle)| &mut handle.path);
        for path in paths.filter(|path| path.as_os_str().len() <= MAX_PATH_BYTES) {
            let back = || moved(path, &to, &from).filter(|_| flags.contains(RenameFlags::EXCHANGE));
            if let Some(new) = moved(path, &from, &to).or_else(back) {
                *path = new;
            }
        }
        Ok(())
    }
}
