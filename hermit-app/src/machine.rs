//! What differs between a QEMU guest and a process guest, and the `Platform` built on it.
#![allow(unsafe_code)]

use core::ptr::NonNull;
use core::time::Duration;

use x86_64::PrivilegeLevel;
use x86_64::registers::segmentation::{CS, Segment};

use crate::process::Process;
use crate::qemu::Qemu;

pub(crate) trait Machine: Sync {
    /// Maps the mailbox and enables the proxy's interrupt. Called once.
    fn open_device(&self) -> NonNull<u8>;
    fn ring_doorbell(&self);
    /// Waits for the proxy's interrupt, as `Platform::sleep` describes.
    fn sleep(&self, timeout: Duration);
    /// Tells the launcher that a console slot is filled.
    fn announce_slot(&self, number: u8);
    /// Makes the RAM page at `offset` appear at `address`.
    ///
    /// # Safety
    /// Nothing is mapped at `address`, and the caller owns the page.
    unsafe fn map_page(&self, address: usize, offset: u64);
    fn halt(&self, status: u8) -> !;
}

/// The privilege level tells the two apart, even before anything is initialised.
pub(crate) fn machine() -> &'static dyn Machine {
    if CS::get_reg().rpl() == PrivilegeLevel::Ring0 { &Qemu } else { &Process }
}

struct Platform {
    mailbox: NonNull<u8>,
}

// SAFETY: the pointer is only handed on, and the mapping behind it is never removed.
unsafe impl Sync for Platform {}

// SAFETY: the mailbox stays mapped, and no page of RAM ever moves.
unsafe impl kernel_verbs::Platform for Platform {
    fn mailbox(&self) -> NonNull<u8> {
        self.mailbox
    }

    fn ring_doorbell(&self) {
        machine().ring_doorbell();
    }

    fn sleep(&self, timeout: Duration) {
        machine().sleep(timeout);
    }

    fn physical_address(&self, address: usize) -> Option<u64> {
        crate::memory::physical_address(address)
    }
}

pub(crate) fn attach_to_proxy() -> Result<(), kernel_verbs::Error> {
    let platform = Platform { mailbox: machine().open_device() };
    kernel_verbs::attach(alloc::boxed::Box::leak(platform.into()))
}
