//! One end of a bandwidth run: it keeps its send queues full, and its receives posted.

use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use hashbrown::HashMap;
use kernel_verbs::time::{Instant, ticks_per_second};
use kernel_verbs::{Completion, CompletionQueue};
use perftest::Result;
use perftest::bench::Bench;
use perftest::endpoint::{Area, Endpoint};
use perftest::pattern::{self, Expected};
use perftest::post::{General, Message, MessageFormat, RECEIVE, Specialisation, decode_receive_id};
use perftest::run::TrafficLoop;
use perftest::{CACHE_LINE, CYCLE_BYTES};
use perftest::{Settings, Verb};

use crate::peak::Peak;

const COMPLETIONS_PER_POLL: usize = 64;
/// A step posts about this many messages at most, so that it ends soon however deep the queues are.
const MESSAGES_PER_STEP: u32 = 128;
/// A send's identifier has its QP's index in this many low bits, and the QP's count of posts above.
const QP_INDEX_BITS: u32 = 14;
/// The peak's stretches are this many times what can be in flight.
const WINDOWS_PER_STRETCH: u64 = 4;

#[derive(Clone, Copy, Default)]
pub(crate) struct Measured {
    pub messages: u64,
    /// In messages per second.
    pub peak: Option<f64>,
}

/// How far one QP has come.
#[derive(Clone, Copy, Default)]
struct Progress {
    posted: u64,
    completed: u64,
    unsignalled: u32,
    /// The offset of the next message.
    offset: usize,
    is_ready: bool,
    received: u64,
    receives_to_post: u64,
}

/// Messages that this end sends and receives, over all its QPs.
#[derive(Clone, Copy, Default)]
struct Counts {
    sends: u64,
    receives: u64,
}

enum Posted {
    Nothing,
    OneList,
    /// All that one step should post.
    Enough,
}

pub(crate) struct BandwidthLoop<'a> {
    settings: &'a Settings,
    pattern: Option<&'a pattern::Pattern>,
    placement_timeout: Duration,
    end: &'a Endpoint,
    format: MessageFormat,
    sends: bool,
    is_target: bool,
    /// Messages lie this far apart, and start again after `cycle` bytes.
    stride: usize,
    cycle: usize,
    progress: Vec<Progress>,
    /// The index of each QP, by its number.
    qp_indices: HashMap<u32, usize>,
    /// The indices of the QPs that can post.
    ready: VecDeque<usize>,
    lists_per_step: u32,
    /// The numbers of each QP's messages in this round.
    round: core::ops::Range<u64>,
    posted: u64,
    done: Counts,
    wanted: Counts,
    at_opening: Counts,
    in_window: Counts,
    peak: Peak,
    best_rate: f64,
    limiter: Option<RateLimiter>,
}

/// The software rate limit: a burst, then a pause until the next is due.
struct RateLimiter {
    period: Duration,
    due: Option<Instant>,
    left_in_burst: u32,
}

impl RateLimiter {
    #[inline(never)]
    fn admit(&mut self, count: u32, burst: u32) -> bool {
        if self.left_in_burst < count {
            let now = Instant::now();
            let due = *self.due.get_or_insert(now + self.period);
            if now < due {
                return false;
            }
            // Lost time is made up for by one burst at most.
            (self.due, self.left_in_burst) =
                (Some((due + self.period).max(now)), self.left_in_burst + burst);
        }
        self.left_in_burst -= count;
        true
    }
}

