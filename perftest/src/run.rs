//! Driving the ends of one guest in turns, and keeping the measured window.

use alloc::vec::Vec;
use core::time::Duration;

use kernel_verbs::time::Instant;
use kernel_verbs::{CompletionQueue, Counters, Error, Notify, Wake, counters, stop_requested};

use crate::bench::Bench;
use crate::failure::{Result, fail};
use crate::post::{General, MessageFormat, Specialisation, Specialised};
use crate::report::{Record, Window};
use crate::{Kind, Settings, Transport, Verb};

/// A wait is cut into slices, to look at the clock and the peer in between.
const SLICE: Duration = Duration::from_millis(50);
/// What a peer has sent may arrive a little after its connection has closed.
const PEER_EXIT_GRACE: Duration = Duration::from_secs(1);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
/// Nothing sends a lost message of UC or UD again.
const LONGEST_UNRELIABLE_SILENCE: Duration = Duration::from_secs(10);
/// A sleep may overshoot by this much, so the rest of a pause is spun.
const WAKE_UP_TIME: Duration = Duration::from_micros(300);

/// In a round each end takes one step. A burst of rounds ends after this many, so that the clock
/// and Ctrl-C are checked.
const ROUNDS_PER_BURST: u32 = 1024;
/// A burst ends sooner if this many in a row were idle. The wait then decides whether to sleep.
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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Before,
    Measuring,
    After,
    Over,
}

/// Runs the traffic of one message size, and times its measured window.
pub struct Run<'a, 'b> {
    bench: &'a Bench<'b>,
    phase: Phase,
    /// When the phase ends, in a timed run.
    until: Option<Instant>,
    opened: (Instant, Counters),
    window: Option<Window>,
    /// The longest that the settings make the traffic pause.
    pause: Duration,
}

impl<'a, 'b> Run<'a, 'b> {
    /// `pause` is the longest that the settings make the traffic pause.
    pub fn new(bench: &'a Bench<'b>, pause: Duration) -> Self {
        Self {
            bench,
            phase: Phase::Before,
            until: None,
            opened: (Instant::now(), counters()),
            window: None,
            pause,
        }
    }

    /// Starts the clock. A timed run first waits for its margin to pass.
    pub fn begin<T: TrafficLoop>(&mut self, ends: &mut [T]) {
        let settings = &self.bench.settings;
        self.phase = Phase::Before;
        self.until = (settings.duration > 0)
            .then(|| Instant::now() + Duration::from_secs(settings.margin.into()));
        if settings.margin == 0 {
            self.advance(ends);
        }
    }

    /// Closes the window if it is open. Returns it, unless the run ended before it opened.
    pub fn finish<T: TrafficLoop>(&mut self, ends: &mut [T]) -> Option<Window> {
        if self.phase == Phase::Measuring {
            self.advance(ends);
        }
        self.window.take()
    }

    /// Whether the time is up, or the user has pressed Ctrl-C.
    pub fn is_over(&self) -> bool {
        self.phase == Phase::Over || stop_requested()
    }

    fn advance<T: TrafficLoop>(&mut self, ends: &mut [T]) {
        let settings = &self.bench.settings;
        let report = |record| self.bench.report(self.until.map(|_| record));
        let seconds;
        (self.phase, seconds) = match self.phase {
            Phase::Before => {
                if self.until.is_some() {
                    report(Record::WindowOpens(()));
                }
                ends.iter_mut().for_each(T::open_window);
                self.opened = (Instant::now(), counters());
                (Phase::Measuring, settings.duration - 2 * settings.margin)
            }
            Phase::Measuring => {
                let ((opened, before), now, after) = (self.opened, Instant::now(), counters());
                ends.iter_mut().for_each(T::close_window);
                self.window = Some(Window {
                    bytes: 0,
                    iterations: 0,
                    seconds: (now - opened).as_secs_f64(),
                    hypercalls: (after.hypercalls - before.hypercalls) as f64,
                    doorbells: (after.doorbells - before.doorbells) as f64,
                });
                if self.until.is_some() {
                    report(Record::WindowCloses(()));
                }
                (if settings.margin == 0 { Phase::Over } else { Phase::After }, settings.margin)
            }
            Phase::After | Phase::Over => (Phase::Over, 0),
        };
        self.until = self
            .until
            .filter(|_| self.phase != Phase::Over)
            .map(|until| until + Duration::from_secs(seconds.into()));
    }

