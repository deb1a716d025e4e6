//! Completion queues.

use alloc::sync::Arc;
use core::sync::atomic::Ordering::{Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32};

use kernel_verbs_abi::command::{CreateCq, ObjectKind, ResizeCq};
use kernel_verbs_abi::completion::{Consumer, Entry, MAX_SLOTS, RingFlags, SLOTS_PER_LINE};
use kernel_verbs_abi::mailbox::DataPath;
use kernel_verbs_abi::sleep::{Activity, Waker};
use kernel_verbs_abi::verbs::{Errno, WorkCompletion};
use zerocopy::IntoBytes;

use super::completions::Completions;
use super::segment::SegmentList;
use crate::biased_lock::{BiasedLock, Guard};
use crate::clock::Deadline;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::link::Link;
use crate::mutex::Mutex;
use crate::object::Object;
use crate::pages::{NewRing, empty_ring};
use crate::pollable::{Pollable, Probe};
use crate::readiness::CqReadiness;
use crate::submit;
use crate::wait::Wait;

/// The proxy reads the guest's index once a lap, and that costs a cache miss.
const FEWEST_SLOTS: u32 = 64;

/// Which completions give an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notify {
    /// Every one.
    Any,
    /// Failures, and receives of solicited messages. On a host HCA every receive may.
    #[doc(alias = "solicited_only")]
    Solicited,
}

/// A completion queue. Clones share it, and any number of threads may poll it.
#[derive(Clone)]
#[doc(alias("ibv_cq", "ibv_destroy_cq"))]
pub struct CompletionQueue(Arc<State>);

struct State {
    /// It owns the ring's memory. It is dropped first, because the queue's destruction must come
    /// before that of the regions in `completions`.
    object: Object,
    completions: BiasedLock<Completions>,
    link: &'static Link,
    polls_by_hypercall: bool,
    depth: AtomicU32,
    armed: Mutex<Option<Notify>>,
    /// Keeps a poll from ringing twice in one sleep of the proxy.
    backlog_waker: Mutex<Waker>,
    resizing: Mutex<()>,
    /// Whether a request of this queue has ever had a future of its own.
    has_futures: AtomicBool,
    readiness: CqReadiness,
}

fn new_ring(context: &Context, verb: &'static str, depth: u32) -> Result<NewRing> {
    let slots = depth.clamp(FEWEST_SLOTS, MAX_SLOTS).next_power_of_two();
    NewRing::new(context.link(), verb, slots, SLOTS_PER_LINE)
}

impl CompletionQueue {
    /// Creates a queue that holds at least `depth` completions.
    #[doc(alias = "ibv_create_cq")]
    pub fn create(context: &Context, depth: u32) -> Result<Self> {
        let (link, ring) = (context.link(), new_ring(context, "create_cq", depth)?);
        let command = CreateCq { depth, ring: ring.location };
        let (pages, handle) =
            ring.pages.offered(context.call_with(&command, ring.runs.as_bytes()))?;
        let object = Object::new(context, ObjectKind::CQ, handle);
        object.set_memory(pages);
        Ok(Self(Arc::new(State {
            object,
            completions: BiasedLock::new(Completions::new(Consumer::new(ring.memory))),
            link,
            polls_by_hypercall: link.data_path == DataPath::HYPERCALL,
            depth: depth.into(),
            armed: Mutex::default(),
            backlog_waker: Mutex::default(),
            resizing: Mutex::default(),
            has_futures: false.into(),
            readiness: CqReadiness::new(link, context.handle(), handle),
        })))
    }

