//! Blocking and waking, with or without a scheduler.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::time::Duration;

use kernel_verbs::time::Instant;
use x86_64::instructions::interrupts;

use super::apic::{self, PROXY_INTERRUPTED};
use super::context::{HAS_READY_THREAD, HAS_SCHEDULER, Request, call_scheduler};
use super::cpu;

/// Makes a request, unless the guest is reporting an exception or a scheduler's panic. Those are
/// the only callers that have interrupts off, and they must keep their processor.
fn request(request: Request<'_>) {
    if HAS_SCHEDULER.load(Relaxed) && interrupts::are_enabled() {
        // SAFETY: there is a scheduler, and only threads run with interrupts on.
        unsafe { call_scheduler(request) };
    }
}

/// Blocks this thread while `word` holds `expected`, at most for `timeout`. It may return early.
pub fn futex_wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    let deadline = (Instant::now() + timeout).ticks();
    if HAS_SCHEDULER.load(Relaxed) {
        request(Request::Wait { word, expected, deadline });
    } else if word.load(SeqCst) == expected {
        // SAFETY: without a scheduler, interrupts are off and there is only one processor.
        apic::interrupt_by(unsafe { cpu::this() }, deadline);
        cpu::wait_for_interrupt();
    }
}

/// Wakes at most `count` of the threads that wait on `word`.
pub fn futex_wake(word: &AtomicU32, count: u32) {
    request(Request::Wake { word, count });
}

pub(crate) fn yield_now() {
    if HAS_READY_THREAD.load(Relaxed) {
        request(Request::Yield);
    }
}

/// Makes every running thread enter the scheduler. That takes a lock, which is a full fence.
pub fn fence_other_threads() {
    request(Request::Fence);
}

pub(crate) fn wait_for_proxy(timeout: Duration) {
    futex_wait(&PROXY_INTERRUPTED, 0, timeout);
    // The caller looks for work after this, so an interrupt that is forgotten here loses nothing.
    PROXY_INTERRUPTED.swap(0, SeqCst);
}

pub(crate) fn end_wait_for_proxy() {
    PROXY_INTERRUPTED.store(1, SeqCst);
    futex_wake(&PROXY_INTERRUPTED, u32::MAX);
}
