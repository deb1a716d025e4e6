//! Extended queue pairs, and the functions behind `ibv_wr_*`.

use core::ffi::{c_int, c_void};
use core::{mem, ptr, slice};

use kernel_verbs::{DeviceFeatures, Opcode, QpType};

use super::context::Context;
use super::convert::narrow;
use super::object::Object;
use super::post::post_send;
use super::qp::Qp;
use super::window::Window;
use super::wr_list::WrList;
use crate::failure::{Failure, INVALID, UNSUPPORTED, or_null, read};
use crate::sys::*;

/// The `send_ops_flags` that a queue pair may ask for. Each opcode's bit is at its number.
fn supported_operations(transport: QpType, features: DeviceFeatures) -> u64 {
    let needs = |opcode: Opcode| match opcode {
        Opcode::COMPARE_SWAP | Opcode::FETCH_ADD => DeviceFeatures::ATOMICS,
        Opcode::LOCAL_INVALIDATE | Opcode::BIND_WINDOW | Opcode::SEND_WITH_INVALIDATE => {
            DeviceFeatures::MEMORY_WINDOWS
        }
        _ => DeviceFeatures::empty(),
    };
    (0..=Opcode::SEND_WITH_INVALIDATE.0)
        .map(Opcode)
        .filter(|&opcode| opcode.runs_on(transport) && features.contains(needs(opcode)))
        .fold(0, |flags, opcode| flags | 1 << opcode.0)
}

pub(crate) unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    const KNOWN: u32 =
        IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    // SAFETY: the C contract. An older program's struct is shorter, so a member is read only if the
    // mask names it. The struct begins as an `ibv_qp_init_attr` does.
    or_null(|| unsafe {
        let features = Context::from_c(context)?.raw.device().features;
        let basic = init.cast::<ibv_qp_init_attr>();
        let (transport, mask) = (QpType(narrow(read(basic)?.qp_type)), (*init).comp_mask);
        if mask & !KNOWN != 0
            || mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 && (*init).create_flags != 0
        {
            return Err(UNSUPPORTED);
        } else if mask & IBV_QP_INIT_ATTR_PD == 0 || read((*init).pd)?.context != context {
            return Err(INVALID);
        }
        let extension = match mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS {
            0 => Default::default(),
            _ => (functions(), (*init).send_ops_flags),
        };
        if extension.1 & !supported_operations(transport, features) != 0 {
            return Err(UNSUPPORTED);
        }
        Qp::create((*init).pd, &mut *basic, extension)
    })
}

/// Gives null for a queue pair that was created without `send_ops_flags`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex {
    let extended = qp.cast::<ibv_qp_ex>();
    // SAFETY: the C contract. Each of our queue pairs begins with the extended struct.
    let has_functions = !qp.is_null() && unsafe { (*extended).wr_start }.is_some();
    if has_functions { extended } else { ptr::null_mut() }
}

fn functions() -> ibv_qp_ex {
    ibv_qp_ex {
        wr_atomic_cmp_swp: Some(atomic_cmp_swp),
        wr_atomic_fetch_add: Some(atomic_fetch_add),
        wr_bind_mw: Some(bind_mw),
        wr_local_inv: Some(local_inv),
        wr_rdma_read: Some(rdma_read),
        wr_rdma_write: Some(rdma_write),
        wr_rdma_write_imm: Some(rdma_write_imm),
        wr_send: Some(send),
        wr_send_imm: Some(send_imm),
        wr_send_inv: Some(send_inv),
        wr_send_tso: Some(send_tso),
        wr_set_ud_addr: Some(set_ud_addr),
        wr_set_xrc_srqn: Some(set_xrc_srqn),
        wr_set_inline_data: Some(set_inline_data),
        wr_set_inline_data_list: Some(set_inline_data_list),
        wr_set_sge: Some(set_sge),
        wr_set_sge_list: Some(set_sge_list),
        wr_start: Some(start),
        wr_complete: Some(complete),
        wr_abort: Some(abort),
        wr_atomic_write: Some(atomic_write),
        ..ibv_qp_ex::default()
    }
}

impl Started {
    fn list(&mut self) -> &mut WrList {
        // SAFETY: this thread holds the lock, and has no other reference during the call from C.
        unsafe { &mut *Qp::from_c_unchecked(self.0.cast()).list.data_ptr() }
    }

    fn push(mut self, opcode: Opcode, fill: impl FnOnce(&mut ibv_send_wr)) {
        // SAFETY: the queue pair is live, and the lock also covers these members.
        let (wr_id, send_flags) = unsafe { ((*self.0).wr_id, (*self.0).wr_flags) };
        let mut wr = ibv_send_wr { wr_id, send_flags, ..ibv_send_wr::default() };
        fill(&mut wr);
        self.list().push(opcode, wr);
    }

    fn push_rdma(self, opcode: Opcode, rkey: u32, remote_addr: u64, imm_data: u32) {
        self.push(opcode, |wr| {
            (wr.wr.rdma, wr.imm_data) = (send_wr_rdma { remote_addr, rkey }, imm_data);
        });
    }
}

unsafe extern "C" fn start(qp: *mut ibv_qp_ex) {
    // SAFETY: the C contract.
    let mut list = unsafe { Qp::from_c_unchecked(qp.cast()) }.list.lock();
    list.clear();
    mem::forget(list);
}

