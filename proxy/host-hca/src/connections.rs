//! The connection manager, on librdmacm. The library is loaded when a guest first needs it.
//!
//! librdmacm serves every device of the host, and picks one by the address. A guest was given only
//! ours, so an identifier that lands on another can do nothing more.

mod id;

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use rustix::event::epoll;
use slab::Slab;
use univerbs_device::*;

use self::id::{Channel, HostEvent, HostId};
use crate::{HostHca, failed};

/// Stands for the channel in the device's epoll set.
pub const EVENT_SOURCE: u64 = u64::MAX;

#[derive(Default)]
pub struct Connections {
    channel: Option<Rc<Channel>>,
    pub ids: Slab<Id>,
}

pub struct Id {
    host: HostId,
    shared: CmIdState,
    backlog: usize,
    /// Set for a TCP request that has not been answered. Until then Linux drops its events.
    is_unanswered: bool,
    /// The peer's message that it is our turn to answer: a request, or the response to ours.
    to_answer: Option<CmEventKind>,
}

impl HostHca {
    fn id(&mut self, id: CmId) -> &mut Id {
        &mut self.connections.ids[id.index()]
    }

    fn is_on_other_device(&mut self, id: CmId) -> bool {
        let (verbs, attr) = (self.api, self.attr);
        self.id(id).host.is_on_other_device(verbs, attr.name())
    }

    /// The identifier, unless it has landed on another device.
    fn usable_id(&mut self, id: CmId) -> Result<&mut Id> {
        if self.is_on_other_device(id) {
            let address = self.id(id).host.attr().local.get().map(|address| address.ip());
            let address = address.map_or("the identifier's".into(), |ip| ip.to_string());
            let hint = format!("{address} is no address of {}", self.attr.name());
            return Err(Error::new(Errno::EADDRNOTAVAIL, hint));
        }
        Ok(self.id(id))
    }

    fn cm_channel(&mut self) -> Result<Rc<Channel>> {
        if let Some(channel) = &self.connections.channel {
            return Ok(channel.clone());
        }
        let channel = Channel::open()?;
        let (fd, token) = (channel.descriptor(), epoll::EventData::new_u64(EVENT_SOURCE));
        rustix::io::ioctl_fionbio(fd, true)
            .and_then(|()| epoll::add(&self.event_source, fd, token, epoll::EventFlags::IN))
            .map_err(|error| failed("epoll", error.into()))?;
        Ok(self.connections.channel.insert(Rc::new(channel)).clone())
    }

    fn insert_id(&mut self, host: HostId, shared: CmIdState) -> CmId {
        let id = Id { host, shared, backlog: 0, is_unanswered: false, to_answer: None };
        let id = CmId(self.connections.ids.insert(id) as u32);
        self.id(id).host.set_owner(id);
        id
    }

    fn queue_cm_event(&mut self, id: CmId, event: QueuedCmEvent) {
        let wake_up = self.id(id).shared.push(event);
        self.progress.events.extend(wake_up);
    }

    /// Moves one event from the channel to its identifier. Returns whether there was one.
    pub(crate) fn take_cm_event(&mut self) -> bool {
        let Some(HostEvent { owner, request, group_token, mut event }) =
            self.connections.channel.as_ref().and_then(Channel::take_event)
        else {
            return false;
        };
        let record = &mut event.record;
        if let Some(request) = request {
            event.request = self.admit(owner, request);
            if event.request.is_none() {
                return true;
            }
        } else if let Some(token) = group_token {
            let group = self.id(owner).shared.group(token);
            record.peer = group.map(|ip| SocketAddr::new(ip, 0).into()).unwrap_or_default();
        } else if record.kind == CmEventKind::ADDRESS_RESOLVED && self.is_on_other_device(owner) {
            (record.kind, record.status) = (CmEventKind::ADDRESS_ERROR, -libc::ENODEV);
        } else if record.kind == CmEventKind::CONNECT_RESPONSE {
            self.id(owner).to_answer = Some(record.kind);
        }
        self.queue_cm_event(owner, event);
        true
    }

    /// Keeps a request that has come to `listener`, or rejects it by dropping it.
    fn admit(&mut self, listener: CmId, request: HostId) -> Option<CmId> {
        let is_foreign = request.is_on_other_device(self.api, self.attr.name());
        let Id { ref shared, backlog, .. } = *self.id(listener);
        if is_foreign || shared.events.len() >= backlog {
            return None;
        }
        let (context, space) = (shared.context, shared.port_space);
        let id = self.insert_id(request, CmIdState::new(context, space, None));
        self.id(id).is_unanswered = space == PortSpace::TCP;
        self.id(id).to_answer = Some(CmEventKind::CONNECT_REQUEST);
        Some(id)
    }
}