impl<'a> BandwidthLoop<'a> {
    pub fn new(bench: &'a Bench<'_>, end: &'a Endpoint, size: usize) -> Self {
        let (settings, format) = (&bench.settings, MessageFormat::new(&bench.settings, size));
        let stride = (format.header + size).next_multiple_of(CACHE_LINE);
        let room = if settings.verify { settings.area_bytes() } else { CYCLE_BYTES };
        let rate = settings.message_rate + settings.byte_rate / size as f64;
        let period = Duration::try_from_secs_f64(f64::from(settings.burst_size) / rate)
            .unwrap_or(Duration::MAX);
        let in_flight = u64::from(settings.qps) * u64::from(settings.tx_depth);
        Self {
            settings,
            pattern: bench.pattern.as_ref(),
            placement_timeout: bench.placement_timeout(),
            end,
            format,
            sends: settings.initiates(end.is_client),
            is_target: settings.initiates(!end.is_client),
            stride,
            cycle: (room / stride).max(1) * stride,
            progress: vec![Progress::default(); end.qps.len()],
            qp_indices: end
                .qps
                .iter()
                .enumerate()
                .map(|(index, qp)| (qp.ours.qpn, index))
                .collect(),
            ready: VecDeque::with_capacity(end.qps.len()),
            lists_per_step: MESSAGES_PER_STEP.min(settings.tx_depth).div_ceil(settings.post_list),
            round: 0..0,
            posted: 0,
            done: Counts::default(),
            wanted: Counts::default(),
            at_opening: Counts::default(),
            in_window: Counts::default(),
            peak: Peak::new(WINDOWS_PER_STRETCH * in_flight),
            best_rate: 0.0,
            limiter: (rate > 0.0).then_some(RateLimiter { period, due: None, left_in_burst: 0 }),
        }
    }

    pub fn longest_pause(&self) -> Duration {
        self.limiter
            .as_ref()
            .map_or(Duration::ZERO, |limiter| limiter.period.max(Duration::from_nanos(1)))
    }

    pub fn sent(&self) -> Option<Measured> {
        self.sends
            .then_some(Measured { messages: self.in_window.sends, peak: Some(self.best_rate) })
    }

    pub fn received(&self) -> Measured {
        Measured { messages: self.in_window.receives, peak: None }
    }

    /// How many receives each QP may have posted.
    fn receive_depth(&self) -> u64 {
        let Settings { rx_depth, qps, use_srq, .. } = *self.settings;
        (if use_srq { rx_depth / qps } else { rx_depth }).into()
    }

    /// How many messages of each QP have a buffer of their own, and a receive.
    pub fn verified_round(&self) -> u64 {
        let buffers = (self.cycle / self.stride) as u64;
        let receives = if self.format.is_two_sided() { self.receive_depth() } else { u64::MAX };
        // A timed run can end only between rounds, so a slow one needs short rounds.
        let burst = if self.limiter.is_some() { self.settings.burst_size.into() } else { u64::MAX };
        buffers.min(receives).min(burst)
    }

    /// Prepares to move `count` more messages on each QP.
    pub fn begin_round(&mut self, count: u64) -> Result<()> {
        let all = count.saturating_mul(self.progress.len() as u64);
        self.round = self.round.end..self.round.end.saturating_add(count);
        if self.sends {
            self.wanted.sends = self.wanted.sends.saturating_add(all);
            self.progress
                .iter_mut()
                .for_each(|progress| (progress.offset, progress.is_ready) = (0, true));
            self.ready.extend(0..self.progress.len());
        }
        if self.is_target && self.format.is_two_sided() {
            self.wanted.receives = self.wanted.receives.saturating_add(all);
            let now = count.min(self.receive_depth());
            for (index, progress) in self.progress.iter_mut().enumerate() {
                progress.receives_to_post = count - now;
                let offsets = (0..self.cycle).step_by(self.stride).cycle().take(now as usize);
                self.end.post_receives::<General>(index, self.format, offsets)?;
            }
        }
        Ok(())
    }

