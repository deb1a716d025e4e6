//! Any number of threads asleep on the proxy's one interrupt.
//!
//! The mailbox has one word in which the guest says what it sleeps for, so that word holds what all
//! the sleeping threads want. One of them, the *leader*, waits for the interrupt in
//! `Platform::sleep`, and the others wait on a futex each. After an interrupt the leader wakes the
//! threads that it concerns. When the leader stops waiting, another sleeper takes over. The
//! platform remembers an interrupt that comes in between.
//!
//! Wakers run the application's code, which may make a hypercall. So they are called only by a
//! thread that waits for a waker itself, and never by one that may be in the middle of a verb.

use alloc::sync::Arc;
use alloc::task::Wake;
use alloc::vec::Vec;
use core::mem;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use kernel_verbs_abi::sleep::{Activity, Sleeper};

use crate::clock::Instant;
use crate::platform::{LONGEST_FUTEX_WAIT, Platform};
use crate::sync::{AtomicU32, Mailbox, Mutex};

const RUNNING: u32 = 0;
/// Woken since it last asked, so that it must not block.
const WOKEN: u32 = 1;
const IN_FUTEX: u32 = 2;
const IN_SLEEP: u32 = 3;

/// Where one thread blocks. As a waker, it ends that thread's sleep from any thread.
pub(crate) struct Parker {
    state: AtomicU32,
    platform: &'static dyn Platform,
}

impl Parker {
    pub fn new(platform: &'static dyn Platform) -> Arc<Self> {
        Arc::new(Self { state: AtomicU32::new(RUNNING), platform })
    }

    /// Whether it has been woken since the last call. Only its own thread calls this.
    #[inline]
    pub fn take_wake(&self) -> bool {
        self.state.load(Relaxed) == WOKEN && self.change(WOKEN, RUNNING)
    }

    fn unpark(&self) {
        self.unblock(self.state.swap(WOKEN, AcqRel));
    }

    /// Unblocks the thread if it is in `state`, only for it to block again in another way.
    fn restart_from(&self, state: u32) -> bool {
        let was_there = self.change(state, RUNNING);
        if was_there {
            self.unblock(state);
        }
        was_there
    }

    fn unblock(&self, state: u32) {
        match state {
            IN_FUTEX => self.platform.futex_wake(&self.state),
            IN_SLEEP => _ = self.platform.interrupt_sleep(),
            _ => {}
        }
    }

    fn change(&self, from: u32, to: u32) -> bool {
        self.state.compare_exchange(from, to, AcqRel, Acquire).is_ok()
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.unpark();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.unpark();
    }
}

/// What a thread sleeps for.
#[derive(Clone, Copy)]
pub(crate) enum Interest {
    /// Any of these. An interrupt does not say which happened, so each interrupt wakes the thread.
    Activity(Activity),
    /// Its waker. While such a thread sleeps, ready bits and timers are turned into wakes.
    Waker,
}

impl Interest {
    fn is_waker(self) -> bool {
        matches!(self, Self::Waker)
    }
}

/// The work that follows an interrupt, besides waking the threads that wait for an activity.
pub(crate) trait Dispatch {
    /// Calls the wakers of whatever has become ready.
    fn dispatch(&self);
    /// When the next timer is due.
    fn next_timer(&self) -> Instant;
    /// Whether every wait must end.
    fn is_lost(&self) -> bool;
}

pub(crate) struct Sleepers {
    platform: &'static dyn Platform,
    mailbox: Mailbox,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    announcer: Sleeper,
    threads: Vec<(Arc<Parker>, Interest)>,
    /// While there is a leader, the instant at which its sleep ends by itself.
    leader_until: Option<Instant>,
    /// Whether a leader's sleep has ended since the wakers were last dispatched.
    dispatch_is_due: bool,
    /// Kept so that a sleep allocates nothing.
    spare: Vec<Arc<Parker>>,
}

impl State {
    fn has_wakers(&self) -> bool {
        self.threads.iter().any(|(_, interest)| interest.is_waker())
    }

    /// The proxy interrupts once for each announcement.
    fn announce(&mut self, mailbox: &Mailbox) {
        let wanted = self.threads.iter().map(|(_, interest)| match interest {
            Interest::Activity(activity) => *activity,
            Interest::Waker => Activity::READY | Activity::NOTICE,
        });
        match wanted.reduce(Activity::union) {
            Some(wanted) => self.announcer.announce(mailbox.guest_sleep(), wanted),
            None => self.announcer.retract(mailbox.guest_sleep()),
        }
    }

    /// Wakes the threads that `is_due` picks, and takes them off the list.
    fn wake(&mut self, is_due: impl Fn(Interest) -> bool) {
        let due = self.threads.extract_if(.., |(_, interest)| is_due(*interest));
        due.for_each(|(parker, _)| parker.unpark());
    }

    /// Makes sure that the leader does not sleep through a timer that is due at `until`.
    fn shorten_sleep(&self, until: Instant) {
        if self.leader_until.is_some_and(|planned| until < planned) && self.has_wakers() {
            self.threads.iter().any(|(parker, _)| parker.restart_from(IN_SLEEP));
        }
    }

