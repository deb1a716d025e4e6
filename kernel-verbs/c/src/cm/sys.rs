//! The types and constants of librdmacm's headers, and of the socket headers that those use.
#![allow(non_camel_case_types)]

use core::ffi::{c_char, c_int, c_void};

use crate::sys::*;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) union event_param {
    pub conn: rdma_conn_param,
    pub ud: rdma_ud_param,
}

c_header! {
    "rdma/rsocket.h";

    const AF_UNSPEC: c_int = 0;
    const AF_INET: c_int = 2;
    const AF_INET6: c_int = 10;
    const AF_IB: c_int = 27;
    const RAI_PASSIVE: c_int = 1;
    const RAI_NUMERICHOST: c_int = 2;
    const RDMA_PS_IPOIB: u32 = 2;
    const RDMA_PS_TCP: u32 = kernel_verbs::raw::cm::PortSpace::TCP.0;
    const RDMA_PS_UDP: u32 = kernel_verbs::raw::cm::PortSpace::UDP.0;
    const RDMA_MAX_RESP_RES: u8 = 0xff;
    const RDMA_MAX_INIT_DEPTH: u8 = 0xff;
    const RDMA_OPTION_ID: c_int = 0;
    const RDMA_CM_JOIN_MC_ATTR_ADDRESS: u32 = 1;
    const RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS: u32 = 2;
    const RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER: u32 = 1;
    const IBV_QPT_RC: u32 = 2;
    const IBV_QPT_UD: u32 = 4;
    const IBV_SRQT_BASIC: u32 = 0;
    const IBV_SRQ_INIT_ATTR_TYPE: u32 = 1;
    const IBV_SRQ_INIT_ATTR_PD: u32 = 2;

    struct sockaddr {
        sa_family: u16,
        sa_data: [u8; 14],
    }

    struct sockaddr_in {
        sin_family: u16,
        sin_port: [u8; 2],
        sin_addr: [u8; 4],
        sin_zero: [u8; 8],
    }

    struct sockaddr_in6 {
        sin6_family: u16,
        sin6_port: [u8; 2],
        sin6_flowinfo: u32,
        sin6_addr: [u8; 16],
        sin6_scope_id: u32,
    }

    struct sockaddr_storage {
        ss_family: u16,
        rest = "": [u64; 15],
    }

    struct ibv_sa_path_rec {
        dgid: ibv_gid,
        sgid: ibv_gid,
        dlid: u16,
        slid: u16,
        raw_traffic: c_int,
        flow_label: u32,
        hop_limit: u8,
        traffic_class: u8,
        reversible: c_int,
        numb_path: u8,
        pkey: u16,
        sl: u8,
        mtu_selector: u8,
        mtu: u8,
        rate_selector: u8,
        rate: u8,
        packet_life_time_selector: u8,
        packet_life_time: u8,
        preference: u8,
    }

    struct rdma_addr {
        src_storage: sockaddr_storage,
        dst_storage: sockaddr_storage,
        sgid = "addr.ibaddr.sgid": ibv_gid,
        dgid = "addr.ibaddr.dgid": ibv_gid,
        pkey = "addr.ibaddr.pkey": u16,
    }

    struct rdma_route {
        addr: rdma_addr,
        path_rec: *mut ibv_sa_path_rec,
        num_paths: c_int,
    }

    struct rdma_event_channel {
        fd: c_int,
    }

    struct rdma_cm_id {
        verbs: *mut ibv_context,
        channel: *mut rdma_event_channel,
        context: *mut c_void,
        qp: *mut ibv_qp,
        route: rdma_route,
        ps: u32,
        port_num: u8,
        event: *mut rdma_cm_event,
        send_cq_channel: *mut ibv_comp_channel,
        send_cq: *mut ibv_cq,
        recv_cq_channel: *mut ibv_comp_channel,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        pd: *mut ibv_pd,
        qp_type: u32,
    }

    struct rdma_conn_param {
        private_data: *const c_void,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }

    struct rdma_ud_param {
        private_data: *const c_void,
        private_data_len: u8,
        ah_attr: ibv_ah_attr,
        qp_num: u32,
        qkey: u32,
    }

    struct rdma_cm_event {
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        event: u32,
        status: c_int,
        param: event_param,
    }

    struct rdma_addrinfo {
        ai_flags: c_int,
        ai_family: c_int,
        ai_qp_type: u32,
        ai_port_space: u32,
        ai_src_len: u32,
        ai_dst_len: u32,
        ai_src_addr: *mut sockaddr,
        ai_dst_addr: *mut sockaddr,
        ai_src_canonname: *mut c_char,
        ai_dst_canonname: *mut c_char,
        ai_route_len: usize,
        ai_route: *mut c_void,
        ai_connect_len: usize,
        ai_connect: *mut c_void,
        ai_next: *mut rdma_addrinfo,
    }

    struct rdma_cm_join_mc_attr_ex {
        comp_mask: u32,
        join_flags: u32,
        addr: *mut sockaddr,
    }

    struct ibv_ece {
        vendor_id: u32,
        options: u32,
        comp_mask: u32,
    }

    struct ibv_srq_init_attr_ex {
        srq_context: *mut c_void,
        attr: ibv_srq_attr,
        comp_mask: u32,
        srq_type: u32,
        pd: *mut ibv_pd,
        xrcd: *mut c_void,
        cq: *mut ibv_cq,
        tm_cap: [u32; 2],
    }
}

pub(crate) mod netdb {
    use core::ffi::c_int;

    crate::sys::c_header! {
        "netdb.h";

        const EAI_NONAME: c_int = -2;
        const EAI_FAMILY: c_int = -6;
        const EAI_SERVICE: c_int = -8;
    }
}
