//! The calls that make, copy and close descriptors, and those that work on an open file as a whole.

use alloc::sync::Arc;
use core::time::Duration;

use hermit_app_abi::files::Operation;
use linux_raw_sys::{general as linux, ioctl};

use crate::errno::{Errno, Result, ensure};
use crate::files::{self, Description, EventFd, HostFile, PIPE_BYTES, PipeEnd, TABLE};
use crate::system::MOST_DESCRIPTORS;
use crate::{time, user, wait};

pub fn dispatch(number: u32, [a, b, c, d, ..]: [usize; 6]) -> Option<Result> {
    Some(match number {
        linux::__NR_close => close(a),
        linux::__NR_close_range => close_range(a as u32, b as u32, c as u32),
        linux::__NR_dup => fcntl(a, linux::F_DUPFD, 0),
        linux::__NR_dup2 if a as u32 == b as u32 => files::get(a).map(|_| a),
        linux::__NR_dup2 => dup3(a, b, 0),
        linux::__NR_dup3 => dup3(a, b, c as u32),
        linux::__NR_fcntl => fcntl(a, b as u32, c),
        linux::__NR_ioctl => control(a, b as u32, c).map(|()| 0),
        linux::__NR_pipe => pipe(a, 0),
        linux::__NR_pipe2 => pipe(a, b as u32),
        linux::__NR_eventfd => eventfd(a as u32, 0),
        linux::__NR_eventfd2 => eventfd(a as u32, b as u32),
        linux::__NR_lseek => files::get(a).and_then(|it| it.object.seek(b as i64, c as u32)),
        linux::__NR_ftruncate => on_host(a, Operation::Truncate, [b, 0, 0]),
        linux::__NR_fallocate => on_host(a, Operation::Allocate, [b, c, d]),
        linux::__NR_fsync | linux::__NR_fdatasync => on_host(a, Operation::Sync, [0; 3]),
        linux::__NR_flock => flock(a, b),
        linux::__NR_getdents64 => read_directory(a, b, c as u32 as usize),
        _ => return None,
    })
}

fn close(fd: usize) -> Result {
    // Closing a file takes a trip to the host, so the table is unlocked first.
    let descriptor = TABLE.lock().remove(fd);
    descriptor.map(|_| 0)
}

fn close_range(first: u32, last: u32, flags: u32) -> Result {
    ensure(first <= last && flags == 0, Errno::EINVAL)?;
    (first as usize..MOST_DESCRIPTORS.min(last as usize + 1)).for_each(|fd| _ = close(fd));
    Ok(0)
}

fn dup3(old: usize, new: usize, flags: u32) -> Result {
    ensure(old as u32 != new as u32 && flags & !linux::O_CLOEXEC == 0, Errno::EINVAL)?;
    let description = files::get(old)?;
    TABLE.lock().put(new, description, flags)
}

fn fcntl(fd: usize, command: u32, argument: usize) -> Result {
    let description = files::get(fd)?;
    let has = |flag: u32| argument as u32 & flag != 0;
    match command {
        linux::F_DUPFD => return TABLE.lock().add(argument, description, 0),
        linux::F_DUPFD_CLOEXEC => return TABLE.lock().add(argument, description, linux::O_CLOEXEC),
        linux::F_GETFD => return Ok(TABLE.lock().get(fd)?.closes_on_exec.into()),
        linux::F_SETFD => TABLE.lock().get(fd)?.closes_on_exec = has(linux::FD_CLOEXEC),
        linux::F_GETFL => return Ok(description.flags() as usize),
        linux::F_SETFL => {
            let appends = has(linux::O_APPEND);
            if let Some(file) = description.downcast::<HostFile>() {
                file.handle.call(Operation::SetAppend, [appends.into()]).run()?;
            }
            description.set_flag(linux::O_APPEND, appends);
            description.set_flag(linux::O_NONBLOCK, has(linux::O_NONBLOCK));
        }
        linux::F_GETPIPE_SZ => {
            return description.downcast::<PipeEnd>().map(|_| PIPE_BYTES).ok_or(Errno::EBADF);
        }
        // Locks on ranges are not served. Linux says this of a file system that has none.
        linux::F_GETLK..=linux::F_SETLKW | linux::F_OFD_GETLK..=linux::F_OFD_SETLKW => {
            return Err(Errno::ENOLCK);
        }
        _ => return Err(Errno::EINVAL),
    }
    Ok(0)
}

