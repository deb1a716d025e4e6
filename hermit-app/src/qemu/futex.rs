//! Blocking and waking, with or without a scheduler.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::time::Duration;

use kernel_verbs::time::Instant;
use x86_64::instructions::interrupts;

use super::apic::{self, PROXY_INTERRUPTED};
use super::cpu;

pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    let deadline = (Instant::now() + timeout).ticks();
    if word.load(SeqCst) == expected {
        // SAFETY: without a scheduler, interrupts are off and there is only one processor.
        apic::interrupt_by(unsafe { cpu::this() }, deadline);
        cpu::wait_for_interrupt();
    }
}

pub(crate) fn futex_wake(_word: &AtomicU32, _count: u32) {}

pub(crate) fn yield_now() {}

pub(crate) fn fence_other_threads() {}

pub(crate) fn wait_for_proxy(timeout: Duration) {
    futex_wait(&PROXY_INTERRUPTED, 0, timeout);
    // The caller looks for work after this, so an interrupt that is forgotten here loses nothing.
    PROXY_INTERRUPTED.swap(0, SeqCst);
}

pub(crate) fn end_wait_for_proxy() {
    PROXY_INTERRUPTED.store(1, SeqCst);
    futex_wake(&PROXY_INTERRUPTED, u32::MAX);
}
