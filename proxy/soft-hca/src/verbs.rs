//! The device as the proxy sees it.

use std::collections::VecDeque;
use std::time::Duration;

use univerbs_device::*;

use crate::SoftHca;
use crate::keys::Kind;
use crate::port::{self, PKEYS, check_range};
use crate::queues::{Cq, Qp, ReceiveQueue, Srq};

/// 0 and 1 are the management QPs.
const QP_NUMBERS: std::ops::Range<u32> = 2..MULTICAST_QPN;

fn live<T>(object: Option<T>) -> T {
    object.expect("the proxy names only live objects")
}

impl Device for SoftHca {
    fn describe(&self) -> DeviceAttr {
        port::describe()
    }

    fn locks_memory(&self) -> bool {
        false
    }

    fn object_count(&self) -> usize {
        let queues = self.qps.len() + self.srqs.len() + self.completions.cqs.len();
        self.contexts.len()
            + self.pds.len()
            + self.keys.len()
            + self.ahs.len()
            + self.groups.len()
            + self.connections.len()
            + queues
    }

    fn connections(&mut self) -> &mut dyn ConnectionManager {
        self
    }

    fn open(&mut self, guest: GuestId) -> Result<ContextId> {
        Ok(ContextId(self.contexts.insert(guest) as u32))
    }

    fn close(&mut self, context: ContextId) {
        self.contexts.remove(context.index());
        self.completions.progress.events.retain(|event| event.context != context);
    }

    fn query_port(&mut self, context: ContextId, _: u8) -> Result<PortAttr> {
        Ok(port::attr(*live(self.contexts.get(context.index()))))
    }

    fn query_gid(&mut self, context: ContextId, _: u8, index: u32) -> Result<GidEntry> {
        check_range("the GID index", index, 0)?;
        Ok(GidEntry {
            gid: port::gid(*live(self.contexts.get(context.index()))),
            kind: GidKind::INFINIBAND,
        })
    }

    fn query_pkey(&mut self, _: ContextId, _: u8, index: u32) -> Result<u16> {
        check_range("the P_Key index", index, PKEYS.len() as u32 - 1)
            .map(|()| PKEYS[index as usize])
    }

    fn alloc_pd(&mut self, context: ContextId) -> Result<PdId> {
        Ok(PdId(self.pds.insert(context) as u32))
    }

    fn dealloc_pd(&mut self, pd: PdId) -> Result<()> {
        self.pds.remove(pd.index());
        Ok(())
    }

    fn register(
        &mut self,
        pd: PdId,
        memory: Mapping,
        iova: u64,
        access: Access,
    ) -> Result<Registered> {
        let (index, key) = self.keys.add_region(pd, memory, iova, access)?;
        Ok(Registered { mr: MrId(index), lkey: key, rkey: key })
    }

    fn deregister(&mut self, mr: MrId) -> Result<()> {
        self.keys.remove(mr.0)
    }

    fn swap_keys(&mut self, first: MrId, second: MrId) -> Result<()> {
        self.keys.swap(first.0, second.0)
    }

    fn alloc_window(&mut self, pd: PdId) -> Result<(MwId, u32)> {
        self.keys.insert(pd, Kind::Type2Window).map(|(index, key)| (MwId(index), key))
    }

    fn alloc_type_1_window(&mut self, pd: PdId) -> Result<(MwId, u32)> {
        self.keys.insert(pd, Kind::Type1Window).map(|(index, key)| (MwId(index), key))
    }

    fn dealloc_window(&mut self, mw: MwId) -> Result<()> {
        self.keys.remove(mw.0)
    }

    fn create_cq(&mut self, context: ContextId, depth: u32, cookie: Cookie) -> Result<CqId> {
        Ok(CqId(self.completions.cqs.insert(Cq {
            context,
            cookie,
            depth,
            entries: VecDeque::new(),
            overrun: false,
        }) as u32))
    }

    fn resize_cq(&mut self, cq: CqId, depth: u32) -> Result<()> {
        let cq = live(self.completions.cqs.get_mut(cq.index()));
        if cq.entries.len() > depth as usize {
            return Err(Error::invalid(format!(
                "the queue holds {} completions, more than {depth}",
                cq.entries.len()
            )));
        }
        cq.depth = depth;
        cq.entries.shrink_to(depth as usize);
        Ok(())
    }

    fn destroy_cq(&mut self, cq: CqId) -> Result<()> {
        self.completions.cqs.remove(cq.index());
        Ok(())
    }

    fn create_qp(&mut self, pd: PdId, init: &QpInit) -> Result<(QpId, u32)> {
        if self.qps.len() >= QP_NUMBERS.len() / 2 {
            return Err(Error::new(Errno::ENOMEM, "soft0 has no QP numbers left"));
        }
        // Numbers come round as late as they can, so a stale peer does not reach a new QP.
        let candidates =
            (self.last_qp_number.max(QP_NUMBERS.start - 1) + 1..QP_NUMBERS.end).chain(QP_NUMBERS);
        let number =
            live(candidates.into_iter().find(|number| !self.qps_by_number.contains_key(number)));
        let context = *live(self.pds.get(pd.index()));
        let id = QpId(self.qps.insert(Qp {
            number,
            guest: *live(self.contexts.get(context.index())),
            context,
            pd,
            init: *init,
            attr: QpAttr::default(),
            peer_guest: None,
            peer_hint: QpId(0),
            route: None,
            sends: VecDeque::new(),
            head: Default::default(),
            scheduled: false,
            receives: ReceiveQueue::new(pd, init.capacity.max_recv_wr),
            claimed: None,
            peer_awaits_receive: false,
            established: false,
            errors: 0,
            setbacks: Setbacks::default(),
        }) as u32);
        self.last_qp_number = number;
        self.qps_by_number.insert(number, id);
        Ok((id, number))
    }

