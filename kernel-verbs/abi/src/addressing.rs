//! The records of the hypercalls that work by address: the connection manager and the path cache.
//!
//! The connection manager follows librdmacm. An *identifier* (`rdma_cm_id`) is its counterpart of a
//! socket. No call waits: what takes time ends with an event, which the proxy queues at the identifier.
//! *Private data* is the few bytes that a message of the handshake carries for the peer's application.

use core::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::Handle;
use crate::verbs::{AddressAttr, Gid, Mtu, QpAttr, QpAttrMask};

/// The most private data in a request.
pub const REQUEST_DATA_BYTES: usize = 56;
/// The most private data in an acceptance.
pub const ACCEPTANCE_DATA_BYTES: usize = 196;
/// The most private data in a rejection.
pub const REJECTION_DATA_BYTES: usize = 148;
/// The most private data in a request of the UDP port space.
pub const UDP_REQUEST_DATA_BYTES: usize = 180;
/// The most private data in either answer to such a request.
pub const UDP_REPLY_DATA_BYTES: usize = 136;
/// The most requests that wait at one listener.
pub const MAX_BACKLOG: u32 = 1 << 14;
/// The Q_Key of the UDP port space, and of its multicast groups (`RDMA_UDP_QKEY`).
pub const UDP_QKEY: u32 = 0x0123_4567;

wire_enum! {
    /// A set of ports, and the transport that it serves (`rdma_port_space`).
    #[doc(alias = "rdma_port_space")]
    pub struct PortSpace(u32) {
        /// Connections between RC queue pairs.
        TCP = 0x106, "TCP";
        /// Look-ups of UD queue pairs, and multicast groups.
        UDP = 0x111, "UDP";
    }
}

wire_enum! {
    /// An option of an identifier (`RDMA_OPTION_ID_*`).
    pub struct CmOption(u32) {
        /// The traffic class of the route. Set it before the route is resolved.
        TYPE_OF_SERVICE = 0, "type of service";
        /// 1 lets identifiers that do not listen share a port. Set it before binding.
        REUSE_ADDRESS = 1, "reuse of the address";
        /// 1 keeps a listener at a wildcard to its own IP version. Set it before binding.
        AF_ONLY = 2, "one address family only";
        /// An RC queue pair's wait for an acknowledgement, as 4.096 µs × 2^value.
        ACK_TIMEOUT = 3, "ACK timeout";
    }
}

wire_enum! {
    /// What has happened to an identifier (`rdma_cm_event_type`).
    #[doc(alias = "rdma_cm_event_type")]
    pub struct CmEventKind(u32) {
        ADDRESS_RESOLVED = 0, "address resolved";
        ADDRESS_ERROR = 1, "the address leads to no RDMA device";
        ROUTE_RESOLVED = 2, "route resolved";
        ROUTE_ERROR = 3, "no route";
        CONNECT_REQUEST = 4, "connect request";
        CONNECT_RESPONSE = 5, "connect response";
        CONNECT_ERROR = 6, "the handshake failed";
        UNREACHABLE = 7, "no answer";
        REJECTED = 8, "rejected";
        ESTABLISHED = 9, "established";
        DISCONNECTED = 10, "disconnected";
        DEVICE_REMOVAL = 11, "the device was removed";
        MULTICAST_JOIN = 12, "joined a multicast group";
        MULTICAST_ERROR = 13, "the multicast group cannot be joined";
        ADDRESS_CHANGE = 14, "the address has moved to another interface";
        TIMEWAIT_EXIT = 15, "the queue pair may be used again";
    }
}

wire_enum! {
    /// The status of a rejection, as InfiniBand numbers it.
    pub struct RejectReason(i32) {
        GAVE_UP = 4, "the peer gave up";
        NO_LISTENER = 8, "no listener";
        BY_THE_PEER = 28, "by the peer";
    }
}

wire_enum! {
    /// The status of `UNREACHABLE` when a request of the UDP port space is turned down, as
    /// InfiniBand's service ID resolution (SIDR) numbers it.
    pub struct SidrStatus(i32) {
        NO_LISTENER = 1, "no listener";
        REJECTED = 2, "rejected";
    }
}

wire_enum! {
    /// A step of the handshake. Each is the librdmacm call of that name.
    pub struct Step(u32) {
        CONNECT = 1, "connect";
        ACCEPT = 2, "accept";
        REJECT = 3, "reject";
        ESTABLISH = 4, "establish";
        DISCONNECT = 5, "disconnect";
    }
}

