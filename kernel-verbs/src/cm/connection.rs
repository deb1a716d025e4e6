//! The handshake that connects two RC queue pairs, and the connection that it leaves.

use alloc::vec::Vec;
use core::net::SocketAddr;
use core::time::Duration;

use kernel_verbs_abi::verbs::{Errno, QpAttr, QpAttrMask, QpState};

use super::endpoint::Endpoint;
use super::options::ConnectionParams;
use super::setup::{ConnectRequest, Route};
use crate::clock::Deadline;
use crate::pollable::{Pollable, Probe};
use crate::qp::SHORT_RNR_TIMER;
use crate::raw::cm::{CmEventKind, Event};
use crate::state::Init;
use crate::{Error, QueuePair, RC, Result};

/// When a step fails because the peer has left, the event that says so may come this much later.
const EXPLANATION_DELAY: Duration = Duration::from_millis(100);

impl Route {
    /// Asks the peer for a connection. `qp` keeps its access and its receives, and moves to the
    /// route's port.
    #[doc(alias = "rdma_connect")]
    pub fn connect(
        self,
        qp: QueuePair<RC, Init>,
        params: &ConnectionParams<'_>,
    ) -> Result<Handshake> {
        let channel =
            Channel { endpoint: self.endpoint, peer: self.peer, private_data: Vec::new() };
        channel.move_qp(&qp, QpState::INIT, params)?;
        let id = &channel.endpoint.id;
        id.connect(Some(&qp.raw), params.conn_param(), params.private_data)?;
        Ok(Handshake {
            channel,
            qp,
            client_params: Some(ConnectionParams { private_data: &[], ..*params }),
        })
    }
}

impl ConnectRequest {
    /// Accepts the request. `qp` keeps its access and its receives, and moves to the request's port.
    #[doc(alias = "rdma_accept")]
    pub fn accept(
        self,
        qp: QueuePair<RC, Init>,
        params: &ConnectionParams<'_>,
    ) -> Result<Handshake> {
        let Self { endpoint, peer, private_data, .. } = self;
        let channel = Channel { endpoint, peer, private_data };
        channel.move_qp(&qp, QpState::INIT, params)?;
        let agreed = channel.make_ready(&qp, params)?.conn_param();
        channel.explain(channel.endpoint.id.accept(&qp.raw, agreed, params.private_data))?;
        Ok(Handshake { channel, qp, client_params: None })
    }
}

/// A connection that waits for the peer's next message.
///
/// A server that must not wait for one slow client puts its handshakes in a
/// [`WaitSet`](crate::WaitSet), and polls the one that is reported:
///
/// ```no_run
/// # use core::time::Duration;
/// # use kernel_verbs::{Error, Result, cm::Handshake};
/// # fn poll(handshake: Handshake, mut pending: Vec<Handshake>) -> Result<()> {
/// match handshake.wait(Duration::ZERO) {
///     Err(Error::TimedOut) => pending.push(handshake),
///     _ => {
///         let (qp, channel) = handshake.finish(Duration::ZERO)?;
///     }
/// }
/// # Ok(())
/// # }
/// ```
#[must_use = "dropping a handshake ends it"]
pub struct Handshake {
    channel: Channel,
    qp: QueuePair<RC, Init>,
    /// On the connecting side, the parameters with which the queue pair is still to be made ready.
    client_params: Option<ConnectionParams<'static>>,
}

impl Handshake {
    /// The peer's address.
    pub fn peer(&self) -> SocketAddr {
        self.channel.peer
    }

    /// Waits until the peer has answered or left, after which [`finish`](Self::finish) does not wait.
    /// A deadline that passes destroys nothing, so with a deadline of zero this polls the handshake.
    pub fn wait(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.channel.endpoint.peek(deadline.into()).map(drop)
    }

    /// As [`wait`](Self::wait), as a future. Dropping it leaves the handshake as it is.
    pub async fn wait_async(&self) -> Result<()> {
        self.channel.endpoint.peek_async().await.map(drop)
    }

    /// Waits for the peer, and gives the queue pair, ready to send. A failure destroys it, and so does
    /// the deadline: use [`wait`](Self::wait) first in order to keep it.
    #[doc(alias = "rdma_establish")]
    pub fn finish(self, deadline: impl Into<Deadline>) -> Result<(QueuePair<RC>, Channel)> {
        let answer = self.channel.endpoint.expect(self.awaited(), deadline.into())?;
        self.complete(answer)
    }

