//! The clock: the time stamp counter, calibrated against the proxy's monotonic clock.

use core::ops::{Add, Sub};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::ReadClock;

use crate::Result;
use crate::link::Link;
use crate::platform::read_time_stamp;

const NANOSECONDS_PER_SECOND: u128 = 1_000_000_000;
/// Calibration ends when its worst error is one part in this many.
const PRECISION: u64 = 400;
/// On a machine so loaded that every hypercall is slow, it ends after this long.
const LONGEST_CALIBRATION_NS: u64 = 500_000_000;

/// Starts faster than any processor, so that no wait of the handshake ends early.
static TICKS_PER_SECOND: AtomicU64 = AtomicU64::new(6_000_000_000);

/// The rate of [`Instant::ticks`].
#[inline]
pub fn ticks_per_second() -> u64 {
    TICKS_PER_SECOND.load(Relaxed)
}

/// A reading of the monotonic clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(u64);

impl Instant {
    /// The present. It costs one instruction.
    #[inline(always)]
    pub fn now() -> Self {
        Self(read_time_stamp())
    }

    /// The raw counter, for measurements that convert later.
    #[inline(always)]
    pub fn ticks(self) -> u64 {
        self.0
    }

    /// The time since this instant.
    pub fn elapsed(self) -> Duration {
        Self::now() - self
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    /// Saturates.
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(ticks_in(duration)))
    }
}

pub(crate) fn ticks_in(duration: Duration) -> u64 {
    let ticks = duration.as_nanos().saturating_mul(ticks_per_second().into());
    (ticks / NANOSECONDS_PER_SECOND).try_into().unwrap_or(u64::MAX)
}

impl Sub for Instant {
    type Output = Duration;

    /// Saturates at zero.
    fn sub(self, earlier: Self) -> Duration {
        let (ticks, rate) = (self.0.saturating_sub(earlier.0), ticks_per_second());
        let fraction = u128::from(ticks % rate) * NANOSECONDS_PER_SECOND / u128::from(rate);
        Duration::new(ticks / rate, fraction as u32)
    }
}

/// When a wait gives up: at an [`Instant`], or a [`Duration`] after it began.
///
/// A duration costs no look at the clock if the wait is short.
#[derive(Clone, Copy, Debug)]
pub struct Deadline(When);

#[derive(Clone, Copy, Debug)]
enum When {
    At(Instant),
    After(Duration),
}

impl Deadline {
    /// The wait ends only with its result, or when the device is lost.
    pub const NEVER: Self = Self(When::At(Instant(u64::MAX)));

    /// The instant at which a wait that begins now gives up.
    pub fn instant(self) -> Instant {
        match self.0 {
            When::At(instant) => instant,
            When::After(duration) => Instant::now() + duration,
        }
    }
}

impl From<Instant> for Deadline {
    #[inline(always)]
    fn from(instant: Instant) -> Self {
        Self(When::At(instant))
    }
}

impl From<Duration> for Deadline {
    #[inline(always)]
    fn from(duration: Duration) -> Self {
        Self(When::After(duration))
    }
}

/// Sleeps until `deadline`.
pub fn sleep_until(deadline: impl Into<Deadline>) {
    let end = deadline.into().instant();
    while Instant::now() < end {
        let Ok(link) = Link::get() else { continue };
        // Only one thread may take the proxy's interrupts.
        match link.sleeper.try_lock() {
            Some(_sleeper) => link.platform.sleep(end - Instant::now()),
            None => link.platform.yield_now(),
        }
    }
}

/// The host's clock read `nanoseconds` within `slack` ticks of `ticks`.
#[derive(Clone, Copy)]
struct Sample {
    nanoseconds: u64,
    ticks: u64,
    slack: u64,
}

impl Sample {
    fn take(link: &Link) -> Result<Self> {
        let before = read_time_stamp();
        let nanoseconds = link.call(Handle::NONE, &ReadClock {})?;
        let slack = read_time_stamp().saturating_sub(before) / 2;
        Ok(Self { nanoseconds, ticks: before + slack, slack })
    }
}

pub(crate) fn calibrate(link: &Link) -> Result<()> {
    let mut origin = Sample::take(link)?;
    let start = origin.nanoseconds;
    loop {
        let sample = Sample::take(link)?;
        let ticks = sample.ticks.saturating_sub(origin.ticks);
        let nanoseconds = sample.nanoseconds.saturating_sub(origin.nanoseconds);
        let overdue = sample.nanoseconds.saturating_sub(start) > LONGEST_CALIBRATION_NS;
        let precision = if overdue { PRECISION / 8 } else { PRECISION };
        if nanoseconds > 0 && (origin.slack + sample.slack).saturating_mul(precision) < ticks {
            let rate = u128::from(ticks) * NANOSECONDS_PER_SECOND / u128::from(nanoseconds);
            TICKS_PER_SECOND.store((rate as u64).max(1), Relaxed);
            return Ok(());
        }
        // Starting again pays if the narrower sample saves more time than has passed.
        if origin.slack.saturating_sub(sample.slack).saturating_mul(precision) > ticks {
            origin = sample;
        }
    }
}