impl Step {
    /// The most private data that it carries in `port_space`.
    pub const fn data_bytes(self, port_space: PortSpace) -> usize {
        match (port_space, self) {
            (PortSpace::TCP, Self::CONNECT) => REQUEST_DATA_BYTES,
            (PortSpace::TCP, Self::ACCEPT) => ACCEPTANCE_DATA_BYTES,
            (PortSpace::TCP, Self::REJECT) => REJECTION_DATA_BYTES,
            (PortSpace::UDP, Self::CONNECT) => UDP_REQUEST_DATA_BYTES,
            (PortSpace::UDP, Self::ACCEPT | Self::REJECT) => UDP_REPLY_DATA_BYTES,
            _ => 0,
        }
    }
}

wire_struct! {
    /// Creates a TCP identifier, and resolves the address and the route of the host that the tail
    /// names, in UTF-8. An event follows.
    pub struct CmResolve {
        /// The peer's port.
        pub port: u16,
    }

    /// Creates a TCP identifier that listens at the address that the tail names, in UTF-8.
    pub struct CmListen {
        /// How many requests may wait.
        pub backlog: u32,
        /// The port.
        pub port: u16,
        /// Zero.
        pub reserved: u16,
    }

    /// Asks what a connection's queue pair needs in order to enter a state.
    #[doc(alias = "rdma_init_qp_attr")]
    pub struct CmQpAttr {
        /// The connection.
        pub id: Handle,
        /// Init, ready to receive or ready to send.
        pub state: u32,
    }

    /// The answer to [`CmQpAttr`].
    pub struct QpChange {
        /// The fields to set.
        pub mask: QpAttrMask,
        /// Their values.
        pub attr: QpAttr,
    }

    /// What one side asks of a connection (`rdma_conn_param`).
    #[doc(alias = "rdma_conn_param")]
    pub struct ConnParam {
        /// The peer's outstanding READs and atomics.
        pub responder_resources: u8,
        /// Our own outstanding READs and atomics.
        pub initiator_depth: u8,
        /// Both sides' retries after a timeout. Only the connecting side's counts.
        pub retry_count: u8,
        /// The peer's retries when we have no receive.
        pub rnr_retry: u8,
    }

    /// Takes a step of the handshake. The tail is its private data.
    pub struct CmStep {
        /// The connection.
        pub id: Handle,
        /// The step.
        pub step: Step,
        /// To accept, and in the TCP port space also to connect: the queue pair.
        pub qp: Handle,
        /// To connect or accept: what this side asks for.
        pub param: ConnParam,
    }

    /// Takes the oldest event of an identifier that [`CmResolve`] or [`CmListen`] created. Unlike
    /// [`CmGetEvent`], it goes on to resolve the route in place of reporting `ADDRESS_RESOLVED`, and
    /// it skips the kinds after `DEVICE_REMOVAL`.
    pub struct CmNextEvent {
        /// The connection or listener.
        pub id: Handle,
    }

    /// The answer to [`CmNextEvent`]. The reply's tail is its private data, padded with zeros.
    pub struct CmEvent {
        /// What happened.
        pub kind: CmEventKind,
        /// A [`RejectReason`], a negative errno, or zero.
        pub status: i32,
        /// For a request: the new connection.
        pub request: Handle,
        /// The peer's IP address. IPv4 is mapped into IPv6.
        pub peer_ip: [u8; 16],
        /// The peer's port.
        pub peer_port: u16,
        /// Zero.
        pub reserved: u16,
    }

    /// An IP address and a port.
    pub struct SocketAddress {
        /// The address. IPv4 is mapped into IPv6.
        pub ip: [u8; 16],
        /// The port.
        pub port: u16,
        /// The IP version: 4 or 6, or 0 for no address.
        pub version: u16,
    }

    /// Asks for the address of the granted host that the tail names, in UTF-8.
    #[doc(alias = "rdma_getaddrinfo")]
    pub struct CmGetAddrInfo {
        /// Nonzero for an address to listen at, and zero for one to connect to.
        pub passive: u32,
    }

    /// Creates an identifier, which is the connection manager's counterpart of a socket.
    #[doc(alias = "rdma_create_id")]
    pub struct CmCreateId {
        /// Its port space.
        pub port_space: PortSpace,
    }

    /// Gives an identifier its local address.
    #[doc(alias = "rdma_bind_addr")]
    pub struct CmBindAddr {
        /// The identifier.
        pub id: Handle,
        /// The address. Port 0 asks for a free port.
        pub address: SocketAddress,
    }

    /// Starts to find the local port that leads to a destination. An event follows.
    #[doc(alias = "rdma_resolve_addr")]
    pub struct CmResolveAddr {
        /// The identifier.
        pub id: Handle,
        /// How long the host may try.
        pub timeout_ms: u32,
        /// The destination.
        pub address: SocketAddress,
    }

    /// Starts to find the path to a resolved address. An event follows.
    #[doc(alias = "rdma_resolve_route")]
    pub struct CmResolveRoute {
        /// The identifier.
        pub id: Handle,
        /// How long the host may try.
        pub timeout_ms: u32,
    }

    /// Makes an identifier listen. One that is not bound gets 0.0.0.0 and a free port.
    #[doc(alias = "rdma_listen")]
    pub struct CmListenOn {
        /// The identifier.
        pub id: Handle,
        /// How many requests may wait. Zero stands for 1,024.
        pub backlog: u32,
    }

    /// Asks for an identifier's addresses.
    pub struct CmQueryId {
        /// The identifier.
        pub id: Handle,
    }

    /// The answer to [`CmQueryId`]. What is not known yet is zero.
    pub struct CmIdAttr {
        /// Its port space.
        pub port_space: PortSpace,
        /// Its own address.
        pub local: SocketAddress,
        /// The peer's address.
        pub peer: SocketAddress,
        /// The local GID.
        pub sgid: Gid,
        /// The peer's GID.
        pub dgid: Gid,
        /// The partition's key.
        pub pkey: u16,
        /// The device's port, from 1. A wildcard address has none.
        pub port: u8,
        /// Zero.
        pub reserved: u8,
    }

    /// Sets an option of an identifier.
    #[doc(alias = "rdma_set_option")]
    pub struct CmSetOption {
        /// The identifier.
        pub id: Handle,
        /// The option.
        pub option: CmOption,
        /// Its value.
        pub value: u32,
    }

    /// Starts to join a multicast group. An event follows, with the group's GID and LID.
    #[doc(alias = "rdma_join_multicast")]
    pub struct CmJoinMulticast {
        /// An identifier of the UDP port space that is bound or resolved.
        pub id: Handle,
        /// Nonzero to join only in order to send.
        pub send_only: u32,
        /// The group. Its port is ignored.
        pub group: SocketAddress,
    }

    /// Leaves a multicast group, and discards the events about it that have not been taken.
    #[doc(alias = "rdma_leave_multicast")]
    pub struct CmLeaveMulticast {
        /// The identifier that joined.
        pub id: Handle,
        /// The group. Its port is ignored.
        pub group: SocketAddress,
    }

    /// Takes the oldest event of an identifier, or fails with `EAGAIN`.
    #[doc(alias = "rdma_get_cm_event")]
    pub struct CmGetEvent {
        /// The identifier.
        pub id: Handle,
    }

    /// The answer to [`CmGetEvent`] (`rdma_cm_event`). The reply's tail is its private data, padded
    /// with zeros.
    #[doc(alias = "rdma_cm_event")]
    pub struct CmEventRecord {
        /// What happened.
        pub kind: CmEventKind,
        /// A [`RejectReason`], a [`SidrStatus`], a negative errno, or zero.
        pub status: i32,
        /// For a request: its new identifier.
        pub request: Handle,
        /// The peer's address, or the multicast group's.
        pub peer: SocketAddress,
        /// The peer's queue pair.
        pub qp_number: u32,
        /// In the UDP port space: that queue pair's Q_Key.
        pub qkey: u32,
        /// In the UDP port space: the way to that queue pair.
        pub address: AddressAttr,
        /// In the TCP port space: what the peer asks for. The two READ depths are swapped, so that
        /// they are the values for our own queue pair.
        pub param: ConnParam,
        /// In the TCP port space: nonzero if the peer has a shared receive queue.
        pub has_srq: u8,
        /// Zero.
        pub reserved: [u8; 3],
    }

    /// Looks up the name, IP address, GID or LID in the tail, which is UTF-8.
    pub struct ResolvePath {
        /// The local port, from 1.
        pub port: u32,
    }

    /// The answer to [`ResolvePath`].
    pub struct PathRecord {
        /// The destination's GID and LID, with the path's service level and rate.
        pub address: AddressAttr,
        /// The path's MTU, or zero if only the GID is known.
        pub mtu: Mtu,
        /// Zero.
        pub reserved: [u8; 3],
    }
}

impl SocketAddress {
    /// The address, unless there is none or it is malformed.
    pub fn get(self) -> Option<SocketAddr> {
        let ip = match self.version {
            4 => Ipv6Addr::from(self.ip).to_ipv4_mapped()?.into(),
            6 => Ipv6Addr::from(self.ip).into(),
            _ => return None,
        };
        Some(SocketAddr::new(ip, self.port))
    }
}

impl From<SocketAddr> for SocketAddress {
    fn from(address: SocketAddr) -> Self {
        let (ip, version) = match address.ip() {
            IpAddr::V4(ip) => (ip.to_ipv6_mapped(), 4),
            IpAddr::V6(ip) => (ip, 6),
        };
        Self { ip: ip.octets(), port: address.port(), version }
    }
}

impl From<CmEventRecord> for CmEvent {
    fn from(CmEventRecord { kind, status, request, peer, .. }: CmEventRecord) -> Self {
        Self { kind, status, request, peer_ip: peer.ip, peer_port: peer.port, reserved: 0 }
    }
}
