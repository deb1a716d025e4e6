//! Queue pairs, from their creation to their destruction.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::cell::UnsafeCell;
use core::ffi::c_int;

use kernel_verbs::internal::Mutex;
use kernel_verbs::{QpAttr, QpAttrMask, QpCapacity, QpState, QpType, raw};

use super::async_events::Queue;
use super::context::Kind;
use super::convert::narrow;
use super::cq::Cq;
use super::object::{Dependency, Object};
use super::pd::Pd;
use super::srq::Srq;
use super::wr_list::WrList;
use crate::failure::{INVALID, Result, UNSUPPORTED, or_errno, or_null, read, write};
use crate::sys::*;
use crate::unacknowledged::Unacknowledged;

#[repr(C)]
pub(crate) struct Qp {
    c: UnsafeCell<ibv_qp_ex>,
    pub raw: raw::QueuePair,
    sq_sig_all: bool,
    /// What `ibv_wr_*` has built. It is locked from `ibv_wr_start` to the end of the list.
    pub(super) list: Mutex<WrList>,
    pub(super) unacknowledged: Arc<Unacknowledged>,
    _parents: Vec<Dependency>,
}

// SAFETY: it is `repr(C)` and begins with an `ibv_qp_ex`. That begins with an `ibv_qp`, which
// begins with the context.
unsafe impl Object for Qp {
    type C = ibv_qp;
    const KIND: Kind = Kind::Qp;
}

impl Qp {
    /// Creates a queue pair with the functions and `send_ops_flags` of `extension`, and stores its
    /// real capacity in `init`.
    ///
    /// # Safety
    /// `pd` and the queues in `init` are null or live.
    pub(super) unsafe fn create(
        pd: *mut ibv_pd,
        init: &mut ibv_qp_init_attr,
        (extension, send_ops_flags): (ibv_qp_ex, u64),
    ) -> Result<*mut ibv_qp> {
        let transport = QpType(narrow(init.qp_type));
        if !matches!(transport, QpType::RC | QpType::UC | QpType::UD) {
            return Err(UNSUPPORTED);
        }
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, qp_type, .. } = *init;
        // SAFETY: the caller promises it.
        let (domain, sends, receives, shared) = unsafe {
            let shared = (!srq.is_null()).then(|| Srq::from_c(srq)).transpose()?;
            (Pd::from_c(pd)?, Cq::from_c(send_cq)?, Cq::from_c(recv_cq)?, shared)
        };
        let mut capacity = QpCapacity::from(init.cap);
        if shared.is_some() {
            (capacity.max_recv_wr, capacity.max_recv_sge) = (0, 0);
        }
        let mut raw_init = raw::QpInit::new(transport, &sends.raw, capacity);
        (raw_init.recv_cq, raw_init.srq) = (&receives.raw, shared.map(|srq| &srq.raw));
        raw_init.sq_sig_all = init.sq_sig_all != 0;
        let raw = raw::QueuePair::create(&domain.raw, &raw_init)?;
        init.cap = capacity.into();

        let (context, qp_num) = (domain.context(), raw.number());
        let qp_base = ibv_qp {
            context: context.as_c(),
            qp_context,
            pd,
            send_cq,
            recv_cq,
            srq,
            qp_num,
            qp_type,
            state: QpState::RESET.0.into(),
            ..ibv_qp::default()
        };
        let parents = [&domain.dependents, &sends.dependents, &receives.dependents];
        let parents = parents.into_iter().chain(shared.map(|srq| &srq.dependents));
        let unacknowledged = Arc::<Unacknowledged>::default();
        let qp = Self {
            c: ibv_qp_ex { qp_base, ..extension }.into(),
            raw,
            sq_sig_all: raw_init.sq_sig_all,
            list: Mutex::new(WrList::new(transport, capacity, send_ops_flags)),
            unacknowledged: unacknowledged.clone(),
            _parents: parents.map(|parent| parent.add()).collect(),
        };
        let qp = qp.into_c(context);
        context.events.watch(Queue::Qp(qp_num), qp, unacknowledged);
        Ok(qp)
    }

    pub fn modify(&self, attr: &QpAttr, mask: QpAttrMask) -> Result<()> {
        self.raw.modify(attr, mask)?;
        self.note_state(attr.state, mask);
        Ok(())
    }

    fn note_state(&self, state: QpState, mask: QpAttrMask) {
        if mask.contains(QpAttrMask::STATE) {
            // SAFETY: the struct is in a cell, and Rust holds no reference to it. As in libibverbs,
            // the member means little to a program that changes a state from two threads.
            unsafe { (*self.c.get()).qp_base.state = state.0.into() };
        }
    }

    fn forget_events(&self) {
        self.context().events.forget(Queue::Qp(self.raw.number()));
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        self.forget_events();
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_qp(
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: the C contract.
    or_null(|| unsafe { Qp::create(pd, init.as_mut().ok_or(INVALID)?, Default::default()) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_modify_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    let mask = QpAttrMask::from_bits_retain(mask.cast_unsigned());
    // SAFETY: the C contract.
    or_errno(|| unsafe { Qp::from_c(qp)?.modify(&read(attr)?.into(), mask) })
}

/// Gives every attribute, whatever the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_qp(
    c: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the C contract.
    or_errno(|| unsafe {
        let qp = Qp::from_c(c)?;
        let (found, cap) = (qp.raw.query()?, qp.raw.capacity().into());
        qp.note_state(found.state, QpAttrMask::from_bits_retain(mask.cast_unsigned()));
        write(attr, ibv_qp_attr { cap, cur_qp_state: found.state.0.into(), ..found.into() })?;
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = *c;
        let sq_sig_all = qp.sq_sig_all.into();
        write(
            init,
            ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all },
        )
    })
}

/// No device promises this much: at best the last byte of a message is written last.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_qp_data_in_order(_: *mut ibv_qp, _opcode: u32, _flags: u32) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_attach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int {
    // SAFETY: the C contract.
    or_errno(|| unsafe { Ok(Qp::from_c(qp)?.raw.attach_multicast(read(gid)?.into(), lid)?) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_detach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int {
    // SAFETY: the C contract.
    or_errno(|| unsafe { Ok(Qp::from_c(qp)?.raw.detach_multicast(read(gid)?.into(), lid)?) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    let prepare = |qp: &Qp| {
        qp.forget_events();
        qp.unacknowledged.wait();
        Ok(())
    };
    // SAFETY: the C contract.
    unsafe { Qp::destroy(qp, prepare) }
}