    /// Checks what the round's WRITEs, READs or atomics have left in this end's memory.
    pub fn verify_round(&self) -> Result<()> {
        let Some(pattern) = self.pattern else { return Ok(()) };
        for (index, qp) in self.end.qps.iter().enumerate() {
            for (number, offset) in self.round.clone().zip((0..).step_by(self.stride)) {
                let expected = |area: &'a Area| Expected {
                    region: &area.region,
                    offset: area.start + offset,
                    length: self.format.size,
                    qp_index: index,
                    number,
                };
                match self.format.verb {
                    Verb::Write if self.is_target => {
                        pattern.check(expected(&qp.exposed), self.placement_timeout)?
                    }
                    Verb::Read if self.sends => {
                        pattern.check(expected(&qp.local), Duration::ZERO)?
                    }
                    Verb::Atomic if self.sends => {
                        pattern::check_atomic(
                            qp.local.region.load_u64(qp.local.start + offset),
                            index,
                            number,
                        )?;
                    }
                    _ => break,
                }
            }
            if self.format.verb == Verb::Atomic && self.is_target {
                pattern::check_atomic(
                    qp.exposed.region.load_u64(qp.exposed.start),
                    index,
                    self.round.end,
                )?;
            }
        }
        Ok(())
    }

    /// The length of a QP's next list, or zero if it must wait or has finished.
    #[inline(always)]
    fn next_list(&self, progress: &Progress) -> u32 {
        let list = (self.round.end - progress.posted).min(self.settings.post_list.into());
        if progress.posted - progress.completed + list <= self.settings.tx_depth.into() {
            list as u32
        } else {
            0
        }
    }

    /// Posts a list on the QP whose turn it is, or a step's worth if no other QP waits.
    #[inline(always)]
    fn post<S: Specialisation>(&mut self) -> Result<Posted> {
        let Some(&index) = self.ready.front() else { return Ok(Posted::Nothing) };
        let (mut progress, format, end) =
            (self.progress[index], self.format.specialised::<S>(), self.end);
        let (stride, cycle, last, moderation) =
            (self.stride, self.cycle, self.round.end, self.settings.cq_moderation);
        // A QP is ready only while it has room for a list.
        let count = if S::POSTS_SINGLY { 1 } else { self.next_list(&progress) };
        let (before, alone) = (progress.posted, S::IS_BASIC && self.ready.len() == 1);
        if !S::IS_BASIC
            && self
                .limiter
                .as_mut()
                .is_some_and(|limiter| !limiter.admit(count, self.settings.burst_size))
        {
            return Ok(Posted::Nothing);
        }
        self.peak.before_post(self.posted, || Instant::now().ticks());
        let (verifies, sender) = (!S::IS_BASIC && self.pattern.is_some(), &end.qps[index]);

        let stop = last.min(progress.completed + u64::from(self.settings.tx_depth));
        let stop = stop.min(before + u64::from(MESSAGES_PER_STEP));
        loop {
            sender.post::<S>(
                format,
                &end.inline,
                count,
                #[inline(always)]
                || {
                    let (number, offset) = (progress.posted, progress.offset);
                    progress.posted += 1;
                    progress.offset = if offset + stride == cycle { 0 } else { offset + stride };
                    progress.unsignalled += 1;
                    let signalled = progress.unsignalled == moderation || progress.posted == last;
                    if signalled {
                        progress.unsignalled = 0;
                    }
                    let (local, remote) = match format.verb {
                        _ if !verifies => (if format.inline { 0 } else { offset }, offset),
                        Verb::Send | Verb::Write => (pattern::shift(index, number), offset),
                        Verb::Read => (offset, pattern::shift(index, number)),
                        Verb::Atomic => (offset, 0),
                    };
                    Message {
                        id: progress.posted << QP_INDEX_BITS | index as u64,
                        local,
                        remote,
                        number,
                        signalled,
                    }
                },
            )?;
            if !alone || progress.posted + u64::from(count) > stop {
                break;
            }
        }
        self.posted += progress.posted - before;
        progress.is_ready = self.next_list(&progress) > 0;
        self.progress[index] = progress;
        if !progress.is_ready {
            self.ready.pop_front();
        } else if self.ready.len() > 1 {
            self.ready.rotate_left(1);
        }
        Ok(if alone { Posted::Enough } else { Posted::OneList })
    }

    #[inline(always)]
    fn complete_sends(&mut self, id: u64) {
        let (index, completed) = (id as usize % (1 << QP_INDEX_BITS), id >> QP_INDEX_BITS);
        self.done.sends +=
            completed - core::mem::replace(&mut self.progress[index].completed, completed);
        if !self.progress[index].is_ready && self.next_list(&self.progress[index]) > 0 {
            self.progress[index].is_ready = true;
            self.ready.push_back(index);
        }
        self.peak.after_completions(self.done.sends, || Instant::now().ticks());
    }

    /// Returns whether another receive is to take its place.
    #[inline(always)]
    fn complete_receive<S: Specialisation>(&mut self, completion: &Completion) -> Result<bool> {
        let (format @ MessageFormat { size, header, .. }, (index, offset)) =
            (self.format.specialised::<S>(), decode_receive_id(completion.id));
        format.check_length(completion)?;
        self.done.receives += 1;
        if let Some(pattern) = self.pattern.filter(|_| !S::IS_BASIC && format.verb == Verb::Send) {
            // A shared queue's receive may have been posted for another QP.
            let (qp_index, area) =
                (self.qp_indices[&completion.qp_number], &self.end.qps[index].exposed);
            let number = self.progress[qp_index].received;
            self.progress[qp_index].received += 1;
            let expected = Expected {
                region: &area.region,
                offset: area.start + offset + header,
                length: size,
                qp_index,
                number,
            };
            pattern.check(expected, Duration::ZERO)?;
        }
        let to_post = &mut self.progress[index].receives_to_post;
        Ok(core::mem::replace(to_post, to_post.saturating_sub(1)) > 0)
    }
}

