//! Receive queues: a queue pair's own, and shared ones.

use alloc::rc::Rc;
use core::cell::Cell;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{CreateSrq, ObjectKind, QuerySrq, SetSrqLimit};
use kernel_verbs_abi::submission::{Head, RECEIVE, SHARED_RECEIVE};
use kernel_verbs_abi::verbs::SrqAttr;

use super::segment::SegmentList;
use super::sg_list::SgList;
use super::work_queue::{QueueTable, Shape, WorkQueue};
use crate::object::Object;
use crate::{Context, PostError, ProtectionDomain, Result};

pub(crate) struct ReceiveQueue<const SHARED: bool> {
    pub queue: Rc<WorkQueue>,
    owner: Handle,
    max_sge: u32,
}

impl<const SHARED: bool> ReceiveQueue<SHARED> {
    pub fn new(context: &Context, owner: Handle, depth: u32, max_sge: u32) -> Self {
        let queue = context.0.queues.add(Shape { depth, pins: max_sge, shared: SHARED });
        Self { queue, owner, max_sge }
    }

    /// Writes a receive to the ring, or gives `memory` back.
    #[inline(always)]
    pub fn stage<M: SgList>(
        &self,
        context: &Context,
        id: u64,
        memory: M,
        at_once: bool,
    ) -> Result<(), (PostError, M)> {
        let (submitter, queue) = (&context.0.submitter, &*self.queue);
        let opcode = if SHARED { SHARED_RECEIVE } else { RECEIVE };
        let mut head = Head { opcode, count: memory.count(), queue: self.owner, ..Head::default() };
        let checked = if head.count > self.max_sge {
            Err(PostError::TooManyEntries { count: head.count, max: self.max_sge })
        } else {
            submitter.reserve(head.slots()).and_then(|()| queue.next(SHARED))
        };
        let sequence = match checked {
            Ok(sequence) => sequence,
            Err(error) => return Err((error, memory)),
        };
        head.id = queue.id(sequence);
        submitter.ring.write(
            &head,
            #[inline(always)]
            |payload| memory.describe(payload),
            at_once,
        );
        queue.push(
            SHARED,
            sequence,
            id,
            #[inline(always)]
            |holder| memory.hand_over(holder),
        );
        if at_once {
            submitter.announce();
        }
        Ok(())
    }
}

/// A shared receive queue (`ibv_srq`). Clones share it.
#[derive(Clone)]
pub struct SharedReceiveQueue(pub(crate) Rc<Shared>);

pub(crate) struct Shared {
    pub receives: ReceiveQueue<true>,
    pub object: Object,
    released: Cell<bool>,
}

impl SharedReceiveQueue {
    /// Creates a queue for `max_wr` receives of up to `max_sge` pieces.
    pub fn create(pd: &ProtectionDomain, max_wr: u32, max_sge: u32) -> Result<Self> {
        let handle = pd.context().call(&CreateSrq { pd: pd.0.handle(), max_wr, max_sge })?;
        let object = Object::in_pd(&pd.0, ObjectKind::SRQ, handle);
        let receives = ReceiveQueue::new(pd.context(), handle, max_wr, max_sge);
        Ok(Self(Rc::new(Shared { receives, object, released: Cell::new(false) })))
    }

    /// Asks for one event when fewer than `limit` receives remain (`ibv_modify_srq`).
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        self.context().call(&SetSrqLimit { srq: self.0.object.handle(), limit })
    }

    /// Its sizes and limit.
    pub fn query(&self) -> Result<SrqAttr> {
        self.context().call(&QuerySrq { srq: self.0.object.handle() })
    }

    /// Names it in asynchronous events.
    pub fn handle(&self) -> u32 {
        self.0.object.handle().bits
    }

    #[inline(always)]
    pub(crate) fn context(&self) -> &Context {
        &self.0.object.context
    }
}

impl Shared {
    pub fn release(&self) -> Result<SegmentList> {
        if self.released.replace(true) {
            return Ok(SegmentList::new());
        }
        self.object.destroy().inspect_err(|_| QueueTable::leak(&self.receives.queue))?;
        Ok(self.object.context.0.queues.remove(&self.receives.queue))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _ = self.release();
    }
}
