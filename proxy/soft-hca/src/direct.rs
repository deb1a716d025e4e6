//! The usual request on RC or UC: a short one that succeeds, with one piece of memory at each end.
//!
//! These run inside the post, along a route that an earlier message has checked. A request that
//! is anything else has no effect here. It takes the way through `connected`, which knows the faults.

use slab::Slab;
use univerbs_device::{
    Access, Data, Opcode, QpId, SendFlags, SendList, SendRequest, Sge, Target, WcOpcode,
};

use crate::SoftHca;
use crate::attempt::{IMMEDIATE_BYTES, send_completion};
use crate::copy::{Source, Span, copy_whole};
use crate::keys::Keys;
use crate::queues::{Completions, Qp, Srq};
use crate::route::Route;

impl SoftHca {
    /// Runs the usual requests at the start of `list`, and returns how many they were.
    #[inline(always)]
    pub(crate) fn run_directly(&mut self, id: QpId, list: &SendList) -> usize {
        let qp = self.qp(id);
        if !qp.can_send_at_once() {
            return 0;
        }
        let send_cq = qp.init.send_cq;
        let Some(route) = self.known_route(id) else { return 0 };
        let Self { keys, qps, srqs, completions, .. } = self;
        let Some(responder) = qps.get_mut(route.responder.index()) else { return 0 };
        let mut ends = Ends { route: &route, keys, responder, srqs, completions, touched: false };

        let (mut done, mut packets) = (0, 0);
        for (request, data) in list {
            let Some(length) = ends.run(request, *data) else { break };
            if request.flags.contains(SendFlags::SIGNALLED) {
                let wc = send_completion(request, route.source_qp, length);
                ends.completions.push(send_cq, wc);
            }
            (done, packets) = (done + 1, packets + route.packets(length));
        }
        if ends.touched {
            self.note_touched(route.responder_guest);
        }
        self.advance_psns(&route, packets);
        done
    }
}

/// What the requests of one connection act on.
struct Ends<'a> {
    route: &'a Route,
    keys: &'a Keys,
    responder: &'a mut Qp,
    srqs: &'a mut Slab<Srq>,
    completions: &'a mut Completions,
    /// A WRITE or an atomic has changed the responder's memory.
    touched: bool,
}

impl<'a> Ends<'a> {
    /// Returns the message's length, or nothing if the request is not a usual one.
    #[inline(always)]
    fn run(&mut self, request: &SendRequest, data: Data<'a>) -> Option<usize> {
        match (request.opcode, request.target) {
            (Opcode::WRITE, Target::Memory { address, rkey }) => {
                let from = self.source(data)?;
                copy_whole(from, self.remote(address, rkey, from.len(), Access::REMOTE_WRITE)?)?;
                self.touched = true;
                Some(from.len())
            }
            (Opcode::SEND | Opcode::SEND_WITH_IMMEDIATE, _) => {
                let from = self.source(data)?;
                let receive = self.responder.next_receive(self.srqs)?;
                let [sge] = &receive.sges[..] else { return None };
                copy_whole(from, self.keys.piece(receive.pd, sge)?)?;
                self.complete_receive(request, from.len(), WcOpcode::RECEIVE)
            }
            (Opcode::READ, Target::Memory { address, rkey }) if self.route.has_read_depth => {
                let to = self.local(data)?;
                copy_whole(self.remote(address, rkey, to.len(), Access::REMOTE_READ)?, to)?;
                Some(to.len())
            }
            (opcode, Target::Atomic { address, rkey, compare_add, swap })
                if self.route.has_read_depth =>
            {
                let to = self.local(data).filter(|to| to.len() == 8)?;
                let word = self.remote(address, rkey, 8, Access::REMOTE_ATOMIC)?;
                let old = word.update(opcode, compare_add, swap)?;
                self.touched = true;
                copy_whole(Source::of(&old.to_ne_bytes()), to).map(|()| 8)
            }
            (Opcode::WRITE_WITH_IMMEDIATE, Target::Memory { address, rkey }) => {
                let from = self.source(data)?;
                self.responder.next_receive(self.srqs)?;
                copy_whole(from, self.remote(address, rkey, from.len(), Access::REMOTE_WRITE)?)?;
                self.touched = true;
                self.complete_receive(request, from.len(), WcOpcode::RECEIVE_WRITE_IMMEDIATE)
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn source(&self, data: Data<'a>) -> Option<Source<'a>> {
        match data {
            Data::Inline(bytes) => Some(Source::of(bytes)),
            Data::Registered(_) => self.local(data),
        }
    }

    #[inline(always)]
    fn local<const W: bool>(&self, data: Data<'a>) -> Option<Span<'a, W>> {
        match data {
            Data::Registered([sge]) if sge.length as usize <= IMMEDIATE_BYTES => {
                self.keys.piece(self.route.local_pd, sge)
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn remote<const W: bool>(
        &self,
        address: u64,
        rkey: u32,
        length: usize,
        access: Access,
    ) -> Option<Span<'a, W>> {
        let Route { responder_pd, responder_number, .. } = *self.route;
        let sge = Sge { address, length: length as u32, lkey: rkey };
        let span = self.keys.remote(responder_pd, responder_number, sge, access)?;
        self.route.access.contains(access).then_some(span)
    }

    /// Completes the responder's next receive, and returns `length`.
    #[inline(always)]
    fn complete_receive(
        &mut self,
        request: &SendRequest,
        length: usize,
        opcode: WcOpcode,
    ) -> Option<usize> {
        let id = self.responder.take_receive(self.srqs, &mut self.completions.progress.events)?.id;
        let wc = self.route.receive_completion(request, id, length, opcode);
        self.completions.push(self.responder.init.recv_cq, wc);
        Some(length)
    }
}
