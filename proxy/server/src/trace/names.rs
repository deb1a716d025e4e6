//! libibverbs' names for values. The numbers are the same in its header and in the ABI.

use kernel_verbs_abi::addressing::CmEventKind;
use univerbs_device::{Access, EventKind, Opcode, QpState, SendFlags, WcOpcode, WcStatus};

/// `names` has the names of the values from 0, with spaces between them.
fn name(prefix: &str, names: &str, value: u32) -> String {
    match names.split_whitespace().nth(value as usize) {
        Some(name) => format!("{prefix}{name}"),
        None => value.to_string(),
    }
}

/// `names` has the names of the bits from the lowest.
fn flags(prefix: &str, names: &str, bits: u32) -> String {
    let set = (0..u32::BITS).filter(|bit| bits >> bit & 1 != 0);
    let set: Vec<_> = set
        .map(|bit| match names.split_whitespace().nth(bit as usize) {
            Some(name) => format!("{prefix}{name}"),
            None => format!("{:#x}", 1_u32 << bit),
        })
        .collect();
    if set.is_empty() { "0".into() } else { set.join("|") }
}

pub fn access(access: Access) -> String {
    let names = "LOCAL_WRITE REMOTE_WRITE REMOTE_READ REMOTE_ATOMIC MW_BIND";
    flags("IBV_ACCESS_", names, access.bits())
}

pub fn send_flags(send_flags: SendFlags) -> String {
    flags("IBV_SEND_", "FENCE SIGNALED SOLICITED INLINE", send_flags.bits().into())
}

pub fn qp_state(state: QpState) -> String {
    name("IBV_QPS_", "RESET INIT RTR RTS SQD SQE ERR", state.0.into())
}

pub fn opcode(opcode: Opcode) -> String {
    let names = "RDMA_WRITE RDMA_WRITE_WITH_IMM SEND SEND_WITH_IMM RDMA_READ ATOMIC_CMP_AND_SWP
        ATOMIC_FETCH_AND_ADD LOCAL_INV BIND_MW SEND_WITH_INV";
    name("IBV_WR_", names, opcode.0.into())
}

pub fn wc_opcode(opcode: WcOpcode) -> String {
    let sends = "SEND RDMA_WRITE RDMA_READ COMP_SWAP FETCH_ADD BIND_MW LOCAL_INV";
    match opcode.0.checked_sub(WcOpcode::RECEIVE.0) {
        Some(receive) => name("IBV_WC_", "RECV RECV_RDMA_WITH_IMM", receive.into()),
        None => name("IBV_WC_", sends, opcode.0.into()),
    }
}

pub fn wc_status(status: WcStatus) -> String {
    let names = "SUCCESS LOC_LEN_ERR LOC_QP_OP_ERR LOC_EEC_OP_ERR LOC_PROT_ERR WR_FLUSH_ERR
        MW_BIND_ERR BAD_RESP_ERR LOC_ACCESS_ERR REM_INV_REQ_ERR REM_ACCESS_ERR REM_OP_ERR
        RETRY_EXC_ERR RNR_RETRY_EXC_ERR LOC_RDD_VIOL_ERR REM_INV_RD_REQ_ERR REM_ABORT_ERR
        INV_EECN_ERR INV_EEC_STATE_ERR FATAL_ERR RESP_TIMEOUT_ERR GENERAL_ERR";
    name("IBV_WC_", names, status.0.into())
}

pub fn event(kind: EventKind) -> String {
    let names = "CQ_ERR QP_FATAL QP_REQ_ERR QP_ACCESS_ERR COMM_EST SQ_DRAINED PATH_MIG PATH_MIG_ERR
        DEVICE_FATAL PORT_ACTIVE PORT_ERR LID_CHANGE PKEY_CHANGE SM_CHANGE SRQ_ERR
        SRQ_LIMIT_REACHED QP_LAST_WQE_REACHED CLIENT_REREGISTER GID_CHANGE";
    name("IBV_EVENT_", names, kind.0)
}

pub fn cm_event(kind: CmEventKind) -> String {
    let names = "ADDR_RESOLVED ADDR_ERROR ROUTE_RESOLVED ROUTE_ERROR CONNECT_REQUEST
        CONNECT_RESPONSE CONNECT_ERROR UNREACHABLE REJECTED ESTABLISHED DISCONNECTED DEVICE_REMOVAL
        MULTICAST_JOIN MULTICAST_ERROR ADDR_CHANGE TIMEWAIT_EXIT";
    name("RDMA_CM_EVENT_", names, kind.0)
}
