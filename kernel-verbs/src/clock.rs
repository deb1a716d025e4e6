//! The clock: the time stamp counter, at a rate that is measured when the guest attaches.

use core::ops::{Add, Sub};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use crate::platform::read_time_stamp;

const NANOSECONDS_PER_SECOND: u128 = 1_000_000_000;

/// Until calibration it is faster than any processor, so that no wait of the handshake ends early.
static TICKS_PER_SECOND: AtomicU64 = AtomicU64::new(6_000_000_000);

/// The rate of [`Instant::ticks`].
#[inline]
pub fn ticks_per_second() -> u64 {
    TICKS_PER_SECOND.load(Relaxed)
}

/// Sets the rate from a measurement: the counter rose by `ticks` in `nanoseconds`.
pub(crate) fn set_rate(ticks: u64, nanoseconds: u64) {
    let rate = u128::from(ticks) * NANOSECONDS_PER_SECOND / u128::from(nanoseconds);
    TICKS_PER_SECOND.store((rate as u64).max(1), Relaxed);
}

/// A reading of the monotonic clock, which stands still while the guest is stopped by Ctrl-Z.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(u64);

impl Instant {
    pub(crate) const NEVER: Self = Self(u64::MAX);

    pub(crate) const fn from_ticks(ticks: u64) -> Self {
        Self(ticks)
    }

    /// The present. It costs a few instructions, and no exit.
    #[inline(always)]
    pub fn now() -> Self {
        Self(read_time_stamp())
    }

    /// The count of ticks, for measurements that convert later.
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

fn ticks_in(duration: Duration) -> u64 {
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
/// With a duration, a wait that ends quickly never reads the clock.
#[derive(Clone, Copy, Debug)]
pub struct Deadline(When);

#[derive(Clone, Copy, Debug)]
enum When {
    At(Instant),
    After(Duration),
}

impl Deadline {
    /// The wait ends only with its result, or when the device is lost.
    pub const NEVER: Self = Self(When::At(Instant::NEVER));

    /// The instant at which a wait that begins now gives up.
    pub fn instant(self) -> Instant {
        match self.0 {
            When::At(instant) => instant,
            When::After(duration) => Instant::now() + duration,
        }
    }

    pub(crate) fn counted_from(self, start: Instant) -> Instant {
        match self.0 {
            When::At(instant) => instant,
            When::After(duration) => start + duration,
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
