//! Requests and completions, as lines of the trace.

use std::collections::HashMap;
use std::mem;

use kernel_verbs_abi::Handle;
use univerbs_device::{
    CqEntry, Data, Opcode, ReceiveList, SendList, Sge, Target, WcFlags, WcOpcode, WcStatus,
};

use super::{Trace, names};
use crate::handles::index_of;

/// Unsignalled requests leave their entries behind, so old ones are dropped after this many.
const USER_IDS_PER_GENERATION: usize = 1 << 17;
/// No QP that a guest makes has this number.
const ANY_QP: u32 = 0;

/// A request, by the identifier that travels with it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    context: u32,
    qp_number: u32,
    is_receive: bool,
    id: u64,
}

/// The `wr_id` of each outstanding request.
#[derive(Default)]
pub(super) struct UserIds {
    young: HashMap<Key, u64>,
    old: HashMap<Key, u64>,
}

impl UserIds {
    fn insert(&mut self, key: Key, user_id: u64) {
        if self.young.len() == USER_IDS_PER_GENERATION {
            self.old = mem::take(&mut self.young);
        }
        self.young.insert(key, user_id);
    }

    fn remove(&mut self, key: Key) -> Option<u64> {
        self.young.remove(&key).or_else(|| self.old.remove(&key))
    }
}

/// An image of the first release does not tell its `wr_id`.
fn wr_id(user_id: Option<u64>) -> String {
    user_id.map_or("wr_id=?".into(), |id| format!("wr_id={id:#x}"))
}

fn sg_list(sges: &[Sge]) -> String {
    let describe = |Sge { address, length, lkey }: &Sge| {
        format!("{{addr={address:#x}, length={length}, lkey={lkey:#x}}}")
    };
    format!("sg_list=[{}]", sges.iter().map(describe).collect::<Vec<_>>().join(", "))
}

/// The trace, as one submission ring uses it.
pub(crate) struct RingTrace<'a> {
    pub trace: &'a mut Trace,
    pub context: Handle,
    /// The `wr_id` of the ring's next request.
    pub label: &'a mut Option<u64>,
}

impl RingTrace<'_> {
    fn take_label(&mut self, qp_number: u32, is_receive: bool, id: u64) -> String {
        let key = Key { context: index_of(self.context), qp_number, is_receive, id };
        wr_id(self.label.take().inspect(|&label| self.trace.user_ids.insert(key, label)))
    }

    #[cold]
    pub fn sends(&mut self, qp_number: u32, sends: &SendList) {
        for (request, data) in sends {
            let wr_id = self.take_label(qp_number, false, request.id);
            let (opcode, flags) = (names::opcode(request.opcode), names::send_flags(request.flags));
            let data = match data {
                Data::Inline(bytes) => format!("length={}", bytes.len()),
                Data::Registered(sges) => sg_list(sges),
            };
            let target = match request.target {
                Target::None => String::new(),
                Target::Memory { address, rkey } => {
                    format!(", remote_addr={address:#x}, rkey={rkey:#x}")
                }
                Target::Atomic { address, rkey, compare_add, swap } => format!(
                    ", remote_addr={address:#x}, rkey={rkey:#x}, compare_add={compare_add}, swap={swap}"
                ),
                Target::Datagram { qpn, qkey, .. } => {
                    format!(", remote_qpn={qpn:#x}, remote_qkey={qkey:#x}")
                }
                Target::Window(bind) => format!(
                    ", rkey={:#x}, addr={:#x}, length={}, mw_access_flags={}",
                    bind.rkey,
                    bind.address,
                    bind.length,
                    names::access(bind.access)
                ),
            };
            let immediate = match request.opcode {
                Opcode::SEND_WITH_IMMEDIATE | Opcode::WRITE_WITH_IMMEDIATE => {
                    format!(", imm_data={:#x}", request.immediate)
                }
                Opcode::SEND_WITH_INVALIDATE | Opcode::LOCAL_INVALIDATE => {
                    format!(", invalidate_rkey={:#x}", request.immediate)
                }
                _ => String::new(),
            };
            self.trace.line(format_args!(
                "ibv_post_send(qp_num={qp_number:#x}, {wr_id}, opcode={opcode}, \
                 send_flags={flags}, {data}{target}{immediate})"
            ));
        }
    }

    #[cold]
    pub fn receives(&mut self, qp_number: u32, receives: &ReceiveList) {
        for &(id, sges) in receives {
            let (wr_id, sges) = (self.take_label(qp_number, true, id), sg_list(sges));
            self.trace.line(format_args!("ibv_post_recv(qp_num={qp_number:#x}, {wr_id}, {sges})"));
        }
    }

    #[cold]
    pub fn shared_receives(&mut self, srq: Handle, receives: &ReceiveList) {
        for &(id, sges) in receives {
            let (wr_id, sges) = (self.take_label(ANY_QP, true, id), sg_list(sges));
            self.trace
                .line(format_args!("ibv_post_srq_recv(srq={:#x}, {wr_id}, {sges})", srq.bits));
        }
    }
}

impl Trace {
    /// `context` is the index of their context.
    #[cold]
    pub fn completions(&mut self, context: u32, entries: &[CqEntry]) {
        for wc in entries.iter().map(|entry| entry.unpack()) {
            let is_receive = wc.opcode >= WcOpcode::RECEIVE;
            let key = Key { context, qp_number: wc.qp_number, is_receive, id: wc.id };
            let keys = [key, Key { qp_number: ANY_QP, is_receive: true, ..key }];
            let wr_id = wr_id(keys.into_iter().find_map(|key| self.user_ids.remove(key)));
            let mut details = String::new();
            if wc.status == WcStatus::SUCCESS || wc.failed_address().is_some() {
                details += &format!(", opcode={}", names::wc_opcode(wc.opcode));
                details += &format!(", byte_len={}", wc.byte_len);
            }
            if let Some(address) = wc.failed_address() {
                details += &format!(", addr={address:#x}, vendor_err={:#x}", wc.vendor_error);
            } else if wc.flags.contains(WcFlags::WITH_IMMEDIATE) {
                details += &format!(", imm_data={:#x}", wc.immediate);
            } else if wc.flags.contains(WcFlags::WITH_INVALIDATE) {
                details += &format!(", invalidated_rkey={:#x}", wc.immediate);
            }
            let (qp_number, status) = (wc.qp_number, names::wc_status(wc.status));
            self.line(format_args!(
                "ibv_wc {{qp_num={qp_number:#x}, {wr_id}, status={status}{details}}}"
            ));
        }
    }
}