    /// As [`finish`](Self::finish), as a future. Dropping it ends the handshake.
    pub async fn finish_async(self) -> Result<(QueuePair<RC>, Channel)> {
        let answer = self.channel.endpoint.expect_async(self.awaited()).await?;
        self.complete(answer)
    }

    fn awaited(&self) -> CmEventKind {
        match self.client_params {
            Some(_) => CmEventKind::CONNECT_RESPONSE,
            None => CmEventKind::ESTABLISHED,
        }
    }

    fn complete(self, answer: Event) -> Result<(QueuePair<RC>, Channel)> {
        let Self { mut channel, qp, client_params } = self;
        if let Some(params) = client_params {
            channel.private_data = answer.private_data;
            channel.make_ready(&qp, &params)?;
            channel.explain(channel.endpoint.id.establish())?;
        }
        Ok((QueuePair::new(qp.raw), channel))
    }
}

/// An established connection. Dropping it disconnects. Its end leaves both queue pairs as they are:
/// [`QueuePair::flush`] completes what is outstanding.
#[doc(alias = "rdma_cm_id")]
pub struct Channel {
    endpoint: Endpoint,
    peer: SocketAddr,
    private_data: Vec<u8>,
}

impl Channel {
    /// The peer's address.
    #[doc(alias("rdma_get_peer_addr", "rdma_get_dst_port"))]
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// Our own address.
    #[doc(alias("rdma_get_local_addr", "rdma_get_src_port"))]
    pub fn local_addr(&self) -> Result<SocketAddr> {
        self.endpoint.local_addr()
    }

    /// The private data of the peer's request or acceptance, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Fails once the peer has disconnected or died. It makes no hypercall while the connection is
    /// idle, so a busy loop may ask, and so may a wait for [`Wake::NOTICE`](crate::Wake::NOTICE).
    pub fn check(&self) -> Result<()> {
        self.endpoint.try_peek()?.map_or(Ok(()), |ending| Err(ending.into()))
    }

    /// Waits until the peer has disconnected or died.
    pub fn wait_for_end(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.endpoint.peek(deadline.into()).map(drop)
    }

    /// As [`wait_for_end`](Self::wait_for_end), as a future.
    pub async fn wait_for_end_async(&self) -> Result<()> {
        self.endpoint.peek_async().await.map(drop)
    }

    /// Disconnects, as dropping it does, and says whether that worked.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(self) -> Result<()> {
        self.explain(self.endpoint.id.disconnect())
    }

    /// A step fails with `EINVAL` if the peer has left. This turns that into the true cause.
    fn explain<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| match error.errno() {
            Some(Errno::EINVAL) => {
                self.endpoint.peek(EXPLANATION_DELAY.into()).map_or(error, Error::from)
            }
            _ => error,
        })
    }

    /// Moves `qp` to `state`, and returns the attributes that it got.
    fn move_qp(
        &self,
        qp: &QueuePair<RC, Init>,
        state: QpState,
        params: &ConnectionParams<'_>,
    ) -> Result<QpAttr> {
        self.endpoint.id.check_context_of(&qp.raw)?;
        let (mut attr, mask) = self.explain(self.endpoint.id.init_qp_attr(state))?;
        attr.max_dest_rd_atomic = attr.max_dest_rd_atomic.min(params.responder_resources);
        attr.max_rd_atomic = attr.max_rd_atomic.min(params.initiator_depth);
        attr.timeout = params.timeout.unwrap_or(attr.timeout);
        attr.min_rnr_timer = SHORT_RNR_TIMER;
        // Remote access stays as the caller chose it.
        qp.raw.modify(&attr, mask - QpAttrMask::ACCESS).map(|()| attr)
    }

    /// Makes `qp` ready to send, and returns `params` lowered to what the peer allows.
    fn make_ready<'a>(
        &self,
        qp: &QueuePair<RC, Init>,
        params: &ConnectionParams<'a>,
    ) -> Result<ConnectionParams<'a>> {
        let responder_resources = self.move_qp(qp, QpState::RTR, params)?.max_dest_rd_atomic;
        let initiator_depth = self.move_qp(qp, QpState::RTS, params)?.max_rd_atomic;
        Ok(ConnectionParams { responder_resources, initiator_depth, ..*params })
    }
}

impl Pollable for Handshake {
    fn probe(&self) -> Result<Probe> {
        self.channel.probe()
    }
}

impl Pollable for Channel {
    fn probe(&self) -> Result<Probe> {
        Ok(self.endpoint.probe())
    }
}
