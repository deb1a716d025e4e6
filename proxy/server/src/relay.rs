//! Completions on their way from the device to a guest's ring. Only queues with news are visited.

use std::collections::VecDeque;

use kernel_verbs_abi::completion::{Entry, Producer, RingFlags};
use kernel_verbs_abi::shared::SharedLines;
use kernel_verbs_abi::sleep::Activity;
use kernel_verbs_abi::submission::RESERVED_ID_BIT;

use crate::context::{Body, Context, Object};
use crate::guest::{Host, Violation};
use crate::mapped::Mapped;
use univerbs_device::{CqId, Overrun, WcStatus};

/// A turn's share for one queue.
pub(crate) const COMPLETIONS_PER_POLL: usize = 64;
/// A turn's share for one context.
const QUEUES_PER_TURN: usize = 8;

pub(crate) struct Relay {
    pub id: CqId,
    pub ring: Mapped<Producer<SharedLines>>,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    Ready,
    /// Ready, and the guest still sees the backlog flag.
    Resumed,
    /// The ring is full.
    Backlogged,
    Overrun,
}

/// The indices of the completion queues that are in need of something.
#[derive(Default)]
pub(crate) struct RelayQueues {
    ready: VecDeque<u32>,
    backlogged: Vec<u32>,
}

impl RelayQueues {
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn forget(&mut self, index: u32, relay: &Relay) {
        if relay.state != State::Idle {
            self.ready.retain(|&other| other != index);
            self.backlogged.retain(|&other| other != index);
        }
    }
}

impl Relay {
    pub fn new(id: CqId, ring: Mapped<Producer<SharedLines>>) -> Self {
        Self { id, ring, state: State::Idle }
    }

    /// Moves on to `ring`, which holds what was unread in the old one.
    pub fn replace_ring(&mut self, ring: Mapped<Producer<SharedLines>>) {
        self.ring = ring;
        self.ring.view.set_flags(match self.state {
            State::Backlogged => RingFlags::BACKLOG,
            State::Overrun => RingFlags::OVERRUN,
            _ => RingFlags::empty(),
        });
    }

    /// Polls the device for as many completions as the ring has room for, and returns how many came.
    #[inline(always)]
    fn forward(&mut self, host: &mut Host, activity: &mut Activity) -> Result<usize, Violation> {
        let ring = &mut self.ring.view;
        let room = ring.room().map_err(|index| format!("a completion ring has {index:?}"))?;
        if self.state == State::Resumed {
            ring.set_flags(RingFlags::empty());
        }
        let places = &mut host.completions[..COMPLETIONS_PER_POLL.min(room as usize)];
        let polled = if room == 0 { Ok(0) } else { host.device.poll_cq(self.id, places) };
        let count = match polled {
            Ok(count) if room > 0 => count,
            Ok(_) | Err(Overrun) => {
                let stuck = polled.is_err();
                self.state = if stuck { State::Overrun } else { State::Backlogged };
                ring.set_flags(if stuck { RingFlags::OVERRUN } else { RingFlags::BACKLOG });
                *activity |= Activity::COMPLETION | Activity::SOLICITED;
                return Ok(0);
            }
        };
        self.state = if count == places.len() { State::Ready } else { State::Idle };
        for wc in &mut places[..count] {
            if wc.id & RESERVED_ID_BIT != 0 {
                // It stands in for a request that the device refused.
                wc.id &= !RESERVED_ID_BIT;
                wc.status = WcStatus::LOCAL_QP_OPERATION_ERROR;
            }
            let entry = Entry::new(wc);
            ring.push(entry);
            *activity |= Activity::COMPLETION;
            if entry.is_solicited() {
                *activity |= Activity::SOLICITED;
            }
        }
        Ok(count)
    }
}

impl Context {
    /// Notes that the device has news on the queue at `index`.
    #[inline(always)]
    pub fn mark_ready(&mut self, index: u32) {
        if let Some((_, Object { body: Body::Cq(relay), .. })) = self.objects.at(index)
            && relay.state == State::Idle
        {
            relay.state = State::Ready;
            self.relays.ready.push_back(index);
        }
    }

    /// The guest has made room in some ring.
    pub fn resume_backlog(&mut self) {
        for index in self.relays.backlogged.drain(..) {
            if let Some((_, Object { body: Body::Cq(relay), .. })) = self.objects.at(index) {
                relay.state = State::Resumed;
                self.relays.ready.push_back(index);
            }
        }
    }

    /// Relays a turn's share, and returns how many completions that was.
    #[inline(always)]
    pub fn relay(&mut self, host: &mut Host, activity: &mut Activity) -> Result<usize, Violation> {
        let mut count = 0;
        for _ in 0..self.relays.ready.len().min(QUEUES_PER_TURN) {
            let Some(index) = self.relays.ready.pop_front() else { break };
            let Some((_, Object { body: Body::Cq(relay), .. })) = self.objects.at(index) else {
                continue;
            };
            count += relay.forward(host, activity)?;
            match relay.state {
                State::Ready => self.relays.ready.push_back(index),
                State::Backlogged => self.relays.backlogged.push(index),
                _ => {}
            }
        }
        Ok(count)
    }
}
