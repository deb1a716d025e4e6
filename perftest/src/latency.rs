//! Latency: a ping-pong of SENDs or WRITEs, or one READ or atomic at a time.

use alloc::vec::Vec;
use core::iter;
use core::time::Duration;

use kernel_verbs::time::{Instant, ticks_per_second};
use kernel_verbs::{CompletionQueue, stop_requested};

use crate::Verb;
use crate::bench::Bench;
use crate::end::End;
use crate::failure::{Result, fail, unless_stopped};
use crate::pattern::{self, Expected, Pattern};
use crate::post::{Message, RECEIVE, Shape};
use crate::report::{LatencyRow, Record, Window};
use crate::run::{Run, Traffic};
use crate::statistics::Samples;

pub(crate) fn measure(bench: &Bench<'_>, ends: &mut [End]) -> Result<()> {
    let settings = &bench.settings;
    let passive = !ends.iter().any(|end| settings.initiates(end.is_client));
    let mut samples = Samples::new(if passive { 1 } else { settings.iterations });
    for size in settings.sizes().filter(|_| !passive) {
        let (alone, mut spare) = (ends.len() == 1, Some(&mut samples));
        let mut players: Vec<_> = (ends.iter_mut().filter(|end| settings.initiates(end.is_client)))
            .map(|end| {
                let samples = spare.take_if(|_| alone || settings.speaks_first(end.is_client));
                Player::new(bench, end, size, samples)
            })
            .collect::<Result<_>>()?;
        if settings.verb == Verb::Send {
            bench.barrier(players[0].end)?;
        } else if settings.verb == Verb::Write {
            bench.agree(0)?;
        }

        let mut run = Run::new(bench, Duration::from_micros(settings.latency_gap_us.into()));
        run.begin(&mut players);
        unless_stopped(run.drive(&mut players, true))?;
        let window = run.finish(&mut players);
        let iterations = players.iter().map(|player| player.counted).max().unwrap_or(0);
        if let Some(window) = window {
            report(bench, Window { bytes: size as u64, iterations, ..window }, &mut samples);
        }
        if stop_requested() {
            return Ok(());
        }
    }
    // Stock write_lat just exits.
    if settings.verb == Verb::Write && bench.has_stock_peer() {
        Ok(())
    } else {
        bench.close(&ends[0])
    }
}

fn report(bench: &Bench<'_>, window: Window, samples: &mut Samples) {
    let settings = &bench.settings;
    let ways = if settings.is_ping_pong() { 2.0 } else { 1.0 };
    let seconds = |ticks: f64| ticks / ways / ticks_per_second() as f64;
    let list = |samples: &Samples| {
        bench.report(samples.kept().iter().map(|&ticks| Record::Sample(seconds(ticks as f64))))
    };
    if settings.unsorted {
        list(samples);
    }
    let Some(found) = samples.distribution() else { return };
    if settings.list_samples && !settings.unsorted {
        list(samples);
    }
    let [min, max, typical, average, deviation, p99, p999] = [
        found.min,
        found.max,
        found.typical,
        found.average,
        found.deviation,
        found.p99,
        found.p999,
    ]
    .map(seconds);
    bench.report([Record::Latency(LatencyRow {
        window,
        min,
        max,
        typical,
        average,
        deviation,
        p99,
        p999,
    })]);
}

/// One end. A sample runs from just before a post to just before the next, or to the last answer.
struct Player<'a> {
    end: &'a mut End,
    shape: Shape,
    pattern: Option<&'a Pattern>,
    landing_time: Duration,
    /// Of two ends in one guest, one keeps the time.
    samples: Option<&'a mut Samples>,
    recording: bool,
    /// The round trips in the window.
    counted: u64,
    posted_at: Option<Instant>,
    total: u64,
    /// 1 for the end that speaks first.
    lead: u64,
    sent: u64,
    completed: u64,
    answered: u64,
    credits: u32,
    receives_posted: u64,
    gap: Duration,
    paused_until: Option<Instant>,
}

