//! An interface's settings.

use core::net::Ipv4Addr;

use kernel_verbs::Mtu;
use smoltcp::wire::Ipv4Cidr;

/// The IP MTU of connected mode.
pub const CONNECTED_MTU: usize = 65520;

/// How unicast travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Over UD. The IP MTU is that of the broadcast group, less 4.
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
    /// The router to other networks.
    pub gateway: Option<Ipv4Addr>,
    /// How unicast travels.
    pub mode: Mode,
    /// The Q_Key of the broadcast group; `0x0b1b` by default.
    pub qkey: u32,
    /// The LID of the broadcast group; `0xc000` by default.
    pub broadcast_lid: u16,
    /// The MTU of the broadcast group; 2,048 bytes by default, as under OpenSM. Linux takes its own
    /// MTU from the group, so no datagram is longer than this, nor than the port's MTU.
    pub broadcast_mtu: Mtu,
}

impl Config {
    /// The usual settings.
    pub fn new(address: Ipv4Cidr, mode: Mode) -> Self {
        Self {
            address,
            gateway: None,
            mode,
            qkey: 0x0b1b,
            broadcast_lid: 0xc000,
            broadcast_mtu: Mtu::B2048,
        }
    }
}
