//! Waiting for many sources at once.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use core::fmt;
use core::future::poll_fn;
use core::task::{self, Poll, Waker};

use crate::Result;
use crate::block_on::block_on;
use crate::clock::Deadline;
use crate::link::Link;
use crate::pollable::{Pollable, Probe, poll_source};
use crate::reactor::Subscription;
use crate::run_queue::{Entry, RunQueue};
use crate::sleepers::{Dispatch, Parker};

/// A set of [sources](Pollable) that one thread waits for together, as with `epoll`.
///
/// Each source has a token of your choice, and a wait returns the token of one that is ready. Ready
/// sources take turns, and each is reported for as long as it stays ready. A wait makes no hypercall,
/// and does not look at the sources that have not changed.
///
/// ```no_run
/// use kernel_verbs::time::Deadline;
/// use kernel_verbs::{Context, Result, StopRequest, WaitSet};
///
/// fn report_events_until_stopped(context: &Context) -> Result<()> {
///     const STOP: u64 = 0;
///     let mut set = WaitSet::new()?;
///     set.insert(STOP, &StopRequest)?;
///     set.insert(1, context)?;
///     while set.wait(Deadline::NEVER)? != STOP {
///         while let Ok(event) = context.next_event(core::time::Duration::ZERO) {}
///     }
///     Ok(())
/// }
/// ```
#[doc(alias("epoll", "ibv_comp_channel"))]
pub struct WaitSet {
    link: &'static Link,
    members: BTreeMap<u64, Member>,
    queue: RunQueue,
    parker: Arc<Parker>,
}

struct Member {
    probe: Probe,
    entry: Arc<Entry>,
    subscription: Subscription<'static>,
}

impl WaitSet {
    /// An empty set.
    pub fn new() -> Result<Self> {
        let link = Link::get()?;
        let parker = Parker::new(link.platform);
        Ok(Self { link, members: BTreeMap::new(), queue: RunQueue::new(), parker })
    }

    /// Adds `source`, in place of any other that has this token. The set does not keep a source
    /// alive. One that has been dropped is not reported, but keeps its entry until it is removed.
    pub fn insert(&mut self, token: u64, source: &(impl Pollable + ?Sized)) -> Result<()> {
        let probe = source.probe()?;
        let subscription = Subscription::new(&self.link.reactor, probe.trigger);
        self.members.insert(token, Member { probe, entry: self.queue.add(token), subscription });
        Ok(())
    }

    /// Removes the source that has this token, and returns whether there was one.
    pub fn remove(&mut self, token: u64) -> bool {
        self.members.remove(&token).is_some()
    }

    /// The token of a source that is ready. It spins briefly, then sleeps.
    pub fn wait(&mut self, deadline: impl Into<Deadline>) -> Result<u64> {
        let (link, parker) = (self.link, self.parker.clone());
        block_on(link, &parker, deadline.into(), poll_fn(|task| self.poll_next(task)))?
    }

    /// As [`wait`](Self::wait), for a future: when it is pending, the task is woken as soon as a
    /// source may be ready.
    pub fn poll_next(&mut self, task: &mut task::Context<'_>) -> Poll<Result<u64>> {
        // A member that is always ready must not keep the others from being noticed.
        self.link.dispatch();
        while let Some(entry) = self.queue.pop(task.waker()) {
            let token = entry.key;
            let is_current = |member: &&mut Member| Arc::ptr_eq(&member.entry, &entry);
            let Some(member) = self.members.get_mut(&token).filter(is_current) else { continue };
            let waker = Waker::from(entry);
            let look = || match (member.probe.look)() {
                Some(is_ready) => is_ready.then_some(Some(token)),
                None => Some(None),
            };
            match poll_source(self.link, &mut member.subscription, &waker, look)? {
                Poll::Ready(Some(token)) => {
                    waker.wake();
                    return Poll::Ready(if self.link.is_lost() {
                        Err(self.link.lost())
                    } else {
                        Ok(token)
                    });
                }
                Poll::Ready(None) => _ = self.remove(token),
                Poll::Pending => {}
            }
        }
        if self.link.is_lost() { Poll::Ready(Err(self.link.lost())) } else { Poll::Pending }
    }
}

impl fmt::Debug for WaitSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.members.keys()).finish()
    }
}
