//! The guest as a virtual machine: QEMU's `microvm` with PCI Express and one CPU.
#![allow(unsafe_code)]

mod apic;
mod device;
mod exceptions;
mod paging;

use core::ptr::NonNull;
use core::time::Duration;

use hermit_app_abi::{CONSOLE_PORT, LARGE_PAGE_BYTES};
use x86_64::instructions::port::Port;

use crate::exit;
use crate::machine::Machine;
use crate::memory::RAM_BASE;

core::arch::global_asm!(
    include_str!("boot.s"),
    version = const hermit_app_abi::VERSION,
    large_page = const LARGE_PAGE_BYTES,
    ram_base = const RAM_BASE,
    start = sym start,
    options(att_syntax),
);

/// Entered from `boot.s` in long mode, on the final stack, with the first GiB of RAM mapped.
unsafe extern "C" fn start() -> ! {
    // SAFETY: this is the only call of each, and each has what it needs from those before it.
    unsafe {
        exceptions::init();
        paging::init();
        apic::init();
        exit::run()
    }
}

pub(crate) struct Qemu;

impl Machine for Qemu {
    fn open_device(&self) -> NonNull<u8> {
        device::open()
    }

    fn ring_doorbell(&self) {
        device::ring_doorbell();
    }

    fn sleep(&self, timeout: Duration) {
        apic::sleep(timeout);
    }

    fn announce_slot(&self, number: u8) {
        // The port write is declared not to touch memory, and must not pass the slot's stores.
        core::sync::atomic::fence(core::sync::atomic::Ordering::SeqCst);
        // SAFETY: the port only passes the byte to the launcher.
        unsafe { Port::new(CONSOLE_PORT).write(number) };
    }

    unsafe fn map_page(&self, address: usize, offset: u64) {
        // SAFETY: the caller's promise.
        unsafe { paging::map_ram_page(address as u64, offset) };
    }

    /// The launcher has the status from the console, and ends QEMU.
    fn halt(&self, _status: u8) -> ! {
        loop {
            x86_64::instructions::hlt();
        }
    }
}
