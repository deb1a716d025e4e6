//! What is called of librdmacm.

use std::ffi::{c_int, c_void};

use libc::sockaddr_storage;

use super::verbs::{ibv_ah_attr, ibv_context, ibv_qp_attr};

pub const RDMA_OPTION_ID: c_int = 0;
pub const RDMA_CM_JOIN_MC_ATTR_ADDRESS: u32 = 1;
pub const RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS: u32 = 2;
pub const RDMA_MC_JOIN_FLAG_FULLMEMBER: u32 = 0;
pub const RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER: u32 = 1;

c_structs! {
    whole rdma_event_channel { fd: c_int }
    start rdma_cm_id {
        verbs: *mut ibv_context, channel: *mut rdma_event_channel, context: usize, qp: usize,
        source @ "route.addr.src_storage": sockaddr_storage,
        destination @ "route.addr.dst_storage": sockaddr_storage,
        sgid @ "route.addr.addr.ibaddr.sgid": [u8; 16],
        dgid @ "route.addr.addr.ibaddr.dgid": [u8; 16],
        pkey @ "route.addr.addr.ibaddr.pkey": u16,
        _paths: [usize; 2], ps: u32, port_num: u8,
    }
    whole rdma_conn_param {
        private_data: *const u8, private_data_len: u8, responder_resources: u8, initiator_depth: u8,
        flow_control: u8, retry_count: u8, rnr_retry_count: u8, srq: u8, qp_num: u32,
    }
    whole rdma_ud_param {
        private_data: *const u8, private_data_len: u8, ah_attr: ibv_ah_attr, qp_num: u32, qkey: u32,
    }
    whole rdma_cm_event {
        id: *mut rdma_cm_id, listen_id: *mut rdma_cm_id, event: u32, status: c_int,
        ud @ "param.ud": rdma_ud_param,
    }
    whole rdma_cm_join_mc_attr_ex { comp_mask: u32, join_flags: u32, addr: *const c_void }
}

c_library! {
    Cm = c"librdmacm.so.1" {
        c"RDMACM_1.0" fn rdma_create_event_channel() -> *mut rdma_event_channel;
        c"RDMACM_1.0" fn rdma_destroy_event_channel(*mut rdma_event_channel);
        c"RDMACM_1.0" fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        c"RDMACM_1.0" fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
        c"RDMACM_1.0" fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, usize, u32) -> c_int;
        c"RDMACM_1.0" fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        c"RDMACM_1.0" fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *const c_void, usize) -> c_int;
        c"RDMACM_1.0" fn rdma_resolve_addr(*mut rdma_cm_id, *const c_void, *const c_void, c_int) -> c_int;
        c"RDMACM_1.0" fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        c"RDMACM_1.0" fn rdma_bind_addr(*mut rdma_cm_id, *const c_void) -> c_int;
        c"RDMACM_1.0" fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        c"RDMACM_1.2" fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut u32) -> c_int;
        c"RDMACM_1.0" fn rdma_connect(*mut rdma_cm_id, *const rdma_conn_param) -> c_int;
        c"RDMACM_1.0" fn rdma_accept(*mut rdma_cm_id, *const rdma_conn_param) -> c_int;
        c"RDMACM_1.0" fn rdma_reject(*mut rdma_cm_id, *const u8, u8) -> c_int;
        c"RDMACM_1.2" fn rdma_establish(*mut rdma_cm_id) -> c_int;
        c"RDMACM_1.0" fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
        c"RDMACM_1.1" fn rdma_join_multicast_ex(*mut rdma_cm_id, *const rdma_cm_join_mc_attr_ex, usize) -> c_int;
        c"RDMACM_1.0" fn rdma_leave_multicast(*mut rdma_cm_id, *const c_void) -> c_int;
    }
}
