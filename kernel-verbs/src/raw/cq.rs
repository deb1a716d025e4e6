//! Completion queues.

use alloc::rc::Rc;
use core::cell::Cell;
use core::sync::atomic::Ordering;

use kernel_verbs_abi::command::{CreateCq, ObjectKind, ResizeCq};
use kernel_verbs_abi::completion::{Consumer, MAX_SLOTS, RingFlags, SLOTS_PER_LINE};
use kernel_verbs_abi::shared::SharedLines;
use kernel_verbs_abi::sleep::Activity;
use kernel_verbs_abi::verbs::{Errno, WorkCompletion};
use zerocopy::IntoBytes;

use super::segment::SegmentList;
use crate::object::Object;
use crate::pages::NewRing;
use crate::readiness::CqReadiness;
use crate::time::Deadline;
use crate::wait::Wait;
use crate::{Context, Error, Result};

/// The proxy reads the guest's index once a lap, and that costs a cache miss.
const FEWEST_SLOTS: u32 = 64;

/// Which completions give an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notify {
    /// Every one.
    Any,
    /// Failures, and receives of solicited messages. On a host HCA every receive may.
    Solicited,
}

/// A completion queue (`ibv_cq`). Clones share it.
#[derive(Clone)]
pub struct CompletionQueue(Rc<State>);

struct State {
    ring: Consumer<SharedLines>,
    depth: Cell<u32>,
    armed: Cell<Option<Notify>>,
    readiness: CqReadiness,
    object: Object,
}

fn new_ring(context: &Context, verb: &'static str, depth: u32) -> Result<NewRing> {
    let slots = depth.clamp(FEWEST_SLOTS, MAX_SLOTS).next_power_of_two();
    NewRing::new(context.link(), verb, slots, SLOTS_PER_LINE)
}

impl CompletionQueue {
    /// Creates a queue that holds at least `depth` completions.
    pub fn create(context: &Context, depth: u32) -> Result<Self> {
        let ring = new_ring(context, "create_cq", depth)?;
        let command = CreateCq { depth, ring: ring.place };
        let (pages, handle) =
            ring.pages.offered(context.call_with(&command, ring.runs.as_bytes()))?;
        let object = Object::new(context, ObjectKind::CQ, handle);
        object.memory.set(Some(pages));
        let ring = Consumer::new(ring.memory);
        let readiness = CqReadiness::new(context.link(), context.0.submitter.context, handle);
        Ok(Self(Rc::new(State {
            ring,
            readiness,
            depth: depth.into(),
            armed: None.into(),
            object,
        })))
    }

    /// Changes its depth, and keeps the completions that it holds.
    pub fn resize(&self, depth: u32) -> Result<()> {
        let ring = new_ring(self.context(), "resize_cq", depth)?;
        let command = ResizeCq { cq: self.0.object.handle(), depth, ring: ring.place };
        let (pages, ()) =
            ring.pages.offered(self.context().call_with(&command, ring.runs.as_bytes()))?;
        self.0.ring.restart(ring.memory);
        self.0.object.memory.set(Some(pages));
        self.0.depth.set(depth);
        Ok(())
    }

