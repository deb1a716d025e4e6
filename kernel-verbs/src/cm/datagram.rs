//! The UDP port space: asking a server for its UD queue pair, and joining multicast groups.

use alloc::vec::Vec;
use core::net::SocketAddr;

use kernel_verbs_abi::verbs::AddressAttr;

use super::endpoint::Endpoint;
use super::options::Options;
use super::setup::{ConnectRequest, Route, resolve_address};
use crate::clock::Deadline;
use crate::pollable::{Pollable, Probe};
use crate::raw::cm::{CmEventKind, ConnParam, Event, get_addr_info};
use crate::{Context, QueuePair, Result, UD};

/// All that a datagram needs in order to reach a server or a group.
#[doc(alias = "rdma_ud_param")]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Destination {
    /// The way there, for an address handle.
    pub address: AddressAttr,
    /// The queue pair to send to.
    pub qp_number: u32,
    /// The Q_Key to send with.
    pub qkey: u32,
    /// A server's private data, padded with zeros to 136 bytes.
    pub private_data: Vec<u8>,
}

impl Destination {
    fn new(Event { address, qp_number, qkey, private_data, .. }: Event) -> Self {
        Self { address, qp_number, qkey, private_data }
    }
}

impl Route<UD> {
    /// Asks the server for its queue pair, with up to 180 bytes of private data.
    #[doc(alias("rdma_connect", "SIDR"))]
    pub fn look_up(self, private_data: &[u8]) -> Result<Lookup> {
        self.endpoint.id.connect(None, ConnParam::default(), private_data)?;
        Ok(Lookup(self.endpoint))
    }
}

impl ConnectRequest<UD> {
    /// Tells the client to send to `qp`, with up to 136 bytes of private data. The client is told the
    /// Q_Key [`UDP_QKEY`](super::UDP_QKEY), so `qp` must have that. No connection remains.
    #[doc(alias = "rdma_accept")]
    pub fn reply<S>(self, qp: &QueuePair<UD, S>, private_data: &[u8]) -> Result<()> {
        self.endpoint.id.accept(&qp.raw, ConnParam::default(), private_data)
    }
}

/// A request for a server's UD queue pair that waits for its answer.
#[must_use = "dropping a look-up loses its answer"]
pub struct Lookup(Endpoint);

impl Lookup {
    /// Waits until the answer has come, after which [`finish`](Self::finish) does not wait. With a
    /// deadline of zero it only looks.
    pub fn wait(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.0.peek(deadline.into()).map(drop)
    }

    /// Waits for the answer.
    pub fn finish(self, deadline: impl Into<Deadline>) -> Result<Destination> {
        self.0.expect(CmEventKind::ESTABLISHED, deadline.into()).map(Destination::new)
    }

    /// As [`finish`](Self::finish), as a future.
    pub async fn finish_async(self) -> Result<Destination> {
        self.0.expect_async(CmEventKind::ESTABLISHED).await.map(Destination::new)
    }
}

impl Pollable for Lookup {
    fn probe(&self) -> Result<Probe> {
        Ok(self.0.probe())
    }
}

/// A port's membership of a multicast group. Dropping it leaves the group.
#[doc(alias = "rdma_leave_multicast")]
pub struct MulticastGroup {
    _membership: Endpoint,
    destination: Destination,
}

impl Context {
    /// Joins `group`: a multicast IP address, or a name for one, as `--cm-connect` gave it. A host
    /// that has no route for the group needs [`Options::source`].
    #[doc(alias = "rdma_join_multicast")]
    pub fn join_multicast(
        &self,
        group: &str,
        options: &Options,
        deadline: impl Into<Deadline>,
    ) -> Result<MulticastGroup> {
        let (deadline, group) =
            (deadline.into().instant().into(), get_addr_info(self, group, false)?);
        let endpoint = resolve_address::<UD>(self, SocketAddr::new(group, 0), options, deadline)?;
        endpoint.id.join_multicast(group, options.send_only)?;
        let destination = Destination::new(endpoint.expect(CmEventKind::MULTICAST_JOIN, deadline)?);
        Ok(MulticastGroup { _membership: endpoint, destination })
    }
}

impl MulticastGroup {
    /// Where to send in order to reach the members.
    pub fn destination(&self) -> &Destination {
        &self.destination
    }

    /// Lets `qp` receive what is sent to the group. It must have the group's Q_Key, which is
    /// [`UDP_QKEY`](super::UDP_QKEY), and stays attached until it is detached or destroyed.
    pub fn attach<S>(&self, qp: &QueuePair<UD, S>) -> Result<()> {
        qp.attach_multicast(self.destination.address.dgid, self.destination.address.dlid)
    }
}
