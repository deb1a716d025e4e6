//! The guest as a Linux process. Its standard input is the RAM file, which it maps where a QEMU
//! guest sees its RAM. Its threads are Linux's.
#![allow(unsafe_code)]

mod linux;
mod ram;
mod signals;
mod threads;

use core::ptr::NonNull;
use core::time::Duration;

use kernel_verbs::MAILBOX_BYTES;

pub(crate) use self::linux::exit as halt;
use self::linux::{STDERR, STDOUT, syscall};
pub(crate) use self::ram::{map_ram, share_read_only_sections};
pub(crate) use self::signals::stand_still;
pub(crate) use self::threads::{
    fence_other_threads, futex_wait, futex_wake, shared_futex_wait, spawn, yield_now,
};
use crate::layout::{RAM_BASE, boot_info, file_setup, main_tls};
use crate::tls;
use crate::types::Handlers;

const MAILBOX: usize = RAM_BASE as usize / 2;

/// # Safety
/// Called once, before anything else.
pub(crate) unsafe fn init(handlers: Handlers) {
    // The console is in RAM, so until that is mapped nothing may panic.
    // SAFETY: nothing has run before this, so no static has been written.
    if let Err(message) = unsafe { ram::init() } {
        linux::write(STDERR, message.as_bytes());
        linux::exit(2);
    }
    // SAFETY: RAM is mapped now, and this part of it is set aside for the main thread.
    unsafe { threads::set_thread_pointer(tls::init(main_tls())) };
    signals::init(handlers);
}

pub(crate) fn open_device() -> NonNull<u8> {
    linux::map_shared(MAILBOX, MAILBOX_BYTES, boot_info().mailbox_fd, 0)
        .unwrap_or_else(|errno| panic!("cannot map the mailbox: errno {errno}"));
    const { NonNull::new(MAILBOX as *mut u8).unwrap() }
}

pub(crate) fn ring_doorbell() {
    linux::write(boot_info().doorbell_fd, &1_u64.to_ne_bytes());
}

pub(crate) fn ring_file_server() {
    linux::write(file_setup().doorbell_fd, &1_u64.to_ne_bytes());
}

pub(crate) fn wait_for_proxy(timeout: Duration) {
    const POLLIN: i32 = 1;
    let fd = boot_info().interrupt_fd;
    let (mut poll_fd, mut timespec) = ([fd, POLLIN], linux::timespec(timeout));
    let arguments = [poll_fd.as_mut_ptr() as usize, 1, timespec.as_mut_ptr() as usize];
    // SAFETY: the kernel writes only these two, which are laid out as a `pollfd` and a `timespec`.
    if unsafe { syscall(linux::PPOLL, arguments) } == Ok(1) {
        let mut count = 0_u64;
        let arguments = [fd as usize, &raw mut count as usize, size_of_val(&count)];
        // SAFETY: the kernel writes only `count`.
        let _ = unsafe { syscall(linux::READ, arguments) };
    }
}

/// Writes to the same eventfd as the proxy does.
pub(crate) fn end_wait_for_proxy() {
    linux::write(boot_info().interrupt_fd, &1_u64.to_ne_bytes());
}

pub(crate) fn announce_slot(number: u8) {
    linux::write(STDOUT, &[number]);
}
