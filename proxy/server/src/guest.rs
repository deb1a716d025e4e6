//! An attached guest, and its share of each turn of the proxy's loop.
//!
//! The share is the guest's, not a context's or a ring's, so opening more of those buys no time.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{self, ObjectKind};
use kernel_verbs_abi::mailbox::{Call, Mailbox, ready_bit};
use kernel_verbs_abi::sleep::{Activity, Sleeper, Waker};
use univerbs_device::{Event, Subject};
use univerbs_paths::PathCache;

use crate::background::Running;
use crate::context::{Context, ObjectPath};
use crate::handles::Handles;
use crate::host::Host;
use crate::mapped::{Mapped, SubmissionRing};
use crate::poller::{Poller, signal};
use crate::protocol::{Grant, Rank};
use crate::quota::Usage;
use crate::ram::Ram;
use crate::relay::{Relay, RelayState};
use crate::status::Traffic;
use crate::streams::Stream;
use crate::submit::REQUESTS_PER_TURN;
use crate::trace::{RingTrace, Trace};
use crate::violation::Violation;

/// A turn's share of completion queues.
const QUEUES_PER_TURN: usize = 8;
/// So that no guest can fill the log.
const MAX_LOGGED_DIAGNOSES: u32 = 100;

pub(crate) struct Guest {
    pub index: u32,
    pub identity: Identity,
    pub mailbox: Mapped<Mailbox>,
    pub doorbell: OwnedFd,
    pub interrupt: OwnedFd,
    pub ram: Ram,
    pub streams: Vec<Stream>,
    pub grants: Vec<Grant>,
    pub any_address: bool,
    pub rank: Option<Rank>,
    pub paths: PathCache,
    pub contexts: Handles<Context>,
    pub greeted: bool,
    pub usage: Usage,
    pub traffic: Traffic,
    pub trace: Option<Box<Trace>>,
    pub logged_diagnoses: u32,
    pub schedule: Schedule,
}

pub(crate) struct Identity {
    /// Its number in the log and the status.
    pub serial: u64,
    pub name: String,
    /// Its launcher's process.
    pub pid: i32,
}

/// What the guest's next turns have to do.
#[derive(Default)]
pub(crate) struct Schedule {
    rings: Vec<Ring>,
    /// The ring that is served first, so that a busy one cannot starve those after it.
    first_ring: usize,
    /// The completion queues that may hold completions. No other is polled.
    ready: VecDeque<ObjectPath>,
    /// Those whose rings are full.
    backlogged: Vec<ObjectPath>,
    /// The last count of the guest's requests for a backlog.
    backlog_requests: u64,
    /// The sequence number of the last hypercall that was answered.
    answered: u64,
    /// A hypercall that waits for the requests that were posted before it.
    call: Option<Call>,
    /// Set while that hypercall waits for the background thread.
    pub deferred: Option<Deferred>,
    /// No hypercall is served before this.
    rest_until: Option<Instant>,
    /// What has been published since the last fenced look at the guest's sleep word.
    unsignalled: Activity,
    waker: Waker,
    sleeper: Sleeper,
}

/// What is left to do of a hypercall once its job has ended. It returns the reply.
pub(crate) type Remainder =
    Box<dyn FnOnce(&mut Host, &mut Guest) -> univerbs_device::Result<Vec<u8>> + Send>;

pub(crate) struct Deferred {
    pub job: Running,
    pub remainder: Remainder,
}

struct Ring {
    context: Handle,
    slots: SubmissionRing,
    /// How many more requests may date from before the waiting hypercall.
    ahead_of_call: usize,
    /// See [`RingTrace::label`].
    label: Option<u64>,
}

