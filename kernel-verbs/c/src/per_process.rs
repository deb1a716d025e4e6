//! Statics that start afresh in the child of a `fork`.

use alloc::boxed::Box;
use core::ptr;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::system::Process;

/// A value for each process. A child never touches its parent's, whose locks may be held for ever.
pub(crate) struct PerProcess<T>(AtomicPtr<(Process, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    pub fn get(&self) -> &'static T {
        loop {
            let old = self.0.load(Acquire);
            // SAFETY: a pointer that was stored came from a box, which is never freed.
            if let Some((process, value)) = unsafe { old.as_ref() }
                && process.is_current()
            {
                return value;
            }
            let new = Box::into_raw(Box::new((Process::current(), T::default())));
            if self.0.compare_exchange(old, new, AcqRel, Acquire).is_err() {
                // SAFETY: it came from a box just now, and no other thread has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}
