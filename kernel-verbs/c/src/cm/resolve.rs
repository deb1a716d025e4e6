//! The calls that create an identifier, and give it addresses and a route.

use core::ffi::{c_int, c_void};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use core::time::Duration;

use kernel_verbs::raw::cm::{self, CmOption, PortSpace};

use super::device::Device;
use super::id::{Channel, Id};
use super::sockaddr::{self, decode};
use super::sys::{self, *};
use crate::failure::{INVALID, UNSUPPORTED, or_minus_one, read, write};

/// Linux cuts a longer backlog to this.
const MAX_BACKLOG: c_int = 1024;

fn milliseconds(timeout_ms: c_int) -> Duration {
    Duration::from_millis(timeout_ms.max(0).unsigned_abs().into())
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rdma_create_id(
    channel: *mut rdma_event_channel,
    id: *mut *mut rdma_cm_id,
    context: *mut c_void,
    port_space: u32,
) -> c_int {
    or_minus_one(|| {
        if id.is_null() {
            return Err(INVALID);
        }
        let raw = cm::Id::create(Device::get()?.context, None, PortSpace(port_space))?;
        // SAFETY: the C contract.
        unsafe {
            write(id, Id::create(raw, PortSpace(port_space), Channel::share(channel)?, context)?)
        }
    })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: the C contract, by which the program gives the identifier up.
    or_minus_one(|| unsafe {
        // One that was inherited through `fork` stays the parent's.
        if let Ok(own) = Id::from_c(id) {
            own.acknowledge_kept_event();
            Id::destroy(id);
        }
        if id.is_null() { Err(INVALID) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_migrate_id(
    id: *mut rdma_cm_id,
    channel: *mut rdma_event_channel,
) -> c_int {
    or_minus_one(|| {
        // SAFETY: the C contract.
        let (id, channel) = unsafe { (Id::from_c(id)?, Channel::share(channel)?) };
        if id.is_synchronous() {
            channel.as_ref().ok_or(INVALID)?;
            id.acknowledge_kept_event();
        }
        id.migrate(channel)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    name: u32,
    value: *const c_void,
    length: usize,
) -> c_int {
    // SAFETY: the C contract, by which `value` has `length` bytes.
    or_minus_one(|| unsafe {
        let (id, option) = (Id::from_c(id)?, CmOption(name));
        let value = match (level, option, length) {
            (RDMA_OPTION_ID, CmOption::TYPE_OF_SERVICE | CmOption::ACK_TIMEOUT, 1) => {
                read(value.cast::<u8>())?.into()
            }
            (RDMA_OPTION_ID, CmOption::REUSE_ADDRESS | CmOption::AF_ONLY, 4) => {
                (read(value.cast::<[u8; 4]>())? != [0; 4]).into()
            }
            (RDMA_OPTION_ID, _, _) if option <= CmOption::ACK_TIMEOUT => return Err(INVALID),
            _ => return Err(UNSUPPORTED),
        };
        Ok(id.raw.set_option(option, value)?)
    })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rdma_bind_addr(
    id: *mut rdma_cm_id,
    address: *const sys::sockaddr,
) -> c_int {
    or_minus_one(|| {
        // SAFETY: the C contract.
        let (id, address) = unsafe { (Id::from_c(id)?, decode(address)?) };
        id.raw.bind_addr(address)?;
        id.query_addresses()
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int {
    or_minus_one(|| {
        // SAFETY: the C contract.
        let id = unsafe { Id::from_c(id) }?;
        id.raw.listen(backlog.clamp(0, MAX_BACKLOG).unsigned_abs())?;
        id.query_addresses()
    })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    source: *const sys::sockaddr,
    destination: *const sys::sockaddr,
    timeout_ms: c_int,
) -> c_int {
    or_minus_one(|| {
        // SAFETY: the C contract, which makes the source optional.
        let (id, source, destination) = unsafe {
            let source = (!source.is_null()).then(|| decode(source)).transpose()?;
            (Id::from_c(id)?, source, decode(destination)?)
        };
        if source.is_none() {
            // Programs count on a source of the destination's family, which soft0 picks only for an
            // identifier that is bound. If this fails, it is bound already or may resolve nothing.
            let any: IpAddr = match destination {
                SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
                SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
            };
            _ = id.raw.bind_addr((any, 0).into());
        }
        id.complete(|| {
            id.raw.resolve_addr(source, destination, milliseconds(timeout_ms))?;
            id.edit(|c, _| sockaddr::encode(destination, &mut c.route.addr.dst_storage));
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn rdma_resolve_route(
    id: *mut rdma_cm_id,
    timeout_ms: c_int,
) -> c_int {
    or_minus_one(|| {
        // SAFETY: the C contract.
        let id = unsafe { Id::from_c(id) }?;
        id.complete(|| Ok(id.raw.resolve_route(milliseconds(timeout_ms))?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_src_port(id: *mut rdma_cm_id) -> u16 {
    // SAFETY: the C contract.
    unsafe { read(id) }.map_or(0, |id| sockaddr::port(&id.route.addr.src_storage))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_dst_port(id: *mut rdma_cm_id) -> u16 {
    // SAFETY: the C contract.
    unsafe { read(id) }.map_or(0, |id| sockaddr::port(&id.route.addr.dst_storage))
}
