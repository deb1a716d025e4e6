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
//! | a packet's way out, and in | `driver`, then `queues` |
//! | addresses and ARP | `wire`, `neighbours` |
//! | connected mode | `connected` |

#![no_std]

extern crate alloc;

mod connected;
mod device;
mod driver;
mod fragment;
mod neighbours;
mod queues;
mod wire;

use core::net::Ipv4Addr;

use kernel_verbs::time;
pub use smoltcp;
use smoltcp::wire::Ipv4Cidr;

pub use self::device::Ipoib;
pub use self::wire::HardwareAddress;

/// The IP MTU of connected mode.
pub const CONNECTED_MTU: usize = 65520;

/// How unicast travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Over UD. The IP MTU is that of InfiniBand, less 4.
    Datagram,
    /// Over RC to peers that have this mode too, and over UD to all others.
    Connected,
}

/// An interface's settings. Start from [`new`](Self::new), and change fields.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Config {
    /// Its address and network.
    pub address: Ipv4Cidr,
    /// The way to other networks.
    pub gateway: Option<Ipv4Addr>,
    /// How unicast travels.
    pub mode: Mode,
    /// The Q_Key of the broadcast group; `0x0b1b` by default.
    pub qkey: u32,
    /// The LID of the broadcast group; `0xc000` by default.
    pub broadcast_lid: u16,
}

impl Config {
    /// The usual settings.
    pub fn new(address: Ipv4Cidr, mode: Mode) -> Self {
        Self { address, gateway: None, mode, qkey: 0x0b1b, broadcast_lid: 0xc000 }
    }
}

/// Frames since the device was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Sent over UD.
    pub datagrams: u64,
    /// Sent over RC.
    pub connected: u64,
    /// Received, over either.
    pub received: u64,
    /// Not sent, for want of a route, a neighbour or a buffer; or sent in vain.
    pub dropped: u64,
}

/// The present, as smoltcp counts it.
pub fn now() -> smoltcp::time::Instant {
    let ticks = u128::from(time::Instant::now().ticks());
    smoltcp::time::Instant::from_micros(
        (ticks * 1_000_000 / u128::from(time::ticks_per_second())) as i64,
    )
}
