//! Endpoints: synchronous identifiers that get their addresses and queue pair in one call.
//!
//! These are made of librdmacm's other calls, each of which has set `errno` when it fails.

use core::ffi::c_int;
use core::mem::replace;
use core::ptr::null_mut;

use kernel_verbs::Errno;
use kernel_verbs::raw::cm::CmEventKind;

use super::id::Id;
use super::queues::rdma_create_qp;
use super::resolve::*;
use super::sys::*;
use crate::failure::{INVALID, UNSUPPORTED, or_minus_one, read};
use crate::sys::{ibv_pd, ibv_qp_init_attr};

/// For resolving the address, and again for the route.
const TIMEOUT_MS: c_int = 2000;

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_ep(
    created: *mut *mut rdma_cm_id,
    info: *const rdma_addrinfo,
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the C contract, which makes `pd` and `attr` optional. `id` is used only once it exists.
    unsafe {
        let (Ok(info), Some(created)) = (read(info), created.as_mut()) else {
            return or_minus_one(|| Err(INVALID));
        };
        // Only ibacm supplies these, for `AF_IB`.
        if info.ai_route_len != 0 || info.ai_connect_len != 0 {
            return or_minus_one(|| Err(UNSUPPORTED));
        }
        let mut id = null_mut();
        if rdma_create_id(null_mut(), &mut id, null_mut(), info.ai_port_space) != 0 {
            return -1;
        }
        if let Some(attr) = attr.as_mut() {
            attr.qp_type = info.ai_qp_type;
        }
        let is_ready = if info.ai_flags & RAI_PASSIVE != 0 {
            let keep = |id: &Id| {
                id.edit(|c, state| {
                    c.pd = if pd.is_null() { c.pd } else { pd };
                    state.qp_init_attr = read(attr).ok();
                });
            };
            rdma_bind_addr(id, info.ai_src_addr) == 0 && Id::from_c(id).map(keep).is_ok()
        } else {
            rdma_resolve_addr(id, info.ai_src_addr, info.ai_dst_addr, TIMEOUT_MS) == 0
                && rdma_resolve_route(id, TIMEOUT_MS) == 0
                && (attr.is_null() || rdma_create_qp(id, pd, attr) == 0)
        };
        if !is_ready {
            rdma_destroy_ep(id);
            return -1;
        }
        *created = id;
        0
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_ep(id: *mut rdma_cm_id) {
    // SAFETY: the C contract, by which the program gives the identifier up.
    unsafe {
        if let Ok(own) = Id::from_c(id) {
            own.destroy_qp();
            own.destroy_srq();
            rdma_destroy_id(id);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_request(
    listener: *mut rdma_cm_id,
    id: *mut *mut rdma_cm_id,
) -> c_int {
    let mut has_qp_failed = false;
    // SAFETY: the C contract. The event's identifier is new, and no other thread knows it.
    let status = or_minus_one(|| unsafe {
        let (listener, id) = (Id::from_c(listener)?, id.as_mut().ok_or(INVALID)?);
        if !listener.is_synchronous() {
            return Err(INVALID);
        }
        let event = listener.replace_kept_event()?;
        match CmEventKind(event.event) {
            CmEventKind::CONNECT_REQUEST => {}
            CmEventKind::DEVICE_REMOVAL => return Err(Errno::ENODEV.into()),
            _ => return Err(INVALID),
        }
        let (kept, pd, attr) =
            listener.edit(|c, state| (replace(&mut c.event, null_mut()), c.pd, state.qp_init_attr));
        Id::from_c(event.id)?.edit(|c, _| c.event = kept);
        has_qp_failed = attr.is_some_and(|mut attr| rdma_create_qp(event.id, pd, &mut attr) != 0);
        if has_qp_failed {
            rdma_destroy_id(event.id);
        } else {
            *id = event.id;
        }
        Ok(())
    });
    if has_qp_failed { -1 } else { status }
}
