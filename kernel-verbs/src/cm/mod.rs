//! Connecting RC queue pairs by address, as librdmacm does. The peer may be any program that uses it.
//!
//! ```no_run
//! use core::time::Duration;
//! use kernel_verbs::cm::{Channel, Terms};
//! use kernel_verbs::state::Init;
//! use kernel_verbs::{Context, QueuePair, RC, Result};
//!
//! const PATIENCE: Duration = Duration::from_secs(10);
//!
//! fn call(context: &Context, qp: QueuePair<RC, Init>) -> Result<(QueuePair<RC>, Channel)> {
//!     let route = context.resolve("node1", 7471, PATIENCE)?;
//!     route.connect(qp, &Terms::with_data(b"hello"))?.finish(PATIENCE)
//! }
//!
//! fn serve(context: &Context, qp: QueuePair<RC, Init>) -> Result<(QueuePair<RC>, Channel)> {
//!     let request = context.listen("0.0.0.0", 7471, 8)?.next_request(PATIENCE)?;
//!     request.accept(qp, &Terms::default())?.finish(PATIENCE)
//! }
//! ```
//!
//! A guest reaches only what `--cm-connect` and `--cm-listen` grant it. Only the calls that take a
//! deadline wait, so one thread can play both sides. Dropping any of these values tells the peer.

mod id;

use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::net::SocketAddr;
use core::time::Duration;

use kernel_verbs_abi::addressing::{CmEventKind, CmListen, CmResolve, ConnParam, Step};
use kernel_verbs_abi::verbs::QpState;

use self::id::{Id, News};
pub use crate::connect_error::ConnectError;
use crate::state::Init;
use crate::time::Deadline;
use crate::{Context, Error, QueuePair, RC, Result};

/// What one side asks of a connection (`rdma_conn_param`). Start from the default, and change fields.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Terms<'a> {
    /// Up to 56 bytes to connect, and 196 to accept. They arrive padded with zeros.
    pub private_data: &'a [u8],
    /// The most READs and atomics that the peer may have outstanding; 4 by default.
    pub responder_resources: u8,
    /// The most that we will; 4 by default.
    pub initiator_depth: u8,
    /// Both sides' retries after a timeout, as the connecting side gives it; 7 by default.
    pub retry_count: u8,
    /// The peer's retries when we have no receive; by default 7, which is for ever.
    pub rnr_retry: u8,
    /// Our wait for an acknowledgement, as 4.096 µs × 2^value; by default that of the path.
    pub timeout: Option<u8>,
}

impl Default for Terms<'_> {
    fn default() -> Self {
        Self::with_data(&[])
    }
}

impl<'a> Terms<'a> {
    /// The default terms, with private data.
    pub fn with_data(private_data: &'a [u8]) -> Self {
        Self {
            private_data,
            responder_resources: 4,
            initiator_depth: 4,
            retry_count: 7,
            rnr_retry: 7,
            timeout: None,
        }
    }

    fn on_the_wire(&self) -> ConnParam {
        let Self { responder_resources, initiator_depth, retry_count, rnr_retry, .. } = *self;
        ConnParam { responder_resources, initiator_depth, retry_count, rnr_retry }
    }
}

impl Context {
    /// Finds the route to `port` at `host`: an IP address, or a name as `--cm-connect` gave it.
    pub fn resolve(&self, host: &str, port: u16, deadline: impl Into<Deadline>) -> Result<Route> {
        let id = Id::new(self, self.call_with(&CmResolve { port }, host.as_bytes())?);
        let peer = id.expect(CmEventKind::ROUTE_RESOLVED, deadline.into())?.event.peer();
        Ok(Route { id, peer })
    }

    /// Listens on `port` at `host`, as `--cm-listen` gave it. Up to `backlog` requests wait.
    pub fn listen(&self, host: &str, port: u16, backlog: u32) -> Result<Listener> {
        let handle = self.call_with(&CmListen { backlog, port, reserved: 0 }, host.as_bytes())?;
        Ok(Listener(Id::new(self, handle)))
    }
}

/// A resolved address, good for one connection.
pub struct Route {
    id: Id,
    peer: SocketAddr,
}

impl Route {
    /// Asks the peer for a connection. `qp` keeps its access and its receives, and moves to the
    /// route's port.
    pub fn connect(self, qp: QueuePair<RC, Init>, terms: &Terms<'_>) -> Result<Handshake> {
        let Self { id, peer } = self;
        id.move_qp(&qp, QpState::INIT, terms)?;
        id.step(Step::CONNECT, Some((&qp, terms)), terms.private_data)?;
        let pending = Some(Terms { private_data: &[], ..*terms });
        Ok(Handshake { channel: Channel::new(id, peer, Vec::new()), qp, pending })
    }
}

