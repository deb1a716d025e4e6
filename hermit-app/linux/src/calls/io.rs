//! Reading and writing, for every kind of descriptor. The data passes through a buffer of this
//! layer's, so that no wait holds on to the program's pages.

use alloc::vec;
use alloc::vec::Vec;

use kernel_verbs::time::Instant;
use linux_raw_sys::general as linux;
use linux_raw_sys::net::{
    MSG_DONTWAIT, MSG_NOSIGNAL, MSG_OOB, MSG_PEEK, MSG_WAITALL, SO_RCVTIMEO, SO_SNDTIMEO,
};

use crate::errno::{Errno, Result, ensure};
use crate::files::{self, Description, Ready, Transfer};
use crate::memory::Protection;
use crate::sockets::Socket;
use crate::{signals, user};

/// The most that goes through the buffer at once.
const PIECE_BYTES: usize = 256 << 10;

pub fn dispatch(number: u32, [fd, b, c, d, _, f]: [usize; 6]) -> Option<Result> {
    // The last two calls take an offset of -1 for the file's own position.
    let position_or = |offset| Some(offset).filter(|&offset| offset != usize::MAX);
    let (reads, buffers, offset, flags) = match number {
        linux::__NR_read => (true, Buffers::one(b, c), None, 0),
        linux::__NR_write => (false, Buffers::one(b, c), None, 0),
        linux::__NR_pread64 => (true, Buffers::one(b, c), Some(d), 0),
        linux::__NR_pwrite64 => (false, Buffers::one(b, c), Some(d), 0),
        linux::__NR_readv => (true, Buffers::list(b, c), None, 0),
        linux::__NR_writev => (false, Buffers::list(b, c), None, 0),
        linux::__NR_preadv => (true, Buffers::list(b, c), Some(d), 0),
        linux::__NR_pwritev => (false, Buffers::list(b, c), Some(d), 0),
        linux::__NR_preadv2 => (true, Buffers::list(b, c), position_or(d), f as u32),
        linux::__NR_pwritev2 => (false, Buffers::list(b, c), position_or(d), f as u32),
        _ => return None,
    };
    Some(files::get(fd).and_then(|description| {
        ensure(offset.is_none_or(|offset| offset as i64 >= 0), Errno::EINVAL)?;
        ensure(offset.is_none() || description.object.is_seekable(), Errno::ESPIPE)?;
        ensure(flags & !linux::RWF_NOWAIT == 0, Errno::EOPNOTSUPP)?;
        let transfer = if reads { read } else { write };
        let flags = if flags == 0 { 0 } else { MSG_DONTWAIT };
        transfer(&description, buffers?, offset.map(|offset| offset as u64), flags)
    }))
}

/// The address and the length of each of the program's buffers that has yet to be filled or sent.
/// The next is the last.
pub struct Buffers(Vec<[usize; 2]>);

impl Buffers {
    pub fn one(address: usize, length: usize) -> Result<Self> {
        Self::new(vec![[address, length]])
    }

    /// From an array of `iovec`s.
    pub fn list(address: usize, count: usize) -> Result<Self> {
        ensure(count <= linux::UIO_MAXIOV as usize, Errno::EINVAL)?;
        Self::new(user::read_list(address, count)?)
    }

    fn new(mut buffers: Vec<[usize; 2]>) -> Result<Self> {
        ensure(buffers.iter().all(|&[_, length]| length as isize >= 0), Errno::EINVAL)?;
        buffers.retain(|&[_, length]| length > 0);
        buffers.reverse();
        Ok(Self(buffers))
    }

    /// Room for the next piece. It ends before an address that the program cannot use so, and
    /// therefore nothing is taken from a stream and then lost.
    fn next_piece(&self, access: Protection) -> Result<Vec<u8>> {
        let mut total = 0;
        for &[address, length] in self.0.iter().rev() {
            let usable = user::usable_bytes(address, length.min(PIECE_BYTES - total), access);
            total += usable;
            if usable < length {
                break;
            }
        }
        ensure(total > 0 || self.0.is_empty(), Errno::EFAULT).map(|()| vec![0; total])
    }

    fn gather(&self, mut piece: &mut [u8]) -> Result<()> {
        self.0.iter().rev().try_for_each(|&[address, length]| {
            let part = piece.split_off_mut(..length.min(piece.len()));
            user::read_bytes(address, part.unwrap_or_default())
        })
    }

    fn scatter(&self, mut piece: &[u8]) -> Result<()> {
        self.0.iter().rev().try_for_each(|&[address, length]| {
            user::write_bytes(
                address,
                piece.split_off(..length.min(piece.len())).unwrap_or_default(),
            )
        })
    }

    fn advance(&mut self, mut count: usize) {
        while let Some([address, length]) = self.0.pop() {
            if count < length {
                return self.0.push([address + count, length - count]);
            }
            count -= length;
        }
    }

    /// Calls `step` with the count of bytes done, until the buffers are used up. It gives how many
    /// more it has moved, and whether to go on. An error counts only if nothing has been moved.
    fn work_through(mut self, mut step: impl FnMut(&Self, u64) -> Result<(usize, bool)>) -> Result {
        let mut done = 0;
        loop {
            let (count, goes_on) = match step(&self, done as u64) {
                Err(_) if done > 0 => return Ok(done),
                outcome => outcome?,
            };
            done += count;
            self.advance(count);
            if count == 0 || !goes_on || self.0.is_empty() {
                return Ok(done);
            }
        }
    }
}

/// When a call with the flags of `send` or `recv` gives up. `timeout` names a socket's option.
fn deadline(description: &Description, flags: u32, timeout: u32) -> Option<Instant> {
    if flags & MSG_DONTWAIT != 0 {
        return Some(Instant::now());
    }
    description.downcast::<Socket>()?.options.deadline(timeout)
}

/// `flags` are those of `recv`.
pub fn read(
    description: &Description,
    buffers: Buffers,
    offset: Option<u64>,
    flags: u32,
) -> Result {
    description.check_access(linux::O_RDONLY)?;
    ensure(flags & MSG_OOB == 0, Errno::EINVAL)?;
    let (object, deadline) = (&description.object, deadline(description, flags, SO_RCVTIMEO));
    let waits_for_all = flags & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL;
    buffers.work_through(|buffers, done| {
        let mut piece = buffers.next_piece(Protection::WRITE)?;
        let how = Transfer { offset: offset.map(|at| at + done), peeks: flags & MSG_PEEK != 0 };
        let count = description.when_ready(Ready::IN, deadline, || object.read(&mut piece, how))?;
        buffers.scatter(&piece[..count])?;
        Ok((count, waits_for_all || count == piece.len() && object.is_seekable()))
    })
}

/// `flags` are those of `send`.
pub fn write(
    description: &Description,
    buffers: Buffers,
    offset: Option<u64>,
    flags: u32,
) -> Result {
    description.check_access(linux::O_WRONLY)?;
    ensure(flags & MSG_OOB == 0, Errno::EOPNOTSUPP)?;
    let (object, deadline) = (&description.object, deadline(description, flags, SO_SNDTIMEO));
    buffers.work_through(|buffers, done| {
        let mut piece = buffers.next_piece(Protection::READ)?;
        buffers.gather(&mut piece)?;
        let how = Transfer { offset: offset.map(|at| at + done), peeks: false };
        let outcome = description.when_ready(Ready::OUT, deadline, || object.write(&piece, how));
        if outcome == Err(Errno::EPIPE) && flags & MSG_NOSIGNAL == 0 {
            signals::raise(linux::SIGPIPE);
        }
        Ok((outcome?, true))
    })
}
