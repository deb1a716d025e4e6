//! What the C library needs from Linux.

use std::ffi::c_int;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::net::{IpAddr, ToSocketAddrs};
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::{env, fmt, ptr, thread};

use kernel_verbs::Errno;
use kernel_verbs_c::System;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{IoSliceMut, ReadWriteFlags, preadv2};

/// If this variable is set, every failed call says why.
const DEBUG_VARIABLE: &str = "UNIVERBS_DEBUG";

pub(crate) struct Linux;

fn errno_of(error: io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, |code| Errno(code.cast_unsigned()))
}

fn borrow(fd: c_int) -> BorrowedFd<'static> {
    // SAFETY: the library passes only descriptors from `open_eventfd` that it has yet to close.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

// rustix makes its system calls itself, so unlike the C library's they cancel no thread.
impl System for Linux {
    fn attach(&self) -> Result<(), Errno> {
        kernel_verbs_linux::attach().map_err(|error| {
            self.warn(format_args!("{error}"));
            Errno::ENODEV
        })
    }

    fn set_errno(&self, errno: Errno) {
        // SAFETY: it points to this thread's `errno`.
        unsafe { *libc::__errno_location() = errno.0.cast_signed() };
    }

    fn warn(&self, message: fmt::Arguments<'_>) {
        let _ = io::stderr().write_all(format!("univerbs: {message}\n").as_bytes());
    }

    fn debug(&self, message: fmt::Arguments<'_>) {
        if env::var_os(DEBUG_VARIABLE).is_some() {
            self.warn(message);
        }
    }

    fn resolve_host(&self, name: &str) -> Vec<IpAddr> {
        (name, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip()).collect()
    }

    fn open_eventfd(&self) -> Result<c_int, Errno> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC).map_err(|error| errno_of(error.into()))?;
        Ok(fd.into_raw_fd())
    }

    fn signal_eventfd(&self, fd: c_int) {
        let _ = rustix::io::write(borrow(fd), &1_u64.to_ne_bytes());
    }

    fn clear_eventfd(&self, fd: c_int) {
        // It must not wait, even if the program has read the descriptor itself.
        let (mut count, flags) = ([0; 8], ReadWriteFlags::NOWAIT);
        let _ = preadv2(borrow(fd), &mut [IoSliceMut::new(&mut count)], u64::MAX, flags);
    }

    fn wait_eventfd(&self, fd: c_int) -> Result<(), Errno> {
        let mut count = 0_u64;
        // SAFETY: it writes at most the 8 bytes of `count`.
        match unsafe { libc::read(fd, (&raw mut count).cast(), size_of_val(&count)) } {
            ..0 => Err(errno_of(io::Error::last_os_error())),
            _ => Ok(()),
        }
    }

    fn close_eventfd(&self, fd: c_int) {
        // SAFETY: the library has opened it, and does not use it again.
        unsafe { rustix::io::close(fd) };
    }

    fn spawn_thread(&self, main: fn()) -> Result<(), Errno> {
        let (mut all, mut old) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: each set is filled before it is read. A new thread inherits the mask.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), old.as_mut_ptr());
            let spawned = thread::Builder::new().name("univerbs".into()).spawn(main);
            libc::pthread_sigmask(libc::SIG_SETMASK, old.as_ptr(), ptr::null_mut());
            spawned.map(drop).map_err(errno_of)
        }
    }

    fn yield_now(&self) {
        rustix::thread::sched_yield();
    }
}
