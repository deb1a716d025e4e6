//! Driving the ends of one guest in turns, and keeping the measured window.

use alloc::vec::Vec;
use core::time::Duration;

use kernel_verbs::time::Instant;
use kernel_verbs::{CompletionQueue, Counters, Error, Notify, Wake, counters, stop_requested};

use crate::bench::Bench;
pub use crate::burst::TrafficLoop;
use crate::burst::{BurstLimit, burst, burst_for};
use crate::failure::{Failure, Result, fail};
use crate::post::General;
use crate::report::{Record, Window};
use crate::timeouts::PEER_EXIT_GRACE;
use crate::{Kind, Transport, Verb};

/// A wait is cut into slices, to look at the clock and the peer in between.
const SLICE: Duration = Duration::from_millis(50);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
/// Nothing sends a lost message of UC or UD again.
const LONGEST_UNRELIABLE_SILENCE: Duration = Duration::from_secs(10);
/// A sleep may overshoot by this much, so the rest of a pause is spun.
const WAKE_UP_TIME: Duration = Duration::from_micros(300);

/// The loop comes round many times a second. If it takes this long, the guest has not been running.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A silence of this length within the window is reported.
const NOTABLE_STALL: Duration = Duration::from_secs(1);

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
    /// When a timed run is to end.
    end: Instant,
    opened: (Instant, Counters),
    longest_stall: Duration,
    limit: BurstLimit,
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
            end: Instant::now(),
            opened: (Instant::now(), counters()),
            longest_stall: Duration::ZERO,
            limit: BurstLimit::new(),
            window: None,
            pause,
        }
    }

    /// Starts the clock. A timed run first waits for its margin to pass.
    pub fn begin<T: TrafficLoop>(&mut self, ends: &mut [T]) {
        let settings = &self.bench.settings;
        self.phase = Phase::Before;
        self.end = Instant::now() + Duration::from_secs(settings.duration.into());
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

    /// Moves to the next phase. A window that opens late still gets its full length.
    fn advance<T: TrafficLoop>(&mut self, ends: &mut [T]) {
        let settings = &self.bench.settings;
        let until;
        (self.phase, until) = match self.phase {
            Phase::Before => {
                if self.until.is_some() {
                    self.bench.report([Record::WindowOpens(())]);
                }
                ends.iter_mut().for_each(T::open_window);
                let length = Duration::from_secs((settings.duration - 2 * settings.margin).into());
                self.opened = (Instant::now(), counters());
                (Phase::Measuring, self.until.map(|_| self.opened.0 + length))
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
                    self.bench.report([Record::WindowCloses(())]);
                }
                let stall = core::mem::take(&mut self.longest_stall);
                if stall >= NOTABLE_STALL {
                    self.bench.report([Record::Stall(stall.as_secs_f64())]);
                }
                if settings.margin == 0 {
                    (Phase::Over, None)
                } else {
                    (Phase::After, Some(self.end))
                }
            }
            Phase::After | Phase::Over => (Phase::Over, None),
        };
        self.until = until;
    }

    /// Runs `ends` until they are done or the user stops them, or with `timed` until time is up.
    #[inline(never)]
    pub fn drive<T: TrafficLoop>(&mut self, ends: &mut [T], timed: bool) -> Result<()> {
        let settings = &self.bench.settings;
        let watches_memory =
            settings.kind == Kind::Latency && settings.verb == Verb::Write && !settings.immediate;
        let wake = if watches_memory { Wake::COMPLETION | Wake::MEMORY } else { Wake::COMPLETION };
        let (polls, burst) =
            (!settings.events && self.pause.is_zero(), burst_for::<T>(settings, ends[0].format()));
        // A counted latency run needs no watch: a pause is one sample there, and shows as the largest.
        let watches_clock = self.until.is_some() || settings.kind == Kind::Bandwidth;
        let (mut silence, mut looked) = (Duration::ZERO, Instant::now());
        let longest_pause = (looked + LONGEST_PAUSE).ticks() - looked.ticks();
        let mut peer_left_at = None;
        loop {
            if watches_clock {
                let (before, now) = (looked, Instant::now());
                looked = now;
                let is_due = self.until.is_some_and(|until| now >= until);
                if now.ticks().saturating_sub(before.ticks()) > longest_pause
                    && (self.phase == Phase::Measuring || self.phase == Phase::Before && is_due)
                {
                    return Err(paused_for(now - before));
                }
                if self.until.is_some() {
                    self.check_peer(Duration::MAX)?;
                } else if settings.transport != Transport::Rc && self.peer_has_left() {
                    // Sends of UC and UD go on succeeding, so no silence would come.
                    self.check_peer(now - *peer_left_at.get_or_insert(now))?;
                }
                if is_due {
                    self.advance(ends);
                    looked = Instant::now();
                }
            }
            if timed && self.phase == Phase::Over || ends.iter().all(T::is_done) || stop_requested()
            {
                return Ok(());
            }
            let waited = if polls {
                self.bench.context.wait_until(wake, SLICE, || burst(ends, &mut self.limit))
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
    }

    /// One step of a run that sleeps on events, or pauses between its posts.
    #[inline(never)]
    fn step_or_sleep<T: TrafficLoop>(
        &mut self,
        ends: &mut [T],
        wake: Wake,
    ) -> kernel_verbs::Result<Result<()>> {
        if let Some(stepped) = burst::<T, General>(ends, &mut self.limit) {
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
            self.bench
                .context
                .wait_until(wake, slice, || burst::<T, General>(ends, &mut self.limit))
        };
        match waited {
            Err(Error::TimedOut) if resume.is_some() => Ok(Ok(())),
            waited => waited,
        }
    }

    #[inline(always)]
    fn peer_has_left(&self) -> bool {
        self.bench.peer.as_ref().is_some_and(|peer| peer.has_left())
    }

    /// Fails if the peer has left too early. The ends of a timed run stop by their own clocks, so
    /// the peer may leave a little before we finish.
    #[inline(always)]
    fn check_peer(&self, silence: Duration) -> Result<()> {
        if !self.peer_has_left() || silence < PEER_EXIT_GRACE {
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
    fn check_silence(&mut self, silence: Duration) -> Result<()> {
        self.bench.check_port_events()?;
        self.check_peer(silence)?;
        let transport = self.bench.settings.transport;
        let silence = silence.saturating_sub(self.pause);
        if self.phase == Phase::Measuring {
            self.longest_stall = self.longest_stall.max(silence);
        }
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

#[cold]
fn paused_for(time: Duration) -> Failure {
    Failure::new(format_args!(
        "the guest was paused for {:.1} s while it should have been measuring, so its figures would be wrong. \
         Was it stopped, or is the machine overloaded?",
        time.as_secs_f64()
    ))
}
