//! A lock that costs no atomic instruction while only one thread uses it.
//!
//! The lock can be *biased* to one thread, its owner. The owner enters by marking itself as inside
//! and then checking that the bias is still its own. Every other thread takes a mutex and *revokes*
//! the bias: it clears it, fences all threads, and waits until the owner is outside. Because of that
//! fence, either the owner sees that the bias is gone, or the other thread sees the owner's mark.
//!
//! From then on everyone takes the mutex, until one thread has been alone for long enough to get
//! the bias. So a queue that moves to another thread is soon as fast as before.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use lock_api::RawMutex as _;

use crate::sync::{AtomicPtr, AtomicUsize, LOCKS_BEFORE_BIAS, RawMutex, UnsafeCell};
use crate::threads;

/// No thread has this number.
const INSIDE: usize = 0;

/// It has cache lines of its own, so that threads with different locks do not disturb each other.
#[repr(C, align(64))]
pub(crate) struct BiasedLock<T> {
    /// Null, or one of `history.owners`. Only a holder of the mutex changes it.
    owner: AtomicPtr<Owner>,
    value: UnsafeCell<T>,
    mutex: RawMutex,
    /// Only a holder of the mutex touches it.
    history: UnsafeCell<History>,
}

// SAFETY: only the thread with the one guard reaches the value, and only the holder of the mutex
// reaches the history.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// A thread that has had the bias. Each has a mark of its own, because a thread that has just lost
/// the bias may still write its mark once more.
#[repr(align(64))]
struct Owner {
    thread: usize,
    /// [`INSIDE`], or else the thread's number. Only that thread writes it.
    mark: AtomicUsize,
}

#[derive(Default)]
struct History {
    /// They stay until the lock is dropped, since any thread may still hold a pointer to one.
    owners: Vec<Arc<Owner>>,
    /// Only the first owner may get the bias.
    is_reserved: bool,
    last_thread: usize,
    /// How often in a row `last_thread` has taken the mutex.
    streak: u32,
}

impl History {
    fn admits(&self, thread: usize) -> bool {
        !self.is_reserved || self.owners.first().is_some_and(|first| first.thread == thread)
    }

    fn owner(&mut self, thread: usize) -> *mut Owner {
        let known = self.owners.iter().position(|owner| owner.thread == thread);
        let index = known.unwrap_or_else(|| {
            self.owners.push(Arc::new(Owner { thread, mark: AtomicUsize::new(thread) }));
            self.owners.len() - 1
        });
        Arc::as_ptr(&self.owners[index]).cast_mut()
    }
}

/// The calling thread, if this kernel has all that a bias needs.
fn thread_for_bias() -> Option<usize> {
    threads::current().filter(|_| threads::has_heavy_fence())
}

impl<T> BiasedLock<T> {
    /// A lock that is biased to the calling thread.
    pub fn new(value: T) -> Self {
        Self::biased(value, false)
    }

    /// A lock that is biased to the calling thread, and never to another.
    pub fn reserved(value: T) -> Self {
        Self::biased(value, true)
    }

    fn biased(value: T, is_reserved: bool) -> Self {
        let mut history =
            History { owners: Vec::with_capacity(1), is_reserved, ..History::default() };
        let owner = thread_for_bias().map_or(ptr::null_mut(), |thread| history.owner(thread));
        Self {
            owner: AtomicPtr::new(owner),
            value: UnsafeCell::new(value),
            mutex: RawMutex::INIT,
            history: UnsafeCell::new(history),
        }
    }

    /// Waits for the lock. A thread that holds it already waits for ever.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        match self.lock_if_owner() {
            Some(guard) => guard,
            None => {
                self.lock_mutex();
                Guard { lock: self, owner: None, stays_on_its_thread: PhantomData }
            }
        }
    }

    /// Takes the lock only if it is biased to this thread. In that case no other thread has held it
    /// since this one last did.
    #[inline(always)]
    pub fn lock_if_owner(&self) -> Option<Guard<'_, T>> {
        let pointer = self.owner.load(Acquire);
        // SAFETY: the history keeps every owner for as long as the lock lives.
        let owner = unsafe { pointer.as_ref() }?;
        // SAFETY: an owner is made only from a number that `threads::current` gave.
        if owner.mark.load(Relaxed) != unsafe { threads::current_unchecked() } {
            return None;
        }
        owner.mark.store(INSIDE, Relaxed);
        threads::light_fence();
        if self.owner.load(Relaxed) != pointer {
            core::hint::cold_path();
            owner.mark.store(owner.thread, Release);
            return None;
        }
        Some(Guard { lock: self, owner: Some(owner), stays_on_its_thread: PhantomData })
    }

    #[cold]
    #[inline(never)]
    fn lock_mutex(&self) {
        self.mutex.lock();
        // SAFETY: the history keeps every owner for as long as the lock lives.
        if let Some(owner) = unsafe { self.owner.load(Relaxed).as_ref() } {
            self.owner.store(ptr::null_mut(), Relaxed);
            threads::heavy_fence();
            threads::wait_briefly(|| owner.mark.load(Acquire) != INSIDE);
        }
    }

    /// # Safety
    /// This thread holds the mutex, and no longer uses the value.
    #[cold]
    #[inline(never)]
    unsafe fn unlock_mutex(&self) {
        if let Some(thread) = thread_for_bias() {
            // SAFETY: the caller holds the mutex, which guards the history.
            let history = unsafe { &mut *self.history.get() };
            history.streak = if history.last_thread == thread { history.streak + 1 } else { 1 };
            history.last_thread = thread;
            if history.streak == LOCKS_BEFORE_BIAS {
                history.streak = 0;
                if history.admits(thread) {
                    self.owner.store(history.owner(thread), Release);
                }
            }
        }
        // SAFETY: the caller holds the mutex.
        unsafe { self.mutex.unlock() };
    }
}

/// Access to the value. Dropping it releases the lock.
pub(crate) struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// Absent if the thread has taken the mutex.
    owner: Option<&'a Owner>,
    stays_on_its_thread: PhantomData<*mut T>,
}

impl<'a, T> Guard<'a, T> {
    /// The lock that `guard` holds.
    #[inline(always)]
    pub fn source(guard: &Self) -> &'a BiasedLock<T> {
        guard.lock
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: either the owner is inside with its bias intact, or this thread holds the mutex
        // and has seen the last owner outside. Both exclude every other guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: no other guard exists, as `deref` explains, and this one is borrowed exclusively.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.owner {
            Some(owner) => owner.mark.store(owner.thread, Release),
            // SAFETY: a guard without an owner is made only after `lock_mutex`, and this is its end.
            None => unsafe { self.lock.unlock_mutex() },
        }
    }
}
