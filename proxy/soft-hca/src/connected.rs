//! One attempt at a request on RC or UC. Keys are checked again for every chunk of a long message.

use std::mem::replace;

use univerbs_device::{
    Access, Data, EventKind, Opcode, QpId, QpState, QpType, SendRequest, Sge, Target, WcOpcode,
    WcStatus,
};

use crate::SoftHca;
use crate::attempt::{Attempt, Work};
use crate::copy::{Sink, Source, Spans, copy};
use crate::route::Route;

/// Why a request did not go through.
#[derive(Clone, Copy)]
enum Fault {
    /// The requester's own.
    Local(WcStatus),
    Unanswered,
    NoReceive,
    /// The responder's QP does not allow the operation.
    InvalidRequest,
    /// The remote key, range or access is wrong.
    Access,
    /// The responder's receive failed with the first, and the requester gets the second.
    Receive(WcStatus, WcStatus),
}

const LOCAL_PROTECTION: Fault = Fault::Local(WcStatus::LOCAL_PROTECTION_ERROR);

fn check_allowed(route: &Route, access: Access) -> Result<(), Fault> {
    if route.access.contains(access) { Ok(()) } else { Err(Fault::InvalidRequest) }
}

impl SoftHca {
    pub(crate) fn send_connected(&mut self, id: QpId, work: &Work<'_>) -> Attempt {
        if work.is_local() {
            return Attempt::Finished(self.change_window(id, work.request));
        }
        let Some(route) = self.find_route(id) else {
            let is_valid = self.local_memory_is_valid(id, work);
            let fault = if is_valid { Fault::Unanswered } else { LOCAL_PROTECTION };
            return self.handle_fault(id, id, work, fault);
        };
        self.qp(id).route = Some(route);
        let responder = self.qp(route.responder);
        if responder.attr.state == QpState::RTR && !replace(&mut responder.established, true) {
            let event = responder.event(EventKind::COMMUNICATION_ESTABLISHED);
            self.completions.progress.events.push(event);
        }
        match self.transfer(&route, work) {
            Ok(()) if work.chunk.end < work.length => Attempt::Unfinished(work.chunk.end),
            Ok(()) => {
                self.advance_psns(&route, route.packets(work.length));
                Attempt::Finished(WcStatus::SUCCESS)
            }
            Err(fault) => self.handle_fault(id, route.responder, work, fault),
        }
    }

    #[cold]
    fn local_memory_is_valid(&mut self, id: QpId, work: &Work<'_>) -> bool {
        let pd = self.qp(id).pd;
        !work.request.opcode.carries_data()
            || self.keys.gather(pd, work.data, &mut Spans::new()).is_some()
    }

    fn transfer(&mut self, route: &Route, work: &Work<'_>) -> Result<(), Fault> {
        match (work.request.opcode, work.request.target, work.data) {
            (Opcode::READ, Target::Memory { address, rkey }, Data::Registered(sges)) => {
                self.check_read_depth(route)?;
                self.read(
                    route,
                    work,
                    Sge { address, length: work.length as u32, lkey: rkey },
                    sges,
                )
            }
            (_, Target::Memory { address, rkey }, _) => {
                self.write(route, work, Sge { address, length: work.length as u32, lkey: rkey })
            }
            (
                opcode,
                Target::Atomic { address, rkey, compare_add, swap },
                Data::Registered(sges),
            ) => {
                self.check_read_depth(route)?;
                let remote = Sge { address, length: 8, lkey: rkey };
                self.atomic(route, remote, opcode, [compare_add, swap], sges)
            }
            _ => self.send(route, work),
        }
    }

    fn check_read_depth(&mut self, route: &Route) -> Result<(), Fault> {
        if self.qp(route.requester).attr.max_rd_atomic == 0 {
            Err(Fault::Local(WcStatus::LOCAL_QP_OPERATION_ERROR))
        } else if self.qp(route.responder).attr.max_dest_rd_atomic == 0 {
            Err(Fault::InvalidRequest)
        } else {
            Ok(())
        }
    }