    fn modify_qp(&mut self, qp: QpId, attr: &QpAttr, mask: QpAttrMask) -> Result<()> {
        self.modify(qp, attr, mask)
    }

    fn query_qp(&mut self, qp: QpId) -> Result<QpAttr> {
        let attr = self.qp(qp).attr;
        Ok(QpAttr { current_state: attr.state, ..attr })
    }

    fn inspect_qp(&mut self, id: QpId) -> QpActivity {
        let qp = &self.qps[id.index()];
        let receives = qp.init.srq.map_or(&qp.receives, |srq| &self.srqs[srq.index()].receives);
        QpActivity {
            sends: qp.sends.len(),
            receives: receives.posted.len(),
            waits_for: self.explain_wait(id),
            errors: qp.errors,
            setbacks: Some(qp.setbacks),
        }
    }

    fn destroy_qp(&mut self, id: QpId) -> Result<()> {
        self.reset(id);
        let qp = self.qps.remove(id.index());
        self.qps_by_number.remove(&qp.number);
        if qp.scheduled {
            self.scheduler.forget(qp.guest, id);
        }
        if let Some(srq) = qp.init.srq.filter(|_| qp.peer_awaits_receive) {
            live(self.srqs.get_mut(srq.index())).awaiting_receives.leave(id);
        }
        Ok(())
    }

    fn attach_multicast(&mut self, qp: QpId, gid: Gid, lid: u16) -> Result<()> {
        let guest = self.qp(qp).guest;
        self.groups.attach((gid, lid), guest, qp)
    }

    fn detach_multicast(&mut self, qp: QpId, gid: Gid, lid: u16) -> Result<()> {
        let guest = self.qp(qp).guest;
        self.groups.detach((gid, lid), guest, qp);
        Ok(())
    }

    fn create_srq(&mut self, pd: PdId, max_wr: u32, max_sge: u32, cookie: Cookie) -> Result<SrqId> {
        let (context, receives) = (*live(self.pds.get(pd.index())), ReceiveQueue::new(pd, max_wr));
        Ok(SrqId(self.srqs.insert(Srq {
            context,
            cookie,
            receives,
            max_sge,
            limit: 0,
            awaiting_receives: Default::default(),
        }) as u32))
    }

    fn set_srq_limit(&mut self, srq: SrqId, limit: u32) -> Result<()> {
        let srq = live(self.srqs.get_mut(srq.index()));
        check_range("the limit", limit, srq.receives.depth).map(|()| srq.limit = limit)
    }

    fn query_srq(&mut self, srq: SrqId) -> Result<SrqAttr> {
        let srq = live(self.srqs.get(srq.index()));
        Ok(SrqAttr { max_wr: srq.receives.depth, max_sge: srq.max_sge, limit: srq.limit })
    }

    fn destroy_srq(&mut self, srq: SrqId) -> Result<()> {
        self.srqs.remove(srq.index());
        Ok(())
    }

    fn create_ah(&mut self, pd: PdId, address: &AddressAttr) -> Result<AhId> {
        port::check_address(address).map(|()| AhId(self.ahs.insert((pd, *address)) as u32))
    }

    fn destroy_ah(&mut self, ah: AhId) -> Result<()> {
        self.ahs.remove(ah.index());
        Ok(())
    }

    fn post_send(&mut self, qp: QpId, list: &SendList) -> Posted {
        self.post_list(qp, list)
    }

    fn post_receive(&mut self, id: QpId, list: &ReceiveList) -> Posted {
        let qp = self.qp(id);
        if qp.attr.state == QpState::ERROR {
            return self.flush_new_receives(id, list);
        }
        let posted = qp.receives.extend(list);
        if qp.peer_awaits_receive {
            self.wake_peer_of(id);
        }
        posted
    }

    fn post_shared_receive(&mut self, id: SrqId, list: &ReceiveList) -> Posted {
        let posted = live(self.srqs.get_mut(id.index())).receives.extend(list);
        for _ in list {
            let srq = live(self.srqs.get_mut(id.index()));
            let Some(responder) = srq.awaiting_receives.take_next() else { break };
            self.wake_peer_of(responder);
        }
        posted
    }

    fn poll_cq(&mut self, cq: CqId, into: &mut [CqEntry]) -> std::result::Result<usize, Overrun> {
        let cq = live(self.completions.cqs.get_mut(cq.index()));
        if cq.overrun {
            return Err(Overrun);
        }
        for (count, place) in into.iter_mut().enumerate() {
            let Some(wc) = cq.entries.pop_front() else { return Ok(count) };
            *place = wc;
        }
        Ok(into.len())
    }

    fn progress(&mut self) -> &mut Progress {
        if !self.scheduler.is_idle() || !self.completions.qps_to_fail.is_empty() {
            self.completions.progress.busy |= self.run_queued();
        }
        if !self.connections.held.is_empty() {
            self.expire_held_request();
        }
        &mut self.completions.progress
    }

    fn next_timer(&self) -> Option<Duration> {
        self.scheduler.next_timer().into_iter().chain(self.connections.held.next_timer()).min()
    }
}
