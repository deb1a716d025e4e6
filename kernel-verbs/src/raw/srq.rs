//! Shared receive queues.

use alloc::sync::Arc;
use core::mem;

use kernel_verbs_abi::command::{CreateSrq, ObjectKind, QuerySrq, SetSrqLimit};
use kernel_verbs_abi::submission::{Head, SHARED_RECEIVE};
use kernel_verbs_abi::verbs::{Errno, SrqAttr};

use super::segment::SegmentList;
use super::sg_list::SgList;
use super::shared_queue::SharedQueue;
use crate::context::Context;
use crate::error::{Error, PostError, Result};
use crate::object::Object;
use crate::pd::ProtectionDomain;
use crate::ring_choice::RingHint;
use crate::submit::{self, Rings};

/// A shared receive queue. Clones share it, and any number of threads may post to it.
#[derive(Clone)]
#[doc(alias("ibv_srq", "ibv_destroy_srq"))]
pub struct SharedReceiveQueue(Arc<State>);

#[repr(align(64))]
struct State {
    object: Object,
    queue: Arc<SharedQueue>,
    ring: RingHint<Rings>,
    is_released: bool,
}

impl SharedReceiveQueue {
    /// Creates a queue for `max_wr` receives of up to `max_sge` pieces.
    #[doc(alias = "ibv_create_srq")]
    pub fn create(pd: &ProtectionDomain, max_wr: u32, max_sge: u32) -> Result<Self> {
        let context = pd.context();
        let handle = context.call(&CreateSrq { pd: pd.0.handle(), max_wr, max_sge })?;
        let first_id = context.srq_ids().lock().take();
        let queue = Arc::new(SharedQueue::new(first_id, max_wr, max_sge));
        context.in_use().add_queue(context.handle(), handle, queue.clone());
        Ok(Self(Arc::new(State {
            object: Object::in_pd(&pd.0, ObjectKind::SRQ, handle),
            queue,
            ring: RingHint::new(context.rings().clone()),
            is_released: false,
        })))
    }

    /// Asks for one event when fewer than `limit` receives remain.
    #[doc(alias = "ibv_modify_srq")]
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        self.context().call(&SetSrqLimit { srq: self.0.object.handle(), limit })
    }

    /// Its sizes and limit.
    #[doc(alias = "ibv_query_srq")]
    pub fn query(&self) -> Result<SrqAttr> {
        self.context().call(&QuerySrq { srq: self.0.object.handle() })
    }

    /// Names it in asynchronous events.
    pub fn handle(&self) -> u32 {
        self.0.object.handle().bits
    }

    pub(super) fn context(&self) -> &Context {
        &self.0.object.context
    }

    pub(super) fn queue(&self) -> &Arc<SharedQueue> {
        &self.0.queue
    }

    /// Posts and publishes a receive, or gives `memory` back.
    #[inline(always)]
    pub(crate) fn post_one<M: SgList>(&self, id: u64, memory: M) -> Result<(), (PostError, M)> {
        let State { object, queue, ring: hint, .. } = &*self.0;
        let (count, owner) = (memory.count(), object.handle());
        if count > queue.max_sge {
            return Err((PostError::TooManyEntries { count, max: queue.max_sge }, memory));
        }
        let head = Head { opcode: SHARED_RECEIVE, count, queue: owner, ..Head::default() };
        let ring = loop {
            let ring = hint.lock();
            if ring.producer.begin(head.slots(), id) {
                break ring;
            } else if !submit::wait_for_room(ring, head.slots()) {
                return Err((PostError::RingFull, memory));
            }
        };
        let Some(mut receive) = queue.begin_post() else {
            return Err((PostError::QueueFull(queue.depth), memory));
        };
        ring.producer.write(
            &Head { id: receive.id, ..head },
            #[inline(always)]
            |payload| {
                memory.describe(payload);
                memory.for_each_region(&mut |region| receive.record_use(owner, region));
                receive.finish(id, memory.into_segments());
            },
            true,
        );
        submit::announce(ring);
        Ok(())
    }

    /// Destroys it, and returns the segments of what was outstanding.
    pub(crate) fn release(self) -> Result<SegmentList> {
        let hint = "a queue pair or a clone still uses the shared receive queue";
        Arc::into_inner(self.0).ok_or_else(|| Error::verb("destroy", Errno::EBUSY, hint))?.release()
    }
}

impl State {
    fn release(&mut self) -> Result<SegmentList> {
        let mut segments = SegmentList::new();
        if !mem::replace(&mut self.is_released, true) {
            let (context, handle) = (&self.object.context, self.object.handle());
            // If the host does not let go, the receives' memory stays out of use for good.
            self.object.destroy().inspect_err(|_| mem::forget(self.queue.clone()))?;
            self.queue.retire_all(&mut segments);
            context.srq_ids().lock().give_back(self.queue.next_id());
            context.in_use().remove_queues(context.handle(), handle);
        }
        Ok(segments)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
