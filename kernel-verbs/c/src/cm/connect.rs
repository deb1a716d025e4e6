//! The steps of a handshake, and the end of a connection.

use core::ffi::{c_int, c_void};
use core::slice;

use kernel_verbs::QpState;
use kernel_verbs::raw::cm::ConnParam;

use super::id::Id;
use super::sys::*;
use crate::failure::{INVALID, Result, UNSUPPORTED, or_minus_one, read, write};

/// The retry counts without a `rdma_conn_param`. As an RNR count it means for ever.
const DEFAULT_RETRIES: u8 = 7;

/// What one side tells the other in `rdma_connect` or `rdma_accept`.
struct Offer<'a> {
    qp_number: u32,
    param: ConnParam,
    private_data: &'a [u8],
}

/// # Safety
/// `data` is null, or has `length` bytes that outlive `'a`.
unsafe fn private_data<'a>(data: *const c_void, length: u8) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if data.is_null() { &[] } else { unsafe { slice::from_raw_parts(data.cast(), length.into()) } }
}

impl Id {
    /// Reads what the program asks for. A READ depth that it leaves open becomes that of `defaults`,
    /// as far as the device allows.
    ///
    /// # Safety
    /// `asked` is null, or it and its private data outlive `'a`.
    unsafe fn offer<'a>(
        &self,
        asked: *const rdma_conn_param,
        defaults: ConnParam,
    ) -> Result<Offer<'a>> {
        // SAFETY: the caller's promise, and by the C contract the queue pair is null or alive.
        let (asked, qp) = unsafe { (asked.as_ref(), self.c().qp.as_ref()) };
        if asked.is_none() && qp.is_none() && !self.is_datagram() {
            return Err(INVALID);
        }
        let asked = asked.copied().unwrap_or(rdma_conn_param {
            responder_resources: RDMA_MAX_RESP_RES,
            initiator_depth: RDMA_MAX_INIT_DEPTH,
            retry_count: DEFAULT_RETRIES,
            rnr_retry_count: DEFAULT_RETRIES,
            ..Default::default()
        });
        let depth = |asked: u8, default: u8, limit: u32| match asked {
            _ if self.is_datagram() => Ok(0),
            RDMA_MAX_RESP_RES => Ok(limit.min(default.into()) as u8),
            _ if u32::from(asked) <= limit => Ok(asked),
            _ => Err(INVALID),
        };
        let device = self.device.context.device();
        let param = ConnParam {
            responder_resources: depth(
                asked.responder_resources,
                defaults.responder_resources,
                device.max_qp_rd_atom,
            )?,
            initiator_depth: depth(
                asked.initiator_depth,
                defaults.initiator_depth,
                device.max_qp_init_rd_atom,
            )?,
            retry_count: asked.retry_count,
            rnr_retry: asked.rnr_retry_count,
        };
        // SAFETY: the caller's promise.
        let private_data = unsafe { private_data(asked.private_data, asked.private_data_len) };
        Ok(Offer { qp_number: qp.map_or(asked.qp_num, |qp| qp.qp_num), param, private_data })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_connect(id: *mut rdma_cm_id, asked: *const rdma_conn_param) -> c_int {
    or_minus_one(|| {
        let (responder_resources, initiator_depth) = (u8::MAX, u8::MAX);
        let most = ConnParam { responder_resources, initiator_depth, ..ConnParam::default() };
        // SAFETY: the C contract.
        let id = unsafe { Id::from_c(id) }?;
        // SAFETY: the C contract.
        let Offer { qp_number, param, private_data } = unsafe { id.offer(asked, most) }?;
        id.complete(|| {
            if id.is_datagram() {
                Ok(id.raw.connect(None, param, private_data)?)
            } else {
                Ok(id.raw.connect_qp_number(qp_number, param, private_data)?)
            }
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_accept(id: *mut rdma_cm_id, asked: *const rdma_conn_param) -> c_int {
    or_minus_one(|| {
        // SAFETY: the C contract.
        let id = unsafe { Id::from_c(id) }?;
        let requested = id.edit(|_, state| state.requested);
        // SAFETY: the C contract.
        let Offer { qp_number, param, private_data } = unsafe { id.offer(asked, requested) }?;
        let accept = || Ok(id.raw.accept_qp_number(qp_number, param, private_data)?);
        if id.is_datagram() {
            return accept();
        }
        // INIT again, since only now are the client's rights known.
        id.advance_qp(&[QpState::INIT])?;
        id.modify_qp(QpState::RTR, |attr| attr.max_dest_rd_atomic = param.responder_resources)?;
        id.modify_qp(QpState::RTS, |attr| attr.max_rd_atomic = param.initiator_depth)?;
        id.complete(|| accept().inspect_err(|_| id.flush_qp()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(id: *mut rdma_cm_id, data: *const c_void, length: u8) -> c_int {
    // SAFETY: the C contract.
    or_minus_one(|| unsafe { Ok(Id::from_c(id)?.raw.reject(private_data(data, length))?) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_establish(id: *mut rdma_cm_id) -> c_int {
    or_minus_one(|| {
        // SAFETY: the C contract.
        let id = unsafe { Id::from_c(id) }?;
        if id.c().qp.is_null() { Ok(id.raw.establish()?) } else { Err(INVALID) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    or_minus_one(|| {
        // SAFETY: the C contract.
        let id = unsafe { Id::from_c(id) }?;
        id.advance_qp(&[QpState::ERROR])?;
        id.complete(|| Ok(id.raw.disconnect()?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_notify(_id: *mut rdma_cm_id, _event: c_int) -> c_int {
    or_minus_one(|| Err(UNSUPPORTED))
}

// Enhanced connection establishment (ECE) negotiates a vendor's options. The proxy carries none, so
// the calls behave as they do when the peer has no ECE: nothing is agreed.

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_local_ece(id: *mut rdma_cm_id, ece: *const ibv_ece) -> c_int {
    or_minus_one(|| {
        // SAFETY: the C contract.
        let (id, ece) = unsafe { (Id::from_c(id)?, read(ece)?) };
        let is_valid = id.c().qp.is_null() && ece.vendor_id != 0 && ece.comp_mask == 0;
        if is_valid { Ok(()) } else { Err(INVALID) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_remote_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int {
    // SAFETY: the C contract.
    or_minus_one(|| unsafe {
        if Id::from_c(id)?.c().qp.is_null() { write(ece, ibv_ece::default()) } else { Err(INVALID) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_reject_ece(_id: *mut rdma_cm_id, _data: *const c_void, _length: u8) -> c_int {
    or_minus_one(|| Err(UNSUPPORTED))
}
