//! What a caller can choose about an identifier and about a connection.

use core::net::SocketAddr;

use crate::raw::cm::{CmOption, ConnParam, Id, PortSpace};
use crate::{Context, RC, Result, UD};

/// A transport that the connection manager serves: [`RC`] in the TCP port space, or [`UD`] in the UDP
/// port space.
#[doc(alias = "rdma_port_space")]
pub trait Addressable: sealed::Sealed {}

mod sealed {
    pub trait Sealed {
        const PORT_SPACE: super::PortSpace;
    }
}

impl Addressable for RC {}
impl sealed::Sealed for RC {
    const PORT_SPACE: PortSpace = PortSpace::TCP;
}

impl Addressable for UD {}
impl sealed::Sealed for UD {
    const PORT_SPACE: PortSpace = PortSpace::UDP;
}

/// How to listen, resolve or join. Start from the default, and change fields.
#[doc(alias = "rdma_set_option")]
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The address to resolve or join from, which `--cm-listen` must grant. Port 0 is any port. By
    /// default the host's routes choose. A listener ignores it.
    pub source: Option<SocketAddr>,
    /// The traffic class of a connection. The connecting side's holds for both directions.
    pub type_of_service: Option<u8>,
    /// Whether others that set this may have the same port, for as long as none of them listens.
    pub reuse_address: bool,
    /// Whether a listener at `::` takes only IPv6.
    pub af_only: bool,
    /// Whether to join a multicast group only in order to send.
    pub send_only: bool,
}

impl Options {
    pub(super) fn create_id<T: Addressable>(&self, context: &Context) -> Result<Id> {
        let id = Id::create(context, None, T::PORT_SPACE)?;
        for (option, value) in [
            (CmOption::TYPE_OF_SERVICE, self.type_of_service.map(u32::from)),
            (CmOption::REUSE_ADDRESS, self.reuse_address.then_some(1)),
            (CmOption::AF_ONLY, self.af_only.then_some(1)),
        ] {
            value.map_or(Ok(()), |value| id.set_option(option, value))?;
        }
        Ok(id)
    }
}

/// What one side asks of a connection. Start from the default, and change fields.
#[doc(alias = "rdma_conn_param")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ConnectionParams<'a> {
    /// Up to 56 bytes to connect, and 196 to accept. They arrive padded with zeros.
    pub private_data: &'a [u8],
    /// The most READs and atomics that the peer may have outstanding; 4 by default.
    pub responder_resources: u8,
    /// The most that we will have outstanding; 4 by default.
    pub initiator_depth: u8,
    /// Both sides' retries after a timeout, as the connecting side gives it; 7 by default.
    pub retry_count: u8,
    /// The peer's retries when we have no receive; by default 7, which is for ever.
    pub rnr_retry: u8,
    /// Our wait for an acknowledgement, as 4.096 µs × 2^value; by default that of the path.
    pub timeout: Option<u8>,
}

/// Another name for [`ConnectionParams`].
pub type Terms<'a> = ConnectionParams<'a>;

impl Default for ConnectionParams<'_> {
    fn default() -> Self {
        Self::with_data(&[])
    }
}

impl<'a> ConnectionParams<'a> {
    /// The default parameters, with private data.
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

    pub(super) fn conn_param(&self) -> ConnParam {
        let Self { responder_resources, initiator_depth, retry_count, rnr_retry, .. } = *self;
        ConnParam { responder_resources, initiator_depth, retry_count, rnr_retry }
    }
}
