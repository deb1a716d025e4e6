//! When spinning pays. A spinner that shares its core with the side that it waits for turns
//! microseconds into scheduler slices, so each side spins only while the cores go round.

use std::time::{Duration, Instant};

/// Longer than the slowest wake-up, and than the copy of the largest benchmark message.
const WITH_A_CORE_EACH: Duration = Duration::from_millis(1);
/// Guests that have a core each, but leave none for the proxy, lend it theirs at every doorbell.
const WITHOUT_A_CORE_FOR_THE_PROXY: Duration = Duration::from_micros(50);
/// How often the busy guests are counted.
pub(crate) const REVIEW_PERIOD: Duration = Duration::from_millis(10);

/// How long each side spins before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Spin {
    pub proxy: Duration,
    pub guests: Duration,
}

pub(crate) struct Policy {
    fixed: Option<Duration>,
    cores: usize,
    pub reviewed: Instant,
    pub spin: Spin,
}

impl Policy {
    pub fn new(fixed: Option<Duration>) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let spin = Spin { proxy: Duration::ZERO, guests: Duration::ZERO };
        Self { fixed, cores, reviewed: Instant::now(), spin }
    }

    pub fn review(&mut self, now: Instant, busy_guests: usize) {
        self.reviewed = now;
        let (proxy, guests) = match self.fixed {
            Some(fixed) => (fixed, fixed),
            None if busy_guests.max(1) < self.cores => (WITH_A_CORE_EACH, WITH_A_CORE_EACH),
            None if busy_guests == self.cores && self.cores > 1 => {
                (Duration::ZERO, WITHOUT_A_CORE_FOR_THE_PROXY)
            }
            None => (Duration::ZERO, Duration::ZERO),
        };
        self.spin = Spin { proxy, guests };
    }
}
