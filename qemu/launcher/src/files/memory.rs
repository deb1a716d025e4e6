//! The guest's RAM, as the file server reaches it. The guest may change any byte at any moment, so
//! what the server interprets is copied first, and file data goes by pointer.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use hermit_app_abi::files::{CHANNEL, Channel, SETUP, Span};
use rustix::io::Errno;
use univerbs_device::Mapping;

use super::{Result, errno};

pub struct Memory(Mapping);

/// A part of the guest's RAM.
pub struct Buffer(Mapping);

/// The result of a call of the C library.
fn checked(result: isize) -> Result<usize> {
    usize::try_from(result).map_err(|_| errno(io::Error::last_os_error()))
}

impl Memory {
    /// `ram` must be sealed against shrinking.
    pub fn new(ram: &File) -> io::Result<Self> {
        let bytes = ram.metadata()?.len();
        if bytes < SETUP {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        Mapping::of_extents(ram.as_fd(), &[(0, bytes as usize)]).map(Self)
    }

    pub fn channel(&self) -> &Channel {
        // SAFETY: `new` saw that the mapping holds this page. A `Channel` is all atomics, which may
        // have any value and change at any time.
        unsafe { &*self.0.as_ptr().add(CHANNEL as usize).cast() }
    }

    pub fn buffer(&self, span: Span) -> Result<Buffer> {
        self.0.slice(span.offset as usize, span.bytes as usize).map(Buffer).ok_or(Errno::FAULT)
    }
}

impl Buffer {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Up to `length` bytes from `start` on, if there are any.
    pub fn part(&self, start: usize, length: usize) -> Option<Self> {
        let length = length.min(self.len().checked_sub(start)?);
        self.0.slice(start, length).filter(|part| !part.is_empty()).map(Self)
    }

    /// A copy, unless the buffer is longer than `limit`.
    pub fn to_vec(&self, limit: usize) -> Option<Vec<u8>> {
        let mut bytes = (self.len() <= limit).then(|| vec![0; self.len()])?;
        self.0.read(0, &mut bytes).map(|()| bytes)
    }

    /// Stores as much of `bytes` as fits, and returns how much that is.
    pub fn fill(&self, bytes: &[u8]) -> usize {
        let length = bytes.len().min(self.len());
        self.0.write(0, &bytes[..length]).map_or(0, |()| length)
    }

    /// Reads from `fd`, at `offset` or else at its own position.
    pub fn read_from(&self, fd: BorrowedFd<'_>, offset: Option<u64>) -> Result<usize> {
        let (fd, start, length) = (fd.as_raw_fd(), self.0.as_ptr().cast(), self.len());
        // SAFETY: Linux writes only this buffer, which stays mapped and to which no reference exists.
        checked(unsafe {
            match offset {
                Some(offset) => libc::pread(fd, start, length, offset as i64),
                None => libc::read(fd, start, length),
            }
        })
    }

    /// Reads from a socket, and leaves the bytes there.
    pub fn peek_from(&self, socket: BorrowedFd<'_>) -> Result<usize> {
        let (start, length) = (self.0.as_ptr().cast(), self.len());
        // SAFETY: Linux writes only this buffer, which stays mapped and to which no reference exists.
        checked(unsafe { libc::recv(socket.as_raw_fd(), start, length, libc::MSG_PEEK) })
    }

    /// Reads a directory's next entries, as `linux_dirent64`s.
    pub fn read_entries_from(&self, directory: BorrowedFd<'_>) -> Result<usize> {
        let (fd, start, length) = (directory.as_raw_fd(), self.0.as_ptr(), self.len().min(1 << 30));
        // SAFETY: Linux writes only this buffer, which stays mapped and to which no reference exists.
        checked(unsafe { libc::syscall(libc::SYS_getdents64, fd, start, length) } as isize)
    }

    /// Stores random bytes, and returns how many.
    pub fn fill_randomly(&self) -> Result<usize> {
        // SAFETY: Linux writes only this buffer, which stays mapped and to which no reference exists.
        checked(unsafe { libc::getrandom(self.0.as_ptr().cast(), self.len(), 0) })
    }

    /// Writes to `fd`, at `offset` or else at its own position.
    pub fn write_to(&self, fd: BorrowedFd<'_>, offset: Option<u64>) -> Result<usize> {
        let (fd, start, length) = (fd.as_raw_fd(), self.0.as_ptr().cast(), self.len());
        // SAFETY: Linux only reads this buffer, which stays mapped.
        checked(unsafe {
            match offset {
                Some(offset) => libc::pwrite(fd, start, length, offset as i64),
                None => libc::write(fd, start, length),
            }
        })
    }

    /// Stores the answer to one of the `ioctl`s that only ask something, and returns its length.
    pub fn query(&self, fd: BorrowedFd<'_>, request: u64) -> Result<usize> {
        const KERNEL_TERMIOS_BYTES: usize = 36;
        let length = match request as libc::Ioctl {
            libc::FIONREAD => size_of::<libc::c_int>(),
            libc::TCGETS => KERNEL_TERMIOS_BYTES,
            libc::TIOCGWINSZ => size_of::<libc::winsize>(),
            _ => return Err(Errno::NOTTY),
        };
        let mut answer = [0_u8; KERNEL_TERMIOS_BYTES];
        // SAFETY: each of these requests writes `length` bytes, and `answer` holds the longest.
        checked(unsafe { libc::ioctl(fd.as_raw_fd(), request as _, answer.as_mut_ptr()) } as isize)?;
        Ok(self.fill(&answer[..length]))
    }
}
