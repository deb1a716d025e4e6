//! Which identifiers of an event channel may have an event.
//!
//! The proxy knows no channels: it keeps a queue and a ready bit for each identifier. A channel is a
//! wait set of those bits. Any number of threads may wait for it, since the set's one waker only
//! passes each change on to a bit of the channel's own.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::task::Wake;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;
use core::task::{self, Poll, Waker};

use kernel_verbs_abi::Handle;

use crate::Result;
use crate::link::Link;
use crate::mutex::Mutex;
use crate::pollable::{Pollable, Probe};
use crate::reactor::LOCAL_BITS;
use crate::readiness::Readiness;
use crate::wait_set::WaitSet;

pub(super) struct Members {
    /// Pending whenever a member may be.
    pub readiness: Readiness,
    waker: Waker,
    /// A member's token is its handle.
    table: Mutex<(WaitSet, BTreeMap<Handle, Readiness>)>,
}

struct Notifier(Readiness);

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

struct Member<'a>(&'a Readiness);

impl Pollable for Member<'_> {
    fn probe(&self) -> Result<Probe> {
        Ok(self.0.probe())
    }
}

impl Members {
    pub fn new(link: &'static Link) -> Result<Self> {
        static CREATED: AtomicU32 = AtomicU32::new(0);
        let bit = LOCAL_BITS.start + CREATED.fetch_add(1, Relaxed) % LOCAL_BITS.len() as u32;
        let readiness = Readiness::new(link, bit);
        let waker = Arc::new(Notifier(readiness.clone())).into();
        Ok(Self { readiness, waker, table: Mutex::new((WaitSet::new()?, BTreeMap::new())) })
    }

    pub fn insert(&self, id: Handle, readiness: &Readiness) -> Result<()> {
        let (set, members) = &mut *self.table.lock();
        set.insert(id.bits.into(), &Member(readiness))?;
        members.insert(id, readiness.clone());
        self.readiness.notify();
        Ok(())
    }

    pub fn remove(&self, id: Handle) {
        let (set, members) = &mut *self.table.lock();
        set.remove(id.bits.into());
        members.remove(&id);
    }

    /// A member that may have an event. They take turns.
    pub fn next_pending(&self) -> Result<Option<(Handle, Readiness)>> {
        let (set, members) = &mut *self.table.lock();
        let Poll::Ready(token) = set.poll_next(&mut task::Context::from_waker(&self.waker))? else {
            return Ok(None);
        };
        let id = Handle { bits: token as u32 };
        Ok(members.get(&id).map(|readiness| (id, readiness.clone())))
    }
}
