//! One end of a bandwidth run: it keeps its send queues full, and its receives posted.

use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use hashbrown::HashMap;
use kernel_verbs::time::{Instant, ticks_per_second};
use kernel_verbs::{Completion, CompletionQueue};

use crate::bench::Bench;
use crate::end::End;
use crate::failure::Result;
use crate::pattern::{self, Expected};
use crate::post::{Known, Message, Nothing, RECEIVE, Shape, place_of_receive};
use crate::run::Traffic;
use crate::settings::{CACHE_LINE, CYCLE_BYTES};
use crate::statistics::Peak;
use crate::{Settings, Verb};

const COMPLETIONS_PER_POLL: usize = 64;
/// A send's identifier is its lane's count of posts, above the lane's index.
const LANE_BITS: u32 = 14;
/// The peak's stretches are this many times what can be in flight.
const WINDOWS_PER_STRETCH: u64 = 4;

#[derive(Clone, Copy, Default)]
pub(super) struct Measured {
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
    /// The place of the next message.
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

pub(super) struct Flow<'a> {
    settings: &'a Settings,
    pattern: Option<&'a pattern::Pattern>,
    landing_time: Duration,
    end: &'a End,
    shape: Shape,
    sends: bool,
    is_target: bool,
    /// Messages lie this far apart, and start again after `cycle` bytes.
    stride: usize,
    cycle: usize,
    lanes: Vec<Progress>,
    lanes_by_qp: HashMap<u32, usize>,
    /// The lanes that can post.
    ready: VecDeque<usize>,
    /// The numbers of each lane's messages in this round.
    round: core::ops::Range<u64>,
    posted: u64,
    done: Counts,
    wanted: Counts,
    at_opening: Counts,
    in_window: Counts,
    peak: Peak,
    best_rate: f64,
    pacer: Option<Pacer>,
}

/// The software rate limit: a burst, then a pause until the next is due.
struct Pacer {
    period: Duration,
    due: Option<Instant>,
    left_in_burst: u32,
}

impl Pacer {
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

impl<'a> Flow<'a> {
    pub fn new(bench: &'a Bench<'_>, end: &'a End, size: usize) -> Self {
        let (settings, shape) = (&bench.settings, Shape::new(&bench.settings, size));
        let stride = (shape.header + size).next_multiple_of(CACHE_LINE);
        let room = if settings.verify { settings.area_bytes() } else { CYCLE_BYTES };
        let rate = settings.message_rate + settings.byte_rate / size as f64;
        let period = Duration::try_from_secs_f64(f64::from(settings.burst_size) / rate)
            .unwrap_or(Duration::MAX);
        let in_flight = u64::from(settings.qps) * u64::from(settings.tx_depth);
        Self {
            settings,
            pattern: bench.pattern.as_ref(),
            landing_time: bench.landing_time(),
            end,
            shape,
            sends: settings.initiates(end.is_client),
            is_target: settings.initiates(!end.is_client),
            stride,
            cycle: (room / stride).max(1) * stride,
            lanes: vec![Progress::default(); end.lanes.len()],
            lanes_by_qp: end
                .lanes
                .iter()
                .enumerate()
                .map(|(index, lane)| (lane.ours.qpn, index))
                .collect(),
            ready: VecDeque::with_capacity(end.lanes.len()),
            round: 0..0,
            posted: 0,
            done: Counts::default(),
            wanted: Counts::default(),
            at_opening: Counts::default(),
            in_window: Counts::default(),
            peak: Peak::new(WINDOWS_PER_STRETCH * in_flight),
            best_rate: 0.0,
            pacer: (rate > 0.0).then_some(Pacer { period, due: None, left_in_burst: 0 }),
        }
    }

    pub fn longest_pause(&self) -> Duration {
        self.pacer
            .as_ref()
            .map_or(Duration::ZERO, |pacer| pacer.period.max(Duration::from_nanos(1)))
    }

    pub fn sent(&self) -> Option<Measured> {
        self.sends
            .then_some(Measured { messages: self.in_window.sends, peak: Some(self.best_rate) })
    }

    pub fn received(&self) -> Measured {
        Measured { messages: self.in_window.receives, peak: None }
    }

    /// How many receives each lane may have posted.
    fn receive_depth(&self) -> u64 {
        let Settings { rx_depth, qps, use_srq, .. } = *self.settings;
        (if use_srq { rx_depth / qps } else { rx_depth }).into()
    }

