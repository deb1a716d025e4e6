//! One end of a latency run: a ping-pong of SENDs or WRITEs, or one READ or atomic at a time.

use core::iter;
use core::time::Duration;

use kernel_verbs::time::Instant;
use kernel_verbs::{CompletionQueue, Region};

use crate::Verb;
use crate::bench::Bench;
use crate::end::{End, InlineBytes, Lane};
use crate::failure::Result;
use crate::pattern::{self, Expected, Pattern};
use crate::post::{Known, Message, Nothing, RECEIVE, Shape};
use crate::run::Traffic;
use crate::statistics::Samples;

/// A sample runs from just before a post to just before the next, or to the last answer.
pub(super) struct Player<'a> {
    end: &'a End,
    lane: &'a Lane,
    /// Where the last byte of the peer's WRITE lands. It carries the message's number, modulo 256.
    watched: (&'a Region, usize),
    shape: Shape,
    pattern: Option<&'a Pattern>,
    landing_time: Duration,
    /// Of two ends in one guest, one keeps the time. The samples are here while the window is open.
    samples: Option<&'a mut Samples>,
    closed_samples: Option<&'a mut Samples>,
    /// The round trips in the window, once it has closed.
    pub counted: u64,
    posted_at: Option<Instant>,
    total: u64,
    speaks_first: bool,
    has_the_ball: bool,
    sent: u64,
    answered: u64,
    outstanding: u32,
    depth: u32,
    receives_posted: u64,
    gap: Duration,
    paused_until: Option<Instant>,
    inline: InlineBytes,
}

impl<'a> Player<'a> {
    pub fn new(
        bench: &'a Bench<'_>,
        end: &'a End,
        size: usize,
        samples: Option<&'a mut Samples>,
    ) -> Result<Self> {
        let (settings, shape, lane) =
            (&bench.settings, Shape::new(&bench.settings, size), &end.lanes[0]);
        let total = if settings.iterations == 0 { u64::MAX } else { settings.iterations };
        let receives =
            if settings.verb == Verb::Send { total.min(settings.rx_depth.into()) } else { 0 };
        end.post_receives::<Nothing>(0, shape, iter::repeat_n(0, receives as usize))?;
        let speaks_first = settings.speaks_first(end.is_client);
        Ok(Self {
            end,
            lane,
            watched: (&lane.exposed.region, lane.exposed.start + size - 1),
            shape,
            pattern: bench.pattern.as_ref(),
            landing_time: bench.landing_time(),
            samples: None,
            closed_samples: samples,
            counted: 0,
            posted_at: None,
            total,
            speaks_first,
            has_the_ball: speaks_first,
            sent: 0,
            answered: 0,
            outstanding: 0,
            depth: settings.tx_depth,
            receives_posted: receives,
            gap: Duration::from_micros(settings.latency_gap_us.into()),
            paused_until: None,
            inline: end.inline,
        })
    }

    #[inline(always)]
    fn write_has_landed(&self) -> bool {
        self.watched.0.load_u8(self.watched.1) == (self.answered + 1) as u8
            && self.answered < self.total
    }

    /// Takes one completion, and says whether it is the answer.
    #[inline(always)]
    fn poll(&mut self, shape: Shape) -> Result<Option<bool>> {
        let mut news = None;
        self.end.cq.poll_each(
            1,
            #[inline(always)]
            |completion| {
                let completion = completion.check()?;
                if shape.verb == Verb::Send && completion.id & RECEIVE != 0 {
                    news = Some(true);
                    return shape.check_length(&completion);
                }
                self.outstanding -= 1;
                news = Some(matches!(shape.verb, Verb::Read | Verb::Atomic));
                Ok(())
            },
        )?;
        Ok(news)
    }

    #[inline(always)]
    fn take_answer<K: Known>(&mut self) -> Result<()> {
        if let Some(pattern) = self.pattern.filter(|_| !K::IS_PLAIN) {
            self.verify(pattern)?;
        }
        self.answered += 1;
        self.has_the_ball = true;
        if self.answered == self.total || !K::IS_PLAIN && !self.gap.is_zero() {
            self.end_sample();
        }
        Ok(())
    }

    /// Ends a sample that no post follows at once. The end that speaks first makes the pauses, and
    /// they count at neither.
    #[cold]
    fn end_sample(&mut self) {
        let now = Instant::now();
        let pause = if self.speaks_first { Duration::ZERO } else { self.gap };
        if let (Some(posted_at), Some(samples)) = (self.posted_at.take(), &mut self.samples) {
            samples.record(now.ticks().saturating_sub((posted_at + pause).ticks()));
        }
        self.has_the_ball = self.sent < self.total;
        self.paused_until = (self.speaks_first && self.has_the_ball).then(|| now + self.gap);
    }

