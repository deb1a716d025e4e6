//! The guest as a virtual machine: QEMU's `microvm`, with PCI Express.
//!
//! Until the first thread is spawned there is no scheduler. One processor runs, and it takes
//! interrupts only while it sleeps, so none disturbs a measurement.
#![allow(unsafe_code)]

mod apic;
mod context;
mod cpu;
mod device;
mod exceptions;
mod futex;
mod paging;
mod run_queue;
mod scheduler;
mod smp;
mod stuck;
mod user;
mod user_entry;

use core::sync::atomic::{Ordering, fence};

use hermit_app_abi::CONSOLE_PORT;
use x86_64::instructions::port::Port;
use x86_64::instructions::{hlt, interrupts};

pub use self::apic::{PROXY_INTERRUPTED, WAKEUPS};
pub use self::device::device_addresses;
pub(crate) use self::device::{open_device, ring_doorbell, ring_file_server};
pub(crate) use self::futex::{end_wait_for_proxy, wait_for_proxy, yield_now};
pub use self::futex::{fence_other_threads, futex_wait, futex_wake};
pub(crate) use self::paging::map_ram;
pub use self::paging::ram_at;
pub(crate) use self::scheduler::{enable_threads, spawn};
pub use self::user::{Context, Execution, Registers, Trap, VECTOR_BYTES, flush_translations};
use crate::types::Handlers;
use crate::{layout, tls};

/// # Safety
/// Called once, straight after `boot.s`.
pub(crate) unsafe fn init(handlers: Handlers) {
    // SAFETY: this is the only call of each, and each has what it needs from those before it. The
    // main thread's storage lies in the first GiB, which `boot.s` has mapped.
    unsafe {
        cpu::init_first(tls::init(layout::main_tls()));
        exceptions::init(handlers);
        paging::init();
    }
    apic::map();
    apic::enable();
}

pub(crate) fn announce_slot(number: u8) {
    // The port write is declared not to touch memory, and must not pass the slot's stores.
    fence(Ordering::SeqCst);
    // SAFETY: the port only passes the byte to the launcher.
    unsafe { Port::new(CONSOLE_PORT).write(number) };
}

/// The launcher has the status from the console, and ends QEMU.
pub(crate) fn halt() -> ! {
    interrupts::disable();
    loop {
        hlt();
    }
}