impl Guest {
    /// The first half of a turn: takes requests. Returns whether there was anything to do.
    #[inline(always)]
    pub fn take_requests(&mut self, host: &mut Host) -> Result<bool, Violation> {
        if self.trace.as_mut().is_some_and(|trace| !trace.send()) {
            return Ok(false);
        }
        // The mailbox is read first, so that the rings hold all that was posted before.
        if self.schedule.call.is_none()
            && let Some(call) = self.mailbox.call_after(self.schedule.answered)
        {
            self.schedule.begin_call(call);
        }
        let backlog_requests = self.mailbox.backlog_requests().load(Acquire);
        if backlog_requests != self.schedule.backlog_requests {
            self.resume_backlog(backlog_requests);
        }

        let Schedule { rings, first_ring, call, deferred, unsignalled, .. } = &mut self.schedule;
        let (mut budget, mut index) = (REQUESTS_PER_TURN, *first_ring);
        for _ in 0..rings.len() {
            let next = if index + 1 == rings.len() { 0 } else { index + 1 };
            let ring = &mut rings[std::mem::replace(&mut index, next)];
            if ring.slots.has_work()
                && let Some(context) = self.contexts.get(ring.context)
            {
                let (device, traffic) = (&mut *host.device, &mut self.traffic);
                let Ring { context: handle, slots, label, .. } = ring;
                let trace = self.trace.as_deref_mut();
                let mut trace = trace.map(|trace| RingTrace { trace, context: *handle, label });
                let count =
                    host.staging.submit(slots, budget, context, device, traffic, trace.as_mut())?;
                *unsignalled |= Activity::ROOM;
                budget -= count;
                if budget == 0 {
                    ring.ahead_of_call = ring.ahead_of_call.saturating_sub(count);
                    *first_ring = next;
                    break;
                }
            }
            ring.ahead_of_call = 0;
        }
        Ok(budget < REQUESTS_PER_TURN || call.is_some() && deferred.is_none())
    }

    /// The second half: gives completions. Returns whether there was anything to do.
    #[inline(always)]
    pub fn give_completions(&mut self, host: &mut Host) -> Result<bool, Violation> {
        let queues = self.schedule.ready.len().min(QUEUES_PER_TURN);
        for _ in 0..queues {
            let Some(path) = self.schedule.ready.pop_front() else { break };
            let Some(relay) = relay_at(&mut self.contexts, path) else { continue };
            let (count, activity) = relay.forward(&mut *host.device, &mut host.completions)?;
            self.traffic.completions += count as u64;
            self.schedule.unsignalled |= activity;
            if let Some(trace) = &mut self.trace {
                trace.completions(path.context, &host.completions[..count]);
            }
            if let Some(bit) = relay.ready_bit
                && !activity.is_empty()
                && self.mailbox.mark_ready(bit)
            {
                self.schedule.unsignalled |= Activity::READY;
            }
            match relay.state {
                RelayState::Ready => self.schedule.ready.push_back(path),
                RelayState::Backlogged => self.schedule.backlogged.push(path),
                _ => {}
            }
        }
        Ok(queues > 0)
    }

    /// Notes that the device may have completions on the queue at `path`.
    #[inline(always)]
    pub fn mark_ready(&mut self, path: ObjectPath) {
        if let Some(relay) = relay_at(&mut self.contexts, path)
            && relay.state == RelayState::Idle
        {
            relay.state = RelayState::Ready;
            self.schedule.ready.push_back(path);
        }
    }

    /// The guest has made room in some ring.
    #[cold]
    fn resume_backlog(&mut self, backlog_requests: u64) {
        self.schedule.backlog_requests = backlog_requests;
        for path in self.schedule.backlogged.drain(..) {
            if let Some(relay) = relay_at(&mut self.contexts, path) {
                relay.state = RelayState::Resumed;
                self.schedule.ready.push_back(path);
            }
        }
    }

    /// Queues `event`, and returns whether it was this guest's.
    pub fn deliver(&mut self, event: Event) -> bool {
        let found = self.contexts.iter().find(|(_, context)| context.id == event.context);
        let Some(handle) = found.map(|(handle, _)| handle) else { return false };
        let Some(context) = self.contexts.get_mut(handle) else { return false };
        let (subject, object) = match event.subject {
            Subject::Connection(cookie) => {
                if let Some((id, _)) = context.objects.at(ObjectPath::from(cookie).object) {
                    self.give_notice(ready_bit(handle, id));
                }
                return true;
            }
            Subject::Device => (ObjectKind::CONTEXT, 0),
            Subject::Port(port) => (ObjectKind::PORT, port.into()),
            Subject::Cq(cookie) | Subject::Qp(cookie) | Subject::Srq(cookie) => {
                match context.objects.at(ObjectPath::from(cookie).object) {
                    Some((handle, object)) => (object.body.kind(), handle.bits),
                    None => return true,
                }
            }
        };
        context.queue_event(command::Event { kind: event.kind, subject, object });
        self.give_notice(ready_bit(handle, Handle::NONE));
        true
    }

    pub fn close_sockets(&mut self, poller: &Poller) {
        self.streams.drain(..).for_each(|stream| stream.close(poller));
        self.trace.take().into_iter().for_each(|trace| trace.close(poller));
    }

