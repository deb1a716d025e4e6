//! The part of a thread that other threads can reach.

use alloc::sync::Arc;
use core::fmt;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64};
use core::time::Duration;

use kernel_verbs::time::Instant;

use crate::machine::{futex_wait, futex_wake};

// The values of `Shared::parking`.
const RUNNING: u32 = 0;
const PARKED: u32 = 1;
/// `unpark` was called, and no `park` has used that up.
const UNPARKED: u32 = 2;

/// A handle to a thread.
#[derive(Clone)]
pub struct Thread(Arc<Shared>);

struct Shared {
    id: ThreadId,
    parking: AtomicU32,
    /// 1 once the thread's function has returned and its thread-local values are dropped.
    finished: AtomicU32,
}

/// Tells a thread from every other that the guest has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ThreadId(u64);

impl Thread {
    pub(super) fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);

        let id = ThreadId(NEXT_ID.fetch_add(1, Relaxed));
        Self(Arc::new(Shared { id, parking: RUNNING.into(), finished: 0.into() }))
    }

    /// The thread's identifier.
    pub fn id(&self) -> ThreadId {
        self.0.id
    }

    /// Ends the thread's current [`park`](super::park), or else its next.
    pub fn unpark(&self) {
        if self.0.parking.swap(UNPARKED, Release) == PARKED {
            futex_wake(&self.0.parking, 1);
        }
    }

    /// Only the thread itself calls this.
    pub(super) fn park(&self, timeout: Duration) {
        let (parking, end) = (&self.0.parking, Instant::now() + timeout);
        if parking.compare_exchange(RUNNING, PARKED, Relaxed, Relaxed).is_ok() {
            while parking.load(Relaxed) == PARKED && Instant::now() < end {
                futex_wait(parking, PARKED, end - Instant::now());
            }
        }
        parking.swap(RUNNING, Acquire);
    }

    pub(super) fn finish(&self) {
        self.0.finished.store(1, Release);
        futex_wake(&self.0.finished, u32::MAX);
    }

    pub(super) fn is_finished(&self) -> bool {
        self.0.finished.load(Acquire) == 1
    }

    pub(super) fn wait_until_finished(&self) {
        while !self.is_finished() {
            futex_wait(&self.0.finished, 0, Duration::MAX);
        }
    }
}

impl fmt::Debug for Thread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Thread").field("id", &self.id()).finish_non_exhaustive()
    }
}