impl ConnectionManager for HostHca {
    fn create_id(&mut self, context: ContextId, space: PortSpace, cookie: Cookie) -> Result<CmId> {
        let host = self.cm_channel()?.create_id(space)?;
        Ok(self.insert_id(host, CmIdState::new(context, space, Some(cookie))))
    }

    fn destroy_id(&mut self, id: CmId) {
        if let Some(Id { shared, .. }) = self.connections.ids.try_remove(id.index()) {
            shared.into_requests().for_each(|request| self.destroy_id(request));
        }
    }

    fn state(&mut self, id: CmId) -> &mut CmIdState {
        &mut self.id(id).shared
    }

    fn query_id(&mut self, id: CmId) -> CmIdAttr {
        let attr = self.id(id).host.attr();
        if self.is_on_other_device(id) {
            return CmIdAttr {
                port_space: attr.port_space,
                peer: attr.peer,
                ..CmIdAttr::default()
            };
        }
        attr
    }

    fn set_option(&mut self, id: CmId, option: CmOption, value: u8) -> Result<()> {
        self.usable_id(id)?.host.set_option(option, value)
    }

    fn bind_addr(&mut self, id: CmId, address: SocketAddr) -> Result<()> {
        self.usable_id(id)?.host.bind_addr(address)?;
        self.usable_id(id).map(drop)
    }

    fn listen(&mut self, id: CmId, backlog: u32) -> Result<()> {
        let own = self.usable_id(id)?;
        own.host.listen(backlog).map(|()| own.backlog = backlog as usize)
    }

    fn resolve_addr(&mut self, id: CmId, peer: SocketAddr, timeout_ms: u32) -> Result<()> {
        self.usable_id(id)?.host.resolve_addr(peer, timeout_ms)
    }

    fn resolve_route(&mut self, id: CmId, timeout_ms: u32) -> Result<()> {
        self.usable_id(id)?.host.resolve_route(timeout_ms)
    }

    fn init_qp_attr(&mut self, id: CmId, state: QpState) -> Result<QpChange> {
        let own = self.usable_id(id)?;
        let outcome = own.host.init_qp_attr(state);
        // For a request this fails only if the client has left. Linux has dropped that event.
        if outcome.is_err() && std::mem::take(&mut own.is_unanswered) {
            let (status, peer) = (RejectReason::GAVE_UP.0, own.host.attr().peer.get());
            self.queue_cm_event(id, QueuedCmEvent::new(CmEventKind::REJECTED, status, peer));
        }
        outcome
    }

    fn step(&mut self, id: CmId, step: Step, param: &StepParam<'_>) -> Result<()> {
        let own = self.usable_id(id)?;
        // Linux turns an answer out of turn into a rejection, and goes on repeating our own last
        // message. Destroying the identifier would then block for over a minute.
        let is_answer = match (step, own.to_answer) {
            (Step::ACCEPT | Step::REJECT, Some(CmEventKind::CONNECT_REQUEST))
            | (Step::ESTABLISH | Step::REJECT, Some(CmEventKind::CONNECT_RESPONSE)) => true,
            (Step::ACCEPT | Step::ESTABLISH | Step::REJECT, _) => {
                return Err(Error::invalid(format!("the peer has sent nothing to {step}")));
            }
            _ => false,
        };
        let outcome = own.host.step(step, param);
        match outcome {
            Ok(()) if is_answer => (own.is_unanswered, own.to_answer) = (false, None),
            // This finds out whether the cause is that the client has left.
            Err(_) if own.is_unanswered => _ = self.init_qp_attr(id, QpState::RTR),
            _ => {}
        }
        outcome
    }

    fn join_multicast(&mut self, id: CmId, group: IpAddr, send_only: bool) -> Result<()> {
        let own = self.usable_id(id)?;
        let token = own.shared.add_group(group)?;
        let outcome = own.host.join_multicast(group, send_only, token);
        outcome.inspect_err(|_| _ = own.shared.remove_group(group))
    }

    fn leave_multicast(&mut self, id: CmId, group: IpAddr) -> Result<()> {
        let own = self.usable_id(id)?;
        own.shared.remove_group(group)?;
        own.host.leave_multicast(group)
    }
}
