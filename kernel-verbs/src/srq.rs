//! Shared receive queues.

use kernel_verbs_abi::verbs::SrqAttr;

use crate::error::Result;
use crate::memory::{Buffers, Sink};
use crate::pd::ProtectionDomain;
use crate::raw;
use crate::refused::Refused;

/// Receives that many queue pairs draw on. Clones share it, and any number of
/// threads may post to it. Its buffers come back in any order, and do not flush when a queue pair fails.
#[derive(Clone)]
#[doc(alias = "ibv_srq")]
pub struct SharedReceiveQueue(pub(crate) raw::SharedReceiveQueue);

impl ProtectionDomain {
    /// Creates a shared receive queue for `max_wr` receives of up to `max_sge` pieces.
    #[doc(alias = "ibv_create_srq")]
    pub fn create_srq(&self, max_wr: u32, max_sge: u32) -> Result<SharedReceiveQueue> {
        raw::SharedReceiveQueue::create(self, max_wr, max_sge).map(SharedReceiveQueue)
    }
}

impl SharedReceiveQueue {
    /// Posts a receive into `memory`.
    #[inline(always)]
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn post_receive(&self, id: u64, memory: impl Sink) -> Result<(), Refused> {
        self.0.post_one(id, memory).map_err(|(error, memory)| Refused::new(error, memory))
    }

    /// Asks for one event when fewer than `limit` receives remain.
    #[doc(alias = "ibv_modify_srq")]
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        self.0.set_limit(limit)
    }

    /// Its sizes and limit.
    #[doc(alias = "ibv_query_srq")]
    pub fn query(&self) -> Result<SrqAttr> {
        self.0.query()
    }

    /// Names it in asynchronous events.
    pub fn handle(&self) -> u32 {
        self.0.handle()
    }

    /// Destroys it, and returns the buffers that it still held. It fails with `EBUSY` while a queue
    /// pair or a clone is alive.
    #[doc(alias = "ibv_destroy_srq")]
    pub fn destroy(self) -> Result<Buffers> {
        self.0.release().map(Buffers)
    }
}
