//! One object's tie to its ready bit. Blocking calls, futures and wait sets all go through it.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU64};
use core::time::Duration;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::WatchCq;
use kernel_verbs_abi::mailbox::ready_bit;
use kernel_verbs_abi::sleep::Activity;
use kernel_verbs_abi::verbs::Errno;

use crate::Result;
use crate::clock::{Deadline, Instant};
use crate::link::Link;
use crate::pollable::{Pollable, Probe, when};
use crate::reactor::{TASK_WOKEN_BIT, Trigger};
use crate::sync::Mutex;
use crate::wait::{Source, Wait, Wakeup};

/// No generation of a bit has this value.
const NEVER_EMPTY: u64 = u64::MAX;

/// A source whose events the proxy keeps. An *attempt* is the hypercall that fetches one, and that
/// fails with `EAGAIN` if there is none. It is made only if the source may have changed since then.
#[derive(Clone)]
pub(crate) struct Readiness(Arc<State>);

struct State {
    link: &'static Link,
    bit: u32,
    /// The generation of the bit at which the last attempt found nothing.
    empty_at: AtomicU64,
}

impl State {
    fn is_pending(&self) -> bool {
        let has_changed = |generation| self.link.reactor.has_changed(self.bit, generation);
        u32::try_from(self.empty_at.load(Relaxed)).map_or(true, has_changed) || self.link.is_lost()
    }
}

impl Source for State {
    fn wakeup(&self, _: u32) -> Option<Wakeup<'_>> {
        Some(Wakeup::Bit(self.bit))
    }
}

impl Readiness {
    pub fn new(link: &'static Link, bit: u32) -> Self {
        Self(Arc::new(State { link, bit, empty_at: NEVER_EMPTY.into() }))
    }

    /// Whether an attempt might succeed. It does not leave the guest.
    pub fn is_pending(&self) -> bool {
        self.0.is_pending()
    }

    /// Makes the source pending, and wakes those who wait for it.
    pub fn notify(&self) {
        self.0.link.reactor.notify(self.0.bit);
    }

    pub fn try_take<T>(&self, attempt: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        if !self.is_pending() {
            return Ok(None);
        }
        let generation = self.0.link.reactor.arm(self.0.bit);
        match attempt() {
            Err(error) if error.errno() == Some(Errno::EAGAIN) => {
                self.0.empty_at.store(generation.into(), Relaxed);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// Sleeps until an attempt gives something other than `EAGAIN`.
    pub fn wait<T>(&self, deadline: Deadline, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let deadline = deadline.instant().into();
        loop {
            if let Some(found) = self.try_take(&mut attempt)? {
                return Ok(found);
            }
            self.wait_for_change(deadline)?;
        }
    }

    fn wait_for_change(&self, deadline: Deadline) -> Result<()> {
        let wait = Wait::new(self.0.link, Activity::NOTICE, deadline).on(&*self.0);
        wait.without_spinning().until(|| self.is_pending().then_some(()))
    }

    /// As [`wait`](Self::wait), as a future. Dropping it loses nothing.
    pub async fn next<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            if let Some(found) = self.try_take(&mut attempt)? {
                return Ok(found);
            }
            when(self.trigger(), || self.is_pending().then_some(())).await?;
        }
    }

    /// What a waker for this source waits for.
    pub fn trigger(&self) -> Trigger {
        Trigger::Bit(self.0.bit)
    }

    /// For a wait set, which forgets the source when the last clone of this value is dropped.
    pub fn probe(&self) -> Probe {
        let state = Arc::downgrade(&self.0);
        Probe::new(self.trigger(), move || Some(state.upgrade()?.is_pending()))
    }
}

/// A blocking wait that was woken this often for nothing asks the proxy to watch its queue.
const SLEEPS_BEFORE_WATCHING: u32 = 8;
/// A future that could not ask for that looks at its queue this often, until it can.
const WATCH_RETRY_DELAY: Duration = Duration::from_micros(200);

/// A completion queue's ready bit. The proxy pays for setting it, and so does that only for a queue
/// that the guest has asked it to watch.
pub(crate) struct CqReadiness {
    link: &'static Link,
    context: Handle,
    cq: Handle,
    is_watched: AtomicBool,
}

impl CqReadiness {
    pub fn new(link: &'static Link, context: Handle, cq: Handle) -> Self {
        Self { link, context, cq, is_watched: false.into() }
    }