/// `ioctl`.
fn control(fd: usize, request: u32, address: usize) -> Result<()> {
    const LONGEST_ANSWER: usize = 64;

    let description = files::get(fd)?;
    match request {
        ioctl::FIONBIO => description.set_flag(linux::O_NONBLOCK, user::read::<u32>(address)? != 0),
        ioctl::FIOCLEX | ioctl::FIONCLEX => {
            TABLE.lock().get(fd)?.closes_on_exec = request == ioctl::FIOCLEX;
        }
        ioctl::FIONREAD => user::write(address, &(description.object.readable_bytes()? as u32))?,
        // With these a program asks whether a stream is a terminal, and how wide.
        ioctl::TCGETS | ioctl::TIOCGWINSZ => {
            let file = description.downcast::<HostFile>().ok_or(Errno::ENOTTY)?;
            let call = file.handle.call(Operation::Query, [request.into()]);
            let (length, answer) = call.exchange(&[], LONGEST_ANSWER)?;
            user::write_bytes(address, &answer[..length as usize])?;
        }
        _ => return Err(Errno::ENOTTY),
    }
    Ok(())
}

fn pipe(address: usize, flags: u32) -> Result {
    ensure(flags & !(linux::O_CLOEXEC | linux::O_NONBLOCK) == 0, Errno::EINVAL)?;
    let [reader, writer] = PipeEnd::pair();
    let ends = [(reader, linux::O_RDONLY), (writer, linux::O_WRONLY)];
    files::add_pair(ends.map(|(end, access)| Description::new(end, access | flags)), flags, address)
}

fn eventfd(count: u32, flags: u32) -> Result {
    let open_flags = flags & !linux::EFD_SEMAPHORE;
    ensure(open_flags & !(linux::EFD_CLOEXEC | linux::EFD_NONBLOCK) == 0, Errno::EINVAL)?;
    files::add(EventFd::new(count, flags != open_flags), linux::O_RDWR | open_flags)
}

fn host_file(fd: usize, otherwise: Errno) -> Result<Arc<HostFile>> {
    files::get(fd)?.downcast().ok_or(otherwise)
}

fn on_host(fd: usize, operation: Operation, arguments: [usize; 3]) -> Result {
    let file = host_file(fd, Errno::EINVAL)?;
    Ok(file.handle.call(operation, arguments.map(|argument| argument as u64)).run()? as usize)
}

/// The file server never waits, and is not told when a lock becomes free. So this asks again.
fn flock(fd: usize, operation: usize) -> Result {
    const PAUSE: Duration = Duration::from_millis(10);

    loop {
        match on_host(fd, Operation::Lock, [operation, 0, 0]) {
            Err(Errno::EAGAIN) if operation as u32 & linux::LOCK_NB == 0 => {}
            outcome => return outcome,
        }
        let pause = wait::alone(Some(time::after(PAUSE)), || None::<()>);
        ensure(pause == Err(Errno::ETIMEDOUT), Errno::EINTR)?;
    }
}

fn read_directory(fd: usize, address: usize, room: usize) -> Result {
    const MOST_BYTES: usize = 32 << 10;

    let directory = host_file(fd, Errno::ENOTDIR)?;
    let call = directory.handle.call(Operation::ReadDirectory, []);
    let (length, entries) = call.exchange(&[], room.min(MOST_BYTES))?;
    user::write_bytes(address, &entries[..length as usize]).map(|()| length as usize)
}
