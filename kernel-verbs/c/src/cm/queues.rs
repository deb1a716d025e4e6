//! The queue pair of an identifier, with its completion queues and its shared receive queue.

use core::ffi::c_int;
use core::mem::replace;
use core::ptr::null_mut;

use kernel_verbs::{QpAttr, QpAttrMask, QpState};

use super::id::Id;
use super::sys::*;
use crate::failure::{INVALID, Result, UNSUPPORTED, or_minus_one, read, write};
use crate::sys::*;
use crate::verbs::{self, Object};

/// A completion queue with a channel of its own.
type CqAndChannel = (*mut ibv_cq, *mut ibv_comp_channel);

impl Id {
    /// Moves its queue pair, if it has one, to `state`. `adjust` may change the attributes first.
    pub fn modify_qp(&self, state: QpState, adjust: impl FnOnce(&mut QpAttr)) -> Result<()> {
        let qp = self.c().qp;
        if qp.is_null() {
            return Ok(());
        }
        let plain = QpAttr { state, ..QpAttr::default() };
        let (mut attr, mask) = match state {
            QpState::ERROR => (plain, QpAttrMask::STATE),
            QpState::RTR if self.is_datagram() => (plain, QpAttrMask::STATE),
            QpState::RTS if self.is_datagram() => (plain, QpAttrMask::STATE | QpAttrMask::SQ_PSN),
            _ => self.raw.init_qp_attr(state)?,
        };
        adjust(&mut attr);
        // SAFETY: by the C contract, an identifier's queue pair lives while the identifier names it.
        unsafe { verbs::Qp::from_c(qp) }?.modify(&attr, mask)
    }

    /// Moves its queue pair, if it has one, through `states`.
    pub fn advance_qp(&self, states: &[QpState]) -> Result<()> {
        states.iter().try_for_each(|&state| self.modify_qp(state, |_| {}))
    }

    /// Flushes its queue pair, after a failure that is reported in another way.
    pub fn flush_qp(&self) {
        _ = self.advance_qp(&[QpState::ERROR]);
    }

    /// Creates its queue pair. Returns `None` if libibverbs failed, and has set `errno`.
    ///
    /// # Safety
    /// The pointers in `attr` are null, or lead to live objects.
    unsafe fn create_qp(&self, attr: &mut ibv_qp_init_attr_ex) -> Result<Option<()>> {
        let c = self.c();
        if attr.comp_mask & IBV_QP_INIT_ATTR_PD == 0 || attr.pd.is_null() {
            (attr.comp_mask, attr.pd) = (attr.comp_mask | IBV_QP_INIT_ATTR_PD, c.pd);
        }
        // SAFETY: the caller's promise, or the identifier's own domain.
        if !c.qp.is_null() || unsafe { read(attr.pd) }?.context != c.verbs {
            return Err(INVALID);
        }
        if attr.srq.is_null() {
            attr.srq = c.srq;
        }
        let mut created = None;
        if self.supply_cqs(attr).is_some() {
            // SAFETY: the context is the device's, and the rest is the caller's or was just created.
            created = unsafe { verbs::create_qp_ex(c.verbs, attr).as_mut() };
        }
        let Some(qp) = created else {
            self.destroy_qp();
            return Ok(None);
        };
        self.edit(|c, _| c.qp = qp);
        let states = [QpState::INIT, QpState::RTR, QpState::RTS];
        let states = if self.is_datagram() { &states[..] } else { &states[..1] };
        self.advance_qp(states).inspect_err(|_| self.destroy_qp())?;
        self.edit(|c, _| c.pd = attr.pd);
        Ok(Some(()))
    }

    /// Creates the completion queues that `attr` lacks.
    fn supply_cqs(&self, attr: &mut ibv_qp_init_attr_ex) -> Option<()> {
        if attr.send_cq.is_null() {
            let created = self.create_cq(attr.cap.max_send_wr)?;
            self.edit(|c, _| (c.send_cq, c.send_cq_channel) = created);
            attr.send_cq = created.0;
        }
        if attr.recv_cq.is_null() {
            let created = self.create_cq(attr.cap.max_recv_wr)?;
            self.edit(|c, _| (c.recv_cq, c.recv_cq_channel) = created);
            attr.recv_cq = created.0;
        }
        Some(())
    }

    fn create_cq(&self, depth: u32) -> Option<CqAndChannel> {
        let (context, depth) = (self.device.verbs, depth.clamp(1, c_int::MAX as u32) as c_int);
        // SAFETY: the context is never closed, and the channel is used only if it was created.
        unsafe {
            let channel = verbs::ibv_create_comp_channel(context);
            if channel.is_null() {
                return None;
            }
            let cq = verbs::ibv_create_cq(context, depth, self.as_c().cast(), channel, 0);
            if cq.is_null() {
                verbs::ibv_destroy_comp_channel(channel);
                return None;
            }
            Some((cq, channel))
        }
    }

