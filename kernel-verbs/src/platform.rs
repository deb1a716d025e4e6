//! What a kernel supplies.
#![allow(unsafe_code)]

use alloc::string::String;
use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};
use core::time::Duration;

use kernel_verbs_abi::mailbox::{MAILBOX_LINES, Mailbox};
use kernel_verbs_abi::shared::SharedLines;
use kernel_verbs_abi::verbs::Errno;
use spin::Once;

/// The kernel's side of the hypercall device. Pass it to [`attach`](crate::attach).
///
/// The library also needs a global allocator whose memory has physical addresses, and a time stamp
/// counter that runs at a constant rate.
///
/// # Safety
/// - [`mailbox`](Self::mailbox) points to [`MAILBOX_BYTES`](crate::MAILBOX_BYTES) of page-aligned
///   memory that stays mapped, and that nothing else in the guest uses.
/// - A page keeps the address that [`physical_address`](Self::physical_address) gave for as long as
///   it is allocated and [pinned](Self::pin). The device reads and writes it there.
/// - [`has_thread_pointer`](Self::has_thread_pointer) and
///   [`fence_other_threads`](Self::fence_other_threads) always give the same answer, and it is true
///   only if what they describe holds.
pub unsafe trait Platform: Sync {
    /// The device's shared memory.
    fn mailbox(&self) -> NonNull<u8>;

    /// Wakes the proxy.
    fn ring_doorbell(&self);

    /// Waits for the proxy's interrupt, at most for `timeout`. It may return early. An interrupt
    /// that came since the last call must end this one at once. One thread at a time calls it,
    /// but not always the same one.
    fn sleep(&self, timeout: Duration);

    /// The guest-physical address of the byte at a virtual `address`, if the proxy can reach it.
    fn physical_address(&self, address: usize) -> Option<u64>;

    /// Gives whole `pages` physical addresses until [`unpin`](Self::unpin) gets the handle that this
    /// returns. Pins may overlap. A refusal says why, in words for the user. A kernel whose pages
    /// always have physical addresses keeps this default.
    ///
    /// # Safety
    /// The pages are what `kind` says, and no thread unmaps them during the call.
    unsafe fn pin(&self, pages: Range<usize>, kind: PinKind) -> Result<u64, (Errno, String)> {
        let _ = (pages, kind);
        Ok(0)
    }

    /// Undoes a [`pin`](Self::pin), once the device has let go of the pages.
    ///
    /// # Safety
    /// Each handle is given back once. [`PinKind::Fresh`] pages are still allocated, and nothing
    /// uses them any more.
    unsafe fn unpin(&self, handle: u64) {
        let _ = handle;
    }

    /// Lets other threads of the guest run. It is called during a long spin and before each sleep,
    /// so it should be cheap when none is waiting for the processor.
    fn yield_now(&self) {}

    /// Blocks the calling thread while `word` holds `expected`, at most for `timeout`. It may
    /// return early, so a kernel without threads keeps this default.
    fn futex_wait(&self, word: &AtomicU32, expected: u32, timeout: Duration) {
        let _ = (word, expected, timeout);
        self.yield_now();
    }

    /// Wakes every thread that is in [`futex_wait`](Self::futex_wait) on `word`.
    fn futex_wake(&self, word: &AtomicU32) {
        let _ = word;
    }

    /// Ends another thread's [`sleep`](Self::sleep), or else the next one, as an interrupt would.
    /// Returns false if the kernel cannot, as this default does. A thread that waits for a waker
    /// then sleeps in short naps. A kernel without threads has nothing to end, and returns true.
    fn interrupt_sleep(&self) -> bool {
        false
    }

    /// Whether the word at `fs:0` is readable on every thread, and is a nonzero value that no other
    /// running thread has, as with x86-64 thread-local storage. Each thread then gets a submission
    /// ring of its own.
    fn has_thread_pointer(&self) -> bool {
        false
    }

    /// Makes every other running thread execute a full memory fence before this returns, as Linux's
    /// `membarrier` does. With one processor there is nothing to do. Returns false if the kernel
    /// cannot. Without it and the thread pointer, every post and poll takes a mutex.
    fn fence_other_threads(&self) -> bool {
        false
    }
}

/// What pages are [pinned](Platform::pin) for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PinKind {
    /// The application's memory, which the device only reads.
    Read,
    /// The application's memory, which the device may write.
    Write,
    /// Zeroed pages that the library has just allocated, and frees straight after the unpin. No other
    /// thread touches them during either call.
    Fresh,
}

/// Kernels add a timeout to their clocks, so none is given one that could overflow.
pub(crate) const LONGEST_FUTEX_WAIT: Duration = Duration::from_secs(3600);

static PLATFORM: Once<&'static dyn Platform> = Once::new();

/// Makes `platform` the one on which this library's threads block.
pub(crate) fn install(platform: &'static dyn Platform) {
    PLATFORM.call_once(|| platform);
}

pub(crate) fn installed() -> Option<&'static dyn Platform> {
    PLATFORM.get().copied()
}

/// [`Platform::futex_wait`]. Until the guest has attached it returns at once.
pub fn futex_wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    if let Some(platform) = PLATFORM.get() {
        platform.futex_wait(word, expected, timeout.min(LONGEST_FUTEX_WAIT));
    }
}

/// [`Platform::futex_wake`].
pub fn futex_wake(word: &AtomicU32) {
    if let Some(platform) = PLATFORM.get() {
        platform.futex_wake(word);
    }
}

pub(crate) fn mailbox_lines(platform: &'static dyn Platform) -> SharedLines<MAILBOX_LINES> {
    // SAFETY: whoever implements `Platform` promises this many aligned lines, which stay mapped.
    unsafe { SharedLines::new(platform.mailbox(), MAILBOX_LINES) }
}

static NEVER_STOPPED: AtomicU64 = AtomicU64::new(0);
/// The mailbox's count of the ticks for which the guest was stopped.
static STOPPED_TICKS: AtomicPtr<AtomicU64> = AtomicPtr::new((&raw const NEVER_STOPPED).cast_mut());

/// Makes the clock stand still whenever the host stops the guest.
pub(crate) fn follow_stops(platform: &'static dyn Platform) {
    let mailbox = Mailbox::new(mailbox_lines(platform));
    STOPPED_TICKS.store(core::ptr::from_ref(mailbox.stopped_ticks()).cast_mut(), Release);
}

/// The time stamp counter, less the time for which the guest was stopped.
#[inline(always)]
pub(crate) fn read_time_stamp() -> u64 {
    // SAFETY: it points to a static or into the mailbox, which stays mapped.
    let stopped = unsafe { &*STOPPED_TICKS.load(Acquire) };
    loop {
        let (before, now) = (stopped.load(Acquire), read_raw_time_stamp());
        // A stop between the two readings would make the clock jump.
        if stopped.load(Acquire) == before {
            return now.wrapping_sub(before);
        }
    }
}

#[inline(always)]
pub(crate) fn read_raw_time_stamp() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { core::arch::x86_64::_rdtsc() }
}
