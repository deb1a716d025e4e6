//! Attributes and completions, between their C structs and kernel-verbs'. The codes in them are the
//! same on both sides, but C's fields are wider.

use kernel_verbs::{
    Access, AddressAttr, Gid, Mtu, QpAttr, QpCapacity, QpState, WcFlags, WorkCompletion,
};

use crate::sys::*;

/// A code that does not fit becomes one that the device refuses.
pub(super) fn narrow(code: u32) -> u8 {
    code.try_into().unwrap_or(u8::MAX)
}

/// Leaves out the flags that a device is free to ignore.
pub(super) fn access(flags: u32) -> Access {
    Access::from_bits_retain(flags & !IBV_ACCESS_OPTIONAL_RANGE)
}

impl From<ibv_gid> for Gid {
    fn from(gid: ibv_gid) -> Self {
        Self(gid.raw)
    }
}

impl From<Gid> for ibv_gid {
    fn from(gid: Gid) -> Self {
        Self { raw: gid.0 }
    }
}

impl From<ibv_ah_attr> for AddressAttr {
    fn from(attr: ibv_ah_attr) -> Self {
        let grh = if attr.is_global == 0 { ibv_global_route::default() } else { attr.grh };
        Self {
            dgid: grh.dgid.into(),
            flow_label: grh.flow_label,
            dlid: attr.dlid,
            is_global: attr.is_global,
            sgid_index: grh.sgid_index,
            hop_limit: grh.hop_limit,
            traffic_class: grh.traffic_class,
            sl: attr.sl,
            src_path_bits: attr.src_path_bits,
            static_rate: attr.static_rate,
            port: attr.port_num,
            reserved: [0; 2],
        }
    }
}

impl From<AddressAttr> for ibv_ah_attr {
    fn from(attr: AddressAttr) -> Self {
        let AddressAttr { flow_label, sgid_index, hop_limit, traffic_class, .. } = attr;
        let dgid = attr.dgid.into();
        Self {
            grh: ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class },
            dlid: attr.dlid,
            sl: attr.sl,
            src_path_bits: attr.src_path_bits,
            static_rate: attr.static_rate,
            is_global: attr.is_global,
            port_num: attr.port,
        }
    }
}

impl From<ibv_qp_cap> for QpCapacity {
    fn from(cap: ibv_qp_cap) -> Self {
        let ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } =
            cap;
        Self { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
    }
}

impl From<QpCapacity> for ibv_qp_cap {
    fn from(cap: QpCapacity) -> Self {
        let QpCapacity { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } =
            cap;
        Self { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
    }
}

impl From<ibv_qp_attr> for QpAttr {
    fn from(attr: ibv_qp_attr) -> Self {
        Self {
            address: attr.ah_attr.into(),
            access: access(attr.qp_access_flags),
            qkey: attr.qkey,
            rq_psn: attr.rq_psn,
            sq_psn: attr.sq_psn,
            dest_qpn: attr.dest_qp_num,
            pkey_index: attr.pkey_index,
            state: QpState(narrow(attr.qp_state)),
            current_state: QpState(narrow(attr.cur_qp_state)),
            path_mtu: Mtu(narrow(attr.path_mtu)),
            port: attr.port_num,
            timeout: attr.timeout,
            retry_count: attr.retry_cnt,
            rnr_retry: attr.rnr_retry,
            min_rnr_timer: attr.min_rnr_timer,
            max_rd_atomic: attr.max_rd_atomic,
            max_dest_rd_atomic: attr.max_dest_rd_atomic,
            notify_sq_drained: attr.en_sqd_async_notify,
            sq_draining: 0,
            reserved: [0; 2],
        }
    }
}

impl From<QpAttr> for ibv_qp_attr {
    fn from(attr: QpAttr) -> Self {
        Self {
            qp_state: attr.state.0.into(),
            cur_qp_state: attr.current_state.0.into(),
            path_mtu: attr.path_mtu.0.into(),
            qkey: attr.qkey,
            rq_psn: attr.rq_psn,
            sq_psn: attr.sq_psn,
            dest_qp_num: attr.dest_qpn,
            qp_access_flags: attr.access.bits(),
            ah_attr: attr.address.into(),
            pkey_index: attr.pkey_index,
            en_sqd_async_notify: attr.notify_sq_drained,
            sq_draining: attr.sq_draining,
            max_rd_atomic: attr.max_rd_atomic,
            max_dest_rd_atomic: attr.max_dest_rd_atomic,
            min_rnr_timer: attr.min_rnr_timer,
            port_num: attr.port,
            timeout: attr.timeout,
            retry_cnt: attr.retry_count,
            rnr_retry: attr.rnr_retry,
            ..Self::default()
        }
    }
}

impl From<WorkCompletion> for ibv_wc {
    #[inline(always)]
    fn from(wc: WorkCompletion) -> Self {
        let has_immediate = wc.flags.contains(WcFlags::WITH_IMMEDIATE);
        Self {
            wr_id: wc.id,
            status: wc.status.0.into(),
            opcode: wc.opcode.0.into(),
            vendor_err: wc.vendor_error,
            byte_len: wc.byte_len,
            imm_data: if has_immediate { wc.immediate.to_be() } else { wc.immediate },
            qp_num: wc.qp_number,
            src_qp: wc.source_qp,
            wc_flags: wc
                .flags
                .difference(WcFlags::SOLICITED | WcFlags::DESCRIBES_REQUEST)
                .bits()
                .into(),
            pkey_index: wc.pkey_index,
            slid: wc.slid,
            sl: wc.sl,
            dlid_path_bits: wc.dlid_path_bits,
        }
    }
}
