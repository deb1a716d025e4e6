//! What is called of libibverbs.

use std::ffi::{c_char, c_int, c_void};

use univerbs_device::{QpCapacity, Sge, SrqAttr};

pub enum ibv_ah {}

pub const IBV_MW_TYPE_2: u32 = 2;
pub const IBV_SRQ_LIMIT: c_int = 2;
pub const IBV_DEVICE_MEM_WINDOW_TYPE_2: u32 = 3 << 23;
pub const IBV_LINK_LAYER_ETHERNET: u8 = 2;
pub const IBV_QPF_GRH_REQUIRED: u8 = 1;
pub const IBV_TRANSPORT_IB: c_int = 0;
pub const IBV_TRANSPORT_IWARP: c_int = 1;

type Post<Queue, Request> =
    Option<unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int>;

c_structs! {
    start ibv_device { _ops: [usize; 2], node_type: c_int, transport_type: c_int }
    // The inline functions of the header call through this table.
    start ibv_context {
        device: *mut ibv_device,
        _before_alloc_mw: [usize; 7],
        alloc_mw @ "ops.alloc_mw": Option<unsafe extern "C" fn(*mut ibv_pd, u32) -> *mut ibv_mw>,
        _bind_mw: usize,
        dealloc_mw @ "ops.dealloc_mw": Option<unsafe extern "C" fn(*mut ibv_mw) -> c_int>,
        _create_cq: usize,
        poll_cq @ "ops.poll_cq": Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq @ "ops.req_notify_cq": Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _before_post_srq_recv: [usize; 7],
        post_srq_recv @ "ops.post_srq_recv": Post<ibv_srq, ibv_recv_wr>,
        _before_post_send: [usize; 4],
        post_send @ "ops.post_send": Post<ibv_qp, ibv_send_wr>,
        post_recv @ "ops.post_recv": Post<ibv_qp, ibv_recv_wr>,
        _after_post_recv: [usize; 5],
        cmd_fd: c_int,
        async_fd: c_int,
    }
    start ibv_comp_channel { context: *mut ibv_context, fd: c_int }
    start ibv_pd { context: *mut ibv_context }
    start ibv_mr { context: *mut ibv_context, pd: *mut ibv_pd, _range: [usize; 2], handle: u32, lkey: u32, rkey: u32 }
    start ibv_mw { context: *mut ibv_context, pd: *mut ibv_pd, rkey: u32 }
    start ibv_cq { context: *mut ibv_context, channel: *mut ibv_comp_channel, cq_context: usize }
    start ibv_srq { context: *mut ibv_context, srq_context: usize }
    start ibv_qp { context: *mut ibv_context, qp_context: usize, _parts: [usize; 4], handle: u32, qp_num: u32 }

    whole ibv_device_attr {
        fw_ver: [u8; 64], node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32, max_qp_wr: u32,
        device_cap_flags: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32, max_mr: u32,
        max_pd: u32, max_qp_rd_atom: u32, _end_to_end: [u32; 2], max_qp_init_rd_atom: u32,
        max_ee_init_rd_atom: u32, atomic_cap: u32, _reliable_datagram: [u32; 2], max_mw: u32,
        _raw: [u32; 2], max_mcast_grp: u32, max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32,
        max_ah: u32, _fmr: [u32; 2], max_srq: u32, max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16,
        local_ca_ack_delay: u8, phys_port_cnt: u8,
    }
    // The exported `ibv_query_port` fills no more than this; newer headers add fields behind it.
    start ibv_port_attr {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: u32, port_cap_flags: u32,
        max_msg_sz: u32, _counters: [u32; 2], pkey_tbl_len: u16, lid: u16, sm_lid: u16, lmc: u8,
        max_vl_num: u8, sm_sl: u8, subnet_timeout: u8, init_type_reply: u8, active_width: u8,
        active_speed: u8, phys_state: u8, link_layer: u8, flags: u8, port_cap_flags2: u16,
    }
    whole ibv_gid_entry { gid: [u64; 2], gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32 }
    whole ibv_global_route { dgid: [u64; 2], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8 }
    whole ibv_ah_attr {
        grh: ibv_global_route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    whole ibv_qp_init_attr {
        qp_context: usize, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, srq: *mut ibv_srq,
        cap: QpCapacity, qp_type: u32, sq_sig_all: c_int,
    }
    whole ibv_qp_attr {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, cap: QpCapacity, ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr, pkey_index: u16, alt_pkey_index: u16, en_sqd_async_notify: u8,
        sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8,
        timeout: u8, retry_cnt: u8, rnr_retry: u8, alt_port_num: u8, alt_timeout: u8, rate_limit: u32,
    }
    whole ibv_srq_init_attr { srq_context: usize, attr: SrqAttr }
    whole ibv_send_wr {
        wr_id: u64, next: *mut ibv_send_wr, sg_list: *const Sge, num_sge: c_int, opcode: u32,
        send_flags: u32, imm_data: u32,
        // The union `wr`. RDMA: address, key. Atomic: address, compare or addend, swap, key.
        // UD: address handle, QP number with the Q_Key above it.
        wr: [u64; 4],
        _xrc: u64,
        mw @ "bind_mw.mw": *mut ibv_mw,
        mw_rkey @ "bind_mw.rkey": u32,
        mr @ "bind_mw.bind_info.mr": *mut ibv_mr,
        mw_address @ "bind_mw.bind_info.addr": u64,
        mw_length @ "bind_mw.bind_info.length": u64,
        mw_access @ "bind_mw.bind_info.mw_access_flags": u32,
    }
    whole ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *const Sge, num_sge: c_int }
    whole ibv_wc {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, imm_data: u32, qp_num: u32,
        src_qp: u32, wc_flags: u32, pkey_index: u16, slid: u16, sl: u8, dlid_path_bits: u8,
    }
    whole ibv_async_event { element: *mut c_void, event_type: u32 }
}

