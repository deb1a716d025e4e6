//! When spinning pays. A spinner that shares its core with the side that it waits for turns
//! microseconds into scheduler slices, so each side spins only while the cores go round.

use std::mem::{replace, take};
use std::time::{Duration, Instant};

/// Longer than the slowest wake-up, and than the copy of the largest benchmark message.
const WITH_A_CORE_EACH: Duration = Duration::from_millis(1);
/// Guests that have a core each, but leave none for the proxy, lend it theirs at every doorbell.
const WITHOUT_A_CORE_FOR_THE_PROXY: Duration = Duration::from_micros(50);
/// How often the busy guests are counted.
pub(crate) const REVIEW_PERIOD: Duration = Duration::from_millis(10);

/// Two spinners that another process has pushed onto one core make one step for each spin that runs
/// out. This many of those in a period, for so many periods on end, stop the spinning for a while.
const STALLS: u32 = 4;
const STALLED_PERIODS: u32 = 4;
const BACK_OFF: Duration = Duration::from_millis(500);

/// How long each side spins before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Spin {
    pub proxy: Duration,
    pub guests: Duration,
}

pub(crate) struct Policy {
    fixed: Option<Duration>,
    cores: usize,
    /// Work that came only after a spin had run out.
    late_work: u32,
    /// Long gaps within busy stretches: the proxy lost its core, or only had much to do.
    gaps: u32,
    processor_time: Duration,
    stalled_periods: u32,
    spins_from: Instant,
    pub reviewed: Instant,
    pub spin: Spin,
}

impl Policy {
    pub fn new(fixed: Option<Duration>) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let spin = Spin { proxy: Duration::ZERO, guests: Duration::ZERO };
        let now = Instant::now();
        Self {
            fixed,
            cores,
            late_work: 0,
            gaps: 0,
            processor_time: Duration::ZERO,
            stalled_periods: 0,
            spins_from: now,
            reviewed: now,
            spin,
        }
    }

    /// Notes that work has come `pause` after the last, of which `idle` was seen to pass without any.
    #[inline]
    pub fn note_work(&mut self, pause: Duration, idle: Duration) {
        if idle >= WITH_A_CORE_EACH {
            self.late_work += 1;
        } else if pause >= WITH_A_CORE_EACH {
            self.gaps += 1;
        }
    }

    /// `processor_time` is what the proxy's thread has used so far.
    pub fn review(&mut self, now: Instant, processor_time: Duration, busy_guests: usize) {
        let (elapsed, used) = (
            now - self.reviewed,
            processor_time.saturating_sub(replace(&mut self.processor_time, processor_time)),
        );
        let shared_its_core = used < elapsed * 3 / 4;
        let stalls = take(&mut self.late_work) + take(&mut self.gaps) * u32::from(shared_its_core);
        let periods = (elapsed.as_micros() / REVIEW_PERIOD.as_micros()).max(1);
        let stalled =
            u128::from(stalls) >= u128::from(STALLS) * periods && !self.spin.proxy.is_zero();
        (self.reviewed, self.stalled_periods) =
            (now, if stalled { self.stalled_periods + 1 } else { 0 });
        if self.stalled_periods == STALLED_PERIODS {
            self.spins_from = now + BACK_OFF;
        }
        let (proxy, guests) = match self.fixed {
            Some(fixed) => (fixed, fixed),
            None if now < self.spins_from => (Duration::ZERO, Duration::ZERO),
            None if busy_guests.max(1) < self.cores => (WITH_A_CORE_EACH, WITH_A_CORE_EACH),
            None if busy_guests == self.cores && self.cores > 1 => {
                (Duration::ZERO, WITHOUT_A_CORE_FOR_THE_PROXY)
            }
            None => (Duration::ZERO, Duration::ZERO),
        };
        self.spin = Spin { proxy, guests };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether it still spins after periods with work every 2 ms.
    fn spins_on(idle: Duration, share: f64) -> bool {
        let mut policy = Policy { cores: 2, ..Policy::new(None) };
        let start = policy.reviewed;
        for elapsed in (1..10).map(|period| REVIEW_PERIOD * period) {
            (0..5).for_each(|_| policy.note_work(2 * WITH_A_CORE_EACH, idle));
            policy.review(start + elapsed, elapsed.mul_f64(share), 1);
        }
        !policy.spin.proxy.is_zero()
    }

    #[test]
    fn spinning_stops_on_a_shared_core_but_not_for_slow_work() {
        assert!(spins_on(Duration::ZERO, 1.0));
        assert!(!spins_on(Duration::ZERO, 0.5) && !spins_on(WITH_A_CORE_EACH, 1.0));
    }
}
