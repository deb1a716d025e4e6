//! An attached guest, and its share of each turn of the loop.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use kernel_verbs_abi::command::Verb;
use kernel_verbs_abi::mailbox::{Call, Mailbox};
use kernel_verbs_abi::sleep::{Activity, Sleeper, Waker};
use kernel_verbs_abi::submission::MAX_SLOTS;

use crate::client::signal;
use crate::context::Context;
use crate::handles::Handles;
use crate::mapped::Mapped;
use crate::quota::{Quotas, Usage};
use crate::ram::Ram;
use crate::relay::COMPLETIONS_PER_POLL;
use crate::sessions::Poller;
use crate::streams::Stream;
use crate::submit::{REQUESTS_PER_TURN, Staging};
use crate::{Grant, PathCache, Traffic, control};
use univerbs_device::{Device, DeviceAttr, WorkCompletion};

/// After this many turns every request that preceded a call has been taken.
const TURNS_TO_DRAIN: usize = MAX_SLOTS as usize / REQUESTS_PER_TURN;
/// A hypercall that keeps other guests waiting for longer is followed by as long a rest.
const CHEAP_CALL: Duration = Duration::from_micros(100);

/// How a guest broke the protocol. It holds numbers that the guest chose, but none of its text.
pub(crate) type Violation = String;

/// What all guests share.
pub(crate) struct Host {
    pub device: Box<dyn Device>,
    /// The device's own limits.
    pub limits: DeviceAttr,
    pub quotas: Quotas,
    /// Of all guests together.
    pub usage: Usage,
    pub guest_count: usize,
    pub poller: Poller,
    pub epoch: Instant,
    pub staging: Staging,
    pub completions: [WorkCompletion; COMPLETIONS_PER_POLL],
}

pub(crate) struct Guest {
    pub index: u32,
    pub identity: Identity,
    pub mailbox: Mapped<Mailbox>,
    pub doorbell: OwnedFd,
    pub interrupt: OwnedFd,
    pub ram: Ram,
    pub streams: Vec<Stream>,
    pub grants: Vec<Grant>,
    pub paths: PathCache,
    pub contexts: Handles<Context>,
    pub greeted: bool,
    pub usage: Usage,
    pub traffic: Traffic,
    pub pace: Pace,
}

pub(crate) struct Identity {
    pub serial: u64,
    pub name: String,
    pub pid: i32,
    /// The connection that it lasts for.
    pub session: u32,
}

/// Where the conversation with a guest stands.
#[derive(Default)]
pub(crate) struct Pace {
    served: u64,
    /// A call whose context's earlier requests have all been taken.
    due: Option<Call>,
    turns_deferred: usize,
    rest_until: Option<Instant>,
    backlog_requests: u64,
    /// What has been published since the last fenced look at the guest's sleep word.
    unsignalled: Activity,
    reviewed_work: u64,
    waker: Waker,
    sleeper: Sleeper,
}

impl Guest {
    /// The first half of a turn: takes requests. Returns whether there was anything to do.
    #[inline(always)]
    pub fn take_requests(&mut self, host: &mut Host) -> Result<bool, Violation> {
        let (mailbox, pace) = (&self.mailbox.view, &mut self.pace);
        // Read first, so that the rings hold all that was posted before it.
        let call = mailbox.call_after(pace.served);
        let backlog_requests = mailbox.backlog_requests().load(Acquire);
        let resume =
            std::mem::replace(&mut pace.backlog_requests, backlog_requests) != backlog_requests;

        let (mut busy, mut drained) = (false, true);
        for context in self.contexts.values_mut() {
            if resume {
                context.resume_backlog();
            }
            if context.ring.view.has_work() {
                let count =
                    context.submit(&mut *host.device, &mut host.staging, &mut self.traffic)?;
                (busy, drained) = (true, drained && count < REQUESTS_PER_TURN);
                pace.unsignalled |= Activity::ROOM;
            }
        }
        if call.is_some() {
            pace.turns_deferred += 1;
            pace.rest_until = pace.rest_until.filter(|&end| Instant::now() < end);
            pace.due = call.filter(|_| {
                pace.rest_until.is_none() && (drained || pace.turns_deferred > TURNS_TO_DRAIN)
            });
        }
        Ok(busy || call.is_some())
    }

    /// The second half: gives completions and the reply. Returns whether there was anything to do.
    #[inline(always)]
    pub fn give_results(&mut self, host: &mut Host) -> Result<bool, Violation> {
        let mut busy = false;
        for context in self.contexts.values_mut().filter(|context| context.relays.has_work()) {
            self.traffic.completions += context.relay(host, &mut self.pace.unsignalled)? as u64;
            busy = true;
        }
        if let Some(call) = self.pace.due.take() {
            self.answer(host, call)?;
        }
        // A fence here would stall until the completions had reached the guest's core. The look
        // without one finds nearly every sleeper, and `signal` is sure to follow for the rest.
        let unsignalled = self.pace.unsignalled.bits();
        if unsignalled != 0 && self.mailbox.view.guest_sleep().load(Relaxed) & unsignalled != 0 {
            self.signal();
        }
        Ok(busy)
    }

    #[inline(never)]
    fn answer(&mut self, host: &mut Host, call: Call) -> Result<(), Violation> {
        let began = (host.guest_count > 1 && call.verb != Verb::DRAIN).then(Instant::now);
        control::serve(host, self, call)?;
        (self.pace.served, self.pace.turns_deferred) = (call.sequence, 0);
        self.traffic.hypercalls += 1;
        self.note(Activity::CALL);
        let cost = began.map(|began| began.elapsed()).filter(|&cost| cost > CHEAP_CALL);
        self.pace.rest_until = cost.map(|cost| Instant::now() + cost);
        Ok(())
    }

    #[inline(always)]
    pub fn note(&mut self, activity: Activity) {
        self.pace.unsignalled |= activity;
    }

    pub fn give_notice(&mut self) {
        self.mailbox.view.notices().fetch_add(1, Release);
        self.note(Activity::NOTICE);
    }

    /// Interrupts the guest if it sleeps for something that has been published.
    #[inline]
    pub fn signal(&mut self) {
        let activity = std::mem::take(&mut self.pace.unsignalled);
        if !activity.is_empty()
            && self.pace.waker.must_wake(self.mailbox.view.guest_sleep(), activity)
        {
            self.traffic.interrupts += 1;
            signal(&self.interrupt);
        }
    }

    /// Whether it is awake, or has been at work since the last time that this was asked.
    pub fn wants_a_core(&mut self) -> bool {
        let work = self.traffic.sends + self.traffic.receives + self.traffic.completions;
        let worked = std::mem::replace(&mut self.pace.reviewed_work, work) != work;
        worked || self.mailbox.view.guest_sleep().load(Relaxed) == 0
    }

    pub fn announce_sleep(&mut self) {
        self.pace.sleeper.announce(self.mailbox.view.proxy_sleep(), Activity::CALL);
    }

    pub fn retract_sleep(&self) {
        self.pace.sleeper.retract(self.mailbox.view.proxy_sleep());
    }
}
