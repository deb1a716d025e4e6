//! The two ends of a connection, and whether they fit together.

use univerbs_device::{Access, GuestId, PdId, QpId, QpType, SendRequest, WcOpcode, WorkCompletion};

use crate::SoftHca;
use crate::attempt::describe_in;
use crate::port::{self, PSN_MASK};

/// A connection that is in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub requester: QpId,
    pub source_qp: u32,
    pub local_pd: PdId,
    pub responder: QpId,
    pub responder_number: u32,
    pub responder_pd: PdId,
    pub responder_guest: GuestId,
    /// What the responder's QP allows.
    pub access: Access,
    /// Both ends allow READs and atomics to be in flight.
    pub has_read_depth: bool,
    /// The logarithm of the path's MTU.
    mtu_order: u32,
    slid: u16,
    sl: u8,
    pkey_index: u16,
}

impl Route {
    /// How many packets a message of `length` bytes takes.
    #[inline(always)]
    pub fn packets(&self, length: usize) -> u32 {
        (length.saturating_sub(1) >> self.mtu_order) as u32 + 1
    }

    /// The completion of the receive `id`, which `request` has used.
    #[inline(always)]
    pub fn receive_completion(
        &self,
        request: &SendRequest,
        id: u64,
        length: usize,
        opcode: WcOpcode,
    ) -> WorkCompletion {
        let Self { source_qp, responder_number: qp_number, slid, sl, pkey_index, .. } = *self;
        let wc = WorkCompletion { id, opcode, qp_number, ..Default::default() };
        WorkCompletion { source_qp, slid, sl, pkey_index, ..describe_in(wc, request, length) }
    }
}

impl SoftHca {
    /// The QP numbered `number`, found by way of the hint in QP `id`.
    #[inline(always)]
    pub(crate) fn find_qp(&mut self, id: QpId, number: u32) -> Option<QpId> {
        let hint = self.qp(id).peer_hint;
        if self.qps.get(hint.index()).is_some_and(|qp| qp.number == number) {
            return Some(hint);
        }
        self.look_up_qp(id, number)
    }

    #[inline(never)]
    fn look_up_qp(&mut self, id: QpId, number: u32) -> Option<QpId> {
        self.qp(id).peer_hint = *self.qps_by_number.get(&number)?;
        Some(self.qp(id).peer_hint)
    }

    /// The route of QP `id`, if a message has gone along it and neither end has changed since.
    #[inline(always)]
    pub(crate) fn known_route(&mut self, id: QpId) -> Option<Route> {
        let known = self.qp(id).route?;
        debug_assert_eq!(Some(known), self.find_route(id));
        Some(known)
    }

    /// Call it before any change to the attributes of QP `id`, except for its traffic's PSNs.
    pub(crate) fn forget_routes(&mut self, id: QpId) {
        let qp = self.qp(id);
        let (number, peer_number) = (qp.number, qp.attr.dest_qpn);
        qp.route = None;
        if let Some(&peer) = self.qps_by_number.get(&peer_number) {
            self.qp(peer).route.take_if(|route| route.responder_number == number);
        }
    }

    /// A responder listens only to the QP and the port that it is connected to.
    pub(crate) fn find_route(&mut self, id: QpId) -> Option<Route> {
        let number = self.qp(id).attr.dest_qpn;
        let responder = self.find_qp(id, number)?;
        let (qp, peer) = (self.qps.get(id.index())?, self.qps.get(responder.index())?);
        let connected = peer.is_receiving()
            && peer.attr.dest_qpn == qp.number
            && peer.peer_guest == Some(qp.guest)
            && qp.peer_guest == Some(peer.guest)
            && peer.init.transport == qp.init.transport
            && peer.attr.pkey_index == qp.attr.pkey_index
            && (peer.attr.rq_psn == qp.attr.sq_psn || qp.init.transport == QpType::UC);
        connected.then(|| Route {
            requester: id,
            source_qp: qp.number,
            local_pd: qp.pd,
            responder,
            responder_number: number,
            responder_pd: peer.pd,
            responder_guest: peer.guest,
            access: peer.attr.access,
            has_read_depth: qp.attr.max_rd_atomic > 0 && peer.attr.max_dest_rd_atomic > 0,
            mtu_order: 7 + u32::from(qp.attr.path_mtu.0),
            slid: port::lid(qp.guest),
            sl: qp.attr.address.sl,
            pkey_index: peer.attr.pkey_index,
        })
    }

    /// Moves both ends' packet sequence numbers on.
    #[inline(always)]
    pub(crate) fn advance_psns(&mut self, route: &Route, packets: u32) {
        if packets > 0 {
            let attr = &mut self.qp(route.requester).attr;
            attr.sq_psn = (attr.sq_psn + packets) & PSN_MASK;
            self.qp(route.responder).attr.rq_psn = attr.sq_psn;
        }
    }

    /// Notes that `guest` may be asleep for the memory that has just changed.
    #[inline(always)]
    pub(crate) fn note_touched(&mut self, guest: GuestId) {
        if self.completions.progress.touched_guests.last() != Some(&guest) {
            self.completions.progress.touched_guests.push(guest);
        }
    }
}
