//! Shared receive queues.

use alloc::sync::Arc;
use core::cell::UnsafeCell;
use core::ffi::c_int;

use kernel_verbs::{SrqAttr, raw};

use super::async_events::Queue;
use super::context::Kind;
use super::object::{Dependency, Dependents, Object};
use super::pd::Pd;
use crate::failure::{UNSUPPORTED, or_errno, or_null, read, write};
use crate::sys::*;
use crate::unacknowledged::Unacknowledged;

#[repr(C)]
pub(super) struct Srq {
    c: UnsafeCell<ibv_srq>,
    pub raw: raw::SharedReceiveQueue,
    pub unacknowledged: Arc<Unacknowledged>,
    pub dependents: Dependents,
    _pd: Dependency,
}

// SAFETY: it is `repr(C)` and begins with an `ibv_srq`, which begins with the context.
unsafe impl Object for Srq {
    type C = ibv_srq;
    const KIND: Kind = Kind::Srq;
}

impl Srq {
    fn forget_events(&self) {
        self.context().events.forget(Queue::Srq(self.raw.handle()));
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        self.forget_events();
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_srq(
    pd: *mut ibv_pd,
    init: *mut ibv_srq_init_attr,
) -> *mut ibv_srq {
    or_null(|| {
        // SAFETY: the C contract.
        let (domain, init) = unsafe { (Pd::from_c(pd)?, read(init)?) };
        let raw =
            raw::SharedReceiveQueue::create(&domain.raw, init.attr.max_wr, init.attr.max_sge)?;
        let (context, srq_context, handle) = (domain.context(), init.srq_context, raw.handle());
        let unacknowledged = Arc::<Unacknowledged>::default();
        let c = ibv_srq { context: context.as_c(), srq_context, pd, handle, ..ibv_srq::default() };
        let srq = Srq {
            c: c.into(),
            raw,
            unacknowledged: unacknowledged.clone(),
            dependents: Dependents::default(),
            _pd: domain.dependents.add(),
        };
        let srq = srq.into_c(context);
        context.events.watch(Queue::Srq(handle), srq, unacknowledged);
        Ok(srq)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_modify_srq(
    srq: *mut ibv_srq,
    attr: *mut ibv_srq_attr,
    mask: c_int,
) -> c_int {
    or_errno(|| {
        // SAFETY: the C contract.
        let (srq, attr) = unsafe { (Srq::from_c(srq)?, read(attr)?) };
        match mask {
            0 => Ok(()),
            IBV_SRQ_LIMIT => Ok(srq.raw.set_limit(attr.srq_limit)?),
            _ => Err(UNSUPPORTED),
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> c_int {
    // SAFETY: the C contract.
    or_errno(|| unsafe {
        let SrqAttr { max_wr, max_sge, limit } = Srq::from_c(srq)?.raw.query()?;
        write(attr, ibv_srq_attr { max_wr, max_sge, srq_limit: limit })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    let prepare = |srq: &Srq| {
        srq.dependents.check_none()?;
        srq.forget_events();
        srq.unacknowledged.wait();
        Ok(())
    };
    // SAFETY: the C contract.
    unsafe { Srq::destroy(srq, prepare) }
}
