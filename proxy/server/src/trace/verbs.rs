//! Hypercalls, as the calls of libibverbs and librdmacm that they stand for.

use std::net::{Ipv6Addr, SocketAddr};

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::addressing::*;
use kernel_verbs_abi::command::*;
use univerbs_device::{
    AddressAttr, DeviceAttr, Errno, GidEntry, PortAttr, QpAttr, QpAttrMask, QpCapacity, Result,
    SrqAttr,
};
use zerocopy::FromBytes;

use super::{Trace, names};
use crate::context::{Body, Context};

impl Trace {
    /// Describes a hypercall before it runs, while the objects that it names still exist.
    #[cold]
    pub fn begin_call(&mut self, verb: Verb, body: &[u8], context: Option<&Context>) {
        self.call = describe_call(verb, body, context);
    }

    #[cold]
    pub fn end_call(&mut self, verb: Verb, reply: &Result<Vec<u8>>) {
        let Some(call) = self.call.take() else { return };
        match reply {
            Ok(reply) => {
                let result = describe_reply(verb, reply).unwrap_or_else(|| "0".into());
                self.line(format_args!("{call} = {result}"));
            }
            // A look for an event that has found none.
            Err(error) if error.errno == Errno::EAGAIN && error.hint.is_empty() => {}
            Err(error) => self.line(format_args!("{call} = {:?}: {}", error.errno, error.hint)),
        }
    }
}

fn read<T: FromBytes>(bytes: &[u8]) -> Option<T> {
    T::read_from_prefix(bytes).ok().map(|(record, _)| record)
}

fn tail<T>(body: &[u8]) -> &[u8] {
    body.get(tail_offset::<T>()..).unwrap_or_default()
}

fn socket_address(address: SocketAddress) -> String {
    address.get().map_or("none".into(), |address| address.to_string())
}

fn ah_attr(attr: AddressAttr) -> String {
    let AddressAttr { dlid, sl, port, dgid, sgid_index, hop_limit, traffic_class, .. } = attr;
    let grh = match attr.is_global {
        0 => String::new(),
        _ => format!(
            ", dgid={dgid}, sgid_index={sgid_index}, hop_limit={hop_limit}, traffic_class={traffic_class}"
        ),
    };
    format!("ah_attr={{dlid={dlid:#x}, sl={sl}, port_num={port}{grh}}}")
}

/// The attributes that `mask` selects.
fn qp_attr(attr: &QpAttr, mask: QpAttrMask) -> String {
    let fields = [
        (QpAttrMask::STATE, format!("qp_state={}", names::qp_state(attr.state))),
        (
            QpAttrMask::CURRENT_STATE,
            format!("cur_qp_state={}", names::qp_state(attr.current_state)),
        ),
        (QpAttrMask::NOTIFY_SQ_DRAINED, format!("en_sqd_async_notify={}", attr.notify_sq_drained)),
        (QpAttrMask::ACCESS, format!("qp_access_flags={}", names::access(attr.access))),
        (QpAttrMask::PKEY_INDEX, format!("pkey_index={}", attr.pkey_index)),
        (QpAttrMask::PORT, format!("port_num={}", attr.port)),
        (QpAttrMask::QKEY, format!("qkey={:#x}", attr.qkey)),
        (QpAttrMask::ADDRESS, ah_attr(attr.address)),
        (QpAttrMask::PATH_MTU, format!("path_mtu=IBV_MTU_{}", attr.path_mtu)),
        (QpAttrMask::DEST_QPN, format!("dest_qp_num={:#x}", attr.dest_qpn)),
        (QpAttrMask::RQ_PSN, format!("rq_psn={:#x}", attr.rq_psn)),
        (QpAttrMask::SQ_PSN, format!("sq_psn={:#x}", attr.sq_psn)),
        (QpAttrMask::TIMEOUT, format!("timeout={}", attr.timeout)),
        (QpAttrMask::RETRY_COUNT, format!("retry_cnt={}", attr.retry_count)),
        (QpAttrMask::RNR_RETRY, format!("rnr_retry={}", attr.rnr_retry)),
        (QpAttrMask::MIN_RNR_TIMER, format!("min_rnr_timer={}", attr.min_rnr_timer)),
        (QpAttrMask::MAX_RD_ATOMIC, format!("max_rd_atomic={}", attr.max_rd_atomic)),
        (QpAttrMask::MAX_DEST_RD_ATOMIC, format!("max_dest_rd_atomic={}", attr.max_dest_rd_atomic)),
    ];
    let selected = fields.into_iter().filter(|(bit, _)| mask.contains(*bit));
    selected.map(|(_, field)| field).collect::<Vec<_>>().join(", ")
}

