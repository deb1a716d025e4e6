//! Linux as `kernel-verbs` sees it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use kernel_verbs::{Errno, PinKind, Platform};
use rustix::thread::{MembarrierCommand, futex, membarrier, sched_yield};

use crate::process::{self, Device, Refusal, device};

pub(crate) struct Linux;

// SAFETY: a mailbox is never unmapped, and `process` keeps a page's place in the RAM file until its
// last unpin. The x86-64 ABI keeps the address of each thread's control block at `fs:0`. Whether
// `membarrier` works depends only on the kernel.
unsafe impl Platform for Linux {
    fn mailbox(&self) -> NonNull<u8> {
        device().expect("the device is opened before the handshake").mailbox()
    }

    fn ring_doorbell(&self) {
        device().map(Device::ring_doorbell);
    }

    fn sleep(&self, timeout: Duration) {
        device().inspect(|device| device.sleep(timeout));
    }

    fn physical_address(&self, address: usize) -> Option<u64> {
        process::pins().as_ref()?.offset_of(address)
    }

    unsafe fn pin(&self, pages: Range<usize>, kind: PinKind) -> Result<u64, Refusal> {
        let mut pins = process::pins();
        let pins = pins.as_mut().ok_or_else(|| (Errno::ENODEV, process::INHERITED.into()))?;
        // SAFETY: both methods have the same contract.
        unsafe { pins.pin(pages, kind) }
    }

    unsafe fn unpin(&self, handle: u64) {
        if let Some(pins) = &mut *process::pins() {
            // SAFETY: both methods have the same contract.
            unsafe { pins.unpin(handle) };
        }
    }

    fn yield_now(&self) {
        sched_yield();
    }

    fn futex_wait(&self, word: &AtomicU32, expected: u32, timeout: Duration) {
        let timeout = timeout.try_into().ok();
        // Every error is an early return.
        let _ = futex::wait(word, futex::Flags::PRIVATE, expected, timeout.as_ref());
    }

    fn futex_wake(&self, word: &AtomicU32) {
        let _ = futex::wake(word, futex::Flags::PRIVATE, i32::MAX as u32);
    }

    fn interrupt_sleep(&self) -> bool {
        device().map(Device::interrupt_sleep);
        true
    }

    fn has_thread_pointer(&self) -> bool {
        true
    }

    fn fence_other_threads(&self) -> bool {
        let fence = || membarrier(MembarrierCommand::PrivateExpedited);
        // A process must register before its first fence.
        let register = || membarrier(MembarrierCommand::RegisterPrivateExpedited);
        fence().or_else(|_| register().and_then(|()| fence())).is_ok()
    }
}
