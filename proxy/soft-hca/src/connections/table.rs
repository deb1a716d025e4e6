//! Identifiers, and the handshakes between them. Both ends of a connection are in this table, so a
//! message to the peer is just an event in the peer's queue.

use std::net::{Ipv6Addr, SocketAddr};

use slab::Slab;
use univerbs_device::*;

use super::held::HeldRequests;
use super::ports::{Binding, Ports};
use crate::port::{self, MAX_RD_ATOMIC, PSN_MASK, check_range};

/// As a READ depth, it asks for the device's limit (`RDMA_MAX_RESP_RES`, `RDMA_MAX_INIT_DEPTH`).
const DEVICE_LIMIT: u8 = u8::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Idle,
    Bound,
    Listening {
        backlog: u32,
    },
    AddressResolved,
    RouteResolved,
    /// A client waits for the answer to its request.
    Connecting,
    /// A client has been accepted, and has yet to establish the connection.
    Responded,
    /// A request waits for its server's decision.
    Requested,
    /// A server has accepted, and waits for the client to establish the connection.
    Accepting,
    Established,
    Ended,
}

pub struct Id {
    pub shared: CmIdState,
    pub guest: GuestId,
    pub state: State,
    pub local_address: Option<SocketAddr>,
    pub peer_address: Option<SocketAddr>,
    /// The other end, until either leaves.
    pub peer: Option<CmId>,
    pub remote: Option<Remote>,
    /// The client's choice, which holds for both ends.
    pub retry_count: u8,
    /// Also the client's choice.
    pub type_of_service: u8,
    pub ack_timeout: Option<u8>,
    pub reuse_address: bool,
    pub af_only: bool,
    /// A client's request and its private data, until they reach a listener.
    request: Option<(Remote, Vec<u8>)>,
}

/// What the peer said in its request or acceptance.
#[derive(Clone, Copy)]
pub struct Remote {
    pub guest: GuestId,
    pub qp_number: u32,
    pub has_srq: bool,
    pub psn: u32,
    /// With the two READ depths swapped, so that they are ours.
    pub param: ConnParam,
}

pub fn first_psn(id: CmId) -> u32 {
    id.0.wrapping_mul(0x9e37_79b9) & PSN_MASK
}

impl Id {
    pub fn new(shared: CmIdState, guest: GuestId) -> Self {
        Self {
            shared,
            guest,
            state: State::Idle,
            local_address: None,
            peer_address: None,
            peer: None,
            remote: None,
            retry_count: 0,
            type_of_service: 0,
            ack_timeout: None,
            reuse_address: false,
            af_only: false,
            request: None,
        }
    }

    pub fn binding(&self, id: CmId, address: SocketAddr) -> Binding {
        let Self { guest, reuse_address, af_only, .. } = *self;
        Binding { id, guest, address, reuse_address, af_only, listens: false }
    }

    /// The GID of its guest's port as an IP address.
    pub fn own_ip(&self) -> Ipv6Addr {
        port::gid(self.guest).into()
    }

    /// The way to the port of `guest`.
    pub fn path_to(&self, guest: GuestId) -> AddressAttr {
        let (dlid, dgid, traffic_class) =
            (port::lid(guest), port::gid(guest), self.type_of_service);
        AddressAttr { dlid, dgid, traffic_class, port: 1, ..AddressAttr::default() }
    }

    pub fn cannot(&self, action: impl std::fmt::Display) -> Error {
        Error::invalid(format!("an identifier in state {:?} cannot {action}", self.state))
    }

    /// An event that brings the peer's `step`, with its private data.
    fn event_for(&self, kind: CmEventKind, status: i32, step: Step, data: &[u8]) -> QueuedCmEvent {
        let mut event = QueuedCmEvent::new(kind, status, self.peer_address);
        event.private_data = data.to_vec();
        event.private_data.resize(step.data_bytes(self.shared.port_space), 0);
        let record = &mut event.record;
        match (self.remote, self.shared.port_space, step) {
            (Some(remote), PortSpace::TCP, Step::CONNECT | Step::ACCEPT) => {
                (record.qp_number, record.param) = (remote.qp_number, remote.param);
                record.has_srq = remote.has_srq.into();
            }
            (Some(remote), PortSpace::UDP, Step::ACCEPT) => {
                (record.qp_number, record.qkey) = (remote.qp_number, UDP_QKEY);
                record.address = self.path_to(remote.guest);
            }
            _ => {}
        }
        event
    }
}

