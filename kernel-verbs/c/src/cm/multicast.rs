//! Joining and leaving multicast groups. The queue pair is attached when the event is taken.

use core::ffi::{c_int, c_void};
use core::net::IpAddr;

use kernel_verbs::Errno;
use kernel_verbs::raw::cm::CmEventKind;

use super::id::{Group, Id};
use super::sockaddr::decode;
use super::sys::*;
use crate::failure::{INVALID, Result, UNSUPPORTED, or_minus_one, read};
use crate::verbs;

impl Id {
    fn join(&self, ip: IpAddr, is_send_only: bool, context: *mut c_void) -> Result<()> {
        self.complete(|| {
            // The lock keeps another thread from handling the event before the group is entered.
            self.edit(|_, state| {
                self.raw.join_multicast(ip, is_send_only)?;
                state.groups.insert(ip, Group { context, is_send_only, attached_at: None });
                Ok(())
            })
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_join_multicast(
    id: *mut rdma_cm_id,
    group: *const sockaddr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the C contract.
    or_minus_one(|| unsafe { Id::from_c(id)?.join(decode(group)?.ip(), false, context) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_join_multicast_ex(
    id: *mut rdma_cm_id,
    attr: *const rdma_cm_join_mc_attr_ex,
    context: *mut c_void,
) -> c_int {
    const REQUIRED: u32 = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
    // SAFETY: the C contract.
    or_minus_one(|| unsafe {
        let rdma_cm_join_mc_attr_ex { comp_mask, join_flags, addr } = read(attr)?;
        if comp_mask > REQUIRED {
            return Err(UNSUPPORTED);
        } else if comp_mask != REQUIRED || join_flags > RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER {
            return Err(INVALID);
        }
        let is_send_only = join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER;
        Id::from_c(id)?.join(decode(addr)?.ip(), is_send_only, context)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_leave_multicast(id: *mut rdma_cm_id, group: *const sockaddr) -> c_int {
    or_minus_one(|| {
        // SAFETY: the C contract.
        let (id, ip) = unsafe { (Id::from_c(id)?, decode(group)?.ip()) };
        let group = id.edit(|_, state| state.groups.remove(&ip)).ok_or(Errno::EADDRNOTAVAIL)?;
        if let Some(at) = group.attached_at {
            // SAFETY: the identifier's queue pair is alive, since `destroy_qp` forgets attachments.
            unsafe { verbs::ibv_detach_mcast(id.c().qp, &at.dgid.into(), at.dlid) };
        }
        id.raw.leave_multicast(ip)?;
        id.discard_event(|queued| {
            queued.event.as_ref().is_ok_and(|event| {
                matches!(event.kind, CmEventKind::MULTICAST_JOIN | CmEventKind::MULTICAST_ERROR)
                    && event.peer.is_some_and(|group| group.ip() == ip)
            })
        });
        Ok(())
    })
}
