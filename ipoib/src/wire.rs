//! The wire formats: the header, link addresses, ARP, and the offer of a connection.

use core::net::{Ipv4Addr, Ipv6Addr};

use kernel_verbs::{Gid, MULTICAST_QPN};
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// An EtherType, and two reserved bytes.
pub const HEADER_BYTES: usize = 4;

pub const IPV4: u16 = 0x0800;
pub const ARP: u16 = 0x0806;
/// The first EtherType for local experiments. It carries an [`Offer`].
pub const OFFER: u16 = 0x88b5;

const HAS_RC: u8 = 0x80;
const FULL_MEMBER: u16 = 0x8000;
/// InfiniBand and IPv4, with the lengths of their addresses.
const ARP_FORMAT: [u8; 6] = [0, 32, 0x08, 0x00, 20, 4];

pub fn header(ether_type: u16) -> [u8; HEADER_BYTES] {
    (u32::from(ether_type) << 16).to_be_bytes()
}

/// The 20-byte link address: flags, the number of a UD queue pair, and a GID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct HardwareAddress {
    flags_and_qpn: U32,
    gid: Gid,
}

impl HardwareAddress {
    pub(crate) fn new(qpn: u32, gid: Gid, has_connected_mode: bool) -> Self {
        let flags = if has_connected_mode { HAS_RC } else { 0 };
        Self { flags_and_qpn: (u32::from(flags) << 24 | qpn & MULTICAST_QPN).into(), gid }
    }

    /// The address of a multicast `group`, or else of the broadcast group, in partition `pkey`.
    pub(crate) fn of_group(group: Ipv4Addr, pkey: u16) -> Self {
        let low = if group.is_multicast() { group.to_bits() & 0x0fff_ffff } else { u32::MAX };
        let gid = Ipv6Addr::new(
            0xff12,
            0x401b,
            pkey | FULL_MEMBER,
            0,
            0,
            0,
            (low >> 16) as u16,
            low as u16,
        );
        Self::new(MULTICAST_QPN, gid.into(), false)
    }

    /// The number of its UD queue pair.
    pub fn qpn(&self) -> u32 {
        self.flags_and_qpn.get() & MULTICAST_QPN
    }

    /// Its port's GID.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// Whether it takes connections.
    pub fn has_connected_mode(&self) -> bool {
        self.flags_and_qpn.to_bytes()[0] & HAS_RC != 0
    }

    /// Its bytes, as they travel.
    pub fn octets(&self) -> [u8; 20] {
        zerocopy::transmute!(*self)
    }
}

/// An interface, as ARP names it.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct NodeAddress {
    pub hardware: HardwareAddress,
    ip: [u8; 4],
}

impl NodeAddress {
    pub fn new(hardware: HardwareAddress, ip: Ipv4Addr) -> Self {
        Self { hardware, ip: ip.octets() }
    }

    pub fn ip(&self) -> Ipv4Addr {
        self.ip.into()
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Arp {
    format: [u8; 6],
    pub operation: U16,
    pub sender: NodeAddress,
    pub target: NodeAddress,
}

impl Arp {
    pub const REQUEST: u16 = 1;
    pub const REPLY: u16 = 2;

    pub fn new(operation: u16, sender: NodeAddress, target: NodeAddress) -> Self {
        Self { format: ARP_FORMAT, operation: operation.into(), sender, target }
    }

    pub fn parse(payload: &[u8]) -> Option<Self> {
        Some(Self::read_from_prefix(payload).ok()?.0).filter(|arp| arp.format == ARP_FORMAT)
    }
}

/// One side's view of a connection. `connected` says how it is answered.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Offer {
    pub sender: NodeAddress,
    /// The longest packet that the sender receives.
    pub mtu: U32,
    /// Its RC queue pair.
    pub qpn: U32,
    /// The receiver's queue pair to which that is connected, or zero.
    pub peer_qpn: U32,
    /// Nonzero if the sender knows that the receiver is connected too.
    pub confirmed: U32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_have_the_addresses_that_linux_gives_them() {
        let broadcast = b"\0\xff\xff\xff\xff\x12\x40\x1b\xff\xff\0\0\0\0\0\0\xff\xff\xff\xff";
        assert_eq!(&HardwareAddress::of_group(Ipv4Addr::BROADCAST, 0x7fff).octets(), broadcast);
        let group = HardwareAddress::of_group(Ipv4Addr::new(239, 1, 2, 3), 0x8001).gid();
        assert_eq!(Ipv6Addr::from(group), "ff12:401b:8001::f01:203".parse::<Ipv6Addr>().unwrap());
    }

    #[test]
    fn arp_has_hardware_type_32_and_addresses_of_20_bytes() {
        let sender = NodeAddress::new(
            HardwareAddress::new(0x12_3456, Gid([7; 16]), true),
            Ipv4Addr::new(10, 0, 0, 1),
        );
        let arp = Arp::new(Arp::REQUEST, sender, NodeAddress::default());
        let bytes = arp.as_bytes();
        assert_eq!(bytes[..13], [0, 32, 8, 0, 20, 4, 0, 1, 0x80, 0x12, 0x34, 0x56, 7]);
        assert_eq!((&bytes[28..32], bytes.len()), (&[10, 0, 0, 1][..], 56));
        assert!(
            Arp::parse(bytes).is_some()
                && Arp::parse(&bytes[..55]).is_none()
                && Arp::parse(&[0; 56]).is_none()
        );
    }
}