#[derive(Default)]
pub struct Connections {
    ids: Slab<Id>,
    pub(super) ports: Ports,
    pub held: HeldRequests,
    /// The wake-ups that the call in progress has caused.
    pub(super) wake_ups: Vec<Event>,
}

impl Connections {
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    pub(super) fn id(&mut self, id: CmId) -> &mut Id {
        &mut self.ids[id.index()]
    }

    pub(super) fn insert(&mut self, id: Id) -> CmId {
        CmId(self.ids.insert(id) as u32)
    }

    pub(super) fn queue(&mut self, id: CmId, event: QueuedCmEvent) {
        let wake_up = self.id(id).shared.push(event);
        self.wake_ups.extend(wake_up);
    }

    /// Moves `id` to `state`, and tells its guest with an event that carries no message.
    pub(super) fn advance(&mut self, id: CmId, state: State, kind: CmEventKind) {
        let own = self.id(id);
        own.state = state;
        let event = QueuedCmEvent::new(kind, 0, own.peer_address);
        self.queue(id, event);
    }

    pub(super) fn release_port(&mut self, id: CmId) {
        let Id { local_address, shared: CmIdState { port_space, .. }, .. } = *self.id(id);
        self.ports.release(port_space, local_address.map_or(0, |address| address.port()), id);
    }

    pub(super) fn step(&mut self, id: CmId, step: Step, param: &StepParam<'_>) -> Result<()> {
        let own = self.id(id);
        match (step, own.state, own.peer) {
            (Step::CONNECT, State::RouteResolved, _) => self.connect(id, param)?,
            (Step::ACCEPT, State::Requested, Some(client)) => self.accept(id, client, param)?,
            (Step::ESTABLISH, State::Responded, Some(server)) => {
                own.state = State::Established;
                if let Id { guest, peer_address: Some(address), .. } = *own {
                    self.held.add_connection(guest, address, id);
                }
                self.advance(server, State::Established, CmEventKind::ESTABLISHED);
            }
            // Linux cannot tell that the client of a UDP request has left, and answers it all the same.
            (Step::ACCEPT, State::Requested, None) => own.state = State::Ended,
            (Step::REJECT, State::Requested | State::Responded, _) => {
                self.end(id, param.private_data)
            }
            (Step::DISCONNECT, State::Established, _) => {
                self.end(id, &[]);
                self.advance(id, State::Ended, CmEventKind::DISCONNECTED);
            }
            // Linux reports success, and sends nothing, if a connection is not or no longer established.
            (
                Step::DISCONNECT,
                State::Connecting
                | State::Responded
                | State::Requested
                | State::Accepting
                | State::Ended,
                _,
            ) => {}
            _ => return Err(own.cannot(step)),
        }
        Ok(())
    }

    pub(super) fn destroy(&mut self, id: CmId) {
        self.release_port(id);
        self.held.release(id);
        self.end(id, &[]);
        let requests = self.ids.remove(id.index()).shared.into_requests();
        requests.for_each(|request| self.destroy(request));
    }

    /// Checks what `id` asks for, and returns it as its peer is to see it.
    fn as_remote(&mut self, id: CmId, param: &StepParam<'_>) -> Result<Remote> {
        let StepParam { qp_number, has_srq, conn, .. } = *param;
        let own = self.id(id);
        let depth = |name, depth: u8| match depth {
            _ if own.shared.port_space == PortSpace::UDP => Ok(0),
            DEVICE_LIMIT => Ok(MAX_RD_ATOMIC),
            _ => check_range(name, depth.into(), MAX_RD_ATOMIC.into()).map(|()| depth),
        };
        let param = ConnParam {
            initiator_depth: depth("responder_resources", conn.responder_resources)?,
            responder_resources: depth("initiator_depth", conn.initiator_depth)?,
            retry_count: conn.retry_count.min(7),
            rnr_retry: conn.rnr_retry.min(7),
        };
        Ok(Remote { guest: own.guest, qp_number, has_srq, psn: first_psn(id), param })
    }