    /// Calls `look` until it finds something: in a tight loop at first, then after each completion.
    #[inline(always)]
    pub fn wait<T>(&self, deadline: Deadline, look: impl FnMut() -> Option<T>) -> Result<T> {
        Wait::new(self.link, Activity::COMPLETION, deadline).on(self).until(look)
    }

    /// Calls `look` after each change of the queue until it finds something.
    pub async fn when<T>(&self, mut look: impl FnMut() -> Option<T>) -> Result<T> {
        loop {
            if let Some(found) = look() {
                return Ok(found);
            }
            if let Some(bit) = self.try_watch() {
                return when(Trigger::Bit(bit?), look).await;
            }
            (Instant::now() + WATCH_RETRY_DELAY).ready().await?;
        }
    }

    /// For a wait set. See [`Probe::new`] for `look`.
    pub fn probe(&self, look: impl Fn() -> Option<bool> + Send + Sync + 'static) -> Result<Probe> {
        Ok(Probe::new(Trigger::Bit(self.watch()?), look))
    }

    /// Makes all who wait for the queue look again, after the guest itself has changed it.
    pub fn notify(&self) {
        self.link.reactor.notify(ready_bit(self.context, self.cq));
        self.link.sleepers.wake(Activity::COMPLETION | Activity::SOLICITED);
    }

    fn watch(&self) -> Result<u32> {
        if !self.is_watched.load(Acquire) {
            self.link.call(self.context, &WatchCq { cq: self.cq })?;
            self.is_watched.store(true, Release);
        }
        Ok(ready_bit(self.context, self.cq))
    }

    /// Gives `None` while another thread is in a hypercall, which must not delay a completion.
    fn try_watch(&self) -> Option<Result<u32>> {
        if !self.is_watched.load(Acquire) {
            let watch = WatchCq { cq: self.cq };
            if let Err(error) = self.link.try_call_with(self.context, &watch, &[], &mut [])? {
                return Some(Err(error));
            }
            self.is_watched.store(true, Release);
        }
        Some(Ok(ready_bit(self.context, self.cq)))
    }
}

impl Source for CqReadiness {
    fn wakeup(&self, sleeps: u32) -> Option<Wakeup<'_>> {
        // Where a sleep cannot be interrupted, waiting for a bit means napping.
        let is_worth_it = self.link.can_interrupt_sleep
            && (sleeps >= SLEEPS_BEFORE_WATCHING || self.is_watched.load(Relaxed));
        if is_worth_it { self.try_watch()?.ok().map(Wakeup::Bit) } else { None }
    }
}

/// What a context needs for its own waits.
pub(crate) struct ContextEvents {
    pub asynchronous: Readiness,
    /// The generation of [`TASK_WOKEN_BIT`] when the context was opened.
    opened_at: u32,
    /// One for each thread, so that none forgets a wake that another has yet to see.
    woken_tasks: Mutex<BTreeMap<Option<usize>, WokenTasks>>,
}

impl ContextEvents {
    pub fn new(link: &'static Link, context: Handle) -> Self {
        Self {
            asynchronous: Readiness::new(link, ready_bit(context, Handle::NONE)),
            opened_at: link.reactor.arm(TASK_WOKEN_BIT),
            woken_tasks: Mutex::new(BTreeMap::new()),
        }
    }

    pub fn woken_tasks(&self, thread: Option<usize>) -> WokenTasks {
        let (link, empty_at) = (self.asynchronous.0.link, u64::from(self.opened_at).into());
        let new = || WokenTasks(Arc::new(State { link, bit: TASK_WOKEN_BIT, empty_at }));
        self.woken_tasks.lock().entry(thread).or_insert_with(new).clone()
    }
}

/// One thread's view of the calls of tasks' wakers, which any thread may make.
#[derive(Clone)]
pub(crate) struct WokenTasks(Arc<State>);

impl WokenTasks {
    /// Whether there has been a call since they were last forgotten.
    pub fn any(&self) -> bool {
        self.0.is_pending()
    }

    pub fn forget(&self) {
        self.0.empty_at.store(self.0.link.reactor.arm(TASK_WOKEN_BIT).into(), Relaxed);
    }

    /// Ends a wait at the next call.
    pub fn source(&self) -> &dyn Source {
        &*self.0
    }
}
