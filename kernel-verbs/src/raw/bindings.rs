//! What the C library needs from a completion queue, beyond its public API.
//!
//! Completions are numbered in the order of their arrival. A resize numbers the unread ones from
//! zero again. The queue's requests must have no futures of their own.

use kernel_verbs_abi::completion::Entry;
use kernel_verbs_abi::verbs::WorkCompletion;

use super::cq::{CompletionQueue, Notify};
use super::segment::SegmentList;
use crate::error::Result;

#[doc(hidden)]
impl CompletionQueue {
    /// As [`poll`](Self::poll), but passes each completion to `take`, with its index.
    #[inline(always)]
    pub fn poll_each(
        &self,
        most: usize,
        mut take: impl FnMut(usize, WorkCompletion),
    ) -> Result<usize> {
        self.begin_poll();
        let mut completions = self.lock();
        for count in 0..most {
            match completions.take(&mut SegmentList::new()) {
                Some(entry) => take(count, entry.unpack()),
                None if count > 0 => return Ok(count),
                None => return self.check_empty(completions).map(|()| 0),
            }
        }
        Ok(most)
    }

    /// The number of the next completion that a poll takes.
    pub fn consumed(&self) -> u64 {
        self.lock().ring.consumed()
    }

    /// The number of the next completion that arrives.
    pub fn produced(&self) -> u64 {
        let completions = self.lock();
        completions.ring.consumed() + completions.unread().count() as u64
    }

    /// Whether an unread completion of that kind has the number `first`, or a higher one.
    pub fn has_completion_from(&self, first: u64, notify: Notify) -> bool {
        let ring = &self.lock().ring;
        let ahead = first.saturating_sub(ring.consumed())..;
        let is_wanted = |entry: Entry| notify == Notify::Any || entry.is_solicited();
        // What the device holds behind a full ring is later than all in it, and may be solicited.
        ahead.map_while(|ahead| ring.peek(ahead)).any(is_wanted) || !ring.flags().is_empty()
    }

    /// Calls `look` after each new completion, until it finds something or the device is lost.
    pub async fn when<T>(&self, look: impl FnMut() -> Option<T>) -> Result<T> {
        self.readiness().when(look).await
    }
}
