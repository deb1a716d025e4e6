//! What the proxy asks of a device's connection manager. Guests move their own queue pairs through
//! the states, with the attributes that it gives.

use std::net::SocketAddr;

pub use kernel_verbs_abi::addressing::{
    CmEvent, CmEventKind, ConnParam, QpChange, RejectReason, Step,
};

use super::{CmId, ContextId, QpState, Result};

/// What a move in the handshake tells the peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct StepParam<'a> {
    /// The number of the guest's own RC queue pair.
    pub qp_number: u32,
    /// Whether that has a shared receive queue.
    pub has_srq: bool,
    /// What the guest asks for, unchecked.
    pub terms: ConnParam,
    /// No more than the move carries.
    pub private_data: &'a [u8],
}

/// An event, as a device queues it.
#[derive(Clone, Debug)]
pub struct QueuedCmEvent {
    /// What the guest is told.
    pub event: CmEvent,
    /// The peer's private data, padded with zeros.
    pub private_data: Vec<u8>,
    /// For a request: the new connection, which passes to the proxy with the event.
    pub request: Option<CmId>,
}

/// Each method behaves like its namesake in librdmacm. The guest was granted every address, and may
/// make any move in any state. A new event is announced by [`Subject::Connection`](super::Subject).
pub trait ConnectionManager {
    /// Starts to resolve `peer`, and then the route to it.
    fn resolve(&mut self, context: ContextId, peer: SocketAddr) -> Result<CmId>;
    /// Listens at `address`, and rejects what would make more than `backlog` requests wait.
    fn listen(&mut self, context: ContextId, address: SocketAddr, backlog: u32) -> Result<CmId>;
    /// What the connection's queue pair needs in order to enter `state`.
    fn qp_change(&mut self, id: CmId, state: QpState) -> Result<QpChange>;
    /// Makes a move in the handshake.
    fn step(&mut self, id: CmId, step: Step, offer: &StepParam<'_>) -> Result<()>;
    /// The oldest event.
    fn get_event(&mut self, id: CmId) -> Option<QueuedCmEvent>;
    /// Ends a connection, or a listener and the requests that wait at it. Peers are told.
    fn destroy_id(&mut self, id: CmId);
}
