//! Saying which check a request has failed. The data path only finds that one has, so the checks
//! are made again here.
//!
//! A diagnosis goes to the guest whose memory or queue pair it tells of. So a requester learns no more
//! about its peer's memory than its completion says.

use univerbs_device::{
    Access, Data, Opcode, PdId, QpId, QpState, QpType, SendRequest, Sge, Target, WcStatus,
};

use crate::SoftHca;
use crate::attempt::Work;
use crate::port;
use crate::queues::{Qp, Receive};

fn describe(request: &SendRequest, data: Data<'_>) -> String {
    format!("a {} of {} bytes", request.opcode, data.length())
}

/// What a request asks of its peer's memory.
fn remote_access(request: &SendRequest, length: usize) -> Option<(Sge, Access)> {
    let sge = |address, lkey| Sge { address, length: length as u32, lkey };
    match request.target {
        Target::Atomic { address, rkey, .. } => Some((sge(address, rkey), Access::REMOTE_ATOMIC)),
        Target::Memory { address, rkey } if request.opcode == Opcode::READ => {
            Some((sge(address, rkey), Access::REMOTE_READ))
        }
        Target::Memory { address, rkey } => Some((sge(address, rkey), Access::REMOTE_WRITE)),
        _ => None,
    }
}

impl SoftHca {
    fn report(&mut self, id: QpId, text: String) {
        let Qp { guest, number, .. } = self.qps[id.index()];
        self.completions.progress.diagnoses.push((guest, format!("QP {number:#x} {text}")));
    }

    fn explain_entries(&self, pd: PdId, sges: &[Sge], access: Access) -> Option<String> {
        let mut entries = sges.iter().filter(|sge| sge.length > 0);
        entries.find_map(|sge| self.keys.explain(pd, None, sge, access))
    }

    fn explain_receive(&self, receive: &Receive, length: usize) -> Option<String> {
        match Data::Registered(&receive.sges).length() {
            room if room < length as u64 => {
                Some(format!("its receive holds {room} bytes, and needs {length}"))
            }
            _ => self.explain_entries(receive.pd, &receive.sges, Access::LOCAL_WRITE),
        }
    }

    /// Reports why a send of QP `id` ends with `status`, as far as the cause lies at this end.
    #[cold]
    pub(crate) fn diagnose_send(
        &mut self,
        id: QpId,
        request: &SendRequest,
        data: Data<'_>,
        status: WcStatus,
    ) {
        let qp = &self.qps[id.index()];
        let cause = match (status, data) {
            (WcStatus::LOCAL_PROTECTION_ERROR, Data::Registered(sges)) => {
                let writes = !request.opcode.carries_data();
                self.explain_entries(
                    qp.pd,
                    sges,
                    if writes { Access::LOCAL_WRITE } else { Access::empty() },
                )
            }
            (WcStatus::LOCAL_LENGTH_ERROR, _) => Some(match qp.init.transport {
                QpType::UD => format!("a datagram holds {} bytes", port::MTU.bytes()),
                _ if request.opcode.is_atomic() => "an atomic has 8 bytes".into(),
                _ => format!("a message holds {} bytes", port::MAX_MESSAGE_BYTES),
            }),
            (WcStatus::LOCAL_QP_OPERATION_ERROR, _) => Some(match qp.init.transport {
                QpType::UD => "its address handle is of another protection domain".into(),
                _ => "its max_rd_atomic is 0".into(),
            }),
            (WcStatus::WINDOW_BIND_ERROR, _) => Some(match request.target {
                Target::Window(bind) => self.keys.explain_bind(qp.pd, &bind),
                _ => {
                    format!("rkey {:#x} is no bound type 2 window of its domain", request.immediate)
                }
            }),
            (WcStatus::RETRY_EXCEEDED, _) => Some(self.explain_silence(id)),
            (WcStatus::RNR_RETRY_EXCEEDED, _) => Some(format!(
                "QP {:#x} has no receive, and rnr_retry is {}",
                qp.attr.dest_qpn, qp.attr.rnr_retry
            )),
            _ => None,
        };
        if let Some(cause) = cause {
            self.report(id, format!("fails {}: {cause}", describe(request, data)));
        }
    }

    fn explain_refusal(&self, responder: QpId, work: &Work<'_>) -> String {
        let qp = &self.qps[responder.index()];
        let cause = match remote_access(work.request, work.length) {
            Some((_, access)) if !qp.attr.access.contains(access) => {
                Some(format!("its qp_access_flags lack {access:?}, and are {:?}", qp.attr.access))
            }
            Some(_) if !work.request.opcode.carries_data() && qp.attr.max_dest_rd_atomic == 0 => {
                Some("its max_dest_rd_atomic is 0".into())
            }
            Some((sge, access)) => {
                self.keys.explain(qp.pd, Some(qp.number), &sge, access).or_else(|| {
                    let is_atomic = work.request.opcode.is_atomic();
                    is_atomic.then(|| format!("address {:#x} is not aligned to 8", sge.address))
                })
            }
            None => qp.claimed.as_ref().map(|receive| {
                self.explain_receive(receive, work.length).unwrap_or_else(|| {
                    format!(
                        "rkey {:#x} is no window that it may invalidate",
                        work.request.immediate
                    )
                })
            }),
        };
        cause.unwrap_or_else(|| "it has no receive".into())
    }

