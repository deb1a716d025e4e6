//! What a device and its ports say about themselves, and addresses.

use core::ffi::c_int;

use super::c_header;

c_header! {
    "infiniband/verbs.h";

    const IBV_NODE_CA: u32 = 1;
    const IBV_TRANSPORT_IB: u32 = 0;
    const IBV_ATOMIC_HCA: u32 = 1;
    const IBV_DEVICE_CURR_QP_STATE_MOD: u32 = 1 << 7;
    const IBV_DEVICE_SYS_IMAGE_GUID: u32 = 1 << 11;
    const IBV_DEVICE_RC_RNR_NAK_GEN: u32 = 1 << 12;
    const IBV_DEVICE_MEM_WINDOW: u32 = 1 << 17;
    const IBV_DEVICE_MEM_WINDOW_TYPE_2B: u32 = 1 << 24;
    const IBV_PORT_CM_SUP: u32 = 1 << 16;
    const IBV_PORT_IP_BASED_GIDS: u32 = 1 << 26;
    const IBV_QPF_GRH_REQUIRED: u8 = 1;
    const IBV_FORK_UNNEEDED: c_int = 2;

    #[repr(align(8))]
    struct ibv_gid = "union ibv_gid" {
        raw: [u8; 16],
    }

    struct ibv_device {
        _ops: [usize; 2],
        node_type: u32,
        transport_type: u32,
        name: [u8; 64],
        dev_name: [u8; 64],
        dev_path: [u8; 256],
        ibdev_path: [u8; 256],
    }

    struct ibv_device_attr {
        fw_ver: [u8; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: c_int,
        max_qp_wr: c_int,
        device_cap_flags: u32,
        max_sge: c_int,
        max_sge_rd: c_int,
        max_cq: c_int,
        max_cqe: c_int,
        max_mr: c_int,
        max_pd: c_int,
        max_qp_rd_atom: c_int,
        max_ee_rd_atom: c_int,
        max_res_rd_atom: c_int,
        max_qp_init_rd_atom: c_int,
        max_ee_init_rd_atom: c_int,
        atomic_cap: u32,
        max_ee: c_int,
        max_rdd: c_int,
        max_mw: c_int,
        max_raw_ipv6_qp: c_int,
        max_raw_ethy_qp: c_int,
        max_mcast_grp: c_int,
        max_mcast_qp_attach: c_int,
        max_total_mcast_qp_attach: c_int,
        max_ah: c_int,
        max_fmr: c_int,
        max_map_per_fmr: c_int,
        max_srq: c_int,
        max_srq_wr: c_int,
        max_srq_sge: c_int,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }

    struct ibv_device_attr_ex {
        orig_attr: ibv_device_attr,
        comp_mask: u32,
        odp_caps: [u64; 3],
        completion_timestamp_mask: u64,
        hca_core_clock: u64,
        device_cap_flags_ex: u64,
        other_caps = "": [u32; 26],
        xrc_odp_caps: u32,
        phys_port_cnt_ex: u32,
    }

    struct ibv_query_device_ex_input {
        comp_mask: u32,
    }

    struct ibv_port_attr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
    }

    struct ibv_gid_entry {
        gid: ibv_gid,
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }

    struct ibv_global_route {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }

    struct ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }
}