    fn write(&mut self, route: &Route, work: &Work<'_>, remote: Sge) -> Result<(), Fault> {
        let mut from = Spans::new();
        self.keys.gather(route.local_pd, work.data, &mut from).ok_or(LOCAL_PROTECTION)?;
        check_allowed(route, Access::REMOTE_WRITE)?;
        // An empty WRITE needs no key.
        let to = self.keys.remote(
            route.responder_pd,
            route.responder_number,
            remote,
            Access::REMOTE_WRITE,
        );
        if to.is_none() && work.length > 0 {
            return Err(Fault::Access);
        }
        let mut receive = None;
        if work.request.opcode == Opcode::WRITE_WITH_IMMEDIATE && work.chunk.end == work.length {
            let responder = self.qps.get_mut(route.responder.index()).ok_or(Fault::Unanswered)?;
            let taken =
                responder.take_receive(&mut self.srqs, &mut self.completions.progress.events);
            receive = Some(taken.ok_or(Fault::NoReceive)?.id);
        }
        copy(&from, to.as_slice(), work.chunk.clone(), 0);
        drop(from);
        self.note_touched(route.responder_guest);
        if let Some(receive) = receive {
            self.complete_receive(route, work, receive, WcOpcode::RECEIVE_WRITE_IMMEDIATE);
        }
        Ok(())
    }

    fn read(
        &mut self,
        route: &Route,
        work: &Work<'_>,
        remote: Sge,
        sges: &[Sge],
    ) -> Result<(), Fault> {
        check_allowed(route, Access::REMOTE_READ)?;
        let from = self.keys.remote(
            route.responder_pd,
            route.responder_number,
            remote,
            Access::REMOTE_READ,
        );
        if from.is_none() && work.length > 0 {
            return Err(Fault::Access);
        }
        let mut to = Spans::new();
        self.keys.local(route.local_pd, sges, &mut to).ok_or(LOCAL_PROTECTION)?;
        copy(from.as_slice(), &to, work.chunk.clone(), 0);
        Ok(())
    }

    fn atomic(
        &mut self,
        route: &Route,
        remote: Sge,
        opcode: Opcode,
        [compare_add, swap]: [u64; 2],
        sges: &[Sge],
    ) -> Result<(), Fault> {
        if Data::Registered(sges).length() != 8 {
            return Err(Fault::Local(WcStatus::LOCAL_LENGTH_ERROR));
        }
        check_allowed(route, Access::REMOTE_ATOMIC)?;
        let target: Sink<'_> = self
            .keys
            .remote(route.responder_pd, route.responder_number, remote, Access::REMOTE_ATOMIC)
            .ok_or(Fault::Access)?;
        let old = target.update(opcode, compare_add, swap).ok_or(Fault::InvalidRequest)?;
        self.note_touched(route.responder_guest);
        let mut to = Spans::new();
        self.keys.local(route.local_pd, sges, &mut to).ok_or(LOCAL_PROTECTION)?;
        copy(&[Source::of(&old.to_ne_bytes())], &to, 0..8, 0);
        Ok(())
    }