    /// Changes its depth, and keeps the completions that it holds. Other threads find it empty
    /// meanwhile.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&self, depth: u32) -> Result<()> {
        let resizing = self.0.resizing.lock();
        let ring = new_ring(self.context(), "resize_cq", depth)?;
        let command = ResizeCq { cq: self.0.object.handle(), depth, ring: ring.location };
        // The proxy copies what is unread, so nobody may read on. Nor may a poll wait for the call.
        let old = self.lock().replace_ring(Consumer::new(empty_ring()));
        let outcome = ring.pages.offered(self.context().call_with(&command, ring.runs.as_bytes()));
        self.lock().replace_ring(if outcome.is_ok() { Consumer::new(ring.memory) } else { old });
        let outcome = outcome.map(|(pages, ())| {
            self.0.object.set_memory(pages);
            self.0.depth.store(depth, Relaxed);
        });
        // Wakers may run any code, so no lock is held for them.
        drop(resizing);
        self.0.readiness.notify();
        outcome
    }

    /// The depth that was asked for.
    #[doc(alias = "cqe")]
    pub fn depth(&self) -> u32 {
        self.0.depth.load(Relaxed)
    }

    /// Names it in asynchronous events.
    pub fn handle(&self) -> u32 {
        self.0.object.handle().bits
    }

    /// The context that it belongs to.
    #[inline(always)]
    pub fn context(&self) -> &Context {
        &self.0.object.context
    }

    /// Moves completions to the start of `into`, and returns how many. An overrun or a lost device
    /// is reported after the last completion.
    #[inline(always)]
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll(&self, into: &mut [WorkCompletion]) -> Result<usize> {
        self.begin_poll();
        let mut completions = self.lock();
        for (count, wc) in into.iter_mut().enumerate() {
            match completions.take(&mut SegmentList::new()) {
                Some(entry) => *wc = entry.unpack(),
                None if count > 0 => return Ok(count),
                None => return self.check_empty(completions).map(|()| 0),
            }
        }
        Ok(into.len())
    }

    /// Asks for one event.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&self, notify: Notify) {
        let mut armed = self.0.armed.lock();
        // As in libibverbs, asking for less does not narrow a request that is pending.
        if *armed != Some(Notify::Any) {
            *armed = Some(notify);
        }
    }

    /// Sleeps until the queue holds a completion of the kind that it was armed for, and disarms it.
    /// One that came before the arming counts too.
    #[doc(alias("ibv_get_cq_event", "ibv_ack_cq_events"))]
    pub fn wait_event(&self, deadline: impl Into<Deadline>) -> Result<()> {
        Self::wait_any_event(&[self], deadline).map(drop)
    }

    /// As [`wait_event`](Self::wait_event), on several queues that share a completion channel.
    /// Returns the index of the one that had the event.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn wait_any_event(queues: &[&Self], deadline: impl Into<Deadline>) -> Result<usize> {
        Self::wait_among(queues.iter().copied(), deadline.into())
    }

    pub(crate) fn wait_among<'a>(
        queues: impl Iterator<Item = &'a Self> + Clone,
        deadline: Deadline,
    ) -> Result<usize> {
        let mut armed = queues.clone().filter_map(|cq| Some((cq.0.link, (*cq.0.armed.lock())?)));
        let Some((link, first)) = armed.next() else {
            return Err(Error::verb("get_cq_event", Errno::EINVAL, "arm the queue first"));
        };
        let any = first == Notify::Any || armed.any(|(_, notify)| notify == Notify::Any);
        let interest = if any { Activity::COMPLETION } else { Activity::SOLICITED };
        let look = || {
            let mut queues = queues.clone().enumerate();
            queues.find_map(|(index, cq)| Some(cq.take_event()?.map(|()| index)))
        };
        Wait::new(link, interest, deadline).without_spinning().until(look)?
    }

    fn take_event(&self) -> Option<Result<()>> {
        let mut armed = self.0.armed.lock();
        let (notify, completions) = ((*armed)?, self.lock());
        // What the device holds behind a full ring may be solicited.
        let any_counts = notify == Notify::Any || !completions.ring.flags().is_empty();
        if completions.unread().any(|entry| any_counts || entry.is_solicited()) {
            *armed = None;
            return Some(Ok(()));
        }
        self.check_empty(completions).err().map(Err)
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Guard<'_, Completions> {
        self.0.completions.lock()
    }

    /// On the hypercall path a poll is a hypercall, except for the last look before a sleep.
    #[inline(always)]
    pub(crate) fn begin_poll(&self) {
        if self.0.polls_by_hypercall && !self.0.link.sleep_is_announced() {
            submit::drain(self.0.link, self.context().handle());
        }
    }

    /// The next completion. Its request's segments move to `segments`. With `reports_errors` it
    /// fails if there is none and none will come.
    #[inline(always)]
    pub(crate) fn take(
        &self,
        segments: &mut SegmentList,
        reports_errors: bool,
    ) -> Result<Option<Entry>> {
        let mut completions = self.lock();
        match completions.take(segments) {
            Some(entry) => Ok(Some(entry)),
            None if reports_errors => self.check_empty(completions).map(|()| None),
            None => Ok(None),
        }
    }

    /// Says why an empty ring would stay empty, and asks the proxy for a backlog.
    #[inline(always)]
    pub(super) fn check_empty(&self, completions: Guard<'_, Completions>) -> Result<()> {
        let is_healthy = completions.ring.flags().is_empty() && !self.0.link.is_lost();
        if is_healthy { Ok(()) } else { self.check_trouble(completions) }
    }

    #[cold]
    #[inline(never)]
    fn check_trouble(&self, completions: Guard<'_, Completions>) -> Result<()> {
        let link = self.0.link;
        // The ring is read last, so that an error never overtakes a completion.
        let (flags, is_lost) = (completions.ring.flags(), link.is_lost());
        if completions.ring.first().is_some() {
            return Ok(());
        }
        drop(completions);
        if flags.contains(RingFlags::OVERRUN) {
            return Err(Error::Overrun);
        } else if is_lost {
            return Err(link.lost());
        }
        link.mailbox.backlog_requests().fetch_add(1, Release);
        if self.0.backlog_waker.lock().must_wake(link.mailbox.proxy_sleep(), Activity::CALL) {
            link.ring_doorbell();
        }
        Ok(())
    }

    pub(super) fn note_future(&self) {
        self.0.has_futures.store(true, Relaxed);
    }

    /// Makes the futures of single requests look again, after some have been discarded.
    pub(super) fn wake_futures(&self) {
        if self.0.has_futures.load(Relaxed) {
            self.0.readiness.notify();
        }
    }

    #[inline(always)]
    pub(crate) fn readiness(&self) -> &CqReadiness {
        &self.0.readiness
    }

    pub(super) fn object(&self) -> &Object {
        &self.0.object
    }
}

impl Pollable for CompletionQueue {
    fn probe(&self) -> Result<Probe> {
        let state = Arc::downgrade(&self.0);
        self.0.readiness.probe(move || {
            let cq = Self(state.upgrade()?);
            let completions = cq.lock();
            let has_completions = completions.unread().next().is_some();
            Some(has_completions || cq.check_empty(completions).is_err())
        })
    }
}
