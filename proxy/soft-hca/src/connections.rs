//! The connection manager. soft0 has no IP network: an address is where a guest listens at it.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use univerbs_device::{QpAttrMask as Mask, *};

use crate::SoftHca;
use crate::port::{self, MAX_RD_ATOMIC, check_range};
use crate::transitions::PSN_MASK;

/// 67 ms, as `Connection::new` has it.
const ACK_TIMEOUT: u8 = 14;

#[derive(Default)]
pub struct Connections {
    ids: Slab<Id>,
    /// By port, then address.
    listeners: BTreeMap<(u16, IpAddr), CmId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Listening { backlog: u32 },
    Resolved,
    Connecting,
    Responded,
    Requested,
    Accepting,
    Established,
    Ended,
}

struct Id {
    context: ContextId,
    state: State,
    /// The peer's, or a listener's own.
    address: SocketAddr,
    peer: Option<CmId>,
    own_terms: ConnParam,
    remote: Option<Remote>,
    news: VecDeque<QueuedCmEvent>,
}

/// What the peer has offered.
#[derive(Clone, Copy)]
struct Remote {
    guest: GuestId,
    qp_number: u32,
    terms: ConnParam,
    psn: u32,
    is_client: bool,
}

fn first_psn(id: CmId) -> u32 {
    id.0.wrapping_mul(0x9e37_79b9) & PSN_MASK
}

impl Connections {
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    fn id(&mut self, id: CmId) -> &mut Id {
        self.ids.get_mut(id.0).expect("the identifier exists")
    }

    fn insert(&mut self, context: ContextId, state: State, address: SocketAddr) -> CmId {
        let (peer, own_terms, remote, news) = Default::default();
        CmId(self.ids.insert(Id { context, state, address, peer, own_terms, remote, news }))
    }

    /// The listener at `address`, or one at a wildcard that covers it.
    fn listener_at(&self, address: SocketAddr) -> Option<CmId> {
        let ips = [address.ip(), Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        ips.into_iter().find_map(|ip| self.listeners.get(&(address.port(), ip)).copied())
    }

    fn has_listener_on(&self, port: u16) -> bool {
        let mut from_port_on = self.listeners.range((port, Ipv4Addr::UNSPECIFIED.into())..);
        from_port_on.next().is_some_and(|((other, _), _)| *other == port)
    }
}

impl SoftHca {
    /// Queues at `to` an event about the connection `about`. `cause` is the peer's move.
    fn tell(
        &mut self,
        to: CmId,
        about: CmId,
        kind: CmEventKind,
        status: i32,
        cause: (Step, &[u8]),
    ) {
        let mut private_data = cause.1.to_vec();
        private_data.resize(cause.0.data_bytes(), 0);
        let event = CmEvent::new(kind, status, self.connections.id(about).address);
        let receiver = self.connections.id(to);
        let request = (to != about).then_some(about);
        receiver.news.push_back(QueuedCmEvent { event, private_data, request });
        self.completions.events.push(Event::of_connection(receiver.context));
    }

    fn advance(&mut self, id: CmId, state: State, kind: CmEventKind, cause: (Step, &[u8])) {
        self.connections.id(id).state = state;
        self.tell(id, id, kind, 0, cause);
    }

    fn turn_down(&mut self, id: CmId, reason: RejectReason, private_data: &[u8]) {
        self.connections.id(id).state = State::Ended;
        self.tell(id, id, CmEventKind::REJECTED, reason.0, (Step::REJECT, private_data));
    }

    /// Ends a connection, and tells its peer.
    fn part(&mut self, id: CmId, private_data: &[u8]) {
        let own = self.connections.id(id);
        let state = std::mem::replace(&mut own.state, State::Ended);
        let Some(peer) = own.peer.take() else { return };
        self.connections.id(peer).peer = None;
        match state {
            State::Established => {
                self.advance(peer, State::Ended, CmEventKind::DISCONNECTED, (Step::DISCONNECT, &[]))
            }
            State::Connecting => self.turn_down(peer, RejectReason::GAVE_UP, &[]),
            _ => self.turn_down(peer, RejectReason::BY_THE_PEER, private_data),
        }
    }

    /// Notes what `id` offers, and returns it as its peer is to see it.
    fn offered(&mut self, id: CmId, offer: &StepParam<'_>, state: State) -> Result<Remote> {
        let StepParam { qp_number, terms, .. } = *offer;
        check_range("responder_resources", terms.responder_resources.into(), MAX_RD_ATOMIC.into())?;
        check_range("initiator_depth", terms.initiator_depth.into(), MAX_RD_ATOMIC.into())?;
        let own = self.connections.id(id);
        (own.own_terms, own.state) = (terms, state);
        let guest = *self.contexts.get(own.context.0).expect("the context exists");
        Ok(Remote {
            guest,
            qp_number,
            terms,
            psn: first_psn(id),
            is_client: state == State::Connecting,
        })
    }

