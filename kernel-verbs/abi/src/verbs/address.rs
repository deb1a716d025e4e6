//! Addresses on the fabric.

use core::fmt;
use core::net::Ipv6Addr;

/// The destination QP number of every multicast datagram.
pub const MULTICAST_QPN: u32 = 0xff_ffff;

/// A global identifier, in network byte order. It prints as an IPv6 address.
#[derive(
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    zerocopy::FromBytes,
    zerocopy::IntoBytes,
    zerocopy::Immutable,
)]
#[repr(transparent)]
#[doc(alias = "ibv_gid")]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// Whether this names a multicast group, in InfiniBand's or RoCE's IPv4-mapped form.
    pub fn is_multicast(self) -> bool {
        Ipv6Addr::from(self).to_canonical().is_multicast()
    }
}

impl From<Ipv6Addr> for Gid {
    fn from(address: Ipv6Addr) -> Self {
        Self(address.octets())
    }
}

impl From<Gid> for Ipv6Addr {
    fn from(gid: Gid) -> Self {
        gid.0.into()
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(*self).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

wire_enum! {
    /// The protocol that a GID table entry speaks (`ibv_gid_type`).
    #[doc(alias = "ibv_gid_type")]
    pub struct GidKind(u32) {
        INFINIBAND = 0, "InfiniBand";
        ROCE_V1 = 1, "RoCE v1";
        ROCE_V2 = 2, "RoCE v2";
    }
}

wire_struct! {
    /// One entry of a port's GID table (`ibv_gid_entry`).
    #[doc(alias = "ibv_gid_entry")]
    pub struct GidEntry {
        /// The address. All zeros in an unused entry.
        pub gid: Gid,
        /// Its protocol.
        pub kind: GidKind,
    }

    /// The way to a remote port (`ibv_ah_attr`).
    #[doc(alias = "ibv_ah_attr")]
    pub struct AddressAttr {
        /// The destination GID, if `is_global`.
        pub dgid: Gid,
        /// The GRH's flow label.
        pub flow_label: u32,
        /// The destination LID. Zero on RoCE.
        pub dlid: u16,
        /// Nonzero to send a GRH. RoCE and multicast need one.
        pub is_global: u8,
        /// The index of the source GID.
        pub sgid_index: u8,
        /// The GRH's hop limit.
        pub hop_limit: u8,
        /// The GRH's traffic class.
        pub traffic_class: u8,
        /// The service level.
        pub sl: u8,
        /// The low bits of the source LID.
        pub src_path_bits: u8,
        /// The rate code (`ibv_rate`). Zero is the port's full rate.
        pub static_rate: u8,
        /// The local port, from 1.
        pub port: u8,
        /// Zero.
        pub reserved: [u8; 2],
    }
}
