//! Socket addresses, between C's form and Rust's. IPv6 scopes and flow labels are dropped.

use core::ffi::c_int;
use core::net::{IpAddr, SocketAddr};

use super::sys::*;
use crate::failure::{INVALID, Result, UNSUPPORTED};

/// # Safety
/// `address` is null, or leads to an address that is as long as its family says.
pub(super) unsafe fn decode(address: *const sockaddr) -> Result<SocketAddr> {
    if address.is_null() {
        return Err(INVALID);
    }
    // SAFETY: the caller promises the family, and after that the struct which it names.
    let (ip, port) = unsafe {
        match address.cast::<u16>().read_unaligned().into() {
            AF_INET => {
                let address = address.cast::<sockaddr_in>().read_unaligned();
                (IpAddr::from(address.sin_addr), address.sin_port)
            }
            AF_INET6 => {
                let address = address.cast::<sockaddr_in6>().read_unaligned();
                (IpAddr::from(address.sin6_addr), address.sin6_port)
            }
            AF_IB => return Err(UNSUPPORTED),
            _ => return Err(INVALID),
        }
    };
    Ok(SocketAddr::new(ip, u16::from_be_bytes(port)))
}

/// Stores `address` in `storage`, and returns its length.
pub(super) fn encode(address: SocketAddr, storage: &mut sockaddr_storage) -> usize {
    fn store<T>(address: T, storage: &mut sockaddr_storage) -> usize {
        // SAFETY: a `sockaddr_storage` is large and aligned enough for any socket address.
        unsafe { core::ptr::from_mut(storage).cast::<T>().write(address) };
        size_of::<T>()
    }
    let (family, port) = (family(address.ip()) as u16, address.port().to_be_bytes());
    match address.ip() {
        IpAddr::V4(ip) => {
            let (sin_addr, sin_zero) = (ip.octets(), [0; 8]);
            store(sockaddr_in { sin_family: family, sin_port: port, sin_addr, sin_zero }, storage)
        }
        IpAddr::V6(ip) => {
            let (sin6_family, sin6_port, sin6_addr) = (family, port, ip.octets());
            store(sockaddr_in6 { sin6_family, sin6_port, sin6_addr, ..Default::default() }, storage)
        }
    }
}

pub(super) fn family(ip: IpAddr) -> c_int {
    if ip.is_ipv4() { AF_INET } else { AF_INET6 }
}

/// The port of a stored address in network order, or zero if there is no address.
pub(super) fn port(storage: &sockaddr_storage) -> u16 {
    // SAFETY: a `sockaddr_storage` is as long as an address of any family.
    let address = unsafe { decode(core::ptr::from_ref(storage).cast()) };
    address.map_or(0, |address| address.port().to_be())
}