    /// How many messages of each lane have a place of their own, and a receive.
    pub fn verified_round(&self) -> u64 {
        let places = (self.cycle / self.stride) as u64;
        if self.shape.verb == Verb::Send { places.min(self.receive_depth()) } else { places }
    }

    /// Sets out to move `count` more messages on each lane.
    pub fn begin_round(&mut self, count: u64) -> Result<()> {
        let all = count.saturating_mul(self.lanes.len() as u64);
        self.round = self.round.end..self.round.end.saturating_add(count);
        if self.sends {
            self.wanted.sends = self.wanted.sends.saturating_add(all);
            self.lanes.iter_mut().for_each(|lane| (lane.offset, lane.is_ready) = (0, true));
            self.ready.extend(0..self.lanes.len());
        }
        if self.is_target && self.shape.verb == Verb::Send {
            self.wanted.receives = self.wanted.receives.saturating_add(all);
            let now = count.min(self.receive_depth());
            for (index, lane) in self.lanes.iter_mut().enumerate() {
                lane.receives_to_post = count - now;
                let offsets = (0..self.cycle).step_by(self.stride).cycle().take(now as usize);
                self.end.post_receives::<Nothing>(index, self.shape, offsets)?;
            }
        }
        Ok(())
    }

    /// Checks what the round's WRITEs, READs or atomics have left in this end's memory.
    pub fn verify_round(&self) -> Result<()> {
        let Some(pattern) = self.pattern else { return Ok(()) };
        for (index, lane) in self.end.lanes.iter().enumerate() {
            for (number, offset) in self.round.clone().zip((0..).step_by(self.stride)) {
                let expected = |area: &'a crate::end::Area| Expected {
                    region: &area.region,
                    offset: area.start + offset,
                    length: self.shape.size,
                    lane: index,
                    number,
                };
                match self.shape.verb {
                    Verb::Write if self.is_target => {
                        pattern.check(expected(&lane.exposed), self.landing_time)?
                    }
                    Verb::Read if self.sends => {
                        pattern.check(expected(&lane.local), Duration::ZERO)?
                    }
                    Verb::Atomic if self.sends => {
                        pattern::check_atomic(
                            lane.local.region.load_u64(lane.local.start + offset),
                            index,
                            number,
                        )?;
                    }
                    _ => break,
                }
            }
            if self.shape.verb == Verb::Atomic && self.is_target {
                pattern::check_atomic(
                    lane.exposed.region.load_u64(lane.exposed.start),
                    index,
                    self.round.end,
                )?;
            }
        }
        Ok(())
    }

    /// The length of a lane's next list, or zero if it must wait or has finished.
    #[inline(always)]
    fn next_list(&self, lane: &Progress) -> u32 {
        let list = (self.round.end - lane.posted).min(self.settings.post_list.into());
        if lane.posted - lane.completed + list <= self.settings.tx_depth.into() {
            list as u32
        } else {
            0
        }
    }

    /// Posts a list on the lane whose turn it is, or as many as it can if no other lane waits.
    #[inline(always)]
    fn post<K: Known>(&mut self) -> Result<bool> {
        let Some(&index) = self.ready.front() else { return Ok(false) };
        let (mut lane, shape, end) = (self.lanes[index], self.shape.given::<K>(), self.end);
        let (stride, cycle, last, moderation) =
            (self.stride, self.cycle, self.round.end, self.settings.cq_moderation);
        let (before, count, alone) =
            (lane.posted, self.next_list(&lane), K::IS_PLAIN && self.ready.len() == 1);
        if !K::IS_PLAIN
            && self
                .pacer
                .as_mut()
                .is_some_and(|pacer| !pacer.admit(count, self.settings.burst_size))
        {
            return Ok(false);
        }
        self.peak.before_post(self.posted, || Instant::now().ticks());
        let (verifies, sender) = (!K::IS_PLAIN && self.pattern.is_some(), &end.lanes[index]);

        let stop = last.min(lane.completed + u64::from(self.settings.tx_depth));
        loop {
            sender.post::<K>(
                shape,
                &end.inline,
                count,
                #[inline(always)]
                || {
                    let (number, offset) = (lane.posted, lane.offset);
                    lane.posted += 1;
                    lane.offset = if offset + stride == cycle { 0 } else { offset + stride };
                    lane.unsignalled += 1;
                    let signalled = lane.unsignalled == moderation || lane.posted == last;
                    if signalled {
                        lane.unsignalled = 0;
                    }
                    let (local, remote) = match shape.verb {
                        _ if !verifies => (if shape.inline { 0 } else { offset }, offset),
                        Verb::Send | Verb::Write => (pattern::shift(index, number), offset),
                        Verb::Read => (offset, pattern::shift(index, number)),
                        Verb::Atomic => (offset, 0),
                    };
                    Message {
                        id: lane.posted << LANE_BITS | index as u64,
                        local,
                        remote,
                        number,
                        signalled,
                    }
                },
            )?;
            if !alone || lane.posted + u64::from(count) > stop {
                break;
            }
        }
        self.posted += lane.posted - before;
        lane.is_ready = self.next_list(&lane) > 0;
        self.lanes[index] = lane;
        if !lane.is_ready {
            self.ready.pop_front();
        } else if self.ready.len() > 1 {
            self.ready.rotate_left(1);
        }
        Ok(true)
    }

