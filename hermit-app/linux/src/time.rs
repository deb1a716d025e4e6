//! Clocks, and Linux's two forms of a time.

use core::time::Duration;

use hermit_app::thread::available_parallelism;
use kernel_verbs::time::{Instant, ticks_per_second};
use linux_raw_sys::general as linux;
use spin::Once;

use crate::errno::{Errno, Result, ensure};
use crate::{thread, user};

/// The unit of `times`.
pub const CLOCK_TICKS_PER_SECOND: usize = 100;

/// The host's real time when the monotonic clock was at zero.
static BOOT_TIME: Once<Duration> = Once::new();

/// Tells the real time, once. From then on it advances with the monotonic clock.
pub fn set_real_time(now: Duration) {
    BOOT_TIME.call_once(|| now.saturating_sub(Clock::Monotonic.now()));
}

/// How far the real time is ahead of the monotonic clock.
pub fn boot_time() -> Duration {
    *BOOT_TIME.wait()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    Real,
    Monotonic,
    /// How long the program has run in user mode, on all processors together.
    Process,
    /// The same for the thread with this identifier.
    Thread(u32),
}

impl Clock {
    /// The clock that Linux knows as `id`.
    pub fn new(id: usize) -> Result<Self> {
        /// A negative identifier holds that of a process or thread, and this bit for a thread.
        const OF_THREAD: i32 = 4;

        let current = || thread::current().id;
        match id as u32 {
            linux::CLOCK_REALTIME | linux::CLOCK_REALTIME_COARSE => Ok(Self::Real),
            linux::CLOCK_MONOTONIC
            | linux::CLOCK_MONOTONIC_RAW
            | linux::CLOCK_MONOTONIC_COARSE
            | linux::CLOCK_BOOTTIME => Ok(Self::Monotonic),
            linux::CLOCK_PROCESS_CPUTIME_ID => Ok(Self::Process),
            linux::CLOCK_THREAD_CPUTIME_ID => Ok(Self::Thread(current())),
            _ => match (id as i32 & OF_THREAD != 0, !(id as i32 >> 3) as u32) {
                (true, 0) => Ok(Self::Thread(current())),
                (true, owner) if thread::find(owner).is_some() => Ok(Self::Thread(owner)),
                (false, 0 | crate::program::PID) => Ok(Self::Process),
                _ => Err(Errno::EINVAL),
            },
        }
    }

    /// As [`new`](Self::new), for a clock that can time a sleep or a timer.
    pub fn for_waiting(id: usize) -> Result<Self> {
        let clock = Self::new(id)?;
        ensure(matches!(clock, Self::Real | Self::Monotonic), Errno::EOPNOTSUPP)?;
        Ok(clock)
    }

    pub fn now(self) -> Duration {
        match self {
            Self::Real => boot_time() + Self::Monotonic.now(),
            Self::Monotonic => duration_of(Instant::now().ticks()),
            Self::Process => duration_of(thread::total_ticks()),
            Self::Thread(id) => {
                duration_of(thread::find(id).map_or(0, |one| one.execution.ticks()))
            }
        }
    }

    /// The instant at which it will have reached `time`.
    pub fn instant_of(self, time: Duration) -> Instant {
        after(time.saturating_sub(self.now()))
    }
}

/// The instant at which `duration` will have passed on every clock, however they round.
pub fn after(duration: Duration) -> Instant {
    Instant::now() + duration.saturating_add(Duration::from_nanos(2))
}

fn duration_of(ticks: u64) -> Duration {
    let rate = ticks_per_second();
    Duration::new(ticks / rate, (ticks % rate * 1_000_000_000 / rate) as u32)
}

/// How long all processors together have run the program since the boot, and how long they have not.
pub fn busy_and_idle() -> (Duration, Duration) {
    let (busy, processors) = (Clock::Process.now(), available_parallelism().get() as u32);
    (busy, (Clock::Monotonic.now() * processors).saturating_sub(busy))
}

/// A `timespec` or a `timeval`: seconds, and a fraction of one.
pub type Pair = [i64; 2];

pub fn timespec(time: Duration) -> Pair {
    [time.as_secs() as i64, time.subsec_nanos().into()]
}

pub fn timeval(time: Duration) -> Pair {
    [time.as_secs() as i64, time.subsec_micros().into()]
}

pub fn from_timespec([seconds, nanoseconds]: Pair) -> Result<Duration> {
    ensure(seconds >= 0 && (0..1_000_000_000).contains(&nanoseconds), Errno::EINVAL)?;
    Ok(Duration::new(seconds as u64, nanoseconds as u32))
}

pub fn from_timeval([seconds, microseconds]: Pair) -> Result<Duration> {
    from_timespec([seconds, microseconds.saturating_mul(1000)])
}

pub fn read_timespec(address: usize) -> Result<Duration> {
    from_timespec(user::read(address)?)
}

/// A timeout that may be null.
pub fn read_timeout(address: usize) -> Result<Option<Duration>> {
    user::read_optional(address)?.map(from_timespec).transpose()
}
