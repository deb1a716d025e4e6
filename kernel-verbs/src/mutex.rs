//! A mutex whose waiters sleep. A spin lock would waste a whole time slice whenever the kernel
//! preempts the thread that holds it.
#![allow(unsafe_code)]

use core::hint::spin_loop;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::time::Duration;

use crate::platform::{futex_wait, futex_wake};

pub(crate) type Mutex<T> = lock_api::Mutex<RawMutex, T>;

const UNLOCKED: u32 = 0;
const LOCKED: u32 = 1;
/// Locked, and another thread may be asleep on the word.
const CONTENDED: u32 = 2;

/// Most critical sections end within this many looks, which cost less than a sleep.
const SPINS: u32 = 100;

/// Public only so that sealed traits can name what contains it.
pub struct RawMutex(AtomicU32);

// SAFETY: a thread gets the lock only by an atomic exchange that finds `UNLOCKED`, and only the
// holder stores that value again. Acquire and release order the holders' accesses.
unsafe impl lock_api::RawMutex for RawMutex {
    const INIT: Self = Self(AtomicU32::new(UNLOCKED));
    type GuardMarker = lock_api::GuardSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.lock_contended();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.compare_exchange(UNLOCKED, LOCKED, Acquire, Relaxed).is_ok()
    }

    #[inline]
    unsafe fn unlock(&self) {
        if self.0.swap(UNLOCKED, Release) == CONTENDED {
            futex_wake(&self.0);
        }
    }

    #[inline]
    fn is_locked(&self) -> bool {
        self.0.load(Relaxed) != UNLOCKED
    }
}

impl RawMutex {
    #[cold]
    fn lock_contended(&self) {
        for _ in 0..SPINS {
            match self.0.load(Relaxed) {
                UNLOCKED if lock_api::RawMutex::try_lock(self) => return,
                CONTENDED => break,
                _ => spin_loop(),
            }
        }
        while self.0.swap(CONTENDED, Acquire) != UNLOCKED {
            futex_wait(&self.0, CONTENDED, Duration::MAX);
        }
    }
}