    /// Destroys its queue pair and its completion queues, as far as it has them.
    pub fn destroy_qp(&self) {
        let c = self.edit(|c, state| {
            state.groups.values_mut().for_each(|group| group.attached_at = None);
            let old = *c;
            (c.qp, c.send_cq, c.recv_cq) = Default::default();
            (c.send_cq_channel, c.recv_cq_channel) = Default::default();
            old
        });
        // SAFETY: these are the identifier's own objects, and it no longer names them.
        unsafe {
            if !c.qp.is_null() {
                verbs::ibv_destroy_qp(c.qp);
            }
            for (cq, channel) in [(c.send_cq, c.send_cq_channel), (c.recv_cq, c.recv_cq_channel)] {
                // A program may have stored a queue of its own here, which has no channel of ours.
                if !channel.is_null() {
                    verbs::ibv_destroy_cq(cq);
                    verbs::ibv_destroy_comp_channel(channel);
                }
            }
        }
    }

    pub fn destroy_srq(&self) {
        let srq = self.edit(|c, _| replace(&mut c.srq, null_mut()));
        if !srq.is_null() {
            // SAFETY: it is the identifier's own, which no longer names it.
            unsafe { verbs::ibv_destroy_srq(srq) };
        }
    }
}

/// The body of a function in which libibverbs may fail, and then has set `errno` itself.
fn or_minus_one_from_verbs(body: impl FnOnce() -> Result<Option<()>>) -> c_int {
    let mut outcome = None;
    or_minus_one(|| body().map(|returned| outcome = returned));
    if outcome.is_some() { 0 } else { -1 }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp_ex(
    id: *mut rdma_cm_id,
    attr: *mut ibv_qp_init_attr_ex,
) -> c_int {
    // SAFETY: the C contract.
    or_minus_one_from_verbs(|| unsafe { Id::from_c(id)?.create_qp(attr.as_mut().ok_or(INVALID)?) })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the C contract. The extended attributes start with the fields of the plain ones.
    or_minus_one_from_verbs(|| unsafe {
        let mut extended = ibv_qp_init_attr_ex::default();
        write((&raw mut extended).cast(), read(attr)?)?;
        (extended.comp_mask, extended.pd) = (IBV_QP_INIT_ATTR_PD, pd);
        let outcome = Id::from_c(id)?.create_qp(&mut extended)?;
        // After a failure the completion queues that they name are gone.
        outcome.map(|()| write(attr, read((&raw const extended).cast())?)).transpose()
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_qp(id: *mut rdma_cm_id) {
    // SAFETY: the C contract.
    _ = unsafe { Id::from_c(id) }.map(Id::destroy_qp);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    attr: *mut ibv_srq_init_attr,
) -> c_int {
    or_minus_one_from_verbs(|| {
        // SAFETY: the C contract.
        let id = unsafe { Id::from_c(id) }?;
        let c = id.c();
        if c.verbs.is_null() || !c.srq.is_null() {
            return Err(INVALID);
        }
        // SAFETY: the C contract, or the identifier's own domain.
        let srq = unsafe { verbs::ibv_create_srq(if pd.is_null() { c.pd } else { pd }, attr) };
        id.edit(|c, _| c.srq = srq);
        Ok((!srq.is_null()).then_some(()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq_ex(
    id: *mut rdma_cm_id,
    attr: *mut ibv_srq_init_attr_ex,
) -> c_int {
    // SAFETY: the C contract. The extended attributes start with the fields of the plain ones.
    or_minus_one_from_verbs(|| unsafe {
        let ibv_srq_init_attr_ex { comp_mask, srq_type, pd, .. } = read(attr)?;
        if comp_mask & IBV_SRQ_INIT_ATTR_TYPE == 0 {
            return Err(INVALID);
        } else if srq_type != IBV_SRQT_BASIC {
            return Err(UNSUPPORTED);
        }
        let pd = if comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 { null_mut() } else { pd };
        Ok((rdma_create_srq(id, pd, attr.cast()) == 0).then_some(()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_srq(id: *mut rdma_cm_id) {
    // SAFETY: the C contract.
    _ = unsafe { Id::from_c(id) }.map(Id::destroy_srq);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_init_qp_attr(
    id: *mut rdma_cm_id,
    attr: *mut ibv_qp_attr,
    mask: *mut c_int,
) -> c_int {
    // SAFETY: the C contract, by which only the state in `attr` need be initialised.
    or_minus_one(|| unsafe {
        let state = read(attr.cast::<u32>())?.try_into().map_err(|_| INVALID)?;
        let (wanted, wanted_mask) = Id::from_c(id)?.raw.init_qp_attr(QpState(state))?;
        write(attr, wanted.into())?;
        write(mask, wanted_mask.bits().cast_signed())
    })
}