/// An address at which requests arrive. Dropping it rejects those that wait.
pub struct Listener(Id);

impl Listener {
    /// The next request.
    pub fn next_request(&self, deadline: impl Into<Deadline>) -> Result<ConnectRequest> {
        let News { event, private_data } =
            self.0.expect(CmEventKind::CONNECT_REQUEST, deadline.into())?;
        Ok(ConnectRequest(Channel::new(
            Id::new(self.0.context(), event.request),
            event.peer(),
            private_data,
        )))
    }
}

/// A peer that asks for a connection. Dropping it rejects it.
pub struct ConnectRequest(Channel);

impl ConnectRequest {
    /// Where it comes from. On soft0 that is the GID of the peer's port.
    pub fn peer(&self) -> SocketAddr {
        self.0.peer
    }

    /// The peer's private data: 56 bytes, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }

    /// Says yes. `qp` keeps its access and its receives, and moves to the request's port.
    pub fn accept(self, qp: QueuePair<RC, Init>, terms: &Terms<'_>) -> Result<Handshake> {
        let id = &self.0.id;
        id.move_qp(&qp, QpState::INIT, terms)?;
        let agreed = id.make_ready(&qp, terms)?;
        id.step(Step::ACCEPT, Some((&qp, &agreed)), terms.private_data)?;
        Ok(Handshake { channel: self.0, qp, pending: None })
    }

    /// Says no, with up to 148 bytes of private data.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.0.id.step(Step::REJECT, None, private_data)
    }
}

/// A connection that waits for the peer's next message.
#[must_use = "dropping a handshake ends it"]
pub struct Handshake {
    channel: Channel,
    qp: QueuePair<RC, Init>,
    /// On the connecting side, the terms with which the queue pair is still to be made ready.
    pending: Option<Terms<'static>>,
}

impl Handshake {
    /// Waits for the peer, and gives the queue pair, ready to send. A failure destroys it.
    pub fn finish(self, deadline: impl Into<Deadline>) -> Result<(QueuePair<RC>, Channel)> {
        let Self { mut channel, qp, pending } = self;
        let id = &channel.id;
        if let Some(terms) = pending {
            channel.private_data =
                id.expect(CmEventKind::CONNECT_RESPONSE, deadline.into())?.private_data;
            id.make_ready(&qp, &terms)?;
            id.step(Step::ESTABLISH, None, &[])?;
        } else {
            id.expect(CmEventKind::ESTABLISHED, deadline.into())?;
        }
        Ok((QueuePair::new(qp.raw), channel))
    }
}

/// An established connection. Dropping it disconnects. Its end leaves both queue pairs as they are:
/// [`QueuePair::flush`] completes what is outstanding.
pub struct Channel {
    id: Id,
    peer: SocketAddr,
    private_data: Vec<u8>,
    notices_seen: Cell<Option<u64>>,
    ending: RefCell<Option<Error>>,
}

impl Channel {
    fn new(id: Id, peer: SocketAddr, private_data: Vec<u8>) -> Self {
        Self { id, peer, private_data, notices_seen: None.into(), ending: None.into() }
    }

    /// The peer's address.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// The private data of the peer's request or acceptance, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Fails once the peer has disconnected or died. It leaves the guest only after news from the
    /// proxy, so a busy loop may ask, or a wait for [`Wake::NOTICE`](crate::Wake::NOTICE).
    pub fn check(&self) -> Result<()> {
        let link = self.id.context().link();
        let notices = Some(link.notices());
        if self.notices_seen.replace(notices) != notices || link.is_lost() {
            self.note_end(Duration::ZERO.into());
        }
        self.ending.borrow().clone().map_or(Ok(()), Err)
    }

    /// Waits until the peer has disconnected or died.
    pub fn wait_for_end(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.note_end(deadline.into());
        match self.ending.borrow().clone() {
            Some(Error::Connect(_)) => Ok(()),
            other => Err(other.unwrap_or(Error::TimedOut)),
        }
    }

    /// Disconnects, as dropping it does, and says whether that worked.
    pub fn disconnect(self) -> Result<()> {
        self.id.step(Step::DISCONNECT, None, &[])
    }

    fn note_end(&self, deadline: Deadline) {
        if self.ending.borrow().is_none() {
            *self.ending.borrow_mut() = self.id.ending(deadline);
        }
    }
}