    /// Passes on the device's account of why a request has failed.
    pub fn diagnose(&mut self, device: &str, cause: &str) {
        if let Some(trace) = &mut self.trace {
            trace.line(format_args!("{device}: {cause}"));
        }
        if self.logged_diagnoses < MAX_LOGGED_DIAGNOSES {
            self.logged_diagnoses += 1;
            tracing::warn!(guest = self.identity.serial, cause, "request failed");
        }
    }

    /// Tells the guest that the source with this ready bit has an event.
    pub fn give_notice(&mut self, ready_bit: u32) {
        self.mailbox.mark_ready(ready_bit);
        self.mailbox.notices().fetch_add(1, Release);
        self.note(Activity::NOTICE);
    }

    /// Notes that something has been published which the guest may be asleep for.
    #[inline(always)]
    pub fn note(&mut self, activity: Activity) {
        self.schedule.unsignalled |= activity;
    }

    /// Interrupts a guest that is plainly asleep for what has been published.
    ///
    /// A fence would stall until the completions had reached the guest's core. This look has none,
    /// and so misses a guest that is just falling asleep. [`signal`](Self::signal) follows for that.
    #[inline(always)]
    pub fn signal_if_asleep(&mut self, host: &mut Host) {
        let unsignalled = self.schedule.unsignalled.bits();
        if unsignalled != 0 && self.mailbox.guest_sleep().load(Relaxed) & unsignalled != 0 {
            self.signal(host);
        }
    }

    /// Interrupts the guest if it sleeps, or is falling asleep, for what has been published.
    #[inline]
    pub fn signal(&mut self, host: &mut Host) {
        let activity = std::mem::take(&mut self.schedule.unsignalled);
        if !activity.is_empty()
            && self.schedule.waker.must_wake(self.mailbox.guest_sleep(), activity)
        {
            self.traffic.interrupts += 1;
            host.interrupts += 1;
            signal(&self.interrupt);
        }
    }

    /// For a new library in the guest, which counts its sleeps from the start again. One of them
    /// could otherwise pass for a sleep of the last library that has had its interrupt.
    pub fn forget_sleeps(&mut self) {
        self.schedule.waker = Waker::default();
    }

    /// Asks the guest to ring the doorbell when it has work for the proxy.
    pub fn announce_sleep(&mut self) {
        self.schedule.sleeper.announce(self.mailbox.proxy_sleep(), Activity::CALL);
    }

    pub fn retract_sleep(&self) {
        self.schedule.sleeper.retract(self.mailbox.proxy_sleep());
    }
}

#[inline(always)]
fn relay_at(contexts: &mut Handles<Context>, path: ObjectPath) -> Option<&mut Relay> {
    contexts.at(path.context)?.1.relay_at(path.object)
}

impl Schedule {
    pub fn ring_count(&self) -> usize {
        self.rings.len()
    }

    pub fn add_ring(&mut self, context: Handle, slots: SubmissionRing) {
        self.rings.push(Ring { context, slots, ahead_of_call: 0, label: None });
    }

    pub fn remove_rings(&mut self, context: Handle) {
        self.rings.retain(|ring| ring.context != context);
        self.first_ring = 0;
    }

    /// Forgets the completion queues that have been `destroyed`, whose paths may pass to others.
    pub fn forget_queues(&mut self, destroyed: impl Fn(ObjectPath) -> bool) {
        self.ready.retain(|&path| !destroyed(path));
        self.backlogged.retain(|&path| !destroyed(path));
    }

    #[cold]
    fn begin_call(&mut self, call: Call) {
        self.call = Some(call);
        // Other threads may go on posting, so a ring need never be seen empty.
        self.rings.iter_mut().for_each(|ring| ring.ahead_of_call = ring.slots.capacity() as usize);
    }

    /// The waiting hypercall, once its time has come.
    #[inline(always)]
    pub fn due_call(&self) -> Option<Call> {
        self.call.filter(|_| {
            self.rings.iter().all(|ring| ring.ahead_of_call == 0)
                && self.deferred.as_ref().is_none_or(|deferred| deferred.job.has_ended())
                && self.rest_until.is_none_or(|end| end <= Instant::now())
        })
    }

    /// Notes that `call` has its reply, and that the next must wait for `rest`.
    pub fn end_call(&mut self, call: Call, rest: Option<Duration>) {
        (self.answered, self.call) = (call.sequence, None);
        self.rest_until = rest.map(|rest| Instant::now() + rest);
        self.unsignalled |= Activity::CALL;
    }
}
