//! `sockaddr_in` and `sockaddr_in6`.

use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, SocketAddr};

use hermit_app_abi::files::SocketAddress;
use linux_raw_sys::net::AF_INET;

use crate::errno::{Errno, Result, ensure};

const V4_BYTES: usize = 16;
const V6_BYTES: usize = 28;

/// The address in `bytes`, which must be of `family`.
pub fn decode(bytes: &[u8], family: u32) -> Result<SocketAddress> {
    // The last member of a `sockaddr_in6`, its scope, may be left out.
    ensure(bytes.len() >= if family == AF_INET { V4_BYTES } else { V6_BYTES - 4 }, Errno::EINVAL)?;
    ensure(bytes[..2] == (family as u16).to_ne_bytes(), Errno::EAFNOSUPPORT)?;
    let ip = match family {
        AF_INET => IpAddr::from(core::array::from_fn::<u8, 4, _>(|at| bytes[4 + at])),
        _ => IpAddr::from(core::array::from_fn::<u8, 16, _>(|at| bytes[8 + at])),
    };
    Ok(SocketAddr::new(ip, u16::from_be_bytes([bytes[2], bytes[3]])).into())
}

/// `address` as a socket of `family` reports it.
pub fn encode(address: SocketAddress, family: u32) -> Vec<u8> {
    let mut bytes = [(family as u16).to_ne_bytes(), address.port.to_be_bytes()].concat();
    if family == AF_INET {
        let IpAddr::V4(ip) = SocketAddr::from(address).ip() else {
            return encode(SocketAddr::from((Ipv4Addr::UNSPECIFIED, address.port)).into(), family);
        };
        bytes.extend(ip.octets());
        bytes.resize(V4_BYTES, 0);
    } else {
        bytes.extend([0; 4].into_iter().chain(address.ip));
        bytes.resize(V6_BYTES, 0);
    }
    bytes
}
