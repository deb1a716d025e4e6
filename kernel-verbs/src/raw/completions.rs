//! The poller's side of a CQ: its ring, its queues, and the completions that wait outside the ring.
//!
//! A request with a future of its own is *awaited*. Whoever finds its completion in the ring keeps
//! it for that future. In turn, a future that looks for its completion sets the others aside for
//! the next polls, so that it does not depend on anybody polling.

use alloc::collections::{BTreeMap, VecDeque};
use core::mem;

use kernel_verbs_abi::completion::{Consumer, Entry};
use kernel_verbs_abi::shared::SharedLines;

use super::queue_table::QueueTable;
use super::segment::SegmentList;
use super::work_queue::WorkQueue;
use crate::error::{Error, Result};
use crate::request_id::{AWAITED, WorkQueueIds};

/// The completion of a retired request. The entry has the user's identifier.
pub(super) type Retired = (Entry, SegmentList);

enum Awaited {
    Completed(Retired),
    /// The future was dropped first, so the completion goes to a poll.
    Abandoned,
}

pub(super) struct Completions {
    pub ring: Consumer<SharedLines>,
    pub queues: QueueTable,
    /// These are older than all in the ring.
    set_aside: VecDeque<Retired>,
    /// By the request's identifier, without the bit `AWAITED`.
    awaited: BTreeMap<u64, Awaited>,
}

impl Completions {
    pub fn new(ring: Consumer<SharedLines>) -> Self {
        let (queues, set_aside, awaited) = Default::default();
        Self { ring, queues, set_aside, awaited }
    }

    /// The next completion for a poll. Its request's segments move to `segments`.
    #[inline(always)]
    pub fn take(&mut self, segments: &mut SegmentList) -> Option<Entry> {
        loop {
            if !self.set_aside.is_empty() {
                let (entry, its_segments) = self.take_set_aside()?;
                segments.append(its_segments);
                return Some(entry);
            }
            let entry = self.ring.first()?;
            if let Some(user_id) = self.queues.retire(entry.id(), segments) {
                self.ring.advance();
                return Some(entry.with_id(user_id));
            }
            self.take_unmatched();
        }
    }

    #[cold]
    #[inline(never)]
    fn take_set_aside(&mut self) -> Option<Retired> {
        self.set_aside.pop_front()
    }

    /// Takes the ring's first entry, which matched no request as it stands: it is awaited or stale.
    #[cold]
    #[inline(never)]
    fn take_unmatched(&mut self) {
        let Some(entry) = self.ring.take() else { return };
        let id = entry.id() & !AWAITED;
        let Some(retired) = self.retire(entry.with_id(id)) else { return };
        match self.awaited.remove(&id) {
            Some(_) => self.set_aside.push_back(retired),
            None => _ = self.awaited.insert(id, Awaited::Completed(retired)),
        }
    }

    fn retire(&mut self, entry: Entry) -> Option<Retired> {
        let mut segments = SegmentList::new();
        let user_id = self.queues.retire(entry.id(), &mut segments)?;
        Some((entry.with_id(user_id), segments))
    }

    /// The completions that polls have yet to give, and perhaps some that are awaited or stale.
    pub fn unread(&self) -> impl Iterator<Item = Entry> {
        let in_ring = (0..).map_while(|ahead| self.ring.peek(ahead));
        self.set_aside.iter().map(|(entry, _)| *entry).chain(in_ring)
    }

    /// The completion of the awaited request `id`, if it has come. Setting completions aside
    /// returns their credits, so it fails once more than the CQ's `depth` wait for a poll.
    pub fn take_awaited(&mut self, id: u64, depth: u32) -> Option<Result<Retired>> {
        loop {
            if let Some(Awaited::Completed(retired)) = self.awaited.remove(&id) {
                return Some(Ok(retired));
            } else if self.set_aside.len() > depth as usize {
                return Some(Err(Error::Overrun));
            }
            match self.retire(self.ring.first()?) {
                Some(retired) => {
                    self.ring.advance();
                    self.set_aside.push_back(retired);
                }
                None => self.take_unmatched(),
            }
        }
    }

    /// Leaves an awaited request's completion to the polls. Returns whether it has come already.
    pub fn abandon(&mut self, queue: &WorkQueue, sequence: u64) -> bool {
        let id = queue.id(sequence);
        if let Some(Awaited::Completed(retired)) = self.awaited.remove(&id) {
            self.set_aside.push_back(retired);
            return true;
        }
        if !queue.is_retired(sequence) {
            self.awaited.insert(id, Awaited::Abandoned);
        }
        false
    }

    /// Retires all requests of `queue`, which the host has let go of. They give no completions.
    pub fn discard(&mut self, queue: &WorkQueue, segments: &mut SegmentList) {
        let index = WorkQueueIds::index(queue.next_id());
        self.queues.retire_all(queue, segments);
        self.awaited.retain(|&id, awaited| {
            WorkQueueIds::index(id) != index || matches!(awaited, Awaited::Completed(_))
        });
    }

    /// Goes on with another ring, and returns the present one.
    pub fn replace_ring(&mut self, ring: Consumer<SharedLines>) -> Consumer<SharedLines> {
        mem::replace(&mut self.ring, ring)
    }
}
