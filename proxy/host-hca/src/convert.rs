//! Between our records and those of libibverbs.

use univerbs_device::*;

use crate::ffi::verbs::*;

pub fn gid_words(gid: Gid) -> [u64; 2] {
    let bits = u128::from_le_bytes(gid.0);
    [bits as u64, (bits >> 64) as u64]
}

pub fn gid([low, high]: [u64; 2]) -> Gid {
    Gid((u128::from(high) << 64 | u128::from(low)).to_le_bytes())
}

pub fn device(name: &str, attr: &ibv_device_attr) -> DeviceAttr {
    let mut features = DeviceFeatures::empty();
    features.set(DeviceFeatures::ATOMICS, attr.atomic_cap != 0);
    features.set(
        DeviceFeatures::MEMORY_WINDOWS,
        attr.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2 != 0,
    );
    DeviceAttr {
        name: std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0)),
        firmware: attr.fw_ver,
        node_guid: u64::from_be(attr.node_guid),
        max_mr_size: attr.max_mr_size,
        vendor_id: attr.vendor_id,
        vendor_part_id: attr.vendor_part_id,
        features,
        max_qp: attr.max_qp,
        max_qp_wr: attr.max_qp_wr,
        max_sge: attr.max_sge,
        max_sge_rd: attr.max_sge_rd,
        max_cq: attr.max_cq,
        max_cqe: attr.max_cqe,
        max_mr: attr.max_mr,
        max_pd: attr.max_pd,
        max_qp_rd_atom: attr.max_qp_rd_atom,
        max_qp_init_rd_atom: attr.max_qp_init_rd_atom,
        max_mw: attr.max_mw,
        max_mcast_grp: attr.max_mcast_grp,
        max_mcast_qp_attach: attr.max_mcast_qp_attach,
        max_ah: attr.max_ah,
        max_srq: attr.max_srq,
        max_srq_wr: attr.max_srq_wr,
        max_srq_sge: attr.max_srq_sge,
        port_count: attr.phys_port_cnt.into(),
        reserved: 0,
    }
}

pub fn port(attr: &ibv_port_attr) -> PortAttr {
    PortAttr {
        max_message_size: attr.max_msg_sz,
        gid_table_len: attr.gid_tbl_len,
        pkey_table_len: attr.pkey_tbl_len,
        lid: attr.lid,
        sm_lid: attr.sm_lid,
        state: PortState(attr.state as u8),
        max_mtu: Mtu(attr.max_mtu as u8),
        active_mtu: Mtu(attr.active_mtu as u8),
        // Old drivers leave it unspecified, which means InfiniBand.
        link_layer: if attr.link_layer == IBV_LINK_LAYER_ETHERNET {
            LinkLayer::ETHERNET
        } else {
            LinkLayer::INFINIBAND
        },
        lmc: attr.lmc,
        subnet_timeout: attr.subnet_timeout,
        active_width: attr.active_width,
        active_speed: attr.active_speed,
        physical_state: attr.phys_state,
        has_paths: 0,
    }
}

pub fn address_to_c(address: &AddressAttr) -> ibv_ah_attr {
    let AddressAttr {
        flow_label,
        sgid_index,
        hop_limit,
        traffic_class,
        dlid,
        sl,
        src_path_bits,
        static_rate,
        ..
    } = *address;
    let grh = ibv_global_route {
        dgid: gid_words(address.dgid),
        flow_label,
        sgid_index,
        hop_limit,
        traffic_class,
    };
    ibv_ah_attr {
        grh,
        dlid,
        sl,
        src_path_bits,
        static_rate,
        is_global: (address.is_global != 0).into(),
        port_num: address.port,
    }
}

pub fn address(attr: &ibv_ah_attr) -> AddressAttr {
    let ibv_ah_attr { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num: port } =
        *attr;
    let ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = grh;
    AddressAttr {
        dgid: gid(dgid),
        flow_label,
        dlid,
        is_global,
        sgid_index,
        hop_limit,
        traffic_class,
        sl,
        src_path_bits,
        static_rate,
        port,
        reserved: [0; 2],
    }
}

pub fn qp_to_c(attr: &QpAttr) -> ibv_qp_attr {
    ibv_qp_attr {
        qp_state: attr.state.0.into(),
        cur_qp_state: attr.current_state.0.into(),
        path_mtu: attr.path_mtu.0.into(),
        qkey: attr.qkey,
        rq_psn: attr.rq_psn,
        sq_psn: attr.sq_psn,
        dest_qp_num: attr.dest_qpn,
        qp_access_flags: attr.access.bits(),
        ah_attr: address_to_c(&attr.address),
        pkey_index: attr.pkey_index,
        en_sqd_async_notify: attr.notify_sq_drained,
        max_rd_atomic: attr.max_rd_atomic,
        max_dest_rd_atomic: attr.max_dest_rd_atomic,
        min_rnr_timer: attr.min_rnr_timer,
        port_num: attr.port,
        timeout: attr.timeout,
        retry_cnt: attr.retry_count,
        rnr_retry: attr.rnr_retry,
        ..Default::default()
    }
}

pub fn qp(attr: &ibv_qp_attr) -> QpAttr {
    QpAttr {
        address: address(&attr.ah_attr),
        access: Access::from_bits_truncate(attr.qp_access_flags),
        qkey: attr.qkey,
        rq_psn: attr.rq_psn,
        sq_psn: attr.sq_psn,
        dest_qpn: attr.dest_qp_num,
        pkey_index: attr.pkey_index,
        state: QpState(attr.qp_state as u8),
        current_state: QpState(attr.qp_state as u8),
        path_mtu: Mtu(attr.path_mtu as u8),
        port: attr.port_num,
        timeout: attr.timeout,
        retry_count: attr.retry_cnt,
        rnr_retry: attr.rnr_retry,
        min_rnr_timer: attr.min_rnr_timer,
        max_rd_atomic: attr.max_rd_atomic,
        max_dest_rd_atomic: attr.max_dest_rd_atomic,
        notify_sq_drained: attr.en_sqd_async_notify,
        sq_draining: attr.sq_draining,
        reserved: [0; 2],
    }
}

/// Only the fields that apply are copied. Providers leave the others undefined.
#[inline(always)]
pub fn completion(wc: &ibv_wc) -> WorkCompletion {
    let outcome = WorkCompletion {
        id: wc.wr_id,
        status: WcStatus(wc.status as u8),
        qp_number: wc.qp_num,
        ..Default::default()
    };
    if outcome.status != WcStatus::SUCCESS {
        return WorkCompletion { vendor_error: wc.vendor_err, ..outcome };
    }
    let outcome =
        WorkCompletion { opcode: WcOpcode(wc.opcode as u8), byte_len: wc.byte_len, ..outcome };
    if outcome.opcode < WcOpcode::RECEIVE {
        return outcome;
    }
    let flags = WcFlags::from_bits_truncate(wc.wc_flags as u8) | WcFlags::SOLICITED;
    let immediate = match () {
        () if flags.contains(WcFlags::WITH_IMMEDIATE) => u32::from_be(wc.imm_data),
        () if flags.contains(WcFlags::WITH_INVALIDATE) => wc.imm_data,
        () => 0,
    };
    let ibv_wc { src_qp: source_qp, pkey_index, slid, sl, dlid_path_bits, .. } = *wc;
    WorkCompletion { flags, immediate, source_qp, pkey_index, slid, sl, dlid_path_bits, ..outcome }
}
