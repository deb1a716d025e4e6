//! The events of a channel, behind a descriptor that is readable while there are any.

use alloc::collections::VecDeque;
use core::ffi::c_int;

use kernel_verbs::internal::Mutex;

use crate::failure::Result;
use crate::system::system;

pub(crate) struct EventQueue<T> {
    fd: c_int,
    state: Mutex<State<T>>,
}

struct State<T> {
    events: VecDeque<T>,
    /// Whether the descriptor has a signal that no thread has yet accounted for.
    is_signalled: bool,
}

impl<T> EventQueue<T> {
    pub fn new() -> Result<Self> {
        let state = State { events: VecDeque::new(), is_signalled: false };
        Ok(Self { fd: system().open_eventfd()?, state: Mutex::new(state) })
    }

    pub fn fd(&self) -> c_int {
        self.fd
    }

    pub fn push(&self, event: T) {
        self.edit(|events| events.push_back(event));
    }

    /// Changes the queue, and then makes the descriptor agree with it.
    pub fn edit<R>(&self, change: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let mut state = self.state.lock();
        let outcome = change(&mut state.events);
        self.update_descriptor(&mut state);
        outcome
    }

    /// Passes the oldest event to `take`, while the queue is still locked. It waits as a `read` of
    /// the descriptor does. The thread may be cancelled meanwhile, so callers hold nothing that
    /// must be dropped.
    pub fn pop<R>(&self, take: impl FnOnce(T) -> R + Copy) -> Result<R> {
        loop {
            {
                let mut state = self.state.lock();
                if let Some(event) = state.events.pop_front() {
                    self.update_descriptor(&mut state);
                    return Ok(take(event));
                }
            }
            system().wait_eventfd(self.fd)?;
            // The signal that this thread has taken may have been replaced by a new one since.
            let mut state = self.state.lock();
            system().clear_eventfd(self.fd);
            state.is_signalled = false;
        }
    }

    fn update_descriptor(&self, state: &mut State<T>) {
        if !state.events.is_empty() && !state.is_signalled {
            system().signal_eventfd(self.fd);
            state.is_signalled = true;
        } else if state.events.is_empty() && state.is_signalled {
            system().clear_eventfd(self.fd);
            state.is_signalled = false;
        }
    }
}

impl<T> Drop for EventQueue<T> {
    fn drop(&mut self) {
        system().close_eventfd(self.fd);
    }
}
