//! Queue pairs, from their creation to their destruction.

use alloc::sync::Arc;
use core::mem;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{
    AttachMulticast, CreateQp, DetachMulticast, Membership, ModifyQp, ObjectKind, QueryQp,
};
use kernel_verbs_abi::verbs::{Errno, Gid, QpAttr, QpAttrMask, QpCapacity, QpState, QpType};

use super::cq::CompletionQueue;
use super::segment::SegmentList;
use super::srq::SharedReceiveQueue;
use super::work_queue::{Size, WorkQueue};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::mutex::Mutex;
use crate::object::Object;
use crate::pd::ProtectionDomain;
use crate::ring_choice::RingChoice;
use crate::submit::{self, Rings};

/// A bind names its window, the new region and the old one.
const OBJECTS_OF_A_BIND: u32 = 3;

/// What a queue pair is made of.
#[derive(Clone, Copy)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_init_attr")]
pub struct QpInit<'a> {
    /// Its transport.
    #[doc(alias = "qp_type")]
    pub transport: QpType,
    /// Where sends complete.
    pub send_cq: &'a CompletionQueue,
    /// Where receives complete.
    pub recv_cq: &'a CompletionQueue,
    /// Its shared receive queue.
    pub srq: Option<&'a SharedReceiveQueue>,
    /// The sizes of its queues. It gets exactly these.
    pub capacity: QpCapacity,
    /// Whether every send completes, whatever its flags.
    pub sq_sig_all: bool,
}

impl<'a> QpInit<'a> {
    /// Sends and receives complete on `cq`, and only signalled sends do.
    pub fn new(transport: QpType, cq: &'a CompletionQueue, capacity: QpCapacity) -> Self {
        Self { transport, send_cq: cq, recv_cq: cq, srq: None, capacity, sq_sig_all: false }
    }
}

/// A send queue or a receive queue, with the CQ that retires its requests.
pub(super) struct BoundQueue {
    pub queue: Arc<WorkQueue>,
    pub cq: CompletionQueue,
}

impl BoundQueue {
    fn new(cq: &CompletionQueue, owner: Handle, size: Size) -> Self {
        let queue = cq.lock().queues.add(owner, size);
        cq.context().in_use().add_queue(cq.context().handle(), owner, queue.clone());
        Self { queue, cq: cq.clone() }
    }
}

/// A queue pair. Any number of threads may post to it.
#[doc(alias = "ibv_qp")]
pub struct QueuePair {
    object: Object,
    number: u32,
    pub(super) transport: QpType,
    pub(super) capacity: QpCapacity,
    pub(super) sq_sig_all: bool,
    /// The last state that was asked for. A failure shows in completions, and posts then flush.
    state: AtomicU8,
    /// Whoever has locked this ring is the one poster of both queues.
    pub(super) ring: RingChoice<Rings>,
    pub(super) sends: BoundQueue,
    pub(super) receives: Option<BoundQueue>,
    /// Keeps `state` in the order in which the proxy sees the changes.
    modifying: Mutex<()>,
    is_released: bool,
    _parents: (CompletionQueue, Option<SharedReceiveQueue>),
}

impl QueuePair {
    /// Creates a queue pair in the reset state.
    #[doc(alias = "ibv_create_qp")]
    pub fn create(pd: &ProtectionDomain, init: &QpInit<'_>) -> Result<Self> {
        let QpInit { transport, send_cq, recv_cq, srq, capacity, sq_sig_all } = *init;
        let context = pd.context();
        let owners = [Some(send_cq.context()), Some(recv_cq.context()), srq.map(|q| q.context())];
        if !owners.into_iter().flatten().all(|owner| owner.is(context)) {
            let hint = "a queue belongs to another context";
            return Err(Error::verb("create_qp", Errno::EINVAL, hint));
        }
        let created = context.call(&CreateQp {
            pd: pd.0.handle(),
            send_cq: send_cq.object().handle(),
            recv_cq: recv_cq.object().handle(),
            srq: srq.map_or(Handle::NONE, |srq| Handle { bits: srq.handle() }),
            capacity,
            transport,
            reserved: [0; 3],
        })?;
        context.add_qp(created.handle, created.number);

        // Beside its memory, a send may name an address handle.
        let objects = (capacity.max_send_sge + 1).max(OBJECTS_OF_A_BIND);
        let send_size = Size { depth: capacity.max_send_wr, objects };
        let receive_size = Size { depth: capacity.max_recv_wr, objects: capacity.max_recv_sge };
        if let Some(srq) = srq {
            recv_cq.lock().queues.add_shared(srq.queue());
        }
        Ok(Self {
            object: Object::in_pd(&pd.0, ObjectKind::QP, created.handle),
            number: created.number,
            transport,
            capacity,
            sq_sig_all,
            state: QpState::RESET.0.into(),
            ring: RingChoice::new(context.rings().clone()),
            sends: BoundQueue::new(send_cq, created.handle, send_size),
            receives: srq.is_none().then(|| BoundQueue::new(recv_cq, created.handle, receive_size)),
            modifying: Mutex::new(()),
            is_released: false,
            _parents: (recv_cq.clone(), srq.cloned()),
        })
    }

