//! The innermost loop: the ends of one guest take steps in turn, with no look at the clock.

use core::time::Duration;

use kernel_verbs::CompletionQueue;
use kernel_verbs::time::Instant;

use crate::failure::Result;
use crate::post::{General, MessageFormat, Specialisation, Specialised};
use crate::{Settings, Verb};

/// In a round each end takes one step. A burst has at most this many.
const MOST_ROUNDS: u32 = 1024;
/// How long a burst should last, so that the clock and Ctrl-C are checked in time.
const BURST_TIME: Duration = Duration::from_millis(2);
/// A burst ends sooner if this many rounds in a row were idle. The wait then decides whether to sleep.
const IDLE_ROUNDS: u32 = 24;

/// The traffic of one end.
pub trait TrafficLoop {
    /// Whether it heeds `--post_list`.
    const HAS_LISTS: bool = false;

    /// Posts and polls without waiting. Returns whether it made any progress.
    fn step<S: Specialisation>(&mut self) -> Result<bool>;
    /// The format of its messages.
    fn format(&self) -> MessageFormat;
    /// Whether all its messages have completed.
    fn is_done(&self) -> bool;
    /// The queue to sleep on, with `--events`.
    fn cq(&self) -> &CompletionQueue;
    /// When it wants to post next, if it is holding back.
    fn paused_until(&self) -> Option<Instant>;
    /// Starts measuring.
    fn open_window(&mut self);
    /// Stops measuring. The traffic may go on.
    fn close_window(&mut self);
}

/// How many rounds a burst may have. A round takes from nanoseconds to milliseconds, depending on
/// the settings and the load, so the number follows what is observed.
pub(crate) struct BurstLimit {
    rounds: u32,
    last_reached: Instant,
}

impl BurstLimit {
    pub fn new() -> Self {
        Self { rounds: 1, last_reached: Instant::now() }
    }

    /// A burst has used all its rounds. It began no earlier than the last such burst ended.
    #[inline(never)]
    fn reached(&mut self) {
        let now = Instant::now();
        let took = now - core::mem::replace(&mut self.last_reached, now);
        if took > 2 * BURST_TIME {
            self.rounds = self.rounds.div_ceil(4);
        } else if took < BURST_TIME {
            self.rounds = MOST_ROUNDS.min(2 * self.rounds);
        }
    }
}

type Burst<T> = fn(&mut [T], &mut BurstLimit) -> Option<Result<()>>;

/// The copy of [`burst`] that is compiled for these settings.
pub(crate) fn burst_for<T: TrafficLoop>(settings: &Settings, format: MessageFormat) -> Burst<T> {
    if !settings.is_basic() {
        burst::<T, General>
    } else if T::HAS_LISTS && settings.post_list > 1 {
        basic_burst::<T, true>(format)
    } else {
        basic_burst::<T, false>(format)
    }
}

fn basic_burst<T: TrafficLoop, const LISTS: bool>(format: MessageFormat) -> Burst<T> {
    macro_rules! choose {
        ($($verb:ident $inline:literal $immediate:literal,)*) => {
            match (format.verb, format.inline, format.immediate) {
                $((Verb::$verb, $inline, $immediate) => {
                    burst::<T, Specialised<{ Verb::$verb as u8 }, $inline, $immediate, LISTS>>
                })*
                _ => burst::<T, General>,
            }
        };
    }
    choose! {
        Send false false, Send true false, Send false true, Send true true,
        Write false false, Write true false, Write false true, Write true true,
        Read false false, Atomic false false,
    }
}

/// Gives each end a step, round after round. Returns `None` if the first round was idle.
#[inline(never)]
pub(crate) fn burst<T: TrafficLoop, S: Specialisation>(
    ends: &mut [T],
    limit: &mut BurstLimit,
) -> Option<Result<()>> {
    crate::placement::start_on_a_page();
    let (rounds, mut idle_rounds_left) = (if S::IS_BASIC { limit.rounds } else { 1 }, 0);
    for round in 0..rounds {
        for end in &mut *ends {
            match end.step::<S>() {
                Ok(true) => idle_rounds_left = IDLE_ROUNDS,
                Ok(false) => {}
                Err(failure) => return Some(Err(failure)),
            }
        }
        if idle_rounds_left == 0 {
            return (round > 0).then_some(Ok(()));
        }
        idle_rounds_left -= 1;
    }
    if S::IS_BASIC {
        limit.reached();
    }
    Some(Ok(()))
}
