//! Faults that the negative controls put beneath the real code.

use std::cell::Cell;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The kernel claims to fence the other threads, and does not.
    NoFence,
    /// Every atomic access is relaxed.
    NoOrdering,
    /// The thread that revokes a bias does not wait for the owner to leave.
    NoWaitForOwner,
    /// A queue pair leaves its ring while the proxy has yet to take its requests there.
    EarlyMove,
    /// A work queue's record of objects has too little room.
    ShortUseLog,
}

thread_local! {
    // loom runs all threads of a model on the thread of its test.
    static INJECTED: Cell<Option<Fault>> = const { Cell::new(None) };
}

impl Fault {
    pub fn inject(self) {
        INJECTED.set(Some(self));
    }

    pub fn is_injected(self) -> bool {
        INJECTED.get() == Some(self)
    }
}
