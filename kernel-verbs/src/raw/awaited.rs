//! A request whose completion goes to a future of its own.

use alloc::sync::Arc;

use kernel_verbs_abi::verbs::{Errno, WorkCompletion};

use super::cq::CompletionQueue;
use super::segment::SegmentList;
use super::work_queue::WorkQueue;
use crate::error::{Error, Result};

/// If it is dropped before it has given the completion, a poll of the CQ gets that.
pub(crate) struct AwaitedRequest {
    cq: CompletionQueue,
    queue: Arc<WorkQueue>,
    sequence: u64,
}

impl AwaitedRequest {
    /// The request must have been posted with the bit `AWAITED`.
    pub(super) fn new(cq: &CompletionQueue, queue: &Arc<WorkQueue>, sequence: u64) -> Self {
        cq.note_future();
        Self { cq: cq.clone(), queue: queue.clone(), sequence }
    }

    /// Waits for the completion, and gives it with the segments that it retired.
    pub async fn completion(self) -> Result<(WorkCompletion, SegmentList)> {
        self.cq.readiness().when(|| self.look()).await?
    }

    fn look(&self) -> Option<Result<(WorkCompletion, SegmentList)>> {
        self.cq.begin_poll();
        let mut completions = self.cq.lock();
        let id = self.queue.id(self.sequence);
        if let Some(found) = completions.take_awaited(id, self.cq.depth()) {
            Some(found.map(|(entry, segments)| (entry.unpack(), segments)))
        } else if self.queue.is_retired(self.sequence) {
            let hint = "the QP was reset or destroyed before the request had completed";
            Some(Err(Error::verb("poll_cq", Errno::ENOENT, hint)))
        } else {
            self.cq.check_empty(completions).err().map(Err)
        }
    }
}

impl Drop for AwaitedRequest {
    fn drop(&mut self) {
        let is_left_for_a_poll = self.cq.lock().abandon(&self.queue, self.sequence);
        if is_left_for_a_poll {
            self.cq.readiness().notify();
        }
    }
}
