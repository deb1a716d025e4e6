//! The device as the proxy sees it. Each method leads to the module that does its work.

use std::os::fd::{AsFd, BorrowedFd};

use univerbs_device::*;

use crate::HostHca;

/// Verbs whose failure may mean that the device is gone.
macro_rules! verbs {
    ($this:ident; $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        fn $name(&mut self, $($argument: $type),*) -> Result<$result> {
            let $this = self;
            let outcome = $body;
            $this.explain(outcome)
        }
    )*};
}

/// Verbs that can take long, each in its two forms.
macro_rules! slow_verbs {
    ($this:ident; $(fn $start:ident, $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        fn $start(&mut self, $($argument: $type),*) -> Result<Started<$result>> {
            let $this = self;
            $body
        }

        fn $name(&mut self, $($argument: $type),*) -> Result<$result> {
            self.$start($($argument),*)?.finish_here(self)
        }
    )*};
}

impl Device for HostHca {
    fn describe(&self) -> DeviceAttr {
        self.attr
    }

    fn locks_memory(&self) -> bool {
        true
    }

    fn has_slow_verbs(&self) -> bool {
        true
    }

    /// As rxe's provider has. Those that take a queue from the heap need no more.
    fn mappings_per_queue(&self) -> u64 {
        1
    }

    fn object_count(&self) -> usize {
        let memory = self.pds.len() + self.regions.table.len() + self.mws.len();
        let queues = self.cqs.len() + self.qps.len() + self.srqs.len();
        self.contexts.len() + memory + queues + self.ahs.len() + self.connections.ids.len()
    }

    fn removed(&self) -> bool {
        self.removed.get()
    }

    fn connections(&mut self) -> &mut dyn ConnectionManager {
        self
    }

    fn close(&mut self, context: ContextId) {
        self.close_context(context);
    }

    verbs! {
        hca;
        fn open(_guest: GuestId) -> ContextId = hca.open_context();
        fn query_port(context: ContextId, port: u8) -> PortAttr = hca.read_port(context, port);
        fn query_gid(context: ContextId, port: u8, index: u32) -> GidEntry = hca.read_gid(context, port, index);
        fn query_pkey(context: ContextId, port: u8, index: u32) -> u16 = hca.read_pkey(context, port, index);
        fn alloc_pd(context: ContextId) -> PdId = hca.add_pd(context);
        fn dealloc_pd(pd: PdId) -> () = hca.remove_pd(pd);
        fn alloc_window(pd: PdId) -> (MwId, u32) = hca.add_window(pd);
        fn dealloc_window(mw: MwId) -> () = hca.release_window(mw).map(|()| _ = hca.mws.remove(mw.index()));
        fn resize_cq(cq: CqId, depth: u32) -> () = hca.change_cq(cq, depth);
        fn destroy_cq(cq: CqId) -> () = hca.remove_cq(cq);
        fn query_qp(qp: QpId) -> QpAttr = hca.read_qp(qp);
        fn destroy_qp(qp: QpId) -> () = hca.remove_qp(qp);
        fn attach_multicast(qp: QpId, gid: Gid, lid: u16) -> () = hca.set_membership(qp, gid, lid, true);
        fn detach_multicast(qp: QpId, gid: Gid, lid: u16) -> () = hca.set_membership(qp, gid, lid, false);
        fn create_srq(pd: PdId, max_wr: u32, max_sge: u32, cookie: Cookie) -> SrqId =
            hca.add_srq(pd, max_wr, max_sge, cookie);
        fn set_srq_limit(srq: SrqId, limit: u32) -> () = hca.change_srq(srq, limit);
        fn query_srq(srq: SrqId) -> SrqAttr = hca.read_srq(srq);
        fn destroy_srq(srq: SrqId) -> () = hca.remove_srq(srq);
        fn destroy_ah(ah: AhId) -> () = hca.remove_ah(ah);
    }

    slow_verbs! {
        hca;
        fn start_register, register(pd: PdId, memory: Mapping, iova: u64, access: Access) -> Registered =
            hca.add_region(pd, memory, iova, access);
        fn start_deregister, deregister(mr: MrId) -> () = Ok(hca.remove_region(mr));
        fn start_create_cq, create_cq(context: ContextId, depth: u32, cookie: Cookie) -> CqId =
            Ok(hca.add_cq(context, depth, cookie));
        fn start_create_qp, create_qp(pd: PdId, init: &QpInit) -> (QpId, u32) = Ok(hca.add_qp(pd, init));
        fn start_modify_qp, modify_qp(qp: QpId, attr: &QpAttr, mask: QpAttrMask) -> () =
            hca.change_qp(qp, attr, mask);
        fn start_create_ah, create_ah(pd: PdId, address: &AddressAttr) -> AhId = hca.add_ah(pd, address);
    }

    fn inspect_qp(&mut self, qp: QpId) -> QpActivity {
        self.activity(qp)
    }

    // The ledgers are written after the post, so that they delay no message.

    fn post_send(&mut self, qp: QpId, list: &SendList) -> Posted {
        let (posted, ledger) = (self.send(qp, list), &mut self.qps[qp.index()].sends);
        for (request, data) in accepted(list, posted) {
            ledger.add(RequestSummary::of_send(request, *data));
        }
        posted
    }

    fn post_receive(&mut self, qp: QpId, list: &ReceiveList) -> Posted {
        let (posted, ledger) = (self.receive(qp, list), &mut self.qps[qp.index()].receives);
        for &(id, sges) in accepted(list, posted) {
            ledger.add(RequestSummary::of_receive(id, sges));
        }
        posted
    }

    fn post_shared_receive(&mut self, srq: SrqId, list: &ReceiveList) -> Posted {
        let (posted, ledger) =
            (self.shared_receive(srq, list), &mut self.srqs[srq.index()].receives);
        for &(id, sges) in accepted(list, posted) {
            ledger.add(RequestSummary::of_receive(id, sges));
        }
        posted
    }

    fn poll_cq(&mut self, cq: CqId, into: &mut [CqEntry]) -> std::result::Result<usize, Overrun> {
        self.poll(cq, into)
    }

    fn progress(&mut self) -> &mut Progress {
        self.look_at_watched();
        &mut self.progress
    }

    fn prepare_to_sleep(&mut self) {
        self.arm_watched();
    }

    fn event_source(&self) -> Option<BorrowedFd<'_>> {
        Some(self.event_source.as_fd())
    }

    fn collect_events(&mut self) {
        self.collect();
    }
}

#[inline(always)]
fn accepted<T>(list: &[T], posted: Posted) -> &[T] {
    posted.err().and_then(|refusal| list.get(..refusal.index)).unwrap_or(list)
}
