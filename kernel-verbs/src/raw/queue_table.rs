//! The queues that complete on one CQ, by the index in their identifiers.

use alloc::sync::Arc;
use alloc::vec::Vec;

use kernel_verbs_abi::Handle;

use super::segment::SegmentList;
use super::shared_queue::SharedQueue;
use super::work_queue::{Retirer, Size, WorkQueue};
use crate::request_id::{SHARED, SharedQueueIds, WorkQueueIds};

#[derive(Default)]
pub(super) struct QueueTable {
    work_queues: Vec<Option<Retirer>>,
    ids: WorkQueueIds,
    /// An SRQ stays here after its queue pairs have gone, because the CQ may still hold receives.
    shared_queues: Vec<Option<Arc<SharedQueue>>>,
}

fn set<T>(table: &mut Vec<Option<T>>, index: usize, value: T) {
    table.resize_with(table.len().max(index + 1), || None);
    table[index] = Some(value);
}

impl QueueTable {
    pub fn add(&mut self, owner: Handle, size: Size) -> Arc<WorkQueue> {
        let first_id = self.ids.take();
        let (queue, retirer) = WorkQueue::new(owner, first_id, size);
        set(&mut self.work_queues, WorkQueueIds::index(first_id), retirer);
        queue
    }

    pub fn add_shared(&mut self, queue: &Arc<SharedQueue>) {
        set(&mut self.shared_queues, queue.index(), queue.clone());
    }

    /// Retires all requests of `queue`, which the host has let go of.
    pub fn retire_all(&mut self, queue: &WorkQueue, segments: &mut SegmentList) {
        if let Some(retirer) = &mut self.work_queues[WorkQueueIds::index(queue.next_id())] {
            retirer.retire_all(segments);
        }
    }

    /// Forgets `queue`, whose requests have all been retired.
    pub fn remove(&mut self, queue: &WorkQueue) {
        self.work_queues[WorkQueueIds::index(queue.next_id())] = None;
        self.ids.give_back(queue.next_id());
    }

    /// Retires the request that `id` names, and moves its segments to `segments`. Returns the user's
    /// identifier. It gives nothing for a stale identifier, or for one that has the bit `AWAITED`.
    #[inline(always)]
    pub fn retire(&mut self, id: u64, segments: &mut SegmentList) -> Option<u64> {
        match self.work_queues.get_mut(WorkQueueIds::index(id)) {
            Some(retirer) => retirer.as_mut()?.retire(id, segments),
            None => self
                .shared_queues
                .get(SharedQueueIds::index(id ^ SHARED))?
                .as_ref()?
                .retire(id, segments),
        }
    }
}