    #[inline(never)]
    fn verify(&self, pattern: &Pattern) -> Result<()> {
        let (lane, Shape { verb, size, header, .. }, number) =
            (self.lane, self.shape, self.answered);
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
        let (shift, local) = (pattern::shift(0, number), &self.lane.local);
        match verb {
            // Its last byte changes, so it cannot be sent from the pattern itself.
            Verb::Write if inline => {
                self.inline[..size].copy_from_slice(pattern.message(0, number, size))
            }
            Verb::Write => local.region.write(local.start, pattern.message(0, number, size)),
            Verb::Send => return Message { local: shift, ..Message::default() },
            Verb::Read => return Message { remote: shift, ..Message::default() },
            Verb::Atomic => {}
        }
        Message::default()
    }

    #[inline(always)]
    fn post<K: Known>(&mut self, shape: Shape) -> Result<()> {
        let now = self.samples.is_some().then(Instant::now);
        let pattern = self.pattern.filter(|_| !K::IS_PLAIN);
        let message = pattern.map_or(Message::default(), |pattern| self.verified_message(pattern));
        let (number, lane) = (self.sent, self.lane);
        match (shape.verb, shape.inline) {
            (Verb::Write, true) => self.inline[shape.size - 1] = (number + 1) as u8,
            (Verb::Write, false) => {
                lane.local.region.store_u8(lane.local.start + shape.size - 1, (number + 1) as u8)
            }
            _ => {}
        }
        lane.post::<K>(
            shape,
            &self.inline,
            1,
            #[inline(always)]
            || Message { number, signalled: true, ..message },
        )?;
        (self.sent, self.outstanding, self.has_the_ball) =
            (number + 1, self.outstanding + 1, false);
        if let (Some(now), Some(samples)) = (now, &mut self.samples)
            && let Some(before) = self.posted_at.replace(now)
        {
            samples.record(now.ticks().saturating_sub(before.ticks()));
        }
        Ok(())
    }

    #[inline(always)]
    fn may_post<K: Known>(&mut self) -> bool {
        if !self.has_the_ball || self.outstanding == self.depth {
            return false;
        } else if K::IS_PLAIN {
            return true;
        }
        self.paused_until = self.paused_until.filter(|&until| Instant::now() < until);
        self.paused_until.is_none()
    }

    #[inline(always)]
    fn replace_receive<K: Known>(&mut self, shape: Shape) -> Result<()> {
        if self.receives_posted < self.total {
            self.receives_posted += 1;
            self.end.post_receives::<K>(0, shape, iter::once(0))?;
        }
        Ok(())
    }
}

impl Traffic for Player<'_> {
    #[inline(always)]
    fn step<K: Known>(&mut self) -> Result<bool> {
        let shape = self.shape.given::<K>();
        let news = match shape.verb {
            Verb::Write if self.write_has_landed() => Some(true),
            Verb::Write if self.outstanding == 0 => None,
            _ => self.poll(shape)?,
        };
        let mut owes_receive = false;
        if news == Some(true) {
            self.take_answer::<K>()?;
            owes_receive = shape.verb == Verb::Send;
        }
        // The answer goes first, unless its own answer would find no receive.
        if owes_receive && self.receives_posted == self.answered {
            core::hint::cold_path();
            owes_receive = self.replace_receive::<K>(shape).map(|()| false)?;
        }
        let posts = self.may_post::<K>();
        if posts {
            self.post::<K>(shape)?;
        }
        if owes_receive {
            self.replace_receive::<K>(shape)?;
        }
        Ok(posts || news.is_some())
    }

    fn shape(&self) -> Shape {
        self.shape
    }

    fn is_done(&self) -> bool {
        self.sent == self.total && self.answered == self.total && self.outstanding == 0
    }

    fn cq(&self) -> &CompletionQueue {
        &self.end.cq
    }

    fn paused_until(&self) -> Option<Instant> {
        self.paused_until.filter(|_| self.outstanding < self.depth)
    }

    fn open_window(&mut self) {
        self.samples = self.closed_samples.take();
        self.samples.iter_mut().for_each(|samples| samples.clear());
        (self.counted, self.posted_at) = (self.answered, None);
    }

    fn close_window(&mut self) {
        (self.closed_samples, self.counted) = (self.samples.take(), self.answered - self.counted);
    }
}