    fn send(&mut self, route: &Route, work: &Work<'_>) -> Result<(), Fault> {
        let (mut from, mut to) = (Spans::new(), Spans::new());
        self.keys.gather(route.local_pd, work.data, &mut from).ok_or(LOCAL_PROTECTION)?;
        let responder = self.qps.get_mut(route.responder.index()).ok_or(Fault::Unanswered)?;
        let receive = responder
            .take_receive(&mut self.srqs, &mut self.completions.progress.events)
            .ok_or(Fault::NoReceive)?;
        let invalidates = work.request.opcode == Opcode::SEND_WITH_INVALIDATE;
        let outcome = if Data::Registered(&receive.sges).length() < work.length as u64 {
            Err(Fault::Receive(WcStatus::LOCAL_LENGTH_ERROR, WcStatus::REMOTE_INVALID_REQUEST))
        } else if work.length > 0 && self.keys.local(receive.pd, &receive.sges, &mut to).is_none() {
            Err(Fault::Receive(WcStatus::LOCAL_PROTECTION_ERROR, WcStatus::REMOTE_OPERATION_ERROR))
        } else if invalidates
            && !self.keys.can_invalidate(
                route.responder_pd,
                Some(route.responder_number),
                work.request.immediate,
            )
        {
            Err(Fault::Receive(WcStatus::LOCAL_ACCESS_ERROR, WcStatus::REMOTE_ACCESS_ERROR))
        } else {
            copy(&from, &to, work.chunk.clone(), 0);
            Ok(())
        };
        drop((from, to));
        if outcome.is_err() || work.chunk.end < work.length {
            responder.claimed = Some(receive);
            return outcome;
        }
        if invalidates {
            self.keys.invalidate(work.request.immediate);
        }
        self.complete_receive(route, work, receive.id, WcOpcode::RECEIVE);
        Ok(())
    }

    fn complete_receive(&mut self, route: &Route, work: &Work<'_>, receive: u64, opcode: WcOpcode) {
        let cq = self.qp(route.responder).init.recv_cq;
        self.completions
            .push(cq, route.receive_completion(work.request, receive, work.length, opcode));
    }

    fn change_window(&mut self, id: QpId, request: &SendRequest) -> WcStatus {
        let (pd, number) = (self.qp(id).pd, self.qp(id).number);
        let done = match request.target {
            Target::Window(bind) => self.keys.bind(pd, number, &bind),
            _ => self
                .keys
                .can_invalidate(pd, None, request.immediate)
                .then(|| self.keys.invalidate(request.immediate)),
        };
        if done.is_some() { WcStatus::SUCCESS } else { WcStatus::WINDOW_BIND_ERROR }
    }

    /// On UC the requester hears of no fault but its own.
    #[cold]
    fn handle_fault(
        &mut self,
        id: QpId,
        responder: QpId,
        work: &Work<'_>,
        fault: Fault,
    ) -> Attempt {
        let reliable = self.qp(id).init.transport == QpType::RC;
        let has_waited = self.qp(id).head.rnr_naks > 0;
        match fault {
            Fault::InvalidRequest | Fault::Access if reliable => {
                self.diagnose_refusal(id, responder, work)
            }
            Fault::Receive(..) => self.diagnose_refusal(id, responder, work),
            Fault::NoReceive if !has_waited => {}
            Fault::Local(_) => {}
            _ if !reliable => self.note_connected_drop(id, responder, work),
            _ => {}
        }
        let qp = self.qps.get_mut(responder.index()).expect("the QP exists");
        let status = match fault {
            Fault::Local(status) => return Attempt::Finished(status),
            Fault::Receive(own, remote) => {
                if let Some(receive) = qp.claimed.take() {
                    self.completions.push(qp.init.recv_cq, qp.failure(receive.summary(), own));
                }
                remote
            }
            Fault::NoReceive if !reliable && !has_waited => return Attempt::Early,
            _ if !reliable => return Attempt::Finished(WcStatus::SUCCESS),
            Fault::Unanswered => return Attempt::Unanswered,
            Fault::NoReceive => {
                if !replace(&mut qp.peer_awaits_receive, true)
                    && let Some(srq) = qp.init.srq.and_then(|srq| self.srqs.get_mut(srq.index()))
                {
                    srq.awaiting_receives.join(responder);
                }
                return Attempt::NotReady(qp.attr.min_rnr_timer);
            }
            Fault::InvalidRequest => {
                self.completions.progress.events.push(qp.event(EventKind::QP_REQUEST_ERROR));
                WcStatus::REMOTE_INVALID_REQUEST
            }
            Fault::Access => {
                self.completions.progress.events.push(qp.event(EventKind::QP_ACCESS_ERROR));
                WcStatus::REMOTE_ACCESS_ERROR
            }
        };
        self.fail_responder(responder, id);
        Attempt::Finished(if reliable { status } else { WcStatus::SUCCESS })
    }
}
