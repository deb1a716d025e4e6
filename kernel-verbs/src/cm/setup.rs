//! What comes before a handshake, in either port space: routes, listeners and their requests.

use alloc::vec::Vec;
use core::marker::PhantomData;
use core::net::SocketAddr;
use core::time::Duration;

use super::endpoint::{Endpoint, NO_ADDRESS};
use super::options::{Addressable, Options};
use crate::clock::Deadline;
use crate::pollable::{Pollable, Probe};
use crate::raw::cm::{CmEventKind, Event, get_addr_info};
use crate::{Context, RC, Result};

/// How long the host tries to resolve an address, and then a route.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);

impl Context {
    /// Finds the route to `port` at `host`: an IP address, or a name as `--cm-connect` gave it.
    #[doc(alias("rdma_resolve_addr", "rdma_resolve_route"))]
    pub fn resolve(&self, host: &str, port: u16, deadline: impl Into<Deadline>) -> Result<Route> {
        self.resolve_with(host, port, &Options::default(), deadline)
    }

    /// As [`resolve`](Self::resolve), for either transport and with options.
    pub fn resolve_with<T: Addressable>(
        &self,
        host: &str,
        port: u16,
        options: &Options,
        deadline: impl Into<Deadline>,
    ) -> Result<Route<T>> {
        let deadline = deadline.into().instant().into();
        let peer = SocketAddr::new(get_addr_info(self, host, false)?, port);
        let endpoint = resolve_address::<T>(self, peer, options, deadline)?;
        endpoint.id.resolve_route(RESOLVE_TIMEOUT)?;
        endpoint.expect(CmEventKind::ROUTE_RESOLVED, deadline)?;
        Ok(Route { endpoint, peer, transport: PhantomData })
    }

    /// Listens on `port` at `host`, as `--cm-listen` gave it. Port 0 asks for a free port, which
    /// [`Listener::local_addr`] tells. Up to `backlog` requests wait, where zero stands for 1,024.
    #[doc(alias("rdma_bind_addr", "rdma_listen"))]
    pub fn listen(&self, host: &str, port: u16, backlog: u32) -> Result<Listener> {
        self.listen_with(host, port, backlog, &Options::default())
    }

    /// As [`listen`](Self::listen), for either transport and with options.
    pub fn listen_with<T: Addressable>(
        &self,
        host: &str,
        port: u16,
        backlog: u32,
        options: &Options,
    ) -> Result<Listener<T>> {
        let address = SocketAddr::new(get_addr_info(self, host, true)?, port);
        let id = options.create_id::<T>(self)?;
        id.bind_addr(address)?;
        id.listen(backlog)?;
        Ok(Listener { endpoint: Endpoint::new(id), transport: PhantomData })
    }
}

pub(super) fn resolve_address<T: Addressable>(
    context: &Context,
    peer: SocketAddr,
    options: &Options,
    deadline: Deadline,
) -> Result<Endpoint> {
    let endpoint = Endpoint::new(options.create_id::<T>(context)?);
    endpoint.id.resolve_addr(options.source, peer, RESOLVE_TIMEOUT)?;
    endpoint.expect(CmEventKind::ADDRESS_RESOLVED, deadline).map(|_| endpoint)
}

/// A resolved address, good for one request.
pub struct Route<T = RC> {
    pub(super) endpoint: Endpoint,
    pub(super) peer: SocketAddr,
    transport: PhantomData<T>,
}

impl<T> Route<T> {
    /// The address that it leads to.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// The address that it starts from.
    pub fn local_addr(&self) -> Result<SocketAddr> {
        self.endpoint.local_addr()
    }
}

/// An address at which requests arrive. Dropping it rejects those that wait.
pub struct Listener<T = RC> {
    endpoint: Endpoint,
    transport: PhantomData<T>,
}

impl<T> Listener<T> {
    /// Its address, with the port that it got.
    #[doc(alias("rdma_get_local_addr", "rdma_get_src_port"))]
    pub fn local_addr(&self) -> Result<SocketAddr> {
        self.endpoint.local_addr()
    }

    /// The next request. With a deadline of zero it only looks, and an idle listener makes no
    /// hypercall.
    #[doc(alias = "rdma_get_request")]
    pub fn next_request(&self, deadline: impl Into<Deadline>) -> Result<ConnectRequest<T>> {
        self.endpoint.expect(CmEventKind::CONNECT_REQUEST, deadline.into()).map(ConnectRequest::new)
    }

    /// As [`next_request`](Self::next_request), as a future. Dropping it loses no request.
    pub async fn next_request_async(&self) -> Result<ConnectRequest<T>> {
        self.endpoint.expect_async(CmEventKind::CONNECT_REQUEST).await.map(ConnectRequest::new)
    }
}

impl<T> Pollable for Listener<T> {
    fn probe(&self) -> Result<Probe> {
        Ok(self.endpoint.probe())
    }
}

/// A peer that asks for a connection, or for the address of a UD queue pair. Dropping it rejects it.
pub struct ConnectRequest<T = RC> {
    pub(super) endpoint: Endpoint,
    pub(super) peer: SocketAddr,
    pub(super) private_data: Vec<u8>,
    transport: PhantomData<T>,
}

impl<T> ConnectRequest<T> {
    fn new(Event { request, peer, private_data, .. }: Event) -> Self {
        let endpoint = Endpoint::new(request.expect("the proxy gives each request an identifier"));
        Self { endpoint, peer: peer.unwrap_or(NO_ADDRESS), private_data, transport: PhantomData }
    }

    /// Where it comes from. On soft0 that is the GID of the peer's port, unless the peer chose a
    /// source.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// The peer's private data, padded with zeros to 56 bytes, or to 180 for UD.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Rejects the request, with up to 148 bytes of private data, or 136 for UD.
    #[doc(alias = "rdma_reject")]
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.endpoint.id.reject(private_data)
    }
}