    fn request(&mut self, id: CmId, offer: &StepParam<'_>) -> Result<()> {
        let remote = self.offered(id, offer, State::Connecting)?;
        let address = self.connections.id(id).address;
        let Some(listener) = self.connections.listener_at(address) else {
            self.turn_down(id, RejectReason::NO_LISTENER, &[]);
            return Ok(());
        };
        let Id { context, state, ref news, .. } = *self.connections.id(listener);
        if state == (State::Listening { backlog: news.len() as u32 }) {
            self.turn_down(id, RejectReason::BY_THE_PEER, &[]);
            return Ok(());
        }
        let source = SocketAddr::new(Ipv6Addr::from(port::gid(remote.guest)).into(), 0);
        let child = self.connections.insert(context, State::Requested, source);
        self.connections.id(id).peer = Some(child);
        let passive = self.connections.id(child);
        (passive.peer, passive.remote) = (Some(id), Some(remote));
        self.tell(
            listener,
            child,
            CmEventKind::CONNECT_REQUEST,
            0,
            (Step::CONNECT, offer.private_data),
        );
        Ok(())
    }
}

impl ConnectionManager for SoftHca {
    fn resolve(&mut self, context: ContextId, peer: SocketAddr) -> Result<CmId> {
        let id = self.connections.insert(context, State::Resolved, peer);
        self.advance(id, State::Resolved, CmEventKind::ROUTE_RESOLVED, (Step::default(), &[]));
        Ok(id)
    }

    fn listen(&mut self, context: ContextId, address: SocketAddr, backlog: u32) -> Result<CmId> {
        let connections = &mut self.connections;
        let overlaps = address.ip().is_unspecified() && connections.has_listener_on(address.port());
        if overlaps || connections.listener_at(address).is_some() {
            return Err(Error::new(Errno::EADDRINUSE, format!("{address} has a listener already")));
        }
        let id = connections.insert(context, State::Listening { backlog }, address);
        connections.listeners.insert((address.port(), address.ip()), id);
        Ok(id)
    }

    fn qp_change(&mut self, id: CmId, state: QpState) -> Result<QpChange> {
        let Id { remote, peer, own_terms, .. } = *self.connections.id(id);
        let mut attr = QpAttr { state, port: 1, ..QpAttr::default() };
        if state == QpState::INIT {
            return Ok(QpChange {
                mask: Mask::STATE | Mask::PORT | Mask::PKEY_INDEX | Mask::ACCESS,
                attr,
            });
        }
        let remote =
            peer.and(remote).ok_or_else(|| Error::invalid("the connection has no peer"))?;
        let (dlid, dgid) = (port::lid(remote.guest), port::gid(remote.guest));
        attr.address = AddressAttr { dlid, dgid, port: 1, ..AddressAttr::default() };
        (attr.path_mtu, attr.dest_qpn, attr.timeout) = (port::MTU, remote.qp_number, ACK_TIMEOUT);
        (attr.rq_psn, attr.sq_psn) = (remote.psn, first_psn(id));
        attr.max_dest_rd_atomic = remote.terms.initiator_depth;
        attr.max_rd_atomic = remote.terms.responder_resources;
        attr.retry_count =
            if remote.is_client { remote.terms } else { own_terms }.retry_count.min(7);
        attr.rnr_retry = remote.terms.rnr_retry.min(7);
        let mask = match state {
            QpState::RTR => {
                Mask::ADDRESS
                    | Mask::PATH_MTU
                    | Mask::DEST_QPN
                    | Mask::RQ_PSN
                    | Mask::MAX_DEST_RD_ATOMIC
                    | Mask::MIN_RNR_TIMER
            }
            _ => {
                Mask::SQ_PSN
                    | Mask::TIMEOUT
                    | Mask::RETRY_COUNT
                    | Mask::RNR_RETRY
                    | Mask::MAX_RD_ATOMIC
            }
        };
        Ok(QpChange { mask: mask | Mask::STATE, attr })
    }

    fn step(&mut self, id: CmId, step: Step, offer: &StepParam<'_>) -> Result<()> {
        let (Id { state, peer, .. }, cause) =
            (&*self.connections.id(id), (step, offer.private_data));
        match (step, *state, *peer) {
            (Step::CONNECT, State::Resolved, _) => self.request(id, offer)?,
            (Step::ACCEPT, State::Requested, Some(peer)) => {
                self.connections.id(peer).remote =
                    Some(self.offered(id, offer, State::Accepting)?);
                self.advance(peer, State::Responded, CmEventKind::CONNECT_RESPONSE, cause);
            }
            (Step::ESTABLISH, State::Responded, Some(peer)) => {
                self.connections.id(id).state = State::Established;
                self.advance(peer, State::Established, CmEventKind::ESTABLISHED, cause);
            }
            (Step::REJECT, State::Requested, _) => self.part(id, offer.private_data),
            (Step::DISCONNECT, State::Established, _) => {
                self.part(id, &[]);
                self.advance(id, State::Ended, CmEventKind::DISCONNECTED, cause);
            }
            (Step::DISCONNECT, State::Ended, _) => {}
            (_, state, _) => {
                return Err(Error::invalid(format!(
                    "a connection in state {state:?} cannot {step}"
                )));
            }
        }
        Ok(())
    }

    fn get_event(&mut self, id: CmId) -> Option<QueuedCmEvent> {
        self.connections.id(id).news.pop_front()
    }

    fn destroy_id(&mut self, id: CmId) {
        let Id { state, address, .. } = *self.connections.id(id);
        if matches!(state, State::Listening { .. }) {
            self.connections.listeners.remove(&(address.port(), address.ip()));
        }
        self.part(id, &[]);
        let news = self.connections.ids.remove(id.0).into_iter().flat_map(|id| id.news);
        news.filter_map(|news| news.request).for_each(|request| self.destroy_id(request));
    }
}