    /// Its number on the fabric.
    #[doc(alias = "qp_num")]
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The sizes of its queues.
    pub fn capacity(&self) -> QpCapacity {
        self.capacity
    }

    /// How many more sends it takes before a completion is polled.
    #[inline(always)]
    pub fn send_credits(&self) -> u32 {
        self.sends.queue.credits()
    }

    /// Sets the fields of `attr` that `mask` names. A reset discards what is outstanding, along
    /// with its completions.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify(&self, attr: &QpAttr, mask: QpAttrMask) -> Result<()> {
        self.modify_and_reclaim(attr, mask).map(drop)
    }

    /// Its state and attributes.
    #[doc(alias = "ibv_query_qp")]
    pub fn query(&self) -> Result<QpAttr> {
        self.context().call(&QueryQp { qp: self.handle() })
    }

    /// Joins a multicast group. Destroying the queue pair leaves it.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach_multicast(&self, gid: Gid, lid: u16) -> Result<()> {
        self.context().call(&AttachMulticast { membership: self.membership(gid, lid) })
    }

    /// Leaves a multicast group.
    #[doc(alias = "ibv_detach_mcast")]
    pub fn detach_multicast(&self, gid: Gid, lid: u16) -> Result<()> {
        self.context().call(&DetachMulticast { membership: self.membership(gid, lid) })
    }

    /// Destroys it, as dropping it does, and says whether its requests' memory is free to use.
    #[doc(alias = "ibv_destroy_qp")]
    pub fn destroy(mut self) -> Result<()> {
        self.release().map(drop)
    }

    #[inline(always)]
    pub(crate) fn handle(&self) -> Handle {
        self.object.handle()
    }

    #[inline(always)]
    pub(crate) fn context(&self) -> &Context {
        &self.object.context
    }

    /// A post reads it while the ring is locked.
    #[inline(always)]
    pub(super) fn state(&self) -> QpState {
        QpState(self.state.load(Relaxed))
    }

    pub(super) fn queues(&self) -> impl Iterator<Item = &BoundQueue> {
        [&self.sends].into_iter().chain(&self.receives)
    }

    fn membership(&self, gid: Gid, lid: u16) -> Membership {
        Membership { qp: self.handle(), gid, lid, reserved: 0 }
    }

    /// Shows the proxy the requests that a batch has held back.
    #[inline(always)]
    pub(crate) fn publish(&self) {
        submit::publish(self.ring.lock_in_place());
    }

    /// As [`modify`](Self::modify), and returns the segments of what a reset has discarded.
    pub(crate) fn modify_and_reclaim(
        &self,
        attr: &QpAttr,
        mask: QpAttrMask,
    ) -> Result<SegmentList> {
        let modifying = self.modifying.lock();
        let old = self.state();
        let new = if mask.contains(QpAttrMask::STATE) { attr.state } else { old };
        let is_reset = mask.contains(QpAttrMask::STATE) && new == QpState::RESET;
        // The proxy detaches a guest that posts in the wrong state. So other threads' posts stop
        // before the call, and those that have been made are published.
        if is_reset {
            self.state.store(new.0, Relaxed);
        }
        if old.takes_receives() {
            self.publish();
        }
        let outcome = self.context().call(&ModifyQp { qp: self.handle(), mask, attr: *attr });
        self.state.store(if outcome.is_ok() { new.0 } else { old.0 }, Relaxed);
        outcome?;
        if !is_reset {
            return Ok(SegmentList::new());
        }
        let segments = self.discard_requests();
        // Wakers may run any code, so no lock is held for them.
        drop(modifying);
        self.queues().for_each(|bound| bound.cq.wake_futures());
        self.context().in_use().destroy_unused();
        Ok(segments)
    }

    fn discard_requests(&self) -> SegmentList {
        let mut segments = SegmentList::new();
        for BoundQueue { queue, cq } in self.queues() {
            cq.lock().discard(queue, &mut segments);
        }
        segments
    }

    /// Destroys it, and returns the segments of what was outstanding.
    pub(crate) fn release(&mut self) -> Result<SegmentList> {
        if mem::replace(&mut self.is_released, true) {
            return Ok(SegmentList::new());
        }
        let (context, handle) = (self.context(), self.handle());
        context.remove_qp(handle);
        // A batch may have been forgotten, and its requests must not follow the destruction.
        if self.state().takes_receives() {
            self.publish();
        }
        // If the host does not let go, the requests' memory stays out of use for good.
        let leak = |_: &Error| self.queues().for_each(|bound| mem::forget(bound.queue.clone()));
        self.object.destroy().inspect_err(leak)?;
        let segments = self.discard_requests();
        self.queues().for_each(|bound| bound.cq.lock().queues.remove(&bound.queue));
        self.queues().for_each(|bound| bound.cq.wake_futures());
        context.in_use().remove_queues(context.handle(), handle);
        Ok(segments)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