    #[inline(always)]
    fn complete_sends(&mut self, id: u64) {
        let (index, completed) = (id as usize % (1 << LANE_BITS), id >> LANE_BITS);
        self.done.sends +=
            completed - core::mem::replace(&mut self.lanes[index].completed, completed);
        if !self.lanes[index].is_ready && self.next_list(&self.lanes[index]) > 0 {
            self.lanes[index].is_ready = true;
            self.ready.push_back(index);
        }
        self.peak.after_completions(self.done.sends, || Instant::now().ticks());
    }

    /// Returns whether another receive is to take its place.
    #[inline(always)]
    fn complete_receive<K: Known>(&mut self, completion: &Completion) -> Result<bool> {
        let (shape @ Shape { size, header, .. }, (index, offset)) =
            (self.shape.given::<K>(), place_of_receive(completion.id));
        shape.check_length(completion)?;
        self.done.receives += 1;
        if let Some(pattern) = self.pattern.filter(|_| !K::IS_PLAIN) {
            // A shared queue's receive may have been posted for another lane.
            let (lane, area) =
                (self.lanes_by_qp[&completion.qp_number], &self.end.lanes[index].exposed);
            let number = self.lanes[lane].received;
            self.lanes[lane].received += 1;
            let expected = Expected {
                region: &area.region,
                offset: area.start + offset + header,
                length: size,
                lane,
                number,
            };
            pattern.check(expected, Duration::ZERO)?;
        }
        let to_post = &mut self.lanes[index].receives_to_post;
        Ok(core::mem::replace(to_post, to_post.saturating_sub(1)) > 0)
    }
}

impl Traffic for Flow<'_> {
    #[inline(always)]
    fn step<K: Known>(&mut self) -> Result<bool> {
        let (mut stepped, shape) = (false, self.shape.given::<K>());
        // The bound lets an end with many QPs attend to its completions, and the other end too.
        for _ in 0..self.settings.tx_depth {
            if !self.post::<K>()? {
                break;
            }
            stepped = true;
        }
        if self.done.sends == self.posted && self.done.receives >= self.wanted.receives {
            return Ok(stepped);
        }
        let (end, mut spent) =
            (self.end, heapless::Vec::<(usize, usize), COMPLETIONS_PER_POLL>::new());
        let polled = end.cq.poll_each(
            COMPLETIONS_PER_POLL,
            #[inline(always)]
            |completion| -> Result<()> {
                let completion = completion.check()?;
                if shape.verb != Verb::Send || completion.id & RECEIVE == 0 {
                    self.complete_sends(completion.id);
                } else if self.complete_receive::<K>(&completion)? {
                    // There is room for every completion of a poll.
                    let _ = spent.push(place_of_receive(completion.id));
                }
                Ok(())
            },
        )?;
        for places in spent.chunk_by(|one, other| one.0 == other.0) {
            end.post_receives::<K>(places[0].0, shape, places.iter().map(|place| place.1))?;
        }
        Ok(stepped || polled > 0)
    }

    fn shape(&self) -> Shape {
        self.shape
    }

    fn is_done(&self) -> bool {
        self.done.sends >= self.wanted.sends && self.done.receives >= self.wanted.receives
    }

    fn cq(&self) -> &CompletionQueue {
        &self.end.cq
    }

    fn paused_until(&self) -> Option<Instant> {
        self.pacer.as_ref().filter(|_| !self.ready.is_empty())?.due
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
