//! What the data path needs from the kernel's threads: who is running, and an asymmetric fence.
#![allow(unsafe_code)]

use core::hint::spin_loop;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU32, compiler_fence};
use core::time::Duration;

use spin::Once;

use crate::platform::{self, futex_wait};

/// A nonzero number that no other running thread has, if the kernel gives one.
pub(crate) fn current() -> Option<usize> {
    static HAS_POINTER: Once<bool> = Once::new();
    let platform = platform::installed()?;
    // SAFETY: the platform has just said that it has a thread pointer.
    HAS_POINTER.call_once(|| platform.has_thread_pointer()).then(|| unsafe { current_unchecked() })
}

/// As [`current`], in one instruction.
///
/// # Safety
/// [`current`] has given a number before, on any thread.
#[inline(always)]
pub(crate) unsafe fn current_unchecked() -> usize {
    let thread;
    // SAFETY: `current` gives a number only if the platform promises that every thread can read
    // this word.
    unsafe {
        core::arch::asm!(
            "mov {}, fs:[0]", out(reg) thread, options(nostack, readonly, preserves_flags),
        );
    }
    thread
}

/// Whether [`heavy_fence`] works on this kernel.
pub(crate) fn has_heavy_fence() -> bool {
    static WORKS: Once<bool> = Once::new();
    platform::installed()
        .is_some_and(|platform| *WORKS.call_once(|| platform.fence_other_threads()))
}

/// Costs no instruction, yet acts as a full fence towards a thread that calls [`heavy_fence`].
#[inline(always)]
pub(crate) fn light_fence() {
    compiler_fence(SeqCst);
}

/// Makes every thread execute a full fence. Call it only if [`has_heavy_fence`] says so.
pub(crate) fn heavy_fence() {
    core::sync::atomic::fence(SeqCst);
    let fenced = platform::installed().is_some_and(|platform| platform.fence_other_threads());
    assert!(fenced, "Platform::fence_other_threads has changed its answer");
}

/// Waits for something that another thread finishes within a few instructions, unless the kernel
/// has preempted it.
pub(crate) fn wait_briefly(is_done: impl Fn() -> bool) {
    const SPINS: u32 = 100;
    const NAP: Duration = Duration::from_micros(50);

    for _ in 0..SPINS {
        if is_done() {
            return;
        }
        spin_loop();
    }
    while !is_done() {
        // Nobody wakes this word. A nap lets the other thread run, even if its priority is lower.
        futex_wait(&AtomicU32::new(0), 0, NAP);
    }
}
