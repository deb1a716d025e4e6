//! What differs between a QEMU guest and a process guest. Each function calls one or the other.
//!
//! They are functions and not a trait, so that an image links only those that it uses.
#![allow(unsafe_code)]

use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32};
use core::time::Duration;

use x86_64::PrivilegeLevel;
use x86_64::registers::control::Cr3;
use x86_64::registers::segmentation::{CS, Segment};

use crate::types::NewThread;
use crate::{layout, process, qemu};

/// Whether a thread has ever been spawned. Only the main thread can see it false.
static HAS_THREADS: AtomicBool = AtomicBool::new(false);

/// The privilege level tells the two kinds apart, even before anything is initialised.
fn in_qemu() -> bool {
    CS::get_reg().rpl() == PrivilegeLevel::Ring0
}

/// Enables the proxy's interrupt, and gives the mailbox.
pub(crate) fn open_device() -> NonNull<u8> {
    if in_qemu() { qemu::open_device() } else { process::open_device() }
}

pub(crate) fn ring_doorbell() {
    if in_qemu() { qemu::ring_doorbell() } else { process::ring_doorbell() }
}

/// Blocks this thread until the proxy's interrupt, as `Platform::sleep` describes.
pub(crate) fn wait_for_proxy(timeout: Duration) {
    if in_qemu() { qemu::wait_for_proxy(timeout) } else { process::wait_for_proxy(timeout) }
}

/// Ends the current [`wait_for_proxy`], or else the next.
pub(crate) fn end_wait_for_proxy() {
    if in_qemu() { qemu::end_wait_for_proxy() } else { process::end_wait_for_proxy() }
}

pub(crate) fn ring_file_server() {
    if in_qemu() { qemu::ring_file_server() } else { process::ring_file_server() }
}

/// Returns true if `is_done`. Otherwise it blocks this thread until the file server next wakes the
/// guest, at most for `timeout`.
pub(crate) fn wait_for_file_server(is_done: impl Fn() -> bool, timeout: Duration) -> bool {
    // The word rises with each wake-up, so one that comes after the look is not lost.
    let word = if in_qemu() { &qemu::WAKEUPS } else { &layout::file_channel().wakes };
    let seen = word.load(SeqCst);
    if is_done() {
        return true;
    }
    if in_qemu() {
        qemu::futex_wait(word, seen, timeout);
    } else {
        process::shared_futex_wait(word, seen, timeout);
    }
    false
}

/// Blocks this thread while `word` holds `expected`, at most for `timeout`. It may return early.
pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    if in_qemu() {
        qemu::futex_wait(word, expected, timeout);
    } else {
        process::futex_wait(word, expected, timeout);
    }
}

/// Wakes at most `count` of the threads that wait on `word`.
pub(crate) fn futex_wake(word: &AtomicU32, count: u32) {
    if !HAS_THREADS.load(Relaxed) {
        return;
    }
    if in_qemu() { qemu::futex_wake(word, count) } else { process::futex_wake(word, count) }
}

/// Blocks this thread, at most for `timeout`.
pub(crate) fn nap(timeout: Duration) {
    futex_wait(&AtomicU32::new(0), 0, timeout);
}

pub(crate) fn yield_now() {
    if !HAS_THREADS.load(Relaxed) {
        return;
    }
    if in_qemu() { qemu::yield_now() } else { process::yield_now() }
}

/// Starts a thread, or gives Linux's `errno`.
///
/// # Safety
/// Nothing else uses its stacks and storage, its entry may be called with its argument, and fewer
/// than `MAX_THREADS` spawned threads exist.
pub(crate) unsafe fn spawn(thread: NewThread) -> Result<(), i32> {
    if !HAS_THREADS.load(Relaxed) {
        if in_qemu() {
            // SAFETY: no other thread exists yet, so this is the one call, on the main thread.
            unsafe { qemu::enable_threads() };
        }
        HAS_THREADS.store(true, Relaxed);
    }
    // SAFETY: threads were enabled above. The caller answers for the stacks, entry and limit.
    unsafe {
        if in_qemu() {
            qemu::spawn(thread);
            Ok(())
        } else {
            process::spawn(thread)
        }
    }
}

/// Makes every other running thread execute a memory fence, and says whether it can.
pub(crate) fn fence_other_threads() -> bool {
    if in_qemu() {
        qemu::fence_other_threads();
        true
    } else {
        process::fence_other_threads()
    }
}

/// Tells the launcher that a console slot is filled.
pub(crate) fn announce_slot(number: u8) {
    if in_qemu() { qemu::announce_slot(number) } else { process::announce_slot(number) }
}

/// Makes `bytes` of RAM from `offset` on appear at `address` too. All three are whole pages.
/// Gives Linux's `errno` if it cannot.
///
/// # Safety
/// Nothing is mapped at `address`, and the caller owns that part of RAM for good.
pub(crate) unsafe fn map_ram(address: usize, offset: u64, bytes: usize) -> Result<(), i32> {
    if in_qemu() {
        // SAFETY: the caller owns these pages, and has chosen an address that is not mapped.
        unsafe { qemu::map_ram(address, offset, bytes) };
        Ok(())
    } else {
        process::map_ram(address, offset, bytes)
    }
}

/// Makes sure that RAM holds the image's code and read-only data, and says whether it does.
pub(crate) fn share_read_only_sections() -> bool {
    in_qemu() || process::share_read_only_sections()
}

pub(crate) fn halt(status: u8) -> ! {
    if in_qemu() { qemu::halt() } else { process::halt(status) }
}

/// Stops this thread for good, and keeps its stack for the launcher, which ends the guest.
pub(crate) fn stand_still() -> ! {
    if in_qemu() { qemu::halt() } else { process::stand_still() }
}

/// As [`Frame::page_table`](hermit_app_abi::Frame::page_table).
pub(crate) fn page_table() -> u64 {
    if in_qemu() { Cr3::read_raw().0.start_address().as_u64() } else { 0 }
}
