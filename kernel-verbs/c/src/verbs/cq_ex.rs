//! Extended completion queues: `ibv_start_poll` and `ibv_wc_read_*`.

use core::ffi::c_int;
use core::mem;

use kernel_verbs::Errno;

use super::cq::Cq;
use super::object::Object;
use crate::failure::{Failure, INVALID, UNSUPPORTED, or_null, read};
use crate::sys::*;

/// Makes the function that reads one member of the current completion.
macro_rules! reader {
    ($member:ident: $type:ty) => {{
        unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
            // SAFETY: by the C contract a poll has started, so this thread holds the lock.
            unsafe { (*Cq::from_c_unchecked(cq.cast()).current.data_ptr()).$member.into() }
        }
        Some(read)
    }};
}

pub(super) unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    or_null(|| {
        // SAFETY: the C contract. The members behind `comp_mask` are those of our own header.
        let attr = unsafe { read(attr) }?;
        let flags = if attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS == 0 { 0 } else { attr.flags };
        if attr.wc_flags & !IBV_WC_STANDARD_FLAGS != 0
            || attr.comp_mask & !IBV_CQ_INIT_ATTR_MASK_FLAGS != 0
            || flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0
        {
            return Err(UNSUPPORTED);
        }
        let (channel, cq_context, cqe) = (attr.channel, attr.cq_context, attr.cqe.cast_signed());
        let c = ibv_cq_ex {
            cq: ibv_cq { context, channel, cq_context, cqe, ..ibv_cq::default() },
            start_poll: Some(start_poll),
            next_poll: Some(next_poll),
            end_poll: Some(end_poll),
            read_opcode: reader!(opcode: u32),
            read_vendor_err: reader!(vendor_err: u32),
            read_byte_len: reader!(byte_len: u32),
            read_imm_data: reader!(imm_data: u32),
            read_qp_num: reader!(qp_num: u32),
            read_src_qp: reader!(src_qp: u32),
            read_wc_flags: reader!(wc_flags: u32),
            read_slid: reader!(slid: u32),
            read_sl: reader!(sl: u8),
            read_dlid_path_bits: reader!(dlid_path_bits: u8),
            ..ibv_cq_ex::default()
        };
        // SAFETY: the C contract.
        Ok(unsafe { Cq::create(c, attr.comp_vector) }?.cast())
    })
}

/// Only a start that succeeds is followed by an `end_poll`.
unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, comp_mask: *mut u32) -> c_int {
    // SAFETY: the C contract. The lock is held for the two calls that need it.
    unsafe {
        if comp_mask.as_ref().is_some_and(|&mask| mask != 0) {
            return INVALID.report();
        }
        mem::forget(Cq::from_c_unchecked(cq.cast()).current.lock());
        let outcome = next_poll(cq);
        if outcome != 0 {
            end_poll(cq);
        }
        outcome
    }
}

unsafe extern "C" fn next_poll(c: *mut ibv_cq_ex) -> c_int {
    // SAFETY: by the C contract a poll has started, so this thread holds the lock. That also gives
    // it the two members of the C struct.
    let polled = unsafe {
        let cq = Cq::from_c_unchecked(c.cast());
        cq.poll(1, |_, completion| {
            let wc = ibv_wc::from(completion);
            ((*c).wr_id, (*c).status, *cq.current.data_ptr()) = (wc.wr_id, wc.status, wc);
        })
    };
    let none = Errno::ENOENT.0.cast_signed();
    polled.map_or_else(Failure::report, |count| if count == 0 { none } else { 0 })
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: by the C contract a poll has started, which forgot the lock's guard.
    unsafe { Cq::from_c_unchecked(cq.cast()).current.force_unlock() };
}
