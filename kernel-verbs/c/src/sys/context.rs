//! The tables of functions through which the header's inline functions call the library.

use core::ffi::{c_int, c_void};

use super::c_header;
use super::device::*;
use super::queues::*;
use super::work::*;

type Post<Queue, Request> =
    Option<unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int>;
type ReadField<T> = Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> T>;
type QueryPort = unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int;
type QueryDevice = unsafe extern "C" fn(
    *mut ibv_context,
    *const ibv_query_device_ex_input,
    *mut ibv_device_attr_ex,
    usize,
) -> c_int;
type Create<Attr, T> = Option<unsafe extern "C" fn(*mut ibv_context, *mut Attr) -> *mut T>;
type BindWindow = unsafe extern "C" fn(Started, *mut ibv_mw, u32, *const ibv_mw_bind_info);

/// A queue pair between `ibv_wr_start` and the end of its list. Only C makes one, as an argument,
/// and the C contract then says that the calling thread holds the list's lock.
#[repr(transparent)]
pub(crate) struct Started(pub *mut ibv_qp_ex);

c_header! {
    "infiniband/verbs.h";

    /// Only programs that were built for libibverbs 1.0 read the unused members.
    struct ibv_context_ops {
        _compat_query_device: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_device_attr) -> c_int>,
        _compat_query_port: Option<unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int>,
        unused_1 = "": [usize; 5],
        alloc_mw: Option<unsafe extern "C" fn(*mut ibv_pd, u32) -> *mut ibv_mw>,
        bind_mw: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind) -> c_int>,
        dealloc_mw: Option<unsafe extern "C" fn(*mut ibv_mw) -> c_int>,
        unused_2 = "": [usize; 1],
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        unused_3 = "": [usize; 7],
        post_srq_recv: Post<ibv_srq, ibv_recv_wr>,
        unused_4 = "": [usize; 4],
        post_send: Post<ibv_qp, ibv_send_wr>,
        post_recv: Post<ibv_qp, ibv_recv_wr>,
        unused_5 = "": [usize; 5],
    }

    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: pthread_mutex_t,
        abi_compat: *mut c_void,
    }

    /// The inline functions answer `EOPNOTSUPP` for a member that is null.
    struct verbs_context {
        query_port: Option<QueryPort>,
        unused_1 = "": [usize; 24],
        create_cq_ex: Create<ibv_cq_init_attr_ex, ibv_cq_ex>,
        unused_2 = "": [usize; 1],
        query_device_ex: Option<QueryDevice>,
        unused_3 = "": [usize; 5],
        create_qp_ex: Create<ibv_qp_init_attr_ex, ibv_qp>,
        unused_4 = "": [usize; 5],
        sz: usize,
        context: ibv_context,
    }

    /// It begins as an `ibv_cq` does. The unused members read fields that no queue here can have.
    struct ibv_cq_ex {
        cq = "": ibv_cq,
        comp_mask: u32,
        status: u32,
        wr_id: u64,
        start_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex, *mut u32) -> c_int>,
        next_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> c_int>,
        end_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex)>,
        read_opcode: ReadField<u32>,
        read_vendor_err: ReadField<u32>,
        read_byte_len: ReadField<u32>,
        read_imm_data: ReadField<u32>,
        read_qp_num: ReadField<u32>,
        read_src_qp: ReadField<u32>,
        read_wc_flags: ReadField<u32>,
        read_slid: ReadField<u32>,
        read_sl: ReadField<u8>,
        read_dlid_path_bits: ReadField<u8>,
        unused = "": [usize; 5],
    }

    /// A queue pair with the functions behind `ibv_wr_*`.
    struct ibv_qp_ex {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: Option<unsafe extern "C" fn(Started, u32, u64, u64, u64)>,
        wr_atomic_fetch_add: Option<unsafe extern "C" fn(Started, u32, u64, u64)>,
        wr_bind_mw: Option<BindWindow>,
        wr_local_inv: Option<unsafe extern "C" fn(Started, u32)>,
        wr_rdma_read: Option<unsafe extern "C" fn(Started, u32, u64)>,
        wr_rdma_write: Option<unsafe extern "C" fn(Started, u32, u64)>,
        wr_rdma_write_imm: Option<unsafe extern "C" fn(Started, u32, u64, u32)>,
        wr_send: Option<unsafe extern "C" fn(Started)>,
        wr_send_imm: Option<unsafe extern "C" fn(Started, u32)>,
        wr_send_inv: Option<unsafe extern "C" fn(Started, u32)>,
        wr_send_tso: Option<unsafe extern "C" fn(Started, *mut c_void, u16, u16)>,
        wr_set_ud_addr: Option<unsafe extern "C" fn(Started, *mut ibv_ah, u32, u32)>,
        wr_set_xrc_srqn: Option<unsafe extern "C" fn(Started, u32)>,
        wr_set_inline_data: Option<unsafe extern "C" fn(Started, *mut c_void, usize)>,
        wr_set_inline_data_list: Option<unsafe extern "C" fn(Started, usize, *const ibv_data_buf)>,
        wr_set_sge: Option<unsafe extern "C" fn(Started, u32, u64, u32)>,
        wr_set_sge_list: Option<unsafe extern "C" fn(Started, usize, *const ibv_sge)>,
        wr_start: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
        wr_complete: Option<unsafe extern "C" fn(Started) -> c_int>,
        wr_abort: Option<unsafe extern "C" fn(Started)>,
        wr_atomic_write: Option<unsafe extern "C" fn(Started, u32, u64, *const c_void)>,
    }
}
