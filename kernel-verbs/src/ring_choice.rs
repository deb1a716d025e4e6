//! Which of a context's submission rings a queue posts to.
//!
//! Each thread has a ring of its own, and a queue follows the thread that posts to it. Only requests
//! on one ring keep their order, so a queue pair moves only after the proxy has taken all that it
//! left on the old ring. Until then, the new thread posts to the old ring.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Release};

use crate::biased_lock::{BiasedLock, Guard};
use crate::sync::AtomicPtr;

/// The rings of one context.
pub(crate) trait RingSet {
    type Ring;

    /// The ring that every context has.
    fn first(&self) -> &BiasedLock<Self::Ring>;
    /// The calling thread's ring, if it has one or can get one.
    fn own(&self) -> Option<&BiasedLock<Self::Ring>>;
}

/// The present ring of one queue.
pub(crate) struct RingChoice<S: RingSet> {
    /// Points to a ring that `rings` has lent.
    current: AtomicPtr<BiasedLock<S::Ring>>,
    rings: Arc<S>,
}

impl<S: RingSet> RingChoice<S> {
    pub fn new(rings: Arc<S>) -> Self {
        Self { current: AtomicPtr::new(ptr::from_ref(rings.first()).cast_mut()), rings }
    }

    #[inline(always)]
    fn current(&self) -> &BiasedLock<S::Ring> {
        // SAFETY: the pointer came from a shared borrow of `rings`, which this value keeps alive
        // and never borrows exclusively.
        unsafe { &*self.current.load(Acquire) }
    }

    /// Locks the ring of a queue pair, for a post. The queue pair first moves to this thread's ring
    /// if `may_leave` agrees, which is called with the old ring locked.
    ///
    /// A queue moves only under the lock of its ring. So of the guards that this and
    /// [`lock_in_place`](Self::lock_in_place) give, one exists at a time.
    #[inline(always)]
    pub fn lock(&self, may_leave: impl FnOnce(&S::Ring) -> bool) -> Guard<'_, S::Ring> {
        // The owner need not check that the queue is still there: a move would have cost it its bias.
        self.current().lock_if_owner().unwrap_or_else(|| self.move_and_lock(may_leave))
    }

    #[cold]
    #[inline(never)]
    fn move_and_lock(&self, may_leave: impl FnOnce(&S::Ring) -> bool) -> Guard<'_, S::Ring> {
        if let Some(own) = self.rings.own().filter(|&own| !ptr::eq(own, self.current())) {
            let old = self.lock_contended();
            if !may_leave(&old) {
                return old;
            }
            self.current.store(ptr::from_ref(own).cast_mut(), Release);
        }
        self.lock_contended()
    }

    /// Locks the ring of a queue pair, and leaves the queue pair there.
    #[inline(always)]
    pub fn lock_in_place(&self) -> Guard<'_, S::Ring> {
        self.current().lock_if_owner().unwrap_or_else(|| self.lock_contended())
    }

    #[cold]
    #[inline(never)]
    fn lock_contended(&self) -> Guard<'_, S::Ring> {
        loop {
            let ring = self.current();
            let guard = ring.lock();
            if ptr::eq(ring, self.current()) {
                return guard;
            }
        }
    }
}

/// For a queue whose requests need no order between threads, so that each uses its own ring.
pub(crate) struct RingHint<S: RingSet>(RingChoice<S>);

impl<S: RingSet> RingHint<S> {
    pub fn new(rings: Arc<S>) -> Self {
        Self(RingChoice::new(rings))
    }

    /// Locks this thread's ring, or else the first.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, S::Ring> {
        self.0.current().lock_if_owner().unwrap_or_else(|| self.find_and_lock())
    }

    #[cold]
    #[inline(never)]
    fn find_and_lock(&self) -> Guard<'_, S::Ring> {
        let ring = self.0.rings.own().unwrap_or(self.0.rings.first());
        self.0.current.store(ptr::from_ref(ring).cast_mut(), Release);
        ring.lock()
    }
}
