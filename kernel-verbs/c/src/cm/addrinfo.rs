//! `rdma_getaddrinfo`. It knows numeric addresses, `localhost`, and the names that the system
//! resolves or that were granted.
//!
//! Its results come from the C library's heap, because programs add to them, and build their own
//! for `rdma_freeaddrinfo` to free.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use core::ptr;

use kernel_verbs::Errno;
use kernel_verbs::raw::cm::get_addr_info;

use super::device::Device;
use super::sockaddr::{encode, family};
use super::sys::netdb::*;
use super::sys::*;
use crate::failure::{Failure, INVALID, Result, UNSUPPORTED, or_minus_one, read, write};
use crate::system::system;

unsafe extern "C" {
    safe fn calloc(count: usize, size: usize) -> *mut c_void;
    fn free(memory: *mut c_void);
}

/// The address of `node` and `service`, or an `EAI_*` code and the `errno` to go with it.
fn look_up(
    device: Device,
    node: Option<&CStr>,
    service: Option<&CStr>,
    hints: &rdma_addrinfo,
) -> core::result::Result<SocketAddr, (c_int, Failure)> {
    let is_passive = hints.ai_flags & RAI_PASSIVE != 0;
    let (any, loopback): (IpAddr, IpAddr) = match hints.ai_family {
        AF_UNSPEC | AF_INET => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()),
        AF_INET6 => (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()),
        _ => return Err((EAI_FAMILY, UNSUPPORTED)),
    };
    let port = match service.map(CStr::to_string_lossy).as_deref() {
        None | Some("") => 0,
        Some(number) => number.parse().map_err(|_| (EAI_SERVICE, INVALID))?,
    };
    let ip = match node.map(CStr::to_string_lossy).as_deref() {
        None if is_passive => any,
        None => loopback,
        Some(number) if let Ok(ip) = number.parse() => ip,
        Some(_) if hints.ai_flags & RAI_NUMERICHOST != 0 => return Err((EAI_NONAME, INVALID)),
        Some("localhost") => loopback,
        Some(name) if let Some(ip) = resolve_host(name, hints.ai_family) => ip,
        Some(name) => get_addr_info(device.context, name, is_passive)
            .map_err(|error| (EAI_NONAME, error.into()))?,
    };
    if ![AF_UNSPEC, family(ip)].contains(&hints.ai_family) {
        return Err((EAI_NONAME, INVALID));
    }
    Ok(SocketAddr::new(ip, port))
}

/// IPv4 comes first, as it does for a grant.
fn resolve_host(name: &str, wanted: c_int) -> Option<IpAddr> {
    let found = system().resolve_host(name).into_iter();
    found.filter(|&ip| [AF_UNSPEC, family(ip)].contains(&wanted)).min_by_key(IpAddr::is_ipv6)
}

/// A copy in the C library's heap, or null if there is nothing to copy.
///
/// # Safety
/// `from` is null, or has `length` bytes.
unsafe fn duplicate<T>(from: *const T, length: usize) -> Result<*mut T> {
    if from.is_null() || length == 0 {
        return Ok(ptr::null_mut());
    }
    let copy = calloc(1, length);
    if copy.is_null() {
        return Err(Errno::ENOMEM.into());
    }
    // SAFETY: the caller's promise, and the copy is new and as long.
    unsafe { ptr::copy_nonoverlapping(from.cast::<u8>(), copy.cast(), length) };
    Ok(copy.cast())
}

/// A result with the values of `wanted`, and with copies of its two addresses.
///
/// # Safety
/// Each address is null, or as long as `wanted` says.
unsafe fn allocate(wanted: &rdma_addrinfo) -> Result<*mut rdma_addrinfo> {
    let rdma_addrinfo { ai_flags, ai_family, ai_qp_type, ai_port_space, .. } = *wanted;
    let bare =
        rdma_addrinfo { ai_flags, ai_family, ai_qp_type, ai_port_space, ..Default::default() };
    // SAFETY: the caller's promise. The result is new, and is freed only if it is not returned.
    unsafe {
        let info = duplicate(&bare, size_of_val(&bare))?;
        let fill = || {
            (*info).ai_src_addr = duplicate(wanted.ai_src_addr, wanted.ai_src_len as usize)?;
            (*info).ai_dst_addr = duplicate(wanted.ai_dst_addr, wanted.ai_dst_len as usize)?;
            ((*info).ai_src_len, (*info).ai_dst_len) = (wanted.ai_src_len, wanted.ai_dst_len);
            Ok(info)
        };
        fill().inspect_err(|_| rdma_freeaddrinfo(info))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
    result: *mut *mut rdma_addrinfo,
) -> c_int {
    let mut code = -1;
    // SAFETY: the C contract, which makes the first three optional. `storage` outlives `allocate`.
    let status = or_minus_one(|| unsafe {
        let text = |text: *const c_char| (!text.is_null()).then(|| CStr::from_ptr(text));
        let (node, service) = (text(node), text(service));
        let is_named = node.is_some() || service.is_some();
        if result.is_null() || !is_named && hints.is_null() {
            return Err(INVALID);
        }
        let (device, mut wanted) = (Device::get()?, read(hints).unwrap_or_default());
        let mut storage = sockaddr_storage::default();
        if is_named {
            let address = look_up(device, node, service, &wanted).map_err(|(eai, failure)| {
                code = eai;
                failure
            })?;
            let found = (encode(address, &mut storage) as u32, (&raw mut storage).cast());
            wanted.ai_flags &= RAI_PASSIVE;
            wanted.ai_family = family(address.ip());
            if wanted.ai_flags == RAI_PASSIVE {
                (wanted.ai_src_len, wanted.ai_src_addr) = found;
                wanted.ai_dst_len = 0;
            } else {
                (wanted.ai_dst_len, wanted.ai_dst_addr) = found;
            }
            complete_transport(&mut wanted);
        }
        write(result, allocate(&wanted)?)
    });
    if status == 0 { 0 } else { code }
}

/// Derives the QP type and the port space from each other, where the hints left them open.
fn complete_transport(info: &mut rdma_addrinfo) {
    let is_datagram =
        info.ai_qp_type == IBV_QPT_UD || matches!(info.ai_port_space, RDMA_PS_UDP | RDMA_PS_IPOIB);
    let (qp_type, port_space) =
        if is_datagram { (IBV_QPT_UD, RDMA_PS_UDP) } else { (IBV_QPT_RC, RDMA_PS_TCP) };
    if info.ai_qp_type == 0 {
        info.ai_qp_type = qp_type;
    }
    if info.ai_port_space == 0 {
        info.ai_port_space = port_space;
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_freeaddrinfo(mut next: *mut rdma_addrinfo) {
    // SAFETY: by the C contract each entry, and all that it points to, is from the C library's heap.
    unsafe {
        while let Ok(info) = read(next) {
            free(info.ai_src_addr.cast());
            free(info.ai_dst_addr.cast());
            free(info.ai_src_canonname.cast());
            free(info.ai_dst_canonname.cast());
            free(info.ai_route);
            free(info.ai_connect);
            free(next.cast());
            next = info.ai_next;
        }
    }
}
