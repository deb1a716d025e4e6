//! What the proxy asks of a device's connection manager. Guests move their own queue pairs through
//! the states, with the attributes that it gives.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

pub use kernel_verbs_abi::addressing::{
    CmEventKind, CmEventRecord, CmIdAttr, CmOption, ConnParam, PortSpace, QpChange, RejectReason,
    SidrStatus, Step, UDP_QKEY,
};

use kernel_verbs_abi::verbs::{Errno, EventKind, QpState};

use crate::error::{Error, Result};
use crate::events::{Event, Subject};
use crate::ids::{CmId, ContextId, Cookie};

/// librdmacm searches an identifier's groups one by one.
const MAX_GROUPS_PER_ID: usize = 256;

/// What a step of the handshake tells the peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct StepParam<'a> {
    /// The number of the guest's own queue pair, whose transport suits the port space.
    pub qp_number: u32,
    /// Whether that has a shared receive queue.
    pub has_srq: bool,
    /// What the guest asks for, unchecked.
    pub conn: ConnParam,
    /// No more than the step carries.
    pub private_data: &'a [u8],
}

/// An event, as a device queues it.
#[derive(Clone, Debug, Default)]
pub struct QueuedCmEvent {
    /// What the guest is told.
    pub record: CmEventRecord,
    /// The peer's private data, padded with zeros.
    pub private_data: Vec<u8>,
    /// For a request: its new identifier, which passes to the proxy with the event.
    pub request: Option<CmId>,
}

impl QueuedCmEvent {
    /// An event about `peer` that carries nothing but a status.
    pub fn new(kind: CmEventKind, status: i32, peer: Option<SocketAddr>) -> Self {
        let peer = peer.map(Into::into).unwrap_or_default();
        Self {
            record: CmEventRecord { kind, status, peer, ..Default::default() },
            ..Self::default()
        }
    }
}

/// What every device keeps for an identifier: its owner, its events and its multicast groups.
#[derive(Debug)]
pub struct CmIdState {
    /// The context that owns it.
    pub context: ContextId,
    /// Its port space.
    pub port_space: PortSpace,
    /// The proxy's name for it. A request has none until the proxy takes it from its listener.
    pub cookie: Option<Cookie>,
    /// The events that the guest has not taken, oldest first.
    pub events: VecDeque<QueuedCmEvent>,
    /// It takes connection requests.
    pub is_listening: bool,
    /// A group keeps its place in the list until it is left.
    groups: Vec<Option<IpAddr>>,
}

impl CmIdState {
    /// That of a new identifier.
    pub fn new(context: ContextId, port_space: PortSpace, cookie: Option<Cookie>) -> Self {
        let (events, is_listening, groups) = Default::default();
        Self { context, port_space, cookie, events, is_listening, groups }
    }

    /// Queues `event`, and returns what [`Progress`](super::Progress) must report in order to
    /// wake the guest.
    #[must_use]
    pub fn push(&mut self, event: QueuedCmEvent) -> Option<Event> {
        self.events.push_back(event);
        let subject = Subject::Connection(self.cookie?);
        Some(Event { context: self.context, kind: EventKind::default(), subject })
    }

    /// Notes that it joins `group`, unless it is in that or in too many. Returns the group's index.
    pub fn add_group(&mut self, group: IpAddr) -> Result<usize> {
        let index = self.groups.iter().position(Option::is_none).unwrap_or(self.groups.len());
        if self.groups.contains(&Some(group)) {
            return Err(Error::new(Errno::EADDRINUSE, format!("it has joined {group} already")));
        } else if index == MAX_GROUPS_PER_ID {
            let hint = format!("an identifier joins at most {MAX_GROUPS_PER_ID} groups");
            return Err(Error::new(Errno::ENOMEM, hint));
        }
        self.groups.resize(self.groups.len().max(index + 1), None);
        self.groups[index] = Some(group);
        Ok(index)
    }

    /// The group that has this index.
    pub fn group(&self, index: usize) -> Option<IpAddr> {
        *self.groups.get(index)?
    }

    /// Notes that it leaves `group`, and discards the events about that.
    pub fn remove_group(&mut self, group: IpAddr) -> Result<()> {
        let entry = self.groups.iter_mut().find(|joined| **joined == Some(group));
        let missing = || Error::new(Errno::EADDRNOTAVAIL, format!("it has not joined {group}"));
        *entry.ok_or_else(missing)? = None;
        self.events.retain(|QueuedCmEvent { record, .. }| {
            !matches!(record.kind, CmEventKind::MULTICAST_JOIN | CmEventKind::MULTICAST_ERROR)
                || record.peer.get().map(|peer| peer.ip()) != Some(group)
        });
        Ok(())
    }

    /// The identifiers of the requests that wait at a listener.
    pub fn into_requests(self) -> impl Iterator<Item = CmId> {
        self.events.into_iter().filter_map(|event| event.request)
    }
}

/// A connection manager. Each method behaves like its namesake in librdmacm, and none waits.
///
/// The proxy guarantees:
/// - The guest was granted every address, and a listener is bound.
/// - Port spaces and options are known ones, and an option's value is in its range.
/// - Only an identifier of the UDP port space joins a group, and a group is a multicast address.
///
/// The guest may still make any call in any state.
pub trait ConnectionManager {
    /// Creates an identifier.
    fn create_id(&mut self, context: ContextId, space: PortSpace, cookie: Cookie) -> Result<CmId>;
    /// Destroys an identifier, and the requests that wait at it. Peers are told.
    fn destroy_id(&mut self, id: CmId);
    /// The part of an identifier that the proxy works on too, in order to take its events.
    fn state(&mut self, id: CmId) -> &mut CmIdState;
    /// An identifier's addresses.
    fn query_id(&mut self, id: CmId) -> CmIdAttr;
    /// Sets an option.
    fn set_option(&mut self, id: CmId, option: CmOption, value: u8) -> Result<()>;

    /// Binds to `address`, or with port 0 to a free port there.
    fn bind_addr(&mut self, id: CmId, address: SocketAddr) -> Result<()>;
    /// Listens, and rejects what would make more than `backlog` requests wait.
    fn listen(&mut self, id: CmId, backlog: u32) -> Result<()>;
    /// Starts to resolve `peer`, from the bound address if there is one.
    fn resolve_addr(&mut self, id: CmId, peer: SocketAddr, timeout_ms: u32) -> Result<()>;
    /// Starts to resolve the route to the resolved address.
    fn resolve_route(&mut self, id: CmId, timeout_ms: u32) -> Result<()>;

    /// What the identifier's queue pair needs in order to enter `state`.
    fn init_qp_attr(&mut self, id: CmId, state: QpState) -> Result<QpChange>;
    /// Takes a step of the handshake.
    fn step(&mut self, id: CmId, step: Step, param: &StepParam<'_>) -> Result<()>;

    /// Starts to join `group`. The guest attaches its queue pair itself.
    fn join_multicast(&mut self, id: CmId, group: IpAddr, send_only: bool) -> Result<()>;
    /// Leaves `group`.
    fn leave_multicast(&mut self, id: CmId, group: IpAddr) -> Result<()>;
}
