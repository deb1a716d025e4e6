//! Whose turn it is. Guests take turns, and so do the QPs of each.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use univerbs_device::{GuestId, QpId};

use crate::round_robin::RoundRobin;

#[derive(Default)]
pub struct Scheduler {
    /// For each guest, its QPs that can go on.
    run_queues: Vec<RoundRobin>,
    busy_guests: VecDeque<GuestId>,
    /// When each QP that waits is to try again.
    pub timers: BTreeSet<(Instant, QpId)>,
}

impl Scheduler {
    pub fn next_timer(&self) -> Option<Duration> {
        self.timers.first().map(|(until, _)| until.saturating_duration_since(Instant::now()))
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.busy_guests.is_empty() && self.timers.is_empty()
    }

    pub fn busy_guests(&self) -> usize {
        self.busy_guests.len()
    }

    pub fn join(&mut self, guest: GuestId, id: QpId) {
        if self.run_queues.len() <= guest.index() {
            self.run_queues.resize_with(guest.index() + 1, RoundRobin::default);
        }
        let queue = &mut self.run_queues[guest.index()];
        if queue.is_empty() {
            self.busy_guests.push_back(guest);
        }
        queue.join(id);
    }

    /// Takes out the next QP of the guest whose turn it is.
    #[inline]
    pub fn take_next(&mut self) -> Option<QpId> {
        let guest = self.busy_guests.pop_front()?;
        let queue = &mut self.run_queues[guest.index()];
        let id = queue.take_next();
        if !queue.is_empty() {
            self.busy_guests.push_back(guest);
        }
        id
    }

    pub fn forget(&mut self, guest: GuestId, id: QpId) {
        let queue = &mut self.run_queues[guest.index()];
        queue.leave(id);
        if queue.is_empty() {
            self.busy_guests.retain(|&other| other != guest);
        }
    }
}