/// Gives `None` for a call that only the guest's library cares about, or that is too short.
fn describe_call(verb: Verb, body: &[u8], context: Option<&Context>) -> Option<String> {
    let qp = |handle: Handle| match context.and_then(|context| context.objects.get(handle)) {
        Some(object) if let Body::Qp(qp) = &object.body => format!("qp_num={:#x}", qp.number),
        _ => format!("qp={:#x}", handle.bits),
    };
    let host = |tail: &[u8]| format!("{:?}", String::from_utf8_lossy(&tail[..tail.len().min(256)]));
    let membership = |name: &str, Membership { qp: handle, gid, lid, .. }| {
        format!("{name}({}, gid={gid}, lid={lid:#x})", qp(handle))
    };
    macro_rules! call {
        ($command:pat => $($text:tt)*) => {{
            let $command = read(body)?;
            format!($($text)*)
        }};
    }
    Some(match verb {
        Verb::OPEN => "ibv_open_device()".into(),
        Verb::QUERY_DEVICE => "ibv_query_device()".into(),
        Verb::ALLOC_PD => "ibv_alloc_pd()".into(),
        Verb::NEXT_EVENT => "ibv_get_async_event()".into(),
        Verb::DESTROY => {
            let Destroy { kind, object: handle @ Handle { bits } } = read(body)?;
            match kind {
                ObjectKind::CONTEXT => "ibv_close_device()".into(),
                ObjectKind::PD => format!("ibv_dealloc_pd(pd={bits:#x})"),
                ObjectKind::MR => format!("ibv_dereg_mr(mr={bits:#x})"),
                ObjectKind::MW => format!("ibv_dealloc_mw(mw={bits:#x})"),
                ObjectKind::CQ => format!("ibv_destroy_cq(cq={bits:#x})"),
                ObjectKind::QP => format!("ibv_destroy_qp({})", qp(handle)),
                ObjectKind::SRQ => format!("ibv_destroy_srq(srq={bits:#x})"),
                ObjectKind::AH => format!("ibv_destroy_ah(ah={bits:#x})"),
                _ => format!("rdma_destroy_id(id={bits:#x})"),
            }
        }
        Verb::QUERY_PORT => call!(QueryPort { port } => "ibv_query_port(port_num={port})"),
        Verb::QUERY_GID => {
            call!(QueryGid { port, index } => "ibv_query_gid(port_num={port}, index={index})")
        }
        Verb::QUERY_PKEY => {
            call!(QueryPkey { port, index } => "ibv_query_pkey(port_num={port}, index={index})")
        }
        Verb::REGISTER_MEMORY => call!(RegisterMemory { address, length, pd, access } =>
            "ibv_reg_mr(pd={:#x}, addr={address:#x}, length={length}, access={})",
            pd.bits, names::access(access)),
        Verb::SWAP_KEYS => call!(SwapKeys { first, second } =>
            "ibv_rereg_mr(mr={:#x}, mr={:#x})", first.bits, second.bits),
        Verb::ALLOC_WINDOW => {
            call!(AllocWindow { pd } => "ibv_alloc_mw(pd={:#x}, IBV_MW_TYPE_2)", pd.bits)
        }
        Verb::ALLOC_TYPE_1_WINDOW => {
            call!(AllocType1Window { pd } => "ibv_alloc_mw(pd={:#x}, IBV_MW_TYPE_1)", pd.bits)
        }
        Verb::CREATE_CQ => call!(CreateCq { depth, .. } => "ibv_create_cq(cqe={depth})"),
        Verb::RESIZE_CQ => {
            call!(ResizeCq { cq, depth, .. } => "ibv_resize_cq(cq={:#x}, cqe={depth})", cq.bits)
        }
        Verb::CREATE_QP => {
            let CreateQp { pd, send_cq, recv_cq, srq, capacity, transport, .. } = read(body)?;
            let QpCapacity {
                max_send_wr,
                max_recv_wr,
                max_send_sge,
                max_recv_sge,
                max_inline_data,
            } = capacity;
            let srq = if srq == Handle::NONE { "NULL".into() } else { format!("{:#x}", srq.bits) };
            format!(
                "ibv_create_qp(pd={:#x}, qp_type=IBV_QPT_{transport}, send_cq={:#x}, recv_cq={:#x}, \
                 srq={srq}, max_send_wr={max_send_wr}, max_recv_wr={max_recv_wr}, \
                 max_send_sge={max_send_sge}, max_recv_sge={max_recv_sge}, \
                 max_inline_data={max_inline_data})",
                pd.bits, send_cq.bits, recv_cq.bits
            )
        }
        Verb::MODIFY_QP => call!(ModifyQp { qp: handle, mask, attr } =>
            "ibv_modify_qp({}, {})", qp(handle), qp_attr(&attr, mask)),
        Verb::QUERY_QP => call!(QueryQp { qp: handle } => "ibv_query_qp({})", qp(handle)),
        Verb::CREATE_SRQ => call!(CreateSrq { pd, max_wr, max_sge } =>
            "ibv_create_srq(pd={:#x}, max_wr={max_wr}, max_sge={max_sge})", pd.bits),
        Verb::SET_SRQ_LIMIT => call!(SetSrqLimit { srq, limit } =>
            "ibv_modify_srq(srq={:#x}, srq_limit={limit})", srq.bits),
        Verb::QUERY_SRQ => call!(QuerySrq { srq } => "ibv_query_srq(srq={:#x})", srq.bits),
        Verb::CREATE_AH => call!(CreateAh { pd, address } =>
            "ibv_create_ah(pd={:#x}, {})", pd.bits, ah_attr(address)),
        Verb::ATTACH_MULTICAST => membership("ibv_attach_mcast", read(body)?),
        Verb::DETACH_MULTICAST => membership("ibv_detach_mcast", read(body)?),
        Verb::RESOLVE_PATH => call!(ResolvePath { port } =>
            "resolve_path(port_num={port}, {})", host(tail::<ResolvePath>(body))),
        Verb::CM_RESOLVE => call!(CmResolve { port } =>
            "rdma_resolve_addr({}, port={port})", host(tail::<CmResolve>(body))),
        Verb::CM_LISTEN => call!(CmListen { backlog, port, .. } =>
            "rdma_listen({}, port={port}, backlog={backlog})", host(tail::<CmListen>(body))),
        Verb::CM_GET_ADDR_INFO => {
            format!("rdma_getaddrinfo({})", host(tail::<CmGetAddrInfo>(body)))
        }
        Verb::CM_QP_ATTR => call!(CmQpAttr { id, state } => "rdma_init_qp_attr(id={:#x}, {})",
            id.bits, names::qp_state(univerbs_device::QpState(state as u8))),
        Verb::CM_STEP => call!(CmStep { id, step, .. } =>
            "rdma_{step}(id={:#x}, private_data_len={})", id.bits, tail::<CmStep>(body).len()),
        Verb::CM_NEXT_EVENT | Verb::CM_GET_EVENT => {
            call!(CmGetEvent { id } => "rdma_get_cm_event(id={:#x})", id.bits)
        }
        Verb::CM_CREATE_ID => {
            call!(CmCreateId { port_space } => "rdma_create_id(RDMA_PS_{port_space})")
        }
        Verb::CM_BIND_ADDR => call!(CmBindAddr { id, address } =>
            "rdma_bind_addr(id={:#x}, {})", id.bits, socket_address(address)),
        Verb::CM_RESOLVE_ADDR => call!(CmResolveAddr { id, timeout_ms, address } =>
            "rdma_resolve_addr(id={:#x}, {}, timeout_ms={timeout_ms})",
            id.bits, socket_address(address)),
        Verb::CM_RESOLVE_ROUTE => call!(CmResolveRoute { id, timeout_ms } =>
            "rdma_resolve_route(id={:#x}, timeout_ms={timeout_ms})", id.bits),
        Verb::CM_LISTEN_ON => {
            call!(CmListenOn { id, backlog } => "rdma_listen(id={:#x}, backlog={backlog})", id.bits)
        }
        Verb::CM_SET_OPTION => call!(CmSetOption { id, option, value } =>
            "rdma_set_option(id={:#x}, {option:?}, {value})", id.bits),
        Verb::CM_JOIN_MULTICAST => call!(CmJoinMulticast { id, group, .. } =>
            "rdma_join_multicast(id={:#x}, {})", id.bits, socket_address(group)),
        Verb::CM_LEAVE_MULTICAST => call!(CmLeaveMulticast { id, group } =>
            "rdma_leave_multicast(id={:#x}, {})", id.bits, socket_address(group)),
        _ => return None,
    })
}