    fn connect(&mut self, id: CmId, param: &StepParam<'_>) -> Result<()> {
        let remote = self.as_remote(id, param)?;
        let client = self.id(id);
        (client.state, client.retry_count) = (State::Connecting, remote.param.retry_count);
        client.request = Some((remote, param.private_data.to_vec()));
        let (space, server) = (client.shared.port_space, client.peer_address);
        match server {
            Some(to) if self.may_listen_soon(space, to, remote.guest) => {
                self.held.hold(id, (space, to.port()))
            }
            _ => self.deliver_request(id),
        }
        Ok(())
    }

    /// Whether nothing listens at `address`, though a server shows that it is there.
    fn may_listen_soon(&self, space: PortSpace, address: SocketAddr, client: GuestId) -> bool {
        self.ports.listener_at(space, address).is_none()
            && (self.ports.is_bound(space, address) || self.held.is_connected(client, address))
    }

    /// Hands the request of `id` to its listener, or rejects it.
    pub(super) fn deliver_request(&mut self, id: CmId) {
        self.held.release(id);
        let client = self.id(id);
        let Some((remote, private_data)) = client.request.take() else { return };
        let Id { local_address, peer_address, retry_count, type_of_service, .. } = *client;
        let space = client.shared.port_space;

        let Some(listener_id) = peer_address.and_then(|to| self.ports.listener_at(space, to))
        else {
            return self.reject(id, RejectReason::NO_LISTENER, &[]);
        };
        let listener = self.id(listener_id);
        let waiting = listener.shared.events.len();
        if matches!(listener.state, State::Listening { backlog } if waiting >= backlog as usize) {
            return self.reject(id, RejectReason::BY_THE_PEER, &[]);
        }
        let server = Id {
            state: State::Requested,
            local_address: peer_address,
            peer_address: local_address,
            peer: Some(id),
            remote: Some(remote),
            retry_count,
            type_of_service,
            ..Id::new(CmIdState::new(listener.shared.context, space, None), listener.guest)
        };
        let event = server.event_for(CmEventKind::CONNECT_REQUEST, 0, Step::CONNECT, &private_data);
        let request = Some(self.insert(server));
        self.id(id).peer = request;
        self.queue(listener_id, QueuedCmEvent { request, ..event });
    }

    fn accept(&mut self, id: CmId, client_id: CmId, param: &StepParam<'_>) -> Result<()> {
        let remote = self.as_remote(id, param)?;
        let client = self.id(client_id);
        client.remote = Some(remote);
        // In the UDP port space the answer is the last message, and no connection remains.
        let is_last = client.shared.port_space == PortSpace::UDP;
        let kind = if is_last { CmEventKind::ESTABLISHED } else { CmEventKind::CONNECT_RESPONSE };
        let event = client.event_for(kind, 0, Step::ACCEPT, param.private_data);
        self.queue(client_id, event);
        for (end, next) in [(id, State::Accepting), (client_id, State::Responded)] {
            let end = self.id(end);
            (end.state, end.peer) = if is_last { (State::Ended, None) } else { (next, end.peer) };
        }
        Ok(())
    }

    /// Ends the handshake of `id`, and tells its guest why.
    fn reject(&mut self, id: CmId, reason: RejectReason, private_data: &[u8]) {
        let own = self.id(id);
        let (kind, status) = match (own.shared.port_space, reason) {
            (PortSpace::TCP, _) => (CmEventKind::REJECTED, reason.0),
            (_, RejectReason::GAVE_UP) => return,
            (_, RejectReason::NO_LISTENER) => (CmEventKind::UNREACHABLE, SidrStatus::NO_LISTENER.0),
            _ => (CmEventKind::UNREACHABLE, SidrStatus::REJECTED.0),
        };
        own.state = State::Ended;
        let event = own.event_for(kind, status, Step::REJECT, private_data);
        self.queue(id, event);
    }

    /// Ends a connection or a handshake, and tells the peer.
    fn end(&mut self, id: CmId, private_data: &[u8]) {
        let own = self.id(id);
        let state = std::mem::replace(&mut own.state, State::Ended);
        let Some(peer) = own.peer.take() else { return };
        self.id(peer).peer = None;
        for end in [id, peer] {
            if let Id { guest, peer_address: Some(address), .. } = *self.id(end) {
                self.held.remove_connection(guest, address, end);
            }
        }
        match state {
            State::Established => self.advance(peer, State::Ended, CmEventKind::DISCONNECTED),
            State::Connecting => self.reject(peer, RejectReason::GAVE_UP, &[]),
            _ => self.reject(peer, RejectReason::BY_THE_PEER, private_data),
        }
    }
}