    /// Unblocks one thread that waits on its futex and that `can_help` picks, so that it sees what
    /// there is to do. The latest to fall asleep is likely to be the next that the proxy wakes.
    fn restart_follower(&self, can_help: impl Fn(Interest) -> bool) {
        let mut helpers = self.threads.iter().rev().filter(|(_, interest)| can_help(*interest));
        helpers.any(|(parker, _)| parker.restart_from(IN_FUTEX));
    }

    /// Has another thread do the dispatch that is due. If none is blocked, each comes by itself.
    fn delegate_dispatch(&self) {
        if self.dispatch_is_due {
            self.restart_follower(Interest::is_waker);
        }
    }
}

impl Sleepers {
    pub fn new(platform: &'static dyn Platform, mailbox: Mailbox) -> Self {
        let (threads, spare) = (Vec::with_capacity(1), alloc::vec![Parker::new(platform)]);
        Self { platform, mailbox, state: Mutex::new(State { threads, spare, ..State::default() }) }
    }

    /// Tells the proxy that this thread is about to sleep, on `parker` or else on a spare one. The
    /// caller must look for what it wants once more before it blocks.
    pub fn announce(&self, parker: Option<&Arc<Parker>>, interest: Interest) -> Announcement<'_> {
        let mut state = self.state.lock();
        let is_spare = parker.is_none();
        let parker = parker.cloned().unwrap_or_else(|| {
            let spare = state.spare.pop().unwrap_or_else(|| Parker::new(self.platform));
            spare.take_wake();
            spare
        });
        state.threads.push((parker.clone(), interest));
        state.announce(&self.mailbox);
        Announcement { sleepers: self, parker, interest, is_spare }
    }

    /// Wakes the threads that sleep for `activity`, when the guest itself has caused it.
    pub fn wake(&self, activity: Activity) {
        self.wake_if(
            |interest| matches!(interest, Interest::Activity(a) if a.intersects(activity)),
        );
    }

    pub fn wake_all(&self) {
        self.wake_if(|_| true);
    }

    fn wake_if(&self, is_due: impl Fn(Interest) -> bool) {
        let mut state = self.state.lock();
        state.wake(is_due);
        state.announce(&self.mailbox);
    }

    /// Makes sure that no sleep outlasts a new timer.
    pub fn note_timer(&self, due: Instant) {
        self.state.lock().shorten_sleep(due);
    }
}

/// A thread's entry in the list of sleepers. Dropping it says that the sleep is over.
pub(crate) struct Announcement<'a> {
    sleepers: &'a Sleepers,
    pub parker: Arc<Parker>,
    interest: Interest,
    is_spare: bool,
}

impl Announcement<'_> {
    /// Blocks until the thread is woken, or until `end`.
    pub fn block(self, end: Instant, events: &impl Dispatch) {
        let (Sleepers { platform, mailbox, state }, parker) = (self.sleepers, &self.parker);
        let mut has_led = false;
        loop {
            let mut locked = state.lock();
            if self.interest.is_waker() && mem::take(&mut locked.dispatch_is_due) {
                drop(locked);
                events.dispatch();
                locked = state.lock();
                locked.shorten_sleep(events.next_timer());
                if locked.dispatch_is_due {
                    continue;
                }
            }

            let (now, leads) = (Instant::now(), locked.leader_until.is_none());
            // Under the lock, so that a leader that leaves finds every thread that counts on it.
            if now >= end || !parker.change(RUNNING, if leads { IN_SLEEP } else { IN_FUTEX }) {
                return;
            }
            // A timer that has passed is left to the dispatch that is due. A later one must count, or
            // the dispatcher would end this sleep for it, and cause the next dispatch, without end.
            let timer = Some(events.next_timer())
                .filter(|&timer| locked.has_wakers() && (timer > now || !locked.dispatch_is_due))
                .unwrap_or(Instant::NEVER);
            if !leads {
                locked.shorten_sleep(timer);
                drop(locked);
                platform.futex_wait(&parker.state, IN_FUTEX, (end - now).min(LONGEST_FUTEX_WAIT));
                parker.change(IN_FUTEX, RUNNING);
                continue;
            }

            let until = end.min(timer);
            locked.leader_until = Some(until);
            drop(locked);
            if mem::replace(&mut has_led, true) {
                // On a kernel whose sleep halts the processor, the woken threads need it first.
                platform.yield_now();
            }
            platform.sleep(until - now);
            parker.change(IN_SLEEP, RUNNING);

            let (mut locked, is_lost) = (state.lock(), events.is_lost());
            (locked.leader_until, locked.dispatch_is_due) = (None, true);
            locked.wake(|interest| {
                is_lost || matches!(interest, Interest::Activity(wanted) if !wanted.is_empty())
            });
            // The new announcement comes first, so that the proxy reports what the dispatch misses.
            locked.announce(mailbox);
            if !self.interest.is_waker() {
                locked.delegate_dispatch();
            }
        }
    }
}

impl Drop for Announcement<'_> {
    fn drop(&mut self) {
        let mut state = self.sleepers.state.lock();
        let listed = state.threads.iter().position(|(parker, _)| Arc::ptr_eq(parker, &self.parker));
        if let Some(index) = listed {
            state.threads.remove(index);
            state.announce(&self.sleepers.mailbox);
        }
        // Others may count on this thread, to dispatch or to lead.
        state.delegate_dispatch();
        if state.leader_until.is_none() {
            state.restart_follower(|_| true);
        }
        if self.is_spare {
            state.spare.push(self.parker.clone());
        }
    }
}
