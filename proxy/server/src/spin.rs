//! Whether spinning pays.
//!
//! A wait that ends while the waiter still spins saves a wake-up, some 10 µs. But if the spinner
//! holds the core that the other side needs, or has lost its own to another process, the wait takes
//! a scheduler slice instead. No count of cores tells these cases apart: processes may be pinned,
//! and others come and go. So the proxy keeps an account of what spinning has saved and cost. When
//! that runs out it stops spinning for a while, and advises its guests to do the same.

use std::time::Duration;

/// Longer than the slowest wake-up, and than the copy of the largest benchmark message.
pub(crate) const LONG_SPIN: Duration = Duration::from_millis(1);
/// Long enough for a proxy that sleeps to wake and answer.
const SHORT_SPIN: Duration = Duration::from_micros(50);
/// What a spin that ends in time saves.
const WAKE_UP: Duration = Duration::from_micros(10);

const BOTH_SIDES: Allowance = Allowance { spin: LONG_SPIN, in_vain: 10, in_vain_at_retry: 1 };
/// Guests that have been waking each other share a core, and the scheduler is slow to part them.
const GUESTS_ALONE: Allowance = Allowance { spin: SHORT_SPIN, in_vain: 64, in_vain_at_retry: 32 };
/// A back-off is counted in turns with work, not in time. It doubles whenever spinning fails again,
/// so it is never much longer than the trouble has lasted, and a slow boot does not spoil a run.
const SHORTEST_BACK_OFF: u32 = 16;
const LONGEST_BACK_OFF: u32 = 1 << 15;

/// How long each side spins before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Spin {
    pub proxy: Duration,
    pub guests: Duration,
}

/// What the proxy has seen since it last read the clock.
#[derive(Clone, Copy)]
pub(crate) struct Observation {
    /// The turns that had work.
    pub busy_turns: u32,
    /// The time since the work before that.
    pub elapsed: Duration,
    /// The guests that had to be woken.
    pub interrupts: u32,
    /// The work came after a wait of [`LONG_SPIN`] or more, on either side.
    pub stalled: bool,
}

/// Tries the long spin on both sides. While that does not pay, it tries a short one in the guests
/// alone, which suits guests that have a core each but leave none for the proxy.
pub(crate) struct Policy {
    fixed: Option<Duration>,
    both_sides: Account,
    guests_alone: Account,
}

impl Policy {
    pub fn new(fixed: Option<Duration>) -> Self {
        Self {
            fixed,
            both_sides: Account::new(BOTH_SIDES),
            guests_alone: Account::new(GUESTS_ALONE),
        }
    }

    pub fn spin(&self) -> Spin {
        let (proxy, guests) = match self.fixed {
            Some(fixed) => (fixed, fixed),
            None if self.both_sides.spins() => (LONG_SPIN, LONG_SPIN),
            None if self.guests_alone.spins() => (Duration::ZERO, SHORT_SPIN),
            None => (Duration::ZERO, Duration::ZERO),
        };
        Spin { proxy, guests }
    }

    pub fn observe(&mut self, observation: Observation) {
        let Observation { busy_turns, elapsed, interrupts, stalled } = observation;
        if !self.both_sides.spins() {
            // A spin that ends in time makes up for one in vain. So this goes on while most end in
            // time, which is while it lowers the typical latency.
            let saved = busy_turns.saturating_sub(interrupts) * SHORT_SPIN;
            self.guests_alone.record(busy_turns, saved, interrupts);
        }
        // A proxy that sleeps would serve a quick run of requests with one wake-up. So such a run
        // is credited with no more than its length.
        let saved = if stalled { Duration::ZERO } else { elapsed.min(busy_turns * WAKE_UP) };
        self.both_sides.record(busy_turns, saved, stalled.into());
    }
}

/// How much one way of spinning may cost before it stops.
#[derive(Clone, Copy)]
struct Allowance {
    /// What a spin costs when it is in vain.
    spin: Duration,
    /// How many may be in vain after a long time in which they paid.
    in_vain: u32,
    /// How many may be after a back-off, while the scheduler moves the spinners apart.
    in_vain_at_retry: u32,
}

/// The time that one way of spinning has saved.
struct Account {
    allowance: Allowance,
    balance: Duration,
    /// The busy turns that must pass before it is tried again.
    back_off: u32,
    next_back_off: u32,
}

impl Account {
    fn new(allowance: Allowance) -> Self {
        let balance = allowance.in_vain * allowance.spin;
        Self { allowance, balance, back_off: 0, next_back_off: SHORTEST_BACK_OFF }
    }

