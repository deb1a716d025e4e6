//! The connection manager. soft0 has no IP network: an address is wherever a guest listens at it,
//! and every address resolves at once.

mod held;
mod ports;
mod table;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use univerbs_device::{QpAttrMask as Mask, *};

use self::ports::{Binding, FIRST_EPHEMERAL_PORT};
pub use self::table::Connections;
use self::table::{Id, State, first_psn};
use crate::SoftHca;
use crate::port::{self, FIRST_MULTICAST_LID};

/// 67 ms, as the guest library's `Connection::new` has it.
const DEFAULT_ACK_TIMEOUT: u8 = 14;
/// The LIDs from the first multicast one on, less the permissive LID 0xffff.
const MULTICAST_LIDS: u128 = 0x3fff;

/// The GID and LID of a multicast group. They follow from its IP address, so groups need no table
/// that a guest could fill. Groups may share a LID, since the GID tells them apart.
fn group_address(group: IpAddr) -> AddressAttr {
    let gid = match group {
        // IPoIB's mapping, with the byte by which Linux marks the UDP port space.
        IpAddr::V4(ip) => 0xff12_401b_ffff_0001 << 64 | u128::from(ip.to_bits() & 0x0fff_ffff),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    AddressAttr {
        dgid: Ipv6Addr::from_bits(gid).into(),
        dlid: FIRST_MULTICAST_LID + (gid % MULTICAST_LIDS) as u16,
        is_global: 1,
        hop_limit: 1,
        port: 1,
        ..AddressAttr::default()
    }
}

impl Id {
    /// As on Linux, a wildcard address ties an identifier to no port of a device.
    fn is_on_port(&self) -> bool {
        self.local_address.is_some_and(|address| !address.ip().is_unspecified())
    }
}

impl SoftHca {
    /// Runs `change`, and passes on the wake-ups for the events that it has queued.
    fn change_connections<T>(&mut self, change: impl FnOnce(&mut Connections) -> T) -> T {
        let outcome = change(&mut self.connections);
        self.completions.progress.events.append(&mut self.connections.wake_ups);
        outcome
    }

    /// Rejects one request whose server has not listened in time.
    #[cold]
    pub(crate) fn expire_held_request(&mut self) {
        if let Some(id) = self.connections.held.first_overdue() {
            self.change_connections(|connections| connections.deliver_request(id));
        }
    }
}

impl ConnectionManager for SoftHca {
    fn create_id(&mut self, context: ContextId, space: PortSpace, cookie: Cookie) -> Result<CmId> {
        let guest = *self.contexts.get(context.index()).expect("the context exists");
        let id = Id::new(CmIdState::new(context, space, Some(cookie)), guest);
        Ok(self.connections.insert(id))
    }

    fn destroy_id(&mut self, id: CmId) {
        self.change_connections(|connections| connections.destroy(id));
    }

    fn state(&mut self, id: CmId) -> &mut CmIdState {
        &mut self.connections.id(id).shared
    }

    fn query_id(&mut self, id: CmId) -> CmIdAttr {
        let own = self.connections.id(id);
        let attr = CmIdAttr {
            port_space: own.shared.port_space,
            local: own.local_address.map(Into::into).unwrap_or_default(),
            peer: own.peer_address.map(Into::into).unwrap_or_default(),
            dgid: own.remote.map(|remote| port::gid(remote.guest)).unwrap_or_default(),
            ..CmIdAttr::default()
        };
        if own.is_on_port() {
            CmIdAttr { sgid: port::gid(own.guest), pkey: port::PKEYS[0], port: 1, ..attr }
        } else {
            attr
        }
    }

    fn set_option(&mut self, id: CmId, option: CmOption, value: u8) -> Result<()> {
        let own = self.connections.id(id);
        let is_on = value != 0;
        match (option, own.state) {
            (CmOption::TYPE_OF_SERVICE, _) => own.type_of_service = value,
            (CmOption::ACK_TIMEOUT, _) => own.ack_timeout = Some(value),
            (CmOption::AF_ONLY, State::Idle | State::Bound) => own.af_only = is_on,
            (CmOption::REUSE_ADDRESS, State::Idle) => own.reuse_address = is_on,
            (CmOption::REUSE_ADDRESS, State::Bound) if is_on => own.reuse_address = true,
            _ => return Err(own.cannot(format_args!("change its option \"{option}\""))),
        }
        let (State::Bound, Some(address)) = (own.state, own.local_address) else { return Ok(()) };
        let (space, binding) = (own.shared.port_space, own.binding(id, address));
        self.connections.ports.update(space, binding)
    }

    fn bind_addr(&mut self, id: CmId, address: SocketAddr) -> Result<()> {
        let own = self.connections.id(id);
        if own.state != State::Idle {
            return Err(own.cannot("bind"));
        }
        let (space, binding) = (own.shared.port_space, own.binding(id, address));
        let address = self.connections.ports.bind(space, binding)?;
        let own = self.connections.id(id);
        (own.state, own.local_address) = (State::Bound, Some(address));
        Ok(())
    }

    fn listen(&mut self, id: CmId, backlog: u32) -> Result<()> {
        let own = self.connections.id(id);
        let (State::Bound, Some(address)) = (own.state, own.local_address) else {
            return Err(own.cannot("listen"));
        };
        let (space, binding) = (own.shared.port_space, own.binding(id, address));
        self.connections.ports.update(space, Binding { listens: true, ..binding })?;
        self.connections.id(id).state = State::Listening { backlog };
        while let Some(client) = self.connections.held.oldest_at((space, address.port())) {
            self.change_connections(|connections| connections.deliver_request(client));
        }
        Ok(())
    }

    fn resolve_addr(&mut self, id: CmId, peer: SocketAddr, _timeout_ms: u32) -> Result<()> {
        let own = self.connections.id(id);
        let source = match (own.state, own.local_address) {
            (State::Idle, _) => (own.own_ip(), id.0 as u16 | FIRST_EPHEMERAL_PORT).into(),
            (State::Bound, Some(bound)) if bound.is_ipv4() != peer.is_ipv4() => {
                return Err(Error::invalid(format!("{bound} and {peer} differ in IP version")));
            }
            // Every address is local here, and Linux sends to a local address from that address.
            (State::Bound, Some(bound)) if !own.is_on_port() => (peer.ip(), bound.port()).into(),
            (State::Bound, Some(bound)) => bound,
            _ => return Err(own.cannot("resolve an address")),
        };
        // Nothing is ever sent to a client's port, so a guest's clients do not use up its bindings.
        self.connections.release_port(id);
        let own = self.connections.id(id);
        (own.local_address, own.peer_address) = (Some(source), Some(peer));
        self.change_connections(|connections| {
            connections.advance(id, State::AddressResolved, CmEventKind::ADDRESS_RESOLVED);
        });
        Ok(())
    }

    fn resolve_route(&mut self, id: CmId, _timeout_ms: u32) -> Result<()> {
        let own = self.connections.id(id);
        if own.state != State::AddressResolved {
            return Err(own.cannot("resolve a route"));
        }
        self.change_connections(|connections| {
            connections.advance(id, State::RouteResolved, CmEventKind::ROUTE_RESOLVED);
        });
        Ok(())
    }

    fn init_qp_attr(&mut self, id: CmId, state: QpState) -> Result<QpChange> {
        let own = self.connections.id(id);
        let attr = QpAttr { state, port: 1, ..QpAttr::default() };
        let init = Mask::STATE | Mask::PORT | Mask::PKEY_INDEX;
        if own.peer_address.is_none() && !own.is_on_port() {
            return Err(own.cannot("give attributes for a queue pair without an address"));
        } else if own.shared.port_space == PortSpace::UDP {
            return Ok(QpChange {
                mask: init | Mask::QKEY,
                attr: QpAttr { qkey: UDP_QKEY, ..attr },
            });
        } else if state == QpState::INIT {
            // As on Linux, the peer has access once it is known, and may READ if it asked to.
            let access = match own.remote.map(|remote| remote.param.responder_resources) {
                None => Access::empty(),
                Some(0) => Access::REMOTE_WRITE,
                Some(_) => Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC,
            };
            return Ok(QpChange { mask: init | Mask::ACCESS, attr: QpAttr { access, ..attr } });
        }
        let remote =
            own.peer.and(own.remote).ok_or_else(|| Error::invalid("the connection has no peer"))?;
        let attr = QpAttr {
            address: own.path_to(remote.guest),
            path_mtu: port::MTU,
            dest_qpn: remote.qp_number,
            rq_psn: remote.psn,
            sq_psn: first_psn(id),
            timeout: own.ack_timeout.unwrap_or(DEFAULT_ACK_TIMEOUT),
            max_dest_rd_atomic: remote.param.responder_resources,
            max_rd_atomic: remote.param.initiator_depth,
            retry_count: own.retry_count,
            rnr_retry: remote.param.rnr_retry,
            ..attr
        };
        let mask = if state == QpState::RTR {
            let path = Mask::ADDRESS | Mask::PATH_MTU | Mask::DEST_QPN;
            path | Mask::RQ_PSN | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER
        } else {
            Mask::SQ_PSN | Mask::TIMEOUT | Mask::RETRY_COUNT | Mask::RNR_RETRY | Mask::MAX_RD_ATOMIC
        };
        Ok(QpChange { mask: mask | Mask::STATE, attr })
    }

    fn step(&mut self, id: CmId, step: Step, param: &StepParam<'_>) -> Result<()> {
        self.change_connections(|connections| connections.step(id, step, param))
    }

    fn join_multicast(&mut self, id: CmId, group: IpAddr, _send_only: bool) -> Result<()> {
        let own = self.connections.id(id);
        if !matches!(own.state, State::Bound | State::AddressResolved) || !own.is_on_port() {
            return Err(own.cannot("join a group: bind it to an address, or resolve the group"));
        }
        own.shared.add_group(group)?;
        let mut event = QueuedCmEvent::new(CmEventKind::MULTICAST_JOIN, 0, Some((group, 0).into()));
        (event.record.qp_number, event.record.qkey) = (MULTICAST_QPN, UDP_QKEY);
        event.record.address = group_address(group);
        self.change_connections(|connections| connections.queue(id, event));
        Ok(())
    }

    fn leave_multicast(&mut self, id: CmId, group: IpAddr) -> Result<()> {
        self.connections.id(id).shared.remove_group(group)
    }
}
