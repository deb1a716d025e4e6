//! IPv4 over InfiniBand, as a [`smoltcp`] device on `kernel-verbs`.
//!
//! ```no_run
//! use ipoib::smoltcp::iface::SocketSet;
//! use ipoib::{Config, Ipoib, Mode, now};
//!
//! fn answer_pings(context: &kernel_verbs::Context) -> kernel_verbs::Result<()> {
//!     let config = Config::new("10.0.0.1/24".parse().unwrap(), Mode::Connected);
//!     let mut device = Ipoib::new(context, &context.port(1)?, config)?;
//!     let (mut interface, mut sockets) = (device.interface(), SocketSet::new(Vec::new()));
//!     loop {
//!         interface.poll(now(), &mut device, &mut sockets);
//!         device.wait(interface.poll_delay(now(), &sockets))?;
//!     }
//! }
//! ```
//!
//! | to follow | read |
//! |---|---|
//! | what smoltcp calls | `device` |
//! | how packets are sent and received | `driver`, then `queues` |
//! | addresses and ARP | `wire`, `neighbours` |
//! | connected mode | `connected` |

#![no_std]

extern crate alloc;

mod config;
mod connected;
mod device;
mod driver;
mod fragment;
mod neighbours;
mod queues;
mod wire;

pub use smoltcp;

pub use self::config::{CONNECTED_MTU, Config, Mode};
pub use self::device::{Ipoib, now};
pub use self::queues::Counters;
pub use self::wire::HardwareAddress;
