//! Sockets. The guest has no network stack: a TCP socket is one of the host's, and the other kinds
//! stay within the guest.

mod address;
mod netlink;
mod options;
mod pair;
mod tcp;

use alloc::vec::Vec;

use hermit_app_abi::files::Status;
use linux_raw_sys::general::S_IFSOCK;
use linux_raw_sys::net;

use self::netlink::Netlink;
pub use self::options::Options;
use self::pair::Pair;
pub use self::tcp::Tcp;
use crate::errno::{Errno, Result, ensure};
use crate::files::{Object, Ready, Transfer, anonymous_status};

const IPPROTO_TCP: u32 = net::IPPROTO_TCP as u32;

pub struct Socket {
    pub family: u32,
    pub options: Options,
    kind: Kind,
}

enum Kind {
    Tcp(Tcp),
    Pair(Pair),
    Netlink(Netlink),
}

impl Socket {
    /// `socket`. The type comes without its flags.
    pub fn new(family: u32, socket_type: u32, protocol: u32) -> Result<Self> {
        let kind = match (family, socket_type, protocol) {
            (net::AF_INET | net::AF_INET6, net::SOCK_STREAM, 0 | IPPROTO_TCP) => {
                Kind::Tcp(Tcp::new(family))
            }
            (net::AF_NETLINK, net::SOCK_RAW | net::SOCK_DGRAM, netlink::ROUTE) => {
                Kind::Netlink(Netlink::default())
            }
            (net::AF_INET | net::AF_INET6 | net::AF_NETLINK, ..) => {
                return Err(Errno::EPROTONOSUPPORT);
            }
            _ => return Err(Errno::EAFNOSUPPORT),
        };
        Ok(Self { family, options: Options::default(), kind })
    }

    /// `socketpair`.
    pub fn pair(family: u32, socket_type: u32) -> Result<[Self; 2]> {
        ensure((family, socket_type) == (net::AF_UNIX, net::SOCK_STREAM), Errno::EOPNOTSUPP)?;
        Ok(Pair::new().map(|end| Self {
            family,
            options: Options::default(),
            kind: Kind::Pair(end),
        }))
    }

    pub fn tcp(&self) -> Option<&Tcp> {
        if let Kind::Tcp(tcp) = &self.kind { Some(tcp) } else { None }
    }

    pub fn socket_type(&self) -> u32 {
        if let Kind::Netlink(_) = self.kind { net::SOCK_RAW } else { net::SOCK_STREAM }
    }

    pub fn bind(&self, address: &[u8]) -> Result<()> {
        match &self.kind {
            Kind::Tcp(tcp) => tcp.bind(address),
            Kind::Pair(_) => Err(Errno::EINVAL),
            Kind::Netlink(_) => Ok(()),
        }
    }

    /// The next connection of a listener, and the address of its peer.
    pub fn accept(&self) -> Result<(Self, Vec<u8>)> {
        let (tcp, peer) = self.tcp().ok_or(Errno::EINVAL)?.accept()?;
        Ok((
            Self { family: self.family, options: self.options.clone(), kind: Kind::Tcp(tcp) },
            peer,
        ))
    }

    /// Its own address or its peer's, as a `sockaddr`.
    pub fn address(&self, of_peer: bool) -> Result<Vec<u8>> {
        match &self.kind {
            Kind::Tcp(tcp) => tcp.address(of_peer),
            Kind::Pair(_) => Ok((net::AF_UNIX as u16).to_ne_bytes().into()),
            Kind::Netlink(_) => Ok(netlink::address(of_peer)),
        }
    }

    /// The `sockaddr` that comes with what is received. A stream has none.
    pub fn sender(&self) -> Vec<u8> {
        if let Kind::Netlink(_) = self.kind { netlink::address(true) } else { Vec::new() }
    }

    pub fn shut_down(&self, how: u32) -> Result<()> {
        ensure(how <= net::SHUT_RDWR, Errno::EINVAL)?;
        match &self.kind {
            Kind::Tcp(tcp) => return tcp.shut_down(how),
            Kind::Pair(pair) => pair.shut_down(how),
            Kind::Netlink(_) => return Err(Errno::EOPNOTSUPP),
        }
        Ok(())
    }

    fn object(&self) -> &dyn Object {
        match &self.kind {
            Kind::Tcp(tcp) => tcp,
            Kind::Pair(pair) => pair,
            Kind::Netlink(netlink) => netlink,
        }
    }
}

impl Object for Socket {
    fn read(&self, buffer: &mut [u8], how: Transfer) -> Result {
        self.object().read(buffer, how)
    }

    fn write(&self, bytes: &[u8], how: Transfer) -> Result {
        self.object().write(bytes, how)
    }

    fn ready(&self) -> Ready {
        self.object().ready()
    }

    fn edges(&self, events: Ready) -> u64 {
        self.object().edges(events)
    }

    fn readable_bytes(&self) -> Result {
        self.object().readable_bytes()
    }

    fn status(&self) -> Result<Status> {
        Ok(anonymous_status(S_IFSOCK))
    }
}
