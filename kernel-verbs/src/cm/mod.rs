//! Connecting by address, as librdmacm does. The peer may be any program that uses it.
//!
//! ```no_run
//! use core::time::Duration;
//! use kernel_verbs::cm::{Channel, ConnectionParams};
//! use kernel_verbs::state::Init;
//! use kernel_verbs::{Context, QueuePair, RC, Result};
//!
//! const TIMEOUT: Duration = Duration::from_secs(10);
//!
//! fn call(context: &Context, qp: QueuePair<RC, Init>) -> Result<(QueuePair<RC>, Channel)> {
//!     let route = context.resolve("node1", 7471, TIMEOUT)?;
//!     route.connect(qp, &ConnectionParams::with_data(b"hello"))?.finish(TIMEOUT)
//! }
//!
//! fn serve(context: &Context, qp: QueuePair<RC, Init>) -> Result<(QueuePair<RC>, Channel)> {
//!     let request = context.listen("0.0.0.0", 7471, 8)?.next_request(TIMEOUT)?;
//!     request.accept(qp, &ConnectionParams::default())?.finish(TIMEOUT)
//! }
//! ```
//!
//! | to | see |
//! |---|---|
//! | connect RC queue pairs | [`Route::connect`], [`ConnectRequest::accept`], [`Handshake`] |
//! | find a server's UD queue pair | [`Route::look_up`], [`ConnectRequest::reply`] |
//! | join a multicast group | [`MulticastGroup`] |
//! | make librdmacm's calls one by one | [`raw::cm`](crate::raw::cm) |
//!
//! A guest reaches only what `--cm-connect` and `--cm-listen` grant it. Only the calls that take a
//! deadline wait, so one thread can drive both ends. Dropping any of these values tells the peer.

mod connection;
mod datagram;
mod endpoint;
mod options;
mod setup;

pub use connection::{Channel, Handshake};
pub use datagram::{Destination, Lookup, MulticastGroup};
pub use kernel_verbs_abi::addressing::UDP_QKEY;
pub use options::{Addressable, ConnectionParams, Options, Terms};
pub use setup::{ConnectRequest, Listener, Route};

pub use crate::connect_error::ConnectError;
