//! Timers: the one of `alarm` and `setitimer`, and those of `timer_create` and `timerfd_create`.

use alloc::collections::BTreeMap;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use hermit_app::sync::Mutex;
use kernel_verbs::time::Instant;
use linux_raw_sys::general::{SI_KERNEL, SIGALRM};

use crate::errno::{Errno, Result};
use crate::signals::{self, Info, Target};
use crate::time::Clock;
use crate::wait;

const MOST_TIMERS: i32 = 4096;

static ALARM: Mutex<Timer> = Mutex::new(Timer::new(
    Clock::Monotonic,
    Some((Target::Process, Info::new(SIGALRM, SI_KERNEL as i32))),
));
static CREATED: Mutex<BTreeMap<i32, Timer>> = Mutex::new(BTreeMap::new());
static OF_DESCRIPTORS: Mutex<Vec<Weak<Mutex<Timer>>>> = Mutex::new(Vec::new());
/// Tells the thread that calls [`expire`] that a timer has been set.
pub static HAVE_CHANGED: AtomicBool = AtomicBool::new(false);

pub struct Timer {
    pub clock: Clock,
    signal: Option<(Target, Info)>,
    due: Option<Instant>,
    /// Zero for a timer that expires once.
    interval: Duration,
    /// How many expiries its last signal stood for, beyond the first.
    pub overruns: u32,
    /// How often it has expired since it was set, or since its descriptor was read.
    pub expiries: u64,
    /// When it last expired, in ticks.
    pub last_expiry: u64,
}

impl Timer {
    pub const fn new(clock: Clock, signal: Option<(Target, Info)>) -> Self {
        Self {
            clock,
            signal,
            due: None,
            interval: Duration::ZERO,
            overruns: 0,
            expiries: 0,
            last_expiry: 0,
        }
    }

    /// Its interval, and the time until it expires. That is zero only if it is not set.
    pub fn setting(&self) -> [Duration; 2] {
        let left = |due: Instant| (due - Instant::now()).max(Duration::from_micros(1));
        [self.interval, self.due.map_or(Duration::ZERO, left)]
    }

    /// Sets or stops it, and gives its former setting.
    pub fn set(&mut self, due: Option<Instant>, interval: Duration) -> [Duration; 2] {
        let former = self.setting();
        (self.due, self.interval) = (due, due.map_or(Duration::ZERO, |_| interval));
        self.expiries = 0;
        HAVE_CHANGED.store(true, SeqCst);
        wait::notify_all();
        former
    }

    fn expire(&mut self, now: Instant) -> Option<Instant> {
        let Some(due) = self.due.filter(|&due| due <= now) else { return self.due };
        let (late, interval) = ((now - due).as_nanos(), self.interval.as_nanos());
        let missed = late.checked_div(interval);
        self.due = missed.map(|missed| due + Duration::from_nanos_u128((missed + 1) * interval));
        let missed = missed.unwrap_or(0) as u64;
        self.expiries = self.expiries.saturating_add(missed + 1);
        self.last_expiry = now.ticks();
        match self.signal {
            Some((target, info)) => {
                let missed = missed.try_into().unwrap_or(u32::MAX);
                self.overruns = signals::send_from_timer(target, info, missed);
            }
            None => wait::notify_all(),
        }
        self.due
    }
}

/// Sends the signals that are due, and says when the next will be.
pub fn expire() -> Option<Instant> {
    let now = Instant::now();
    let alarm = ALARM.lock().expire(now);
    let created = CREATED.lock().values_mut().filter_map(|timer| timer.expire(now)).min();
    let shared: Vec<_> = OF_DESCRIPTORS.lock().iter().filter_map(Weak::upgrade).collect();
    shared.iter().filter_map(|timer| timer.lock().expire(now)).chain(alarm).chain(created).min()
}

/// A timer that only counts its expiries, for as long as it is kept.
pub fn for_descriptor(clock: Clock) -> Arc<Mutex<Timer>> {
    let (timer, mut all) = (Arc::new(Mutex::new(Timer::new(clock, None))), OF_DESCRIPTORS.lock());
    all.retain(|other| other.strong_count() > 0);
    all.push(Arc::downgrade(&timer));
    timer
}

pub fn with_alarm<T>(act: impl FnOnce(&mut Timer) -> T) -> T {
    act(&mut ALARM.lock())
}

/// Adds the timer that `make` gives for a new identifier.
pub fn create(make: impl FnOnce(i32) -> Result<Timer>) -> Result<()> {
    let mut timers = CREATED.lock();
    let id = (0..MOST_TIMERS).find(|id| !timers.contains_key(id)).ok_or(Errno::EAGAIN)?;
    timers.insert(id, make(id)?);
    Ok(())
}

pub fn with_created<T>(id: i32, act: impl FnOnce(&mut Timer) -> T) -> Result<T> {
    CREATED.lock().get_mut(&id).map(act).ok_or(Errno::EINVAL)
}

pub fn delete(id: i32) -> Result<()> {
    let mut timers = CREATED.lock();
    timers.remove(&id).map(|_| signals::forget_timer(id)).ok_or(Errno::EINVAL)
}