impl<'a> Player<'a> {
    fn new(
        bench: &'a Bench<'_>,
        end: &'a mut End,
        size: usize,
        samples: Option<&'a mut Samples>,
    ) -> Result<Self> {
        let (settings, shape) = (&bench.settings, Shape::new(&bench.settings, size));
        let total = if settings.iterations == 0 { u64::MAX } else { settings.iterations };
        let receives =
            if settings.verb == Verb::Send { total.min(settings.rx_depth.into()) } else { 0 };
        end.post_receives(0, &shape, iter::repeat_n(0, receives as usize))?;
        Ok(Self {
            lead: settings.speaks_first(end.is_client).into(),
            end,
            shape,
            pattern: bench.pattern.as_ref(),
            landing_time: bench.landing_time(),
            samples,
            recording: false,
            counted: 0,
            posted_at: None,
            total,
            sent: 0,
            completed: 0,
            answered: 0,
            credits: settings.tx_depth,
            receives_posted: receives,
            gap: Duration::from_micros(settings.latency_gap_us.into()),
            paused_until: None,
        })
    }

    /// A WRITE carries its number, modulo 256, in its last byte.
    #[inline(always)]
    fn write_has_landed(&self) -> bool {
        let area = &self.end.lanes[0].exposed;
        area.region.load_u8(area.start + self.shape.size - 1) == (self.answered + 1) as u8
    }

    /// Takes one completion.
    #[inline(always)]
    fn poll(&mut self) -> Result<bool> {
        let Some(completion) = self.end.cq.poll()? else { return Ok(false) };
        let completion = completion.check()?;
        if completion.id & RECEIVE == 0 {
            (self.completed, self.credits) = (self.completed + 1, self.credits + 1);
            if matches!(self.shape.verb, Verb::Read | Verb::Atomic) {
                self.take_answer()?;
            }
        } else if completion.byte_len as usize == self.shape.header + self.shape.size {
            self.take_answer()?;
        } else {
            let length = (completion.byte_len as usize).saturating_sub(self.shape.header);
            fail!(
                "a message of {length} bytes came, not of {}: give both ends the same size",
                self.shape.size
            );
        }
        Ok(true)
    }

    #[inline(always)]
    fn take_answer(&mut self) -> Result<()> {
        if let Some(pattern) = self.pattern {
            self.verify(pattern)?;
        }
        self.answered += 1;
        self.counted += u64::from(self.recording);
        if self.answered == self.total || !self.gap.is_zero() {
            self.end_sample();
        }
        Ok(())
    }

    /// Ends a sample that no post follows at once. The end that speaks first makes the pauses, and
    /// they count at neither.
    #[inline(never)]
    fn end_sample(&mut self) {
        let now = Instant::now();
        let pause = if self.lead == 1 { Duration::ZERO } else { self.gap };
        if let Some(posted_at) = self.posted_at.take() {
            self.record((posted_at + pause).min(now), now);
        }
        self.paused_until = (self.lead == 1 && self.answered < self.total).then(|| now + self.gap);
    }

    #[inline(always)]
    fn record(&mut self, from: Instant, to: Instant) {
        if let (true, Some(samples)) = (self.recording, &mut self.samples) {
            samples.record(to.ticks().saturating_sub(from.ticks()));
        }
    }

    #[inline(never)]
    fn verify(&self, pattern: &Pattern) -> Result<()> {
        let (lane, Shape { verb, size, header, .. }, number) =
            (&self.end.lanes[0], self.shape, self.answered);
        let (area, length, grace) = match verb {
            Verb::Atomic => {
                return pattern::check_atomic(
                    lane.local.region.load_u64(lane.local.start),
                    0,
                    number,
                );
            }
            Verb::Read => (&lane.local, size, Duration::ZERO),
            Verb::Send => (&lane.exposed, size, Duration::ZERO),
            Verb::Write => (&lane.exposed, size - 1, self.landing_time),
        };
        pattern.check(
            Expected { region: &area.region, offset: area.start + header, length, lane: 0, number },
            grace,
        )
    }

