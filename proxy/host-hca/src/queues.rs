//! The verbs on completion queues, queue pairs, shared receive queues and address handles.
//!
//! Those that return [`Started`] call the provider on the background thread. Meanwhile the proxy
//! only posts and polls for their guest, so no object that they name is destroyed.

use std::ptr;

use univerbs_device::*;

use crate::bounce::{self, Bounce};
use crate::errors::{created, done};
use crate::ffi::verbs::*;
use crate::ledger::Ledger;
use crate::limits::at_most;
use crate::objects::{Cq, Object, Qp, Srq};
use crate::outstanding::Queue;
use crate::{HostHca, convert};

/// What is tried when a provider refuses the inline room that was asked for.
const SMALLER_INLINE_ROOMS: [u32; 2] = [32, 0];

/// What a QP is made of. It is all that the background thread gets.
struct QpParts {
    api: &'static Verbs,
    pd: Object<ibv_pd>,
    cqs: [Object<ibv_cq>; 2],
    srq: Option<Object<ibv_srq>>,
    init: QpInit,
}

impl QpParts {
    /// Also returns the capacities that the provider has granted.
    fn create_with(&self, max_inline_data: u32) -> Result<(Object<ibv_qp>, QpCapacity)> {
        let QpInit { capacity, cookie, transport, .. } = self.init;
        // Inline data needs an entry too.
        let max_send_sge = capacity.max_send_sge.max(1);
        let mut attr = ibv_qp_init_attr {
            qp_context: cookie.0 as usize,
            send_cq: self.cqs[0].as_ptr(),
            recv_cq: self.cqs[1].as_ptr(),
            srq: self.srq.map_or(ptr::null_mut(), Object::as_ptr),
            cap: QpCapacity { max_send_sge, max_inline_data, ..capacity },
            qp_type: transport.0.into(),
            sq_sig_all: 0,
        };
        let what = format!("creating a {transport} QP with {capacity:?}");
        // SAFETY: the domain and the queues stay in their tables until this verb has ended.
        let qp = created(&what, unsafe { (self.api.ibv_create_qp)(self.pd.as_ptr(), &mut attr) })?;
        Ok((self.pd.sibling(qp), attr.cap))
    }

    fn create(&self) -> Result<(Object<ibv_qp>, QpCapacity, Option<Bounce>)> {
        let wanted = self.init.capacity.max_inline_data;
        let refusal = match self.create_with(wanted) {
            Ok((qp, granted)) => return Ok((qp, granted, None)),
            Err(refusal) => refusal,
        };
        // No verb tells how much inline room a provider has.
        let (room, (qp, granted)) = (SMALLER_INLINE_ROOMS.into_iter())
            .filter(|&room| room < wanted && wanted <= bounce::MAX_BYTES)
            .find_map(|room| Some((room, self.create_with(room).ok()?)))
            .ok_or(refusal)?;
        // SAFETY: the domain stays in its table until this verb has ended. Nothing else knows of the QP.
        unsafe {
            let bounce = Bounce::new(self.api, self.pd.as_ptr(), granted.max_send_wr, room);
            let bounce = bounce.inspect_err(|_| _ = (self.api.ibv_destroy_qp)(qp.as_ptr()))?;
            Ok((qp, granted, Some(bounce)))
        }
    }
}

impl HostHca {
    pub(crate) fn add_cq(&mut self, id: ContextId, depth: u32, cookie: Cookie) -> Started<CqId> {
        let (api, context) = (self.api, &self.contexts[id.index()]);
        let (verbs, channel) = (Object::new(context.verbs, id), Object::new(context.channel, id));
        Started::slow(
            move || {
                // SAFETY: the context stays in its table until this verb has ended.
                let cq = unsafe {
                    (api.ibv_create_cq)(verbs.as_ptr(), depth as i32, 0, channel.as_ptr(), 0)
                };
                created("ibv_create_cq", cq).map(|cq| verbs.sibling(cq))
            },
            move |hca: &mut Self, outcome| {
                let verbs = hca.explain(outcome)?;
                let index = hca.cqs.insert(Cq::new(verbs, cookie));
                // SAFETY: the queue was just made, and this field is the application's.
                unsafe { (*verbs.as_ptr()).cq_context = index };
                hca.watch(CqId(index as u32));
                Ok(CqId(index as u32))
            },
        )
    }

    pub(crate) fn change_cq(&mut self, id: CqId, depth: u32) -> Result<()> {
        let cq = self.cqs[id.index()].verbs.as_ptr();
        // SAFETY: the queue is in its table.
        done("ibv_resize_cq", unsafe { (self.api.ibv_resize_cq)(cq, depth as i32) })
    }

