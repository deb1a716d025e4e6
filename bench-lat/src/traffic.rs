//! One end of a latency run: a ping-pong of SENDs or WRITEs, or one READ or atomic at a time.

use core::iter;
use core::time::Duration;

use kernel_verbs::time::Instant;
use kernel_verbs::{CompletionQueue, Region};
use perftest::Result;
use perftest::Verb;
use perftest::bench::Bench;
use perftest::endpoint::{BenchQp, Endpoint, InlineBytes};
use perftest::pattern::{self, Expected, Pattern};
use perftest::post::{General, Message, MessageFormat, RECEIVE, Specialisation};
use perftest::run::TrafficLoop;

use crate::statistics::Samples;

/// The loop of one end. A sample runs from just before a post to just before the next, or to the last answer.
pub(crate) struct LatencyLoop<'a> {
    end: &'a Endpoint,
    qp: &'a BenchQp,
    /// Where the last byte of the peer's WRITE lands. It carries the message's number, modulo 256.
    watched: (&'a Region, usize),
    format: MessageFormat,
    pattern: Option<&'a Pattern>,
    placement_timeout: Duration,
    /// Where samples go while the window is open. Of two ends in one guest, only one takes them.
    samples: Option<&'a mut Samples>,
    /// The same store while the window is closed.
    closed_samples: Option<&'a mut Samples>,
    /// The round trips in the window, once it has closed.
    pub counted: u64,
    posted_at: Option<Instant>,
    total: u64,
    posts_first: bool,
    /// The last message has been answered, so the next may be posted.
    is_our_turn: bool,
    sent: u64,
    answered: u64,
    outstanding: u32,
    depth: u32,
    receives_posted: u64,
    gap: Duration,
    paused_until: Option<Instant>,
    inline: InlineBytes,
}

