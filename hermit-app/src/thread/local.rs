//! Thread-local values.

use alloc::rc::Rc;
use core::any::Any;
use core::cell::{Cell, RefCell};
use core::fmt;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use super::current::with_state;

/// Dropping one value can create another. As in POSIX, that is followed for this many rounds.
const DROP_ROUNDS: usize = 4;

/// Declares statics of which each thread has a value of its own, as `std::thread_local!` does.
///
/// Each is a [`LocalKey`](crate::thread::LocalKey).
#[macro_export]
macro_rules! thread_local {
    ($($(#[$attribute:meta])* $visibility:vis static $name:ident: $type:ty = $value:expr);* $(;)?) => {$(
        $(#[$attribute])*
        $visibility static $name: $crate::thread::LocalKey<$type> =
            $crate::thread::LocalKey::new(|| $value);
    )*};
}

/// A static from [`thread_local!`](crate::thread_local).
///
/// A thread's value is made when the thread first uses it, and dropped when the thread ends. The
/// main thread's values are never dropped.
pub struct LocalKey<T: 'static> {
    make: fn() -> T,
    /// The key's index in each thread's table, or zero until its first use.
    index: AtomicUsize,
}

impl<T> LocalKey<T> {
    #[doc(hidden)]
    pub const fn new(make: fn() -> T) -> Self {
        Self { make, index: AtomicUsize::new(0) }
    }

    /// Calls `act` with this thread's value.
    pub fn with<R>(&'static self, act: impl FnOnce(&T) -> R) -> R {
        let index = self.index();
        let found = with_state(|state| state.locals.borrow().get(index).cloned().flatten());
        let value = found.unwrap_or_else(|| self.make_value(index));
        act(value.downcast_ref().expect("only this key uses its index"))
    }

    fn index(&self) -> usize {
        static NEXT_INDEX: AtomicUsize = AtomicUsize::new(1);

        if self.index.load(Relaxed) == 0 {
            // If another thread is quicker, its index stands.
            let fresh = NEXT_INDEX.fetch_add(1, Relaxed);
            let _ = self.index.compare_exchange(0, fresh, Relaxed, Relaxed);
        }
        self.index.load(Relaxed)
    }

    #[cold]
    fn make_value(&self, index: usize) -> Rc<dyn Any> {
        // The table is not borrowed yet, because `make` may use other keys.
        let value: Rc<dyn Any> = Rc::new((self.make)());
        with_state(|state| {
            let mut locals = state.locals.borrow_mut();
            if locals.len() <= index {
                locals.resize(index + 1, None);
            }
            locals[index].get_or_insert_with(|| value.clone()).clone()
        })
    }
}

impl<T> LocalKey<Cell<T>> {
    /// A copy of this thread's value.
    pub fn get(&'static self) -> T
    where
        T: Copy,
    {
        self.with(Cell::get)
    }

    /// Sets this thread's value.
    pub fn set(&'static self, value: T) {
        self.with(|cell| cell.set(value));
    }
}

impl<T> LocalKey<RefCell<T>> {
    /// Calls `act` with this thread's value, borrowed.
    pub fn with_borrow<R>(&'static self, act: impl FnOnce(&T) -> R) -> R {
        self.with(|cell| act(&cell.borrow()))
    }

    /// Calls `act` with this thread's value, borrowed mutably.
    pub fn with_borrow_mut<R>(&'static self, act: impl FnOnce(&mut T) -> R) -> R {
        self.with(|cell| act(&mut cell.borrow_mut()))
    }
}

impl<T> fmt::Debug for LocalKey<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalKey").finish_non_exhaustive()
    }
}

/// Drops this thread's values one by one, so that each destructor can still use the others.
pub(super) fn drop_values() {
    with_state(|state| {
        for _ in 0..DROP_ROUNDS {
            let count = state.locals.borrow().len();
            for index in (0..count).rev() {
                let value = state.locals.borrow_mut()[index].take();
                drop(value);
            }
        }
        state.locals.take().into_iter().for_each(core::mem::forget);
    });
}
