//! A mutex and a condition variable whose waiters sleep.
//!
//! They work as `std`'s do. There is no poisoning, because a panic ends the whole guest.
#![allow(unsafe_code)]

use core::cell::UnsafeCell;
use core::fmt;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::time::Duration;

use kernel_verbs::time::Instant;

use crate::machine::{futex_wait, futex_wake};

const UNLOCKED: u32 = 0;
const LOCKED: u32 = 1;
/// Locked, and a thread may be asleep, so the holder must wake one.
const CONTENDED: u32 = 2;
/// Most locks are held for less time than a sleep would take.
const SPINS: u32 = 200;

/// Lets one thread at a time use a value.
#[derive(Default)]
pub struct Mutex<T: ?Sized> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the thread that holds the one guard reaches the value.
unsafe impl<T: ?Sized + Send> Sync for Mutex<T> {}

/// Access to the value in a [`Mutex`]. Dropping it unlocks the mutex.
#[must_use = "the mutex is unlocked at once if the guard is not kept"]
pub struct MutexGuard<'a, T: ?Sized> {
    mutex: &'a Mutex<T>,
    /// Makes the guard `Sync` only if `T` is.
    value: PhantomData<&'a mut T>,
}

impl<T> Mutex<T> {
    /// An unlocked mutex.
    pub const fn new(value: T) -> Self {
        Self { state: AtomicU32::new(UNLOCKED), value: UnsafeCell::new(value) }
    }

    /// Gives up the mutex for its value.
    pub fn into_inner(self) -> T {
        self.value.into_inner()
    }
}

impl<T: ?Sized> Mutex<T> {
    /// Waits until the mutex is free, and locks it. A thread that holds it already waits for ever.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        if !try_acquire(&self.state) {
            acquire_contended(&self.state);
        }
        MutexGuard { mutex: self, value: PhantomData }
    }

    /// Locks the mutex if it is free.
    #[inline]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        try_acquire(&self.state).then(|| MutexGuard { mutex: self, value: PhantomData })
    }

    /// The value. No lock is needed, since nobody else can have the mutex.
    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

#[inline]
fn try_acquire(state: &AtomicU32) -> bool {
    state.compare_exchange(UNLOCKED, LOCKED, Acquire, Relaxed).is_ok()
}

#[cold]
fn acquire_contended(state: &AtomicU32) {
    // There is no `pause` in this loop, because TCG leaves the translated code for each one.
    if (0..SPINS).any(|_| state.load(Relaxed) == UNLOCKED && try_acquire(state)) {
        return;
    }
    while state.swap(CONTENDED, Acquire) != UNLOCKED {
        futex_wait(state, CONTENDED, Duration::MAX);
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for Mutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.try_lock() {
            Some(guard) => f.debug_tuple("Mutex").field(&&*guard).finish(),
            None => f.write_str("Mutex(<locked>)"),
        }
    }
}

impl<T: ?Sized> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mutex stays locked while this guard lives, so no other guard exists.
        unsafe { &*self.mutex.value.get() }
    }
}

impl<T: ?Sized> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: no other guard exists, and this one is borrowed exclusively.
        unsafe { &mut *self.mutex.value.get() }
    }
}

impl<T: ?Sized> Drop for MutexGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.mutex.state.swap(UNLOCKED, Release) == CONTENDED {
            futex_wake(&self.mutex.state, 1);
        }
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for MutexGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// Lets threads sleep until another has changed the value in a [`Mutex`].
#[derive(Debug, Default)]
pub struct Condvar {
    /// A waiter reads this before it unlocks the mutex, and sleeps only while it is unchanged.
    notifications: AtomicU32,
    /// Spares a notification the call to the scheduler when nobody waits.
    waiters: AtomicU32,
}

impl Condvar {
    /// A condition variable on which nobody waits.
    pub const fn new() -> Self {
        Self { notifications: AtomicU32::new(0), waiters: AtomicU32::new(0) }
    }

    /// Unlocks the mutex, sleeps until a notification, and locks it again. It may return without
    /// one, so check the condition afterwards, or use [`wait_while`](Self::wait_while).
    pub fn wait<'a, T>(&self, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        self.sleep(guard, Duration::MAX)
    }

    /// Waits for as long as `condition` holds.
    pub fn wait_while<'a, T>(
        &self,
        mut guard: MutexGuard<'a, T>,
        mut condition: impl FnMut(&mut T) -> bool,
    ) -> MutexGuard<'a, T> {
        while condition(&mut guard) {
            guard = self.wait(guard);
        }
        guard
    }

    /// Like [`wait`](Self::wait), but at most for `timeout`. Also says whether that has passed.
    pub fn wait_timeout<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        timeout: Duration,
    ) -> (MutexGuard<'a, T>, bool) {
        let end = Instant::now() + timeout;
        let guard = self.sleep(guard, timeout);
        (guard, Instant::now() >= end)
    }

    fn sleep<'a, T>(&self, guard: MutexGuard<'a, T>, timeout: Duration) -> MutexGuard<'a, T> {
        let (mutex, seen) = (guard.mutex, self.notifications.load(SeqCst));
        self.waiters.fetch_add(1, SeqCst);
        drop(guard);
        futex_wait(&self.notifications, seen, timeout);
        self.waiters.fetch_sub(1, Relaxed);
        mutex.lock()
    }

    /// Wakes one waiting thread.
    pub fn notify_one(&self) {
        self.notify(1);
    }

    /// Wakes every waiting thread.
    pub fn notify_all(&self) {
        self.notify(u32::MAX);
    }

    fn notify(&self, count: u32) {
        if self.waiters.load(SeqCst) != 0 {
            self.notifications.fetch_add(1, SeqCst);
            futex_wake(&self.notifications, count);
        }
    }
}
