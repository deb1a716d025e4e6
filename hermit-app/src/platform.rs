//! The runtime as `kernel-verbs` sees it.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use core::ptr::NonNull;
use core::sync::atomic::AtomicU32;
use core::time::Duration;

use crate::{machine, memory};

struct Platform {
    mailbox: NonNull<u8>,
}

// SAFETY: the pointer is only handed on, and the mapping behind it is never removed.
unsafe impl Sync for Platform {}

// SAFETY: the mailbox stays mapped, no page of RAM ever moves, and `tls` gives each thread a
// control block of its own at `fs:0`. A process guest asks Linux only once whether it can fence.
unsafe impl kernel_verbs::Platform for Platform {
    fn mailbox(&self) -> NonNull<u8> {
        self.mailbox
    }

    fn ring_doorbell(&self) {
        machine::ring_doorbell();
    }

    fn sleep(&self, timeout: Duration) {
        machine::wait_for_proxy(timeout);
    }

    fn physical_address(&self, address: usize) -> Option<u64> {
        memory::physical_address(address)
    }

    fn yield_now(&self) {
        machine::yield_now();
    }

    fn futex_wait(&self, word: &AtomicU32, expected: u32, timeout: Duration) {
        machine::futex_wait(word, expected, timeout);
    }

    fn futex_wake(&self, word: &AtomicU32) {
        machine::futex_wake(word, u32::MAX);
    }

    fn interrupt_sleep(&self) -> bool {
        machine::end_wait_for_proxy();
        true
    }

    fn has_thread_pointer(&self) -> bool {
        true
    }

    fn fence_other_threads(&self) -> bool {
        machine::fence_other_threads()
    }
}

pub(crate) fn attach_to_proxy() -> Result<(), kernel_verbs::Error> {
    kernel_verbs::attach(Box::leak(Box::new(Platform { mailbox: machine::open_device() })))
}
