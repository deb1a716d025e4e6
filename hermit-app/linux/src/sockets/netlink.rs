//! As much of rtnetlink as `getifaddrs` asks: the lists of interfaces and of their addresses.
//!
//! Beside `lo` the guest has `ib0`, with the addresses that `--cm-listen` grants. libfabric looks
//! there for an address at which to offer connections.

use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, SocketAddr};

use hermit_app::kernel::Call;
use hermit_app::sync::Mutex;
use hermit_app_abi::files::{Operation, SocketAddress};
use linux_raw_sys::net::{AF_INET, AF_INET6, AF_NETLINK, net_device_flags};
use linux_raw_sys::netlink::{self as nl, rt_scope_t};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::errno::{Errno, Result, ensure};
use crate::files::{Object, Ready, Transfer};
use crate::program::PID;
use crate::wait;

pub const ROUTE: u32 = nl::NETLINK_ROUTE;

const GET_LINKS: u16 = nl::RTM_GETLINK as u16;
const GET_ADDRESSES: u16 = nl::RTM_GETADDR as u16;
const MOST_ADDRESSES: usize = 256;
/// A program that asks and never reads must not fill the heap.
const MOST_REPLIES: usize = 1024;

struct Interface {
    index: u32,
    name: &'static str,
    /// An `ARPHRD_` value.
    hardware: u16,
    is_loopback: bool,
}

const LOOPBACK: Interface = Interface { index: 1, name: "lo\0", hardware: 772, is_loopback: true };
const RDMA: Interface = Interface { index: 2, name: "ib0\0", hardware: 32, is_loopback: false };

/// `nlmsghdr`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// The replies that have not been read, each a datagram.
#[derive(Default)]
pub struct Netlink(Mutex<VecDeque<Vec<u8>>>);

/// A `sockaddr_nl`: the kernel's, or the program's.
pub fn address(of_kernel: bool) -> Vec<u8> {
    [AF_NETLINK, if of_kernel { 0 } else { PID }, 0].as_bytes().into()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [[4 + value.len() as u16, kind].as_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

impl Interface {
    /// An `ifinfomsg` and its attributes.
    fn link(&self) -> Vec<u8> {
        let mut flags = net_device_flags::IFF_UP as u32 | net_device_flags::IFF_RUNNING as u32;
        if self.is_loopback {
            flags |= net_device_flags::IFF_LOOPBACK as u32;
        }
        let name = attribute(nl::IFLA_IFNAME as u16, self.name.as_bytes());
        [[0, self.hardware].as_bytes(), [self.index, flags, 0].as_bytes(), &name].concat()
    }

    /// An `ifaddrmsg` and its attributes.
    fn address(&self, ip: IpAddr) -> Vec<u8> {
        let (family, octets) = match ip {
            IpAddr::V4(ip) => (AF_INET, ip.octets().to_vec()),
            IpAddr::V6(ip) => (AF_INET6, ip.octets().to_vec()),
        };
        let (prefix_bits, scope) = match self.is_loopback {
            true => (8, rt_scope_t::RT_SCOPE_HOST),
            false => (8 * octets.len() as u8, rt_scope_t::RT_SCOPE_UNIVERSE),
        };
        let fixed = [family as u8, prefix_bits, nl::IFA_F_PERMANENT as u8, scope as u8];
        [&fixed, self.index.as_bytes(), &attribute(nl::IFA_ADDRESS as u16, &octets)].concat()
    }
}

fn addresses() -> Result<Vec<Vec<u8>>> {
    let mut granted = vec![SocketAddress::default(); MOST_ADDRESSES];
    let length = Call::new(Operation::OwnAddresses, 0, []).read(granted.as_mut_bytes())?;
    granted.truncate(length / size_of::<SocketAddress>());
    let granted = granted.into_iter().map(|address| RDMA.address(SocketAddr::from(address).ip()));
    Ok([LOOPBACK.address(Ipv4Addr::LOCALHOST.into())].into_iter().chain(granted).collect())
}

impl Object for Netlink {
    fn read(&self, buffer: &mut [u8], how: Transfer) -> Result {
        let mut replies = self.0.lock();
        let reply = replies.front().ok_or(Errno::EAGAIN)?;
        let count = reply.len().min(buffer.len());
        buffer[..count].copy_from_slice(&reply[..count]);
        if !how.peeks {
            replies.pop_front();
        }
        Ok(count)
    }

    fn write(&self, bytes: &[u8], _: Transfer) -> Result {
        let (request, _) = Header::read_from_prefix(bytes).map_err(|_| Errno::EINVAL)?;
        let is_dump = u32::from(request.flags) & nl::NLM_F_DUMP != 0;
        let (kind, bodies) = match request.kind {
            GET_LINKS if is_dump => (nl::RTM_NEWLINK, vec![LOOPBACK.link(), RDMA.link()]),
            GET_ADDRESSES if is_dump => (nl::RTM_NEWADDR, addresses()?),
            _ => return Err(Errno::EOPNOTSUPP),
        };
        let reply = |kind: u16, body: &[u8]| {
            let (length, flags) =
                ((size_of::<Header>() + body.len()) as u32, nl::NLM_F_MULTI as u16);
            [Header { length, kind, flags, port: PID, ..request }.as_bytes(), body].concat()
        };
        let mut replies = self.0.lock();
        ensure(replies.len() < MOST_REPLIES, Errno::ENOMEM)?;
        replies.extend(bodies.iter().map(|body| reply(kind as u16, body)));
        replies.push_back(reply(nl::NLMSG_DONE as u16, &[0; 4]));
        drop(replies);
        wait::notify_all();
        Ok(bytes.len())
    }

    fn ready(&self) -> Ready {
        Ready::OUT | Ready::IN.when(!self.0.lock().is_empty())
    }
}
