//! Completions on their way from one of the device's queues to its ring in the guest.

use kernel_verbs_abi::completion::{Entry, RingFlags};
use kernel_verbs_abi::sleep::Activity;
use kernel_verbs_abi::submission::RESERVED_ID_BIT;
use univerbs_device::{CqId, Device, Overrun, WcStatus, WorkCompletion};

use crate::mapped::CompletionRing;
use crate::violation::Violation;

/// A turn's share for one queue.
pub(crate) const COMPLETIONS_PER_POLL: usize = 64;

pub(crate) struct Relay {
    pub id: CqId,
    pub ring: CompletionRing,
    pub state: RelayState,
    /// The ready bit to set whenever the ring changes, if the guest watches this queue.
    pub ready_bit: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RelayState {
    /// The device's queue was empty at the last poll.
    Idle,
    /// It may hold completions.
    Ready,
    /// Ready again after a backlog, whose flag the guest still sees.
    Resumed,
    /// The ring is full, and the guest will say when it has made room.
    Backlogged,
    /// The device's queue overran, and is of no further use.
    Overrun,
}

impl Relay {
    pub fn new(id: CqId, ring: CompletionRing) -> Self {
        Self { id, ring, state: RelayState::Idle, ready_bit: None }
    }

    /// Moves on to `ring`, which holds what was unread in the old one.
    pub fn replace_ring(&mut self, ring: CompletionRing) {
        self.ring = ring;
        self.ring.set_flags(match self.state {
            RelayState::Backlogged => RingFlags::BACKLOG,
            RelayState::Overrun => RingFlags::OVERRUN,
            _ => RingFlags::empty(),
        });
    }

    /// Polls the device for as many completions as the ring has room for. Returns how many came,
    /// and what a sleeping guest should be woken for.
    #[inline(always)]
    pub fn forward(
        &mut self,
        device: &mut dyn Device,
        buffer: &mut [Entry; COMPLETIONS_PER_POLL],
    ) -> Result<(usize, Activity), Violation> {
        let room = self.ring.room().map_err(|index| format!("a completion ring has {index:?}"))?;
        if self.state == RelayState::Resumed {
            self.ring.set_flags(RingFlags::empty());
        }
        if room == 0 {
            return Ok(self.stop(RelayState::Backlogged, RingFlags::BACKLOG));
        }
        let buffer = &mut buffer[..COMPLETIONS_PER_POLL.min(room as usize)];
        let count = match device.poll_cq(self.id, buffer) {
            Ok(count) => count,
            Err(Overrun) => return Ok(self.stop(RelayState::Overrun, RingFlags::OVERRUN)),
        };
        self.state = if count == buffer.len() { RelayState::Ready } else { RelayState::Idle };
        let mut is_solicited = false;
        for entry in &mut buffer[..count] {
            if entry.id() & RESERVED_ID_BIT != 0 {
                mark_as_refused(entry);
            }
            self.ring.push(*entry);
            is_solicited |= entry.is_solicited();
        }
        let mut activity = Activity::empty();
        activity.set(Activity::COMPLETION, count > 0);
        activity.set(Activity::SOLICITED, is_solicited);
        Ok((count, activity))
    }

    #[cold]
    fn stop(&mut self, state: RelayState, flags: RingFlags) -> (usize, Activity) {
        self.state = state;
        self.ring.set_flags(flags);
        (0, Activity::COMPLETION | Activity::SOLICITED)
    }
}

/// `entry` stands in for a request that the device refused: see `submit`.
#[cold]
fn mark_as_refused(entry: &mut Entry) {
    let (id, status) = (entry.id() & !RESERVED_ID_BIT, WcStatus::LOCAL_QP_OPERATION_ERROR);
    *entry = Entry::new(&WorkCompletion { id, status, ..entry.unpack() });
}