    #[inline(never)]
    fn verified_message(&mut self, pattern: &Pattern) -> Message {
        let (Shape { verb, size, inline, .. }, number) = (self.shape, self.sent);
        let (shift, local) = (pattern::shift(0, number), &self.end.lanes[0].local);
        match verb {
            // Its last byte changes, so it cannot be sent from the pattern itself.
            Verb::Write if inline => {
                self.end.inline[..size].copy_from_slice(pattern.message(0, number, size))
            }
            Verb::Write => local.region.write(local.start, pattern.message(0, number, size)),
            Verb::Send => return Message { local: shift, ..Message::default() },
            Verb::Read => return Message { remote: shift, ..Message::default() },
            Verb::Atomic => {}
        }
        Message::default()
    }

    #[inline(always)]
    fn post(&mut self) -> Result<()> {
        let now = self.samples.is_some().then(Instant::now);
        let message = if let Some(pattern) = self.pattern {
            self.verified_message(pattern)
        } else {
            Message::default()
        };
        let message = Message { number: self.sent, signalled: true, ..message };
        (self.sent, self.credits) = (self.sent + 1, self.credits - 1);
        if self.shape.verb == Verb::Write {
            let (last, local) = (self.shape.size - 1, &self.end.lanes[0].local);
            if self.shape.inline {
                self.end.inline[last] = self.sent as u8
            } else {
                local.region.store_u8(local.start + last, self.sent as u8)
            }
        }
        self.end.post(
            &self.end.lanes[0],
            &self.shape,
            1,
            #[inline(always)]
            || message,
        )?;
        if let (Some(from), Some(to)) = (core::mem::replace(&mut self.posted_at, now), now) {
            self.record(from, to);
        }
        Ok(())
    }

    #[inline(always)]
    fn replace_receive(&mut self) -> Result<()> {
        if self.receives_posted < self.total {
            self.receives_posted += 1;
            self.end.post_receives(0, &self.shape, iter::once(0))?;
        }
        Ok(())
    }
}

impl Traffic for Player<'_> {
    #[inline(always)]
    fn step(&mut self) -> Result<bool> {
        let before = self.answered;
        let mut stepped = true;
        if self.shape.verb == Verb::Write && self.answered < self.total && self.write_has_landed() {
            self.take_answer()?;
        } else {
            stepped =
                (self.shape.verb == Verb::Send || self.completed < self.sent) && self.poll()?;
        }
        // The answer goes first, unless its own answer would find no receive.
        let mut owes_receive = self.shape.verb == Verb::Send && self.answered > before;
        if owes_receive && self.receives_posted == self.answered {
            owes_receive = self.replace_receive().map(|()| false)?;
        }
        if self.sent < self.answered + self.lead && self.sent < self.total && self.credits > 0 {
            self.paused_until = self.paused_until.filter(|&until| Instant::now() < until);
            if self.paused_until.is_none() {
                stepped = self.post().map(|()| true)?;
            }
        }
        if owes_receive {
            self.replace_receive()?;
        }
        Ok(stepped)
    }

    #[inline(always)]
    fn is_done(&self) -> bool {
        self.completed == self.total && self.answered == self.total
    }

    fn cq(&self) -> &CompletionQueue {
        &self.end.cq
    }

    fn paused_until(&self) -> Option<Instant> {
        self.paused_until.filter(|_| self.credits > 0)
    }

    fn open_window(&mut self) {
        self.samples.iter_mut().for_each(|samples| samples.clear());
        (self.recording, self.counted, self.posted_at) = (true, 0, None);
    }

    fn close_window(&mut self) {
        self.recording = false;
    }
}