c_library! {
    Verbs = c"libibverbs.so.1" {
        c"IBVERBS_1.1" fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        c"IBVERBS_1.1" fn ibv_free_device_list(*mut *mut ibv_device);
        c"IBVERBS_1.1" fn ibv_get_device_name(*mut ibv_device) -> *const c_char;
        c"IBVERBS_1.1" fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        c"IBVERBS_1.1" fn ibv_close_device(*mut ibv_context) -> c_int;
        c"IBVERBS_1.1" fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        c"IBVERBS_1.1" fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        c"IBVERBS_1.11" fn _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
        c"IBVERBS_1.1" fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        c"IBVERBS_1.1" fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        c"IBVERBS_1.1" fn ibv_ack_async_event(*mut ibv_async_event);
        c"IBVERBS_1.1" fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        c"IBVERBS_1.1" fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        c"IBVERBS_1.8" fn ibv_reg_mr_iova2(*mut ibv_pd, *mut u8, usize, u64, u32) -> *mut ibv_mr;
        c"IBVERBS_1.1" fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        c"IBVERBS_1.0" fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        c"IBVERBS_1.0" fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        c"IBVERBS_1.1" fn ibv_create_cq(*mut ibv_context, c_int, usize, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        c"IBVERBS_1.1" fn ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
        c"IBVERBS_1.1" fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        c"IBVERBS_1.1" fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut usize) -> c_int;
        c"IBVERBS_1.1" fn ibv_ack_cq_events(*mut ibv_cq, u32);
        c"IBVERBS_1.1" fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        c"IBVERBS_1.1" fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> c_int;
        c"IBVERBS_1.1" fn ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, u32, *mut ibv_qp_init_attr) -> c_int;
        c"IBVERBS_1.1" fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        c"IBVERBS_1.1" fn ibv_attach_mcast(*mut ibv_qp, *const [u64; 2], u16) -> c_int;
        c"IBVERBS_1.1" fn ibv_detach_mcast(*mut ibv_qp, *const [u64; 2], u16) -> c_int;
        c"IBVERBS_1.1" fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        c"IBVERBS_1.1" fn ibv_modify_srq(*mut ibv_srq, *mut SrqAttr, c_int) -> c_int;
        c"IBVERBS_1.1" fn ibv_query_srq(*mut ibv_srq, *mut SrqAttr) -> c_int;
        c"IBVERBS_1.1" fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
        c"IBVERBS_1.1" fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        c"IBVERBS_1.1" fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
    }
}