    fn spins(&self) -> bool {
        self.back_off == 0
    }

    fn record(&mut self, busy_turns: u32, saved: Duration, spins_in_vain: u32) {
        if !self.spins() {
            self.back_off = self.back_off.saturating_sub(busy_turns);
            return;
        }
        let Allowance { spin, in_vain, in_vain_at_retry } = self.allowance;
        match (self.balance + saved).checked_sub(spins_in_vain * spin) {
            Some(balance) if balance >= in_vain * spin => *self = Self::new(self.allowance),
            Some(balance) => self.balance = balance,
            None => {
                self.back_off = self.next_back_off;
                self.next_back_off = LONGEST_BACK_OFF.min(2 * self.back_off);
                self.balance = in_vain_at_retry * spin;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `waits` waits, of which `fails` says whether spinning on one is in vain. Returns in how
    /// many both sides spun, and in how many the guests alone.
    fn run(policy: &mut Policy, waits: u32, fails: impl Fn(u32, Spin) -> bool) -> [u32; 2] {
        let mut spun = [0; 2];
        for wait in 0..waits {
            let spin = policy.spin();
            spun[0] += u32::from(spin.proxy == LONG_SPIN);
            spun[1] += u32::from(spin.guests == SHORT_SPIN);
            let failed = fails(wait, spin);
            let interrupts = (failed || spin.guests.is_zero()).into();
            policy.observe(Observation {
                busy_turns: 1,
                elapsed: WAKE_UP,
                interrupts,
                stalled: failed,
            });
        }
        spun
    }

    #[test]
    fn rare_stalls_do_not_stop_the_spinning() {
        assert_eq!(run(&mut Policy::new(None), 10_000, |wait, _| wait % 200 == 0), [10_000, 0]);
    }

    #[test]
    fn on_a_busy_host_few_of_the_first_thousand_waits_spin_and_hardly_any_later() {
        let mut policy = Policy::new(None);
        let [long, short] = run(&mut policy, 1000, |_, _| true);
        assert!(long < 25 && short < 250, "{long}, {short}");
        let [long, short] = run(&mut policy, 100_000, |_, _| true);
        assert!(long < 40 && short < 400, "{long}, {short}");
    }

    #[test]
    fn a_slow_boot_does_not_spoil_the_run_after_it() {
        let mut policy = Policy::new(None);
        run(&mut policy, 100, |_, _| true);
        assert!(run(&mut policy, 1000, |_, _| false)[0] > 900);
    }

    #[test]
    fn spinning_comes_back_when_the_load_has_gone() {
        let mut policy = Policy::new(None);
        run(&mut policy, 100_000, |_, _| true);
        run(&mut policy, LONGEST_BACK_OFF, |_, _| false);
        assert_eq!(run(&mut policy, 1000, |_, _| false), [1000, 0]);
    }

    #[test]
    fn guests_spin_alone_when_no_core_is_left_for_the_proxy() {
        let [long, short] = run(&mut Policy::new(None), 1000, |_, spin| !spin.proxy.is_zero());
        assert!(long < 25 && long + short == 1000, "{long}, {short}");
    }

    /// As when the guests share a core at first, and the proxy sometimes waits for one later.
    #[test]
    fn guests_go_on_spinning_alone_while_most_of_their_spins_end_in_time() {
        let fails = |wait, spin: Spin| !spin.proxy.is_zero() || wait < 40 || wait % 3 == 0;
        let [long, short] = run(&mut Policy::new(None), 1000, fails);
        assert_eq!(long + short, 1000);
    }

    /// As when two guests and the proxy share two cores, and each sends a window in its time slice.
    #[test]
    fn quick_runs_of_requests_do_not_pay_for_the_stalls_between_them() {
        let mut policy = Policy::new(None);
        let mut spins_through_a_window = || {
            for (busy_turns, elapsed) in [(128, LONG_SPIN / 8), (1, LONG_SPIN)] {
                let stalled = elapsed == LONG_SPIN;
                policy.observe(Observation { busy_turns, elapsed, interrupts: 0, stalled });
            }
            policy.spin().proxy == LONG_SPIN
        };
        assert!((0..1000).filter(|_| spins_through_a_window()).count() < 50);
    }

    #[test]
    fn a_fixed_spin_stays() {
        assert_eq!(run(&mut Policy::new(Some(LONG_SPIN)), 1000, |_, _| true), [1000, 0]);
    }
}