    pub(crate) fn remove_cq(&mut self, id: CqId) -> Result<()> {
        let (api, cq) = (self.api, &mut self.cqs[id.index()]);
        // SAFETY: the queue is in its table, and leaves it if this succeeds. The destruction waits
        // for ever unless exactly every event is acknowledged.
        done("ibv_destroy_cq", unsafe {
            (api.ibv_ack_cq_events)(cq.verbs.as_ptr(), std::mem::take(&mut cq.unacknowledged));
            (api.ibv_destroy_cq)(cq.verbs.as_ptr())
        })?;
        if self.cqs.remove(id.index()).watched {
            self.watched.retain(|&other| other != id);
        }
        Ok(())
    }

    pub(crate) fn add_qp(&mut self, pd: PdId, init: &QpInit) -> Started<(QpId, u32)> {
        let QpInit { send_cq, recv_cq, srq, .. } = *init;
        let parts = QpParts {
            api: self.api,
            pd: self.pds[pd.index()],
            cqs: [send_cq, recv_cq].map(|cq| self.cqs[cq.index()].verbs),
            srq: srq.map(|srq| self.srqs[srq.index()].verbs),
            init: *init,
        };
        Started::slow(
            move || parts.create(),
            move |hca: &mut Self, outcome| {
                let (verbs, granted, bounce) = hca.explain(outcome)?;
                // SAFETY: the QP was just made.
                let number = unsafe { (*verbs.as_ptr()).qp_num };
                let [sends, receives] = [granted.max_send_wr, granted.max_recv_wr].map(Ledger::new);
                let qp = Qp {
                    verbs,
                    number,
                    pd,
                    send_cq,
                    recv_cq,
                    srq,
                    sends,
                    receives,
                    errors: 0,
                    bounce,
                };
                let id = QpId(hca.qps.insert(qp) as u32);
                hca.qps_by_number.insert(number, id);
                if let Some(outstanding) = &mut hca.outstanding {
                    outstanding.add_queue(Queue::Send(id), granted.max_send_wr);
                    outstanding.add_queue(Queue::Receive(id), granted.max_recv_wr);
                }
                Ok((id, number))
            },
        )
    }

    pub(crate) fn change_qp(
        &mut self,
        id: QpId,
        attr: &QpAttr,
        mask: QpAttrMask,
    ) -> Result<Started<()>> {
        let attr = self.limits.check_qp(attr, mask)?;
        let (api, Qp { verbs, send_cq, recv_cq, .. }) = (self.api, &self.qps[id.index()]);
        let (qp, cqs) = (*verbs, [*send_cq, *recv_cq]);
        let resets = mask.contains(QpAttrMask::STATE) && attr.state == QpState::RESET;
        let started = Started::slow(
            move || {
                let what = format!("setting {mask:?} (state {:?})", attr.state);
                // SAFETY: the QP stays in its table until this verb has ended, and the attributes
                // are within their ranges.
                done(&what, unsafe {
                    (api.ibv_modify_qp)(qp.as_ptr(), &mut convert::qp_to_c(&attr), mask.bits())
                })
            },
            move |hca: &mut Self, outcome| {
                hca.explain(outcome)?;
                cqs.into_iter().for_each(|cq| hca.watch(cq));
                if resets {
                    hca.qps[id.index()].sends.clear();
                    hca.qps[id.index()].receives.clear();
                }
                if let Some(outstanding) = hca.outstanding.as_mut().filter(|_| resets) {
                    outstanding.clear(Queue::Send(id));
                    outstanding.clear(Queue::Receive(id));
                }
                Ok(())
            },
        );
        // A provider rewinds its queues at a reset, which must not meet a post.
        if resets { started.finish_here(self).map(Started::Done) } else { Ok(started) }
    }

    pub(crate) fn read_qp(&self, id: QpId) -> Result<QpAttr> {
        let (qp, mut attr) = (self.qps[id.index()].verbs.as_ptr(), ibv_qp_attr::default());
        let (mask, mut init) = (QpAttrMask::all().bits(), ibv_qp_init_attr::default());
        // SAFETY: the QP is in its table, and the call writes only `attr` and `init`.
        done("ibv_query_qp", unsafe { (self.api.ibv_query_qp)(qp, &mut attr, mask, &mut init) })?;
        Ok(convert::qp(&attr))
    }

    pub(crate) fn remove_qp(&mut self, id: QpId) -> Result<()> {
        let (api, &Qp { verbs, number, .. }) = (self.api, &self.qps[id.index()]);
        // SAFETY: the QP is in its table, and leaves it once a call has succeeded.
        let destroy = || done("ibv_destroy_qp", unsafe { (api.ibv_destroy_qp)(verbs.as_ptr()) });
        if let Err(error) = destroy() {
            if error.errno != Errno::EBUSY {
                return Err(error);
            }
            // Some devices keep a QP while a window is bound through it. Left alive, it would go on
            // serving its peer.
            self.modify_qp(id, &QpAttr::default(), QpAttrMask::STATE)?;
            let bound = self.mws.iter().filter(|(_, window)| {
                window.verbs.context == verbs.context && window.bound_through == Some(number)
            });
            for index in bound.map(|(index, _)| index).collect::<Vec<_>>() {
                self.release_window(MwId(index as u32))?;
            }
            destroy()?;
        }
        self.qps_by_number.remove(&self.qps[id.index()].number);
        if let Some(bounce) = self.qps.remove(id.index()).bounce {
            // SAFETY: only the QP knew of this region.
            unsafe { (api.ibv_dereg_mr)(bounce.mr) };
        }
        if let Some(outstanding) = &mut self.outstanding {
            outstanding.remove_queue(Queue::Send(id));
            outstanding.remove_queue(Queue::Receive(id));
        }
        Ok(())
    }