extern "C" fn complete(mut qp: Started) -> c_int {
    let c = qp.0.cast();
    // SAFETY: the queue pair is live. The list's own memory stays as it is while the lock is held,
    // and the C contract covers the objects that it names.
    let outcome = unsafe {
        let linked = qp.list().link(Qp::from_c_unchecked(c).raw.send_credits());
        linked.map_or_else(Failure::report, |first| post_send(c, first, ptr::null_mut()))
    };
    abort(qp);
    outcome
}

extern "C" fn abort(qp: Started) {
    // SAFETY: this thread holds the lock, whose guard `start` forgot.
    unsafe { Qp::from_c_unchecked(qp.0.cast()).list.force_unlock() };
}

extern "C" fn send(qp: Started) {
    qp.push(Opcode::SEND, |_| {});
}

extern "C" fn send_imm(qp: Started, imm_data: u32) {
    qp.push(Opcode::SEND_WITH_IMMEDIATE, |wr| wr.imm_data = imm_data);
}

extern "C" fn send_inv(qp: Started, rkey: u32) {
    qp.push(Opcode::SEND_WITH_INVALIDATE, |wr| wr.imm_data = rkey);
}

extern "C" fn local_inv(qp: Started, rkey: u32) {
    qp.push(Opcode::LOCAL_INVALIDATE, |wr| wr.imm_data = rkey);
}

extern "C" fn rdma_read(qp: Started, rkey: u32, address: u64) {
    qp.push_rdma(Opcode::READ, rkey, address, 0);
}

extern "C" fn rdma_write(qp: Started, rkey: u32, address: u64) {
    qp.push_rdma(Opcode::WRITE, rkey, address, 0);
}

extern "C" fn rdma_write_imm(qp: Started, rkey: u32, address: u64, imm_data: u32) {
    qp.push_rdma(Opcode::WRITE_WITH_IMMEDIATE, rkey, address, imm_data);
}

extern "C" fn atomic_cmp_swp(qp: Started, rkey: u32, remote_addr: u64, compare: u64, swap: u64) {
    let atomic = send_wr_atomic { remote_addr, compare_add: compare, swap, rkey };
    qp.push(Opcode::COMPARE_SWAP, |wr| wr.wr.atomic = atomic);
}

extern "C" fn atomic_fetch_add(qp: Started, rkey: u32, remote_addr: u64, add: u64) {
    let atomic = send_wr_atomic { remote_addr, compare_add: add, swap: 0, rkey };
    qp.push(Opcode::FETCH_ADD, |wr| wr.wr.atomic = atomic);
}

unsafe extern "C" fn bind_mw(
    mut qp: Started,
    mw: *mut ibv_mw,
    rkey: u32,
    info: *const ibv_mw_bind_info,
) {
    // SAFETY: the C contract.
    let checked = || unsafe {
        let (window, info) = (Window::from_c(mw)?, read(info)?);
        if window.is_type_1 { Err(INVALID) } else { window.target(rkey, info).map(|_| info) }
    };
    match checked() {
        Ok(info) => {
            qp.push(Opcode::BIND_WINDOW, |wr| (wr.mw, wr.mw_rkey, wr.bind_info) = (mw, rkey, info));
        }
        Err(failure) => qp.list().fail(failure),
    }
}

extern "C" fn set_ud_addr(mut qp: Started, ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32) {
    qp.list().set_destination(send_wr_ud { ah, remote_qpn, remote_qkey });
}

extern "C" fn set_sge(mut qp: Started, lkey: u32, addr: u64, length: u32) {
    qp.list().set_sges(&[ibv_sge { addr, length, lkey }]);
}

/// # Safety
/// `start` has `count` elements for `'a`. It may be null if that is zero.
unsafe fn array<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller promises them.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(start, count) } }
}

unsafe extern "C" fn set_sge_list(mut qp: Started, count: usize, sges: *const ibv_sge) {
    // SAFETY: the C contract.
    qp.list().set_sges(unsafe { array(sges, count) });
}

unsafe extern "C" fn set_inline_data(qp: Started, addr: *mut c_void, length: usize) {
    // SAFETY: the C contract, which is the same for a list of one piece.
    unsafe { set_inline_data_list(qp, 1, &ibv_data_buf { addr, length }) };
}

unsafe extern "C" fn set_inline_data_list(
    mut qp: Started,
    count: usize,
    pieces: *const ibv_data_buf,
) {
    // SAFETY: the C contract covers the list and the bytes of its pieces.
    let pieces =
        unsafe { array(pieces, count).iter().map(|piece| array(piece.addr.cast(), piece.length)) };
    qp.list().set_inline(pieces);
}

extern "C" fn send_tso(mut qp: Started, _header: *mut c_void, _length: u16, _mss: u16) {
    qp.list().fail(UNSUPPORTED);
}

extern "C" fn set_xrc_srqn(mut qp: Started, _srq_number: u32) {
    qp.list().fail(UNSUPPORTED);
}

extern "C" fn atomic_write(mut qp: Started, _rkey: u32, _address: u64, _value: *const c_void) {
    qp.list().fail(UNSUPPORTED);
}