    /// The depth that was asked for.
    pub fn depth(&self) -> u32 {
        self.0.depth.get()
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
    pub fn poll(&self, into: &mut [WorkCompletion]) -> Result<usize> {
        self.begin_poll();
        for (count, place) in into.iter_mut().enumerate() {
            match self.take(&mut SegmentList::new()) {
                Some(wc) => *place = wc,
                None if count > 0 => return Ok(count),
                None => return self.check_empty().map(|()| 0),
            }
        }
        Ok(into.len())
    }

    /// Asks for one event (`ibv_req_notify_cq`).
    pub fn arm(&self, notify: Notify) {
        // As in libibverbs, asking for less does not narrow a request that is pending.
        if self.0.armed.get() != Some(Notify::Any) {
            self.0.armed.set(Some(notify));
        }
    }

    /// Sleeps until the queue holds a completion of the kind that it was armed for, and disarms it
    /// (`ibv_get_cq_event`). One that came before the arming counts too.
    pub fn wait_event(&self, deadline: impl Into<Deadline>) -> Result<()> {
        Self::wait_any_event(&[self], deadline).map(drop)
    }

    /// As [`wait_event`](Self::wait_event), on several queues that share a completion channel.
    /// Returns the index of the one that had the event.
    pub fn wait_any_event(queues: &[&Self], deadline: impl Into<Deadline>) -> Result<usize> {
        Self::wait_among(queues.iter().copied(), deadline.into())
    }

    pub(crate) fn wait_among<'a>(
        queues: impl Iterator<Item = &'a Self> + Clone,
        deadline: Deadline,
    ) -> Result<usize> {
        let armed =
            queues.enumerate().filter_map(|(index, cq)| Some((index, cq, cq.0.armed.get()?)));
        let Some((_, first, _)) = armed.clone().next() else {
            return Err(Error::verb("get_cq_event", Errno::EINVAL, "arm the queue first"));
        };
        let any = armed.clone().any(|(_, _, notify)| notify == Notify::Any);
        let interest = if any { Activity::COMPLETION } else { Activity::SOLICITED };
        let look = || {
            armed
                .clone()
                .find_map(|(index, cq, notify)| Some(cq.take_event(notify)?.map(|()| index)))
        };
        Wait::new(first.context().link(), interest, deadline).without_spinning().until(look)?
    }

    fn take_event(&self, notify: Notify) -> Option<Result<()>> {
        let ring = &self.0.ring;
        let mut entries = (0..).map_while(|ahead| ring.peek(ahead));
        // What the device holds behind a full ring may be solicited.
        if entries
            .any(|entry| notify == Notify::Any || entry.is_solicited() || !ring.flags().is_empty())
        {
            self.0.armed.set(None);
            return Some(Ok(()));
        }
        self.check_empty().err().map(Err)
    }

    #[inline(always)]
    pub(crate) fn begin_poll(&self) {
        self.context().0.submitter.begin_poll();
    }

    /// The next completion that is not stale. Its buffers move to `buffers`.
    #[inline(always)]
    pub(crate) fn take(&self, segments: &mut SegmentList) -> Option<WorkCompletion> {
        loop {
            let entry = self.0.ring.take()?;
            if let Some(id) = self.context().0.queues.retire(entry.id(), segments) {
                return Some(entry.with_id(id).unpack());
            }
        }
    }

    /// Says why an empty ring would stay empty, and asks for a backlog.
    #[inline(always)]
    pub(crate) fn check_empty(&self) -> Result<()> {
        let healthy = self.0.ring.flags().is_empty() && !self.context().link().is_lost();
        if healthy { Ok(()) } else { self.check_trouble() }
    }

    #[cold]
    fn check_trouble(&self) -> Result<()> {
        let (ring, link) = (&self.0.ring, self.context().link());
        let (flags, lost) = (ring.flags(), link.is_lost());
        if ring.peek(0).is_some() {
            return Ok(());
        } else if flags.contains(RingFlags::OVERRUN) {
            return Err(Error::Overrun);
        } else if lost {
            return Err(link.lost());
        }
        link.mailbox.backlog_requests().fetch_add(1, Ordering::Release);
        self.context().0.submitter.wake_proxy();
        Ok(())
    }

    /// Whether a poll would give a completion or an error.
    pub(crate) fn has_news(&self) -> bool {
        self.0.ring.peek(0).is_some() || self.check_empty().is_err()
    }

    #[inline(always)]
    pub(crate) fn readiness(&self) -> &CqReadiness {
        &self.0.readiness
    }

    pub(crate) fn object(&self) -> &Object {
        &self.0.object
    }
}