    pub(crate) fn set_membership(
        &mut self,
        id: QpId,
        gid: Gid,
        lid: u16,
        joins: bool,
    ) -> Result<()> {
        let (what, call) = match joins {
            true => ("ibv_attach_mcast", self.api.ibv_attach_mcast),
            false => ("ibv_detach_mcast", self.api.ibv_detach_mcast),
        };
        // SAFETY: the QP is in its table, and the call only reads the GID.
        done(what, unsafe {
            call(self.qps[id.index()].verbs.as_ptr(), &convert::gid_words(gid), lid)
        })
    }

    pub(crate) fn add_srq(
        &mut self,
        pd: PdId,
        max_wr: u32,
        max_sge: u32,
        cookie: Cookie,
    ) -> Result<SrqId> {
        let (domain, attr) = (self.pds[pd.index()], SrqAttr { max_wr, max_sge, limit: 0 });
        let mut init = ibv_srq_init_attr { srq_context: cookie.0 as usize, attr };
        // SAFETY: the domain is in its table, and the call writes only `init`.
        let srq = created("ibv_create_srq", unsafe {
            (self.api.ibv_create_srq)(domain.as_ptr(), &mut init)
        })?;
        let max_wr = init.attr.max_wr.max(max_wr);
        let srq = Srq { verbs: domain.sibling(srq), pd, max_wr, receives: Ledger::new(max_wr) };
        let id = SrqId(self.srqs.insert(srq) as u32);
        if let Some(outstanding) = &mut self.outstanding {
            outstanding.add_queue(Queue::Shared(id), max_wr);
        }
        Ok(id)
    }

    pub(crate) fn change_srq(&mut self, id: SrqId, limit: u32) -> Result<()> {
        let Srq { verbs, max_wr, .. } = self.srqs[id.index()];
        at_most("the limit", limit, max_wr)?;
        let (what, mut attr) =
            (format!("setting the limit {limit}"), SrqAttr { limit, ..Default::default() });
        // SAFETY: the queue is in its table, and the call writes only `attr`.
        done(&what, unsafe { (self.api.ibv_modify_srq)(verbs.as_ptr(), &mut attr, IBV_SRQ_LIMIT) })
    }

    pub(crate) fn read_srq(&self, id: SrqId) -> Result<SrqAttr> {
        let (srq, mut attr) = (self.srqs[id.index()].verbs.as_ptr(), SrqAttr::default());
        // SAFETY: the queue is in its table, and the call writes only `attr`.
        done("ibv_query_srq", unsafe { (self.api.ibv_query_srq)(srq, &mut attr) }).map(|()| attr)
    }

    pub(crate) fn remove_srq(&mut self, id: SrqId) -> Result<()> {
        // SAFETY: the queue is in its table, and leaves it if this succeeds.
        done("ibv_destroy_srq", unsafe {
            (self.api.ibv_destroy_srq)(self.srqs[id.index()].verbs.as_ptr())
        })?;
        self.srqs.remove(id.index());
        if let Some(outstanding) = &mut self.outstanding {
            outstanding.remove_queue(Queue::Shared(id));
        }
        Ok(())
    }

    pub(crate) fn add_ah(&mut self, pd: PdId, address: &AddressAttr) -> Result<Started<AhId>> {
        let (api, pd, address) =
            (self.api, self.pds[pd.index()], self.limits.check_address(address)?);
        Ok(Started::slow(
            move || {
                let what = format!("addressing LID {:#x}, GID {}", address.dlid, address.dgid);
                // SAFETY: the domain stays in its table until this verb has ended, and the
                // attributes are within their ranges.
                let ah = unsafe {
                    (api.ibv_create_ah)(pd.as_ptr(), &mut convert::address_to_c(&address))
                };
                created(&what, ah).map(|ah| pd.sibling(ah))
            },
            |hca: &mut Self, outcome| {
                hca.explain(outcome).map(|ah| AhId(hca.ahs.insert(ah) as u32))
            },
        ))
    }

    pub(crate) fn remove_ah(&mut self, id: AhId) -> Result<()> {
        // SAFETY: the handle is in its table, and leaves it if this succeeds.
        done("ibv_destroy_ah", unsafe {
            (self.api.ibv_destroy_ah)(self.ahs[id.index()].as_ptr())
        })?;
        self.ahs.remove(id.index());
        Ok(())
    }
}
