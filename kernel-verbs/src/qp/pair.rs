//! What a queue pair can do in any state.

use core::marker::PhantomData;

use kernel_verbs_abi::verbs::{Errno, Gid, QpAttr, QpAttrMask, QpCapacity, QpState};

use super::state;
use super::transport::UD;
use crate::error::{Error, Result};
use crate::memory::Buffers;
use crate::raw;

/// A queue pair of transport `T` in state `S`.
///
/// Any number of threads may post to it. A step of the set-up that fails destroys it.
#[doc(alias = "ibv_qp")]
pub struct QueuePair<T, S = state::Rts> {
    pub(crate) raw: raw::QueuePair,
    marker: PhantomData<(T, S)>,
}

impl<T, S> QueuePair<T, S> {
    pub(crate) fn new(raw: raw::QueuePair) -> Self {
        Self { raw, marker: PhantomData }
    }

    /// Its number on the fabric.
    #[doc(alias = "qp_num")]
    pub fn number(&self) -> u32 {
        self.raw.number()
    }

    /// The sizes of its queues.
    pub fn capacity(&self) -> QpCapacity {
        self.raw.capacity()
    }

    /// Its state and attributes.
    #[doc(alias = "ibv_query_qp")]
    pub fn query(&self) -> Result<QpAttr> {
        self.raw.query()
    }

    /// Sets the fields of `attr` that `mask` names: to retune it, or to drain its send queue and
    /// resume. Use [`reset`](Self::reset) for a reset.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify(&self, attr: &QpAttr, mask: QpAttrMask) -> Result<()> {
        if mask.contains(QpAttrMask::STATE) && attr.state == QpState::RESET {
            let hint = "use QueuePair::reset, which returns the outstanding buffers";
            return Err(Error::verb("modify_qp", Errno::EINVAL, hint));
        }
        self.raw.modify(attr, mask)
    }

    /// Moves it to the error state. What is outstanding, or posted later, completes as flushed.
    #[doc(alias = "IBV_QPS_ERR")]
    pub fn flush(&self) -> Result<()> {
        self.raw.modify(&QpAttr { state: QpState::ERROR, ..QpAttr::default() }, QpAttrMask::STATE)
    }

    /// Resets it for another use, and returns the buffers of what was outstanding.
    #[doc(alias = "IBV_QPS_RESET")]
    pub fn reset(self) -> Result<(QueuePair<T, state::Reset>, Buffers)> {
        let buffers = self.raw.modify_and_reclaim(&QpAttr::default(), QpAttrMask::STATE)?;
        Ok((QueuePair::new(self.raw), Buffers(buffers)))
    }

    /// Destroys it, as dropping it does, and returns the buffers of what was outstanding.
    #[doc(alias = "ibv_destroy_qp")]
    pub fn destroy(mut self) -> Result<Buffers> {
        self.raw.release().map(Buffers)
    }
}

impl<S> QueuePair<UD, S> {
    /// Joins a multicast group. Destroying the queue pair leaves it.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach_multicast(&self, gid: Gid, lid: u16) -> Result<()> {
        self.raw.attach_multicast(gid, lid)
    }

    /// Leaves a multicast group.
    #[doc(alias = "ibv_detach_mcast")]
    pub fn detach_multicast(&self, gid: Gid, lid: u16) -> Result<()> {
        self.raw.detach_multicast(gid, lid)
    }
}
