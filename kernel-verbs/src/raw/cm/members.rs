//! Which identifiers of an event channel may have an event.
//!
//! The proxy knows no channels: it keeps a queue and a ready bit for each identifier. A channel
//! queues the identifiers whose bits have changed. Any number of threads may wait for it, since that
//! queue's one waker only passes each change on to a bit of the channel's own.
//!
//! No waker is called while the table is locked. One may drop a task, and with it an identifier.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::task::Wake;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;
use core::task::Waker;

use kernel_verbs_abi::Handle;

use crate::Result;
use crate::link::Link;
use crate::mutex::Mutex;
use crate::pollable::poll_source;
use crate::reactor::{LOCAL_BITS, Subscription};
use crate::readiness::Readiness;
use crate::run_queue::{Entry, RunQueue};
use crate::sleepers::Dispatch;

pub(super) struct Members {
    link: &'static Link,
    /// Pending whenever a member may be.
    pub readiness: Readiness,
    waker: Waker,
    /// A member's key is its handle.
    queue: RunQueue,
    table: Mutex<BTreeMap<Handle, Member>>,
}

struct Member {
    readiness: Readiness,
    entry: Arc<Entry>,
    subscription: Option<Subscription<'static>>,
}

struct Notifier(Readiness);

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

impl Members {
    pub fn new(link: &'static Link) -> Self {
        static CREATED: AtomicU32 = AtomicU32::new(0);
        let bit = LOCAL_BITS.start + CREATED.fetch_add(1, Relaxed) % LOCAL_BITS.len() as u32;
        let readiness = Readiness::new(link, bit);
        let waker = Arc::new(Notifier(readiness.clone())).into();
        Self { link, readiness, waker, queue: RunQueue::new(), table: Mutex::new(BTreeMap::new()) }
    }

    /// Adds a member. The caller must call the waker once it holds no lock.
    #[must_use]
    pub fn insert(&self, id: Handle, readiness: &Readiness) -> Waker {
        let entry = self.queue.add_asleep(id.bits.into());
        let member =
            Member { readiness: readiness.clone(), entry: entry.clone(), subscription: None };
        self.table.lock().insert(id, member);
        entry.into()
    }

    pub fn remove(&self, id: Handle) {
        self.table.lock().remove(&id);
    }

    /// A member that may have an event. They take turns.
    pub fn next_pending(&self) -> Result<Option<(Handle, Readiness)>> {
        let link = self.link;
        link.dispatch();
        while let Some(entry) = self.queue.pop(&self.waker) {
            let (id, waker) = (Handle { bits: entry.key as u32 }, Waker::from(entry.clone()));
            let is_current = |member: &&mut Member| Arc::ptr_eq(&member.entry, &entry);
            let found = self
                .table
                .lock()
                .get_mut(&id)
                .filter(is_current)
                .map(|member| member.readiness.clone());
            let Some(readiness) = found else { continue };

            let mut subscription = Subscription::new(&link.reactor, readiness.trigger());
            let look = || readiness.is_pending().then_some(());
            if poll_source(link, &mut subscription, &waker, look)?.is_ready() {
                waker.wake();
                return Ok(Some((id, readiness)));
            }
            if let Some(member) = self.table.lock().get_mut(&id).filter(is_current) {
                member.subscription = Some(subscription);
            }
        }
        if link.is_lost() { Err(link.lost()) } else { Ok(None) }
    }
}
