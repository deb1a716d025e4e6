//! Hypercalls on queues, and on the addresses that they send to.

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{
    AttachMulticast, CreateAh, CreateCq, CreateQp, CreateSrq, CreatedQp, DetachMulticast,
    Membership, ModifyQp, ResizeCq, RingLocation, WatchCq,
};
use kernel_verbs_abi::completion::{MAX_SLOTS, SLOTS_PER_LINE};
use kernel_verbs_abi::mailbox::ready_bit;
use kernel_verbs_abi::submission::{MAX_INLINE, MAX_SGE};
use univerbs_device::{
    Access, Errno, Error, QpAttrMask, QpCapacity, QpInit, QpState, QpType, Result,
};

use super::hypercall::{Hypercall, at_most};
use crate::context::{Body, Qp};
use crate::mapped::CompletionRing;
use crate::quota::Usage;
use crate::relay::Relay;

/// The most groups of one QP. Its list of them is searched from the start.
const MAX_GROUPS: usize = 1024;

impl Hypercall<'_> {
    fn completion_ring(
        &self,
        depth: u32,
        place: RingLocation,
        usage: &mut Usage,
    ) -> Result<CompletionRing> {
        at_most("the depth", depth, "max_cqe", self.host.limits.max_cqe)?;
        if depth == 0 {
            return Err(Error::invalid("the depth is 0, and a completion queue holds at least 1"));
        }
        usage.mappings += self.host.device.mappings_per_queue();
        self.map_ring(place, SLOTS_PER_LINE..=MAX_SLOTS, SLOTS_PER_LINE, usage, CompletionRing::new)
    }

    pub(super) fn create_cq(&mut self, CreateCq { depth, ring }: CreateCq) -> Result<Handle> {
        let (context, cookie) = (self.context()?.id, self.next_cookie()?);
        let mut usage = Usage::of_cq(depth);
        let ring = self.completion_ring(depth, ring, &mut usage)?;
        let started = self.host.device.start_create_cq(context, depth, cookie)?;
        self.finish(started, move |this, id| {
            this.insert(Body::Cq(Relay::new(id, ring)), &[], usage)
        })
    }

    pub(super) fn watch_cq(&mut self, WatchCq { cq }: WatchCq) -> Result<()> {
        let bit = ready_bit(self.context, cq);
        self.context()?.cq(cq)?.ready_bit = Some(bit);
        Ok(())
    }

    pub(super) fn resize_cq(&mut self, command: ResizeCq) -> Result<()> {
        self.context()?.cq(command.cq)?;
        let old = self.context()?.objects.get(command.cq).map(|cq| cq.usage).unwrap_or_default();
        // The queue must not compete with itself for the quota.
        self.refund(old);
        let outcome = self.replace_cq(command);
        let usage = *outcome.as_ref().unwrap_or(&old);
        self.charge(usage);
        if let Some(cq) = self.context()?.objects.get_mut(command.cq) {
            cq.usage = usage;
        }
        outcome.map(drop)
    }

    fn replace_cq(&mut self, ResizeCq { cq, depth, ring: place }: ResizeCq) -> Result<Usage> {
        let mut usage = Usage::of_cq(depth);
        let mut ring = self.completion_ring(depth, place, &mut usage)?;
        let relay = self.context()?.cq(cq)?;
        let unread = relay
            .ring
            .unread()
            .map_err(|index| Error::invalid(format!("the ring has {index:?}")))?;
        let id = relay.id;
        if unread.len() > depth.min(place.slots) as usize {
            return Err(Error::invalid(format!(
                "the queue holds {} completions, more than {depth}",
                unread.len()
            )));
        }
        self.host.device.resize_cq(id, depth)?;
        unread.into_iter().for_each(|entry| ring.push(entry));
        self.context()?.cq(cq)?.replace_ring(ring);
        Ok(usage)
    }

    pub(super) fn create_qp(&mut self, command: CreateQp) -> Result<CreatedQp> {
        let CreateQp { pd, send_cq, recv_cq, srq, mut capacity, transport, .. } = command;
        if !matches!(transport, QpType::RC | QpType::UC | QpType::UD) {
            return Err(Error::new(
                Errno::EOPNOTSUPP,
                format!("transport {} is unsupported: use RC, UC or UD", transport.0),
            ));
        }
        let has_srq = srq != Handle::NONE;
        if has_srq {
            (capacity.max_recv_wr, capacity.max_recv_sge) = (0, 0);
        }
        let limits = &self.host.limits;
        at_most("max_send_wr", capacity.max_send_wr, "max_qp_wr", limits.max_qp_wr)?;
        at_most("max_recv_wr", capacity.max_recv_wr, "max_qp_wr", limits.max_qp_wr)?;
        at_most("max_send_sge", capacity.max_send_sge, "max_sge", limits.max_sge.min(MAX_SGE))?;
        at_most("max_recv_sge", capacity.max_recv_sge, "max_sge", limits.max_sge.min(MAX_SGE))?;
        at_most("max_inline_data", capacity.max_inline_data, "limit", MAX_INLINE)?;
        self.host.quotas.check_depth(capacity.max_send_wr.max(capacity.max_recv_wr))?;
        let mappings = 2 * self.host.device.mappings_per_queue();
        let usage = Usage { mappings, ..Usage::of_queues(&capacity) };
        self.afford(usage)?;

        let cookie = self.next_cookie()?;
        let context = self.context()?;
        let pd_id = context.pd(pd)?;
        let init = QpInit {
            transport,
            send_cq: context.cq(send_cq)?.id,
            recv_cq: context.cq(recv_cq)?.id,
            srq: has_srq.then(|| context.srq(srq)).transpose()?,
            capacity,
            cookie,
        };
        let started = self.host.device.start_create_qp(pd_id, &init)?;
        self.finish(started, move |this, (id, number)| {
            let (state, groups) = (QpState::RESET, Vec::new());
            let qp = Qp { id, number, transport, state, capacity, has_srq, groups };
            let handle = this.insert(Body::Qp(qp), &[pd, send_cq, recv_cq, srq], usage)?;
            Ok(CreatedQp { handle, number })
        })
    }

    pub(super) fn modify_qp(&mut self, ModifyQp { qp, mask, attr }: ModifyQp) -> Result<()> {
        let id = self.context()?.qp(qp)?.id;
        if !QpAttrMask::all().contains(mask)
            || mask.contains(QpAttrMask::ACCESS) && !Access::all().contains(attr.access)
        {
            let hint = format!("unsupported bits in mask {mask:?} or access {:?}", attr.access);
            return Err(Error::new(Errno::EOPNOTSUPP, hint));
        }
        let started = self.host.device.start_modify_qp(id, &attr, mask)?;
        self.finish(started, move |this, ()| {
            if mask.contains(QpAttrMask::STATE) {
                this.context()?.qp(qp)?.state = attr.state;
            }
            Ok(())
        })
    }

    pub(super) fn create_srq(
        &mut self,
        CreateSrq { pd, max_wr, max_sge }: CreateSrq,
    ) -> Result<Handle> {
        let (pd_id, cookie) = (self.context()?.pd(pd)?, self.next_cookie()?);
        let limits = &self.host.limits;
        if limits.max_srq == 0 {
            let hint = format!("shared receive queues are unsupported on {}", limits.name());
            return Err(Error::new(Errno::EOPNOTSUPP, hint));
        } else if max_wr == 0 {
            return Err(Error::invalid("max_wr is 0, and a shared receive queue holds at least 1"));
        }
        at_most("max_wr", max_wr, "max_srq_wr", limits.max_srq_wr)?;
        at_most("max_sge", max_sge, "max_srq_sge", limits.max_srq_sge.min(MAX_SGE))?;
        self.host.quotas.check_depth(max_wr)?;
        let capacity =
            QpCapacity { max_recv_wr: max_wr, max_recv_sge: max_sge, ..Default::default() };
        let mappings = self.host.device.mappings_per_queue();
        let usage = Usage { mappings, ..Usage::of_queues(&capacity) };
        self.afford(usage)?;
        let id = self.host.device.create_srq(pd_id, max_wr, max_sge, cookie)?;
        self.insert(Body::Srq { id, max_sge }, &[pd], usage)
    }

    pub(super) fn create_ah(&mut self, CreateAh { pd, address }: CreateAh) -> Result<Handle> {
        let pd_id = self.context()?.pd(pd)?;
        self.port(address.port.into())?;
        self.afford(Usage::OBJECT)?;
        let started = self.host.device.start_create_ah(pd_id, &address)?;
        self.finish(started, move |this, ah| this.insert(Body::Ah(ah), &[pd], Usage::OBJECT))
    }

    pub(super) fn attach_multicast(&mut self, command: AttachMulticast) -> Result<()> {
        let Membership { qp: handle, gid, lid, .. } = command.membership;
        let qp = self.context()?.qp(handle)?;
        if qp.transport != QpType::UD || !gid.is_multicast() {
            let hint =
                format!("a {} QP cannot join {gid}: it takes UD and a multicast GID", qp.transport);
            return Err(Error::invalid(hint));
        } else if qp.groups.iter().any(|group| group.0 == gid) {
            return Ok(());
        } else if qp.groups.len() == MAX_GROUPS {
            return Err(Error::new(
                Errno::ENOMEM,
                format!("a QP joins at most {MAX_GROUPS} groups"),
            ));
        }
        let id = qp.id;
        self.afford(Usage::MEMBERSHIP)?;
        self.host.device.attach_multicast(id, gid, lid)?;
        self.charge(Usage::MEMBERSHIP);
        self.context()?.qp(handle)?.groups.push((gid, lid));
        Ok(())
    }

    pub(super) fn detach_multicast(&mut self, command: DetachMulticast) -> Result<()> {
        let Membership { qp: handle, gid, lid, .. } = command.membership;
        let qp = self.context()?.qp(handle)?;
        let Some(index) = qp.groups.iter().position(|&group| group == (gid, lid)) else {
            return Err(Error::invalid(format!("the QP has not joined {gid} with LID {lid:#x}")));
        };
        let id = qp.id;
        self.host.device.detach_multicast(id, gid, lid)?;
        self.refund(Usage::MEMBERSHIP);
        self.context()?.qp(handle)?.groups.swap_remove(index);
        Ok(())
    }
}
