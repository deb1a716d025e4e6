//! The part of a thread that only the thread itself reaches.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::any::Any;
use core::cell::RefCell;

use super::handle::Thread;
use crate::tls;

/// `tls::state` holds its address.
pub(super) struct State {
    pub thread: Thread,
    /// The thread-local values, by the index of their key.
    pub locals: RefCell<Vec<Option<Rc<dyn Any>>>>,
}

impl State {
    pub fn new(thread: Thread) -> Self {
        Self { thread, locals: RefCell::default() }
    }
}

pub(super) fn with_state<T>(act: impl FnOnce(&State) -> T) -> T {
    // Only the main thread starts without one.
    if tls::state() == 0 {
        tls::set_state(Box::into_raw(Box::new(State::new(Thread::new()))) as usize);
    }
    // SAFETY: the address is that of this thread's own state, which lives until the thread ends.
    act(unsafe { &*(tls::state() as *const State) })
}

/// A handle to the thread that calls it.
pub fn current() -> Thread {
    with_state(|state| state.thread.clone())
}