    /// Runs `ends` until they are done or the user stops them, or with `timed` until time is up.
    #[inline(never)]
    pub fn drive<T: TrafficLoop>(&mut self, ends: &mut [T], timed: bool) -> Result<()> {
        let settings = &self.bench.settings;
        let watches_memory = settings.kind == Kind::Latency && settings.verb == Verb::Write;
        let wake = if watches_memory { Wake::COMPLETION | Wake::MEMORY } else { Wake::COMPLETION };
        let (polls, burst) =
            (!settings.events && self.pause.is_zero(), burst_for::<T>(settings, ends[0].format()));
        let mut silence = Duration::ZERO;
        while !ends.iter().all(T::is_done) && !stop_requested() {
            if let Some(until) = self.until {
                if Instant::now() >= until {
                    self.advance(ends);
                }
                self.check_peer(Duration::MAX)?;
            }
            if timed && self.phase == Phase::Over {
                break;
            }
            let waited = if polls {
                self.bench.context.wait_until(wake, SLICE, || burst(ends))
            } else {
                self.step_or_sleep(ends, wake)
            };
            match waited {
                Ok(stepped) => silence = stepped.map(|()| Duration::ZERO)?,
                Err(Error::TimedOut) => {
                    silence += SLICE;
                    self.check_silence(silence)?;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// One step of a run that sleeps on events, or pauses between its posts.
    #[inline(never)]
    fn step_or_sleep<T: TrafficLoop>(
        &self,
        ends: &mut [T],
        wake: Wake,
    ) -> kernel_verbs::Result<Result<()>> {
        if let Some(stepped) = burst::<T, General>(ends) {
            return Ok(stepped);
        }
        let (now, resume) = (Instant::now(), ends.iter().filter_map(T::paused_until).min());
        let slice =
            resume.map_or(SLICE, |resume| (resume - now).saturating_sub(WAKE_UP_TIME).min(SLICE));
        let waited = if self.bench.settings.events && !slice.is_zero() {
            let queues: Vec<_> = ends.iter().map(T::cq).collect();
            queues.iter().for_each(|cq| cq.arm(Notify::Any));
            CompletionQueue::wait_any_event(&queues, slice).map(|_| Ok(()))
        } else {
            self.bench.context.wait_until(wake, slice, || burst::<T, General>(ends))
        };
        match waited {
            Err(Error::TimedOut) if resume.is_some() => Ok(Ok(())),
            waited => waited,
        }
    }

    /// Fails if the peer has left too early. The ends of a timed run stop by their own clocks, so
    /// the peer may leave a little before we finish.
    #[inline(always)]
    fn check_peer(&self, silence: Duration) -> Result<()> {
        if !self.bench.peer.as_ref().is_some_and(|peer| peer.has_left())
            || silence < PEER_EXIT_GRACE
        {
            return Ok(());
        }
        let closing = self.until.is_some_and(|until| {
            self.phase == Phase::After || until - Instant::now() < PEER_EXIT_GRACE
        });
        if !closing || self.bench.settings.endless {
            fail!("the peer closed the connection during the traffic: see its output");
        }
        Ok(())
    }

    #[cold]
    fn check_silence(&self, silence: Duration) -> Result<()> {
        self.check_peer(silence)?;
        let transport = self.bench.settings.transport;
        let silence = silence.saturating_sub(self.pause);
        if transport != Transport::Rc && silence > LONGEST_UNRELIABLE_SILENCE {
            fail!(
                "no message has come for {LONGEST_UNRELIABLE_SILENCE:?}: some were lost. {transport} drops what finds \
                 no receive or no route, so raise -r, limit the rate, or check the addresses"
            );
        } else if silence > LONGEST_SILENCE {
            fail!("nothing has happened for {LONGEST_SILENCE:?}: give both ends the same flags");
        }
        Ok(())
    }
}

type Burst<T> = fn(&mut [T]) -> Option<Result<()>>;

fn burst_for<T: TrafficLoop>(settings: &Settings, format: MessageFormat) -> Burst<T> {
    if !settings.is_basic() {
        burst::<T, General>
    } else if T::HAS_LISTS && settings.post_list > 1 {
        basic_burst::<T, true>(format)
    } else {
        basic_burst::<T, false>(format)
    }
}

fn basic_burst<T: TrafficLoop, const LISTS: bool>(format: MessageFormat) -> Burst<T> {
    match (format.verb, format.inline) {
        (Verb::Send, true) => burst::<T, Specialised<{ Verb::Send as u8 }, true, LISTS>>,
        (Verb::Send, false) => burst::<T, Specialised<{ Verb::Send as u8 }, false, LISTS>>,
        (Verb::Write, true) => burst::<T, Specialised<{ Verb::Write as u8 }, true, LISTS>>,
        (Verb::Write, false) => burst::<T, Specialised<{ Verb::Write as u8 }, false, LISTS>>,
        (Verb::Read, _) => burst::<T, Specialised<{ Verb::Read as u8 }, false, LISTS>>,
        (Verb::Atomic, _) => burst::<T, Specialised<{ Verb::Atomic as u8 }, false, LISTS>>,
    }
}

/// Gives each end a step, round after round. Returns `None` if the first round was idle.
#[inline(never)]
fn burst<T: TrafficLoop, S: Specialisation>(ends: &mut [T]) -> Option<Result<()>> {
    crate::placement::start_on_a_page();
    let mut idle_rounds_left = 0;
    for round in 0..if S::IS_BASIC { ROUNDS_PER_BURST } else { 1 } {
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
    Some(Ok(()))
}
