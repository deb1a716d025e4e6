//! The members of a wait set or an executor that have been woken, so that nothing scans the rest.

use alloc::collections::VecDeque;
use alloc::sync::{Arc, Weak};
use alloc::task::Wake;
use core::sync::atomic::Ordering::AcqRel;
use core::task::Waker;

use crate::sync::{AtomicBool, Mutex};

pub(crate) struct RunQueue(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    woken: VecDeque<Arc<Entry>>,
    /// The waker of whoever empties the queue.
    owner: Option<Waker>,
}

/// One member. As a waker, it puts the member in the queue unless it is there already.
pub(crate) struct Entry {
    pub key: u64,
    is_queued: AtomicBool,
    queue: Weak<Mutex<State>>,
}

impl Wake for Entry {
    fn wake(self: Arc<Self>) {
        if self.is_queued.swap(true, AcqRel) {
            return;
        }
        let Some(queue) = self.queue.upgrade() else { return };
        let mut state = queue.lock();
        state.woken.push_back(self);
        let owner = state.owner.take();
        drop(state);
        if let Some(owner) = owner {
            owner.wake();
        }
    }
}

impl RunQueue {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State::default())))
    }

    /// A new member, which starts in the queue.
    pub fn add(&self, key: u64) -> Arc<Entry> {
        let entry = self.add_asleep(key);
        entry.wake_by_ref();
        entry
    }

    /// A new member, which enters the queue when it is woken.
    pub fn add_asleep(&self, key: u64) -> Arc<Entry> {
        Arc::new(Entry { key, is_queued: AtomicBool::new(false), queue: Arc::downgrade(&self.0) })
    }

    pub fn len(&self) -> usize {
        self.0.lock().woken.len()
    }

    /// The member that was woken first. If there is none, the next wakes `owner`.
    pub fn pop(&self, owner: &Waker) -> Option<Arc<Entry>> {
        let mut entry = self.0.lock().woken.pop_front();
        if entry.is_none() {
            // Wakers are cloned and dropped outside the lock, because they may run any code.
            let mut waker = Some(owner.clone());
            let mut state = self.0.lock();
            core::mem::swap(&mut state.owner, &mut waker);
            entry = state.woken.pop_front();
        }
        // A swap, so that the owner sees what preceded each wake that found the member queued.
        entry.inspect(|entry| _ = entry.is_queued.swap(false, AcqRel))
    }
}
