//! Stands in for `src/sync.rs`, with loom's types.
#![allow(unsafe_code)]

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{self, Relaxed};

use crate::fault::Fault;

/// Small enough for a bias to change hands within a model.
pub const LOCKS_BEFORE_BIAS: u32 = 1;

fn unless_faulty(order: Ordering) -> Ordering {
    if Fault::NoOrdering.is_injected() { Relaxed } else { order }
}

macro_rules! atomics {
    ($($name:ident$(<$param:ident>)?: $value:ty),*) => {$(
        #[derive(Default)]
        pub struct $name$(<$param>)?(loom::sync::atomic::$name$(<$param>)?);

        impl$(<$param>)? $name$(<$param>)? {
            pub fn new(value: $value) -> Self {
                Self(loom::sync::atomic::$name::new(value))
            }

            pub fn load(&self, order: Ordering) -> $value {
                self.0.load(unless_faulty(order))
            }

            pub fn store(&self, value: $value, order: Ordering) {
                self.0.store(value, unless_faulty(order));
            }
        }
    )*};
}

atomics!(AtomicU32: u32, AtomicU64: u64, AtomicUsize: usize, AtomicPtr<T>: *mut T);

/// Each use counts as a write, so loom reports any two that are not ordered.
#[derive(Default)]
pub struct UnsafeCell<T>(loom::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(loom::cell::UnsafeCell::new(value))
    }

    pub fn get(&self) -> *mut T {
        self.0.with_mut(|value| value)
    }
}

#[derive(Default)]
pub struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

/// loom's types cannot be constants, so they are made at the first use.
pub struct RawMutex(OnceLock<(loom::sync::Mutex<bool>, loom::sync::Condvar)>);

// SAFETY: the flag is set only by a thread that has found it clear, under loom's mutex.
unsafe impl lock_api::RawMutex for RawMutex {
    const INIT: Self = Self(OnceLock::new());
    type GuardMarker = lock_api::GuardSend;

    fn lock(&self) {
        let (flag, cleared) = self.0.get_or_init(Default::default);
        let mut is_locked = flag.lock().unwrap();
        while *is_locked {
            is_locked = cleared.wait(is_locked).unwrap();
        }
        *is_locked = true;
    }

    fn try_lock(&self) -> bool {
        let (flag, _) = self.0.get_or_init(Default::default);
        !std::mem::replace(&mut flag.lock().unwrap(), true)
    }

    unsafe fn unlock(&self) {
        let (flag, cleared) = self.0.get().expect("it has been locked");
        *flag.lock().unwrap() = false;
        cleared.notify_one();
    }
}