impl TrafficLoop for BandwidthLoop<'_> {
    const HAS_LISTS: bool = true;

    #[inline(always)]
    fn step<S: Specialisation>(&mut self) -> Result<bool> {
        let (mut stepped, format) = (false, self.format.specialised::<S>());
        // The bound lets an end with many QPs attend to its completions, and the other end too.
        for _ in 0..self.lists_per_step {
            match self.post::<S>()? {
                Posted::Nothing => break,
                Posted::OneList => stepped = true,
                Posted::Enough => {
                    stepped = true;
                    break;
                }
            }
        }
        if self.done.sends == self.posted && self.done.receives >= self.wanted.receives {
            return Ok(stepped);
        }
        let (end, mut to_repost) =
            (self.end, heapless::Vec::<(usize, usize), COMPLETIONS_PER_POLL>::new());
        let polled = end.cq.poll_each(
            COMPLETIONS_PER_POLL,
            #[inline(always)]
            |completion| -> Result<()> {
                let completion = completion.check()?;
                if !format.is_two_sided() || completion.id & RECEIVE == 0 {
                    self.complete_sends(completion.id);
                } else if self.complete_receive::<S>(&completion)? {
                    // There is room for every completion of a poll.
                    let _ = to_repost.push(decode_receive_id(completion.id));
                }
                Ok(())
            },
        )?;
        for receives in to_repost.chunk_by(|one, other| one.0 == other.0) {
            end.post_receives::<S>(
                receives[0].0,
                format,
                receives.iter().map(|receive| receive.1),
            )?;
        }
        Ok(stepped || polled > 0)
    }

    fn format(&self) -> MessageFormat {
        self.format
    }

    fn is_done(&self) -> bool {
        self.done.sends >= self.wanted.sends && self.done.receives >= self.wanted.receives
    }

    fn cq(&self) -> &CompletionQueue {
        &self.end.cq
    }

    fn paused_until(&self) -> Option<Instant> {
        self.limiter.as_ref().filter(|_| !self.ready.is_empty())?.due
    }

    fn open_window(&mut self) {
        self.at_opening = self.done;
        self.peak.take();
    }

    fn close_window(&mut self) {
        let (now, then) = (self.done, self.at_opening);
        self.in_window =
            Counts { sends: now.sends - then.sends, receives: now.receives - then.receives };
        self.best_rate = self.peak.take() * ticks_per_second() as f64;
    }
}