/// Gives `None` where libibverbs would only return 0.
fn describe_reply(verb: Verb, reply: &[u8]) -> Option<String> {
    let handle = |name: &str| Some(format!("{name} {:#x}", read::<Handle>(reply)?.bits));
    let cm_event = |kind, status: i32, peer: String| {
        format!("{}, status={status}, peer={peer}", names::cm_event(kind))
    };
    Some(match verb {
        Verb::ALLOC_PD => handle("pd")?,
        Verb::CREATE_CQ => handle("cq")?,
        Verb::CREATE_SRQ => handle("srq")?,
        Verb::CREATE_AH => handle("ah")?,
        Verb::CM_RESOLVE | Verb::CM_LISTEN | Verb::CM_CREATE_ID => handle("id")?,
        Verb::CREATE_QP => format!("qp_num {:#x}", read::<CreatedQp>(reply)?.number),
        Verb::QUERY_DEVICE => read::<DeviceAttr>(reply)?.name().into(),
        Verb::QUERY_GID => read::<GidEntry>(reply)?.gid.to_string(),
        Verb::QUERY_PKEY => format!("{:#x}", read::<u16>(reply)?),
        Verb::QUERY_QP => names::qp_state(read::<QpAttr>(reply)?.state),
        Verb::QUERY_SRQ => format!("srq_limit={}", read::<SrqAttr>(reply)?.limit),
        Verb::NEXT_EVENT => names::event(read::<Event>(reply)?.kind),
        Verb::RESOLVE_PATH => ah_attr(read::<PathRecord>(reply)?.address),
        Verb::CM_GET_ADDR_INFO => socket_address(read(reply)?),
        Verb::QUERY_PORT => {
            let PortAttr { state, lid, active_mtu, .. } = read(reply)?;
            format!("IBV_PORT_{state:?}, lid={lid:#x}, active_mtu=IBV_MTU_{active_mtu}")
        }
        Verb::REGISTER_MEMORY => {
            let Keys { handle, lkey, rkey } = read(reply)?;
            format!("mr {:#x}, lkey={lkey:#x}, rkey={rkey:#x}", handle.bits)
        }
        Verb::ALLOC_WINDOW | Verb::ALLOC_TYPE_1_WINDOW => {
            let Keys { handle, rkey, .. } = read(reply)?;
            format!("mw {:#x}, rkey={rkey:#x}", handle.bits)
        }
        Verb::CM_GET_EVENT => {
            let CmEventRecord { kind, status, peer, .. } = read(reply)?;
            cm_event(kind, status, socket_address(peer))
        }
        Verb::CM_NEXT_EVENT => {
            let CmEvent { kind, status, peer_ip, peer_port, .. } = read(reply)?;
            let peer = SocketAddr::new(Ipv6Addr::from(peer_ip).to_canonical(), peer_port);
            cm_event(kind, status, peer.to_string())
        }
        _ => return None,
    })
}
