//! The records of the hypercalls that work by address: the connection manager and the path cache.

use core::net::{Ipv6Addr, SocketAddr};

use crate::Handle;
use crate::verbs::{AddressAttr, Mtu, QpAttr, QpAttrMask};

/// The most private data in a request.
pub const REQUEST_DATA_BYTES: usize = 56;
/// The most private data in an acceptance.
pub const ACCEPTANCE_DATA_BYTES: usize = 196;
/// The most private data in a rejection.
pub const REJECTION_DATA_BYTES: usize = 148;
/// The most requests that wait at one listener.
pub const MAX_BACKLOG: u32 = 1 << 14;

wire_enum! {
    /// What has happened to a connection (`rdma_cm_event_type`).
    pub struct CmEventKind(u32) {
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
    /// A move in the handshake.
    pub struct Step(u32) {
        CONNECT = 1, "connect";
        ACCEPT = 2, "accept";
        REJECT = 3, "reject";
        ESTABLISH = 4, "establish";
        DISCONNECT = 5, "disconnect";
    }
}

impl Step {
    /// The most private data that it carries.
    pub const fn data_bytes(self) -> usize {
        match self {
            Self::CONNECT => REQUEST_DATA_BYTES,
            Self::ACCEPT => ACCEPTANCE_DATA_BYTES,
            Self::REJECT => REJECTION_DATA_BYTES,
            _ => 0,
        }
    }
}

wire_struct! {
    /// Starts to resolve the host that the tail names, in UTF-8. An event follows.
    pub struct CmResolve {
        /// The peer's port.
        pub port: u16,
    }

    /// Listens at the host address that the tail names, in UTF-8.
    pub struct CmListen {
        /// How many requests may wait.
        pub backlog: u32,
        /// The port.
        pub port: u16,
        /// Zero.
        pub reserved: u16,
    }

    /// Asks what a connection's queue pair needs in order to enter a state.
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
    pub struct ConnParam {
        /// The peer's outstanding READs and atomics.
        pub responder_resources: u8,
        /// Our own.
        pub initiator_depth: u8,
        /// Both sides' retries after a timeout. Only the connecting side's counts.
        pub retry_count: u8,
        /// The peer's retries when we have no receive.
        pub rnr_retry: u8,
    }

    /// Makes a move in the handshake. The tail is its private data.
    pub struct CmStep {
        /// The connection.
        pub id: Handle,
        /// The move.
        pub step: Step,
        /// To connect or accept: the RC queue pair.
        pub qp: Handle,
        /// To connect or accept: what this side asks for.
        pub param: ConnParam,
    }

    /// Takes the oldest event of a connection or listener, or fails with `EAGAIN`.
    pub struct CmNextEvent {
        /// The connection or listener.
        pub id: Handle,
    }

    /// An event of the connection manager. The reply's tail is its private data, padded with zeros.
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

impl CmEvent {
    /// The peer's address.
    pub fn peer(&self) -> SocketAddr {
        SocketAddr::new(Ipv6Addr::from(self.peer_ip).to_canonical(), self.peer_port)
    }

    /// An event about a connection with `peer`.
    pub fn new(kind: CmEventKind, status: i32, peer: SocketAddr) -> Self {
        let ip = match peer {
            SocketAddr::V4(peer) => peer.ip().to_ipv6_mapped(),
            SocketAddr::V6(peer) => *peer.ip(),
        };
        Self { kind, status, peer_ip: ip.octets(), peer_port: peer.port(), ..Self::default() }
    }
}