    /// Reports why `responder` fails on a request of QP `id`.
    #[cold]
    pub(crate) fn diagnose_refusal(&mut self, id: QpId, responder: QpId, work: &Work<'_>) {
        let (request, sender) = (describe(work.request, work.data), self.qps[id.index()].number);
        let cause = self.explain_refusal(responder, work);
        self.report(responder, format!("refuses {request} from QP {sender:#x}: {cause}"));
    }

    /// Reports why a datagram of `length` bytes, with its GRH, fails `receive`.
    #[cold]
    pub(crate) fn diagnose_datagram(&mut self, id: QpId, receive: &Receive, length: usize) {
        if let Some(cause) = self.explain_receive(receive, length) {
            self.report(id, format!("refuses a datagram: {cause}"));
        }
    }

    /// Why the peer of QP `id` does not answer it. Of another guest's QP it tells nothing, unless
    /// that is connected back.
    fn explain_silence(&self, id: QpId) -> String {
        let qp = &self.qps[id.index()];
        let (number, dlid) = (qp.attr.dest_qpn, qp.attr.address.dlid);
        let peer = self.qps_by_number.get(&number).map(|peer| &self.qps[peer.index()]);
        let is_connected =
            |it: &Qp| it.attr.dest_qpn == qp.number && it.peer_guest == Some(qp.guest);
        let may_be_told = |it: &&Qp| {
            qp.peer_guest == Some(it.guest) && (it.guest == qp.guest || is_connected(it))
        };
        let Some(peer) = peer.filter(may_be_told) else {
            return format!("no QP {number:#x} at LID {dlid:#x} and this GID is connected to it");
        };
        let cause = if !peer.is_receiving() {
            format!("is in the state {:?}", peer.attr.state)
        } else if !is_connected(peer) {
            "is connected to another QP or LID".into()
        } else if peer.init.transport != qp.init.transport {
            format!("is {}", peer.init.transport)
        } else if peer.attr.pkey_index != qp.attr.pkey_index {
            format!("has pkey_index {}, and not {}", peer.attr.pkey_index, qp.attr.pkey_index)
        } else if peer.attr.rq_psn != qp.attr.sq_psn {
            format!("has rq_psn {:#x}, and the sq_psn is {:#x}", peer.attr.rq_psn, qp.attr.sq_psn)
        } else {
            "was not ready at the last attempt".into()
        };
        format!("QP {number:#x} {cause}")
    }

    /// What the oldest send of QP `id` waits for, if it waits.
    pub(crate) fn explain_wait(&self, id: QpId) -> Option<String> {
        let qp = &self.qps[id.index()];
        let send = qp.sends.front()?;
        let awaited = match qp.head.wait {
            _ if qp.attr.state == QpState::SQD => "the state RTS".into(),
            None => return None,
            Some(_) if qp.head.rnr_naks > 0 => format!("a receive at QP {:#x}", qp.attr.dest_qpn),
            Some(_) => format!("an answer: {}", self.explain_silence(id)),
        };
        Some(format!("{} waits for {awaited}", describe(&send.request, send.data())))
    }

    /// Counts a message that is lost at QP `id`. Only the first is reported, since a flood may follow.
    #[cold]
    pub(crate) fn note_drop(&mut self, id: QpId, cause: impl FnOnce(&Self) -> String) {
        self.qp(id).setbacks.drops += 1;
        if self.qp(id).setbacks.drops == 1 {
            self.report(id, format!("drops its first message: {}", cause(self)));
        }
    }

    /// On UC. Where no responder was found, it is the sender itself.
    pub(crate) fn note_connected_drop(&mut self, id: QpId, responder: QpId, work: &Work<'_>) {
        let has_route = self.find_route(id).is_some();
        self.note_drop(responder, |this| match has_route {
            true => this.explain_refusal(responder, work),
            false => this.explain_silence(id),
        });
    }

    #[cold]
    pub(crate) fn note_datagram_drop(&mut self, id: QpId, qkey: u32, pkey_index: u16) {
        self.note_drop(id, |this| match &this.qps[id.index()] {
            qp if qp.init.transport != QpType::UD => "it is not UD".into(),
            qp if !qp.is_receiving() => format!("it is in the state {:?}", qp.attr.state),
            qp if qp.attr.qkey != qkey => {
                format!("its qkey is {:#x}, and not {qkey:#x}", qp.attr.qkey)
            }
            qp if qp.attr.pkey_index != pkey_index => {
                format!("its pkey_index is {}, and not {pkey_index}", qp.attr.pkey_index)
            }
            _ => "it has no receive".into(),
        });
    }
}