impl<'a> LatencyLoop<'a> {
    pub fn new(
        bench: &'a Bench<'_>,
        end: &'a Endpoint,
        size: usize,
        samples: Option<&'a mut Samples>,
    ) -> Result<Self> {
        let (settings, format, qp) =
            (&bench.settings, MessageFormat::new(&bench.settings, size), &end.qps[0]);
        let total = if settings.iterations == 0 { u64::MAX } else { settings.iterations };
        let receives =
            if settings.is_two_sided() { total.min(settings.rx_depth.into()) } else { 0 };
        end.post_receives::<General>(0, format, iter::repeat_n(0, receives as usize))?;
        let posts_first = settings.posts_first(end.is_client);
        Ok(Self {
            end,
            qp,
            watched: (&qp.exposed.region, qp.exposed.start + size - 1),
            format,
            pattern: bench.pattern.as_ref(),
            placement_timeout: bench.placement_timeout(),
            samples: None,
            closed_samples: samples,
            counted: 0,
            posted_at: None,
            total,
            posts_first,
            is_our_turn: posts_first,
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
    fn write_has_arrived(&self) -> bool {
        self.watched.0.load_u8(self.watched.1) == (self.answered + 1) as u8
            && self.answered < self.total
    }

    /// Takes a completion, if there is one, and returns whether it is the answer to our message.
    #[inline(always)]
    fn poll(&mut self, format: MessageFormat) -> Result<Option<bool>> {
        let mut is_answer = None;
        self.end.cq.poll_each(
            1,
            #[inline(always)]
            |completion| {
                let completion = completion.check()?;
                if format.is_two_sided() && completion.id & RECEIVE != 0 {
                    is_answer = Some(true);
                    return format.check_length(&completion);
                }
                self.outstanding -= 1;
                is_answer = Some(matches!(format.verb, Verb::Read | Verb::Atomic));
                Ok(())
            },
        )?;
        Ok(is_answer)
    }

    #[inline(always)]
    fn take_answer<S: Specialisation>(&mut self) -> Result<()> {
        if let Some(pattern) = self.pattern.filter(|_| !S::IS_BASIC) {
            self.verify(pattern)?;
        }
        self.answered += 1;
        self.is_our_turn = true;
        if self.answered == self.total || !S::IS_BASIC && !self.gap.is_zero() {
            self.end_sample();
        }
        Ok(())
    }

    /// Ends a sample that no post follows at once: the last one, or any with `--latency_gap`. The
    /// end that posts first makes the pause, and the other takes it out of its sample.
    #[cold]
    fn end_sample(&mut self) {
        let now = Instant::now();
        let pause = if self.posts_first { Duration::ZERO } else { self.gap };
        if let (Some(posted_at), Some(samples)) = (self.posted_at.take(), &mut self.samples) {
            samples.record(now.ticks().saturating_sub((posted_at + pause).ticks()));
        }
        self.is_our_turn = self.sent < self.total;
        self.paused_until = (self.posts_first && self.is_our_turn).then(|| now + self.gap);
    }

    #[inline(never)]
    fn verify(&self, pattern: &Pattern) -> Result<()> {
        let (qp, MessageFormat { verb, size, header, .. }, number) =
            (self.qp, self.format, self.answered);
        let (area, length, grace) = match verb {
            Verb::Atomic => {
                return pattern::check_atomic(qp.local.region.load_u64(qp.local.start), 0, number);
            }
            Verb::Read => (&qp.local, size, Duration::ZERO),
            Verb::Send => (&qp.exposed, size, Duration::ZERO),
            Verb::Write => (&qp.exposed, size - 1, self.placement_timeout),
        };
        pattern.check(
            Expected {
                region: &area.region,
                offset: area.start + header,
                length,
                qp_index: 0,
                number,
            },
            grace,
        )
    }

    #[inline(never)]
    fn verified_message(&mut self, pattern: &Pattern) -> Message {
        let (MessageFormat { verb, size, inline, .. }, number) = (self.format, self.sent);
        let (shift, local) = (pattern::shift(0, number), &self.qp.local);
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
    fn post<S: Specialisation>(&mut self, format: MessageFormat) -> Result<()> {
        let now = self.samples.is_some().then(Instant::now);
        let pattern = self.pattern.filter(|_| !S::IS_BASIC);
        let message = pattern.map_or(Message::default(), |pattern| self.verified_message(pattern));
        let (number, qp) = (self.sent, self.qp);
        match (format.verb, format.inline) {
            (Verb::Write, true) => self.inline[format.size - 1] = (number + 1) as u8,
            (Verb::Write, false) => {
                qp.local.region.store_u8(qp.local.start + format.size - 1, (number + 1) as u8)
            }
            _ => {}
        }
        qp.post::<S>(
            format,
            &self.inline,
            1,
            #[inline(always)]
            || Message { number, signalled: true, ..message },
        )?;
        (self.sent, self.outstanding, self.is_our_turn) = (number + 1, self.outstanding + 1, false);
        if let (Some(now), Some(samples)) = (now, &mut self.samples)
            && let Some(before) = self.posted_at.replace(now)
        {
            samples.record(now.ticks().saturating_sub(before.ticks()));
        }
        Ok(())
    }

    #[inline(always)]
    fn may_post<S: Specialisation>(&mut self) -> bool {
        if !self.is_our_turn || self.outstanding == self.depth {
            return false;
        } else if S::IS_BASIC {
            return true;
        }
        self.paused_until = self.paused_until.filter(|&until| Instant::now() < until);
        self.paused_until.is_none()
    }

    #[inline(always)]
    fn replace_receive<S: Specialisation>(&mut self, format: MessageFormat) -> Result<()> {
        if self.receives_posted < self.total {
            self.receives_posted += 1;
            self.end.post_receives::<S>(0, format, iter::once(0))?;
        }
        Ok(())
    }
}

impl TrafficLoop for LatencyLoop<'_> {
    #[inline(always)]
    fn step<S: Specialisation>(&mut self) -> Result<bool> {
        let format = self.format.specialised::<S>();
        let is_answer = match format.verb {
            Verb::Write if !format.immediate && self.write_has_arrived() => Some(true),
            Verb::Write if !format.immediate && self.outstanding == 0 => None,
            _ => self.poll(format)?,
        };
        if is_answer == Some(true) {
            self.take_answer::<S>()?;
            // As in perftest, the receive is replaced before the reply is posted.
            if format.is_two_sided() {
                self.replace_receive::<S>(format)?;
            }
        }
        let posts = self.may_post::<S>();
        if posts {
            self.post::<S>(format)?;
        }
        Ok(posts || is_answer.is_some())
    }

    fn format(&self) -> MessageFormat {
        self.format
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
