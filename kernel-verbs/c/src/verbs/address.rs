//! Address handles, and the way back to the sender of a datagram.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::net::Ipv4Addr;

use kernel_verbs::{AddressHandle, Errno, GRH_BYTES, Gid, GidKind, WcFlags};

use super::context::{Context, Kind};
use super::convert::narrow;
use super::object::{Dependency, Object};
use super::pd::Pd;
use super::query::gid_table;
use crate::failure::{Result, or_minus_one, or_null, read, write};
use crate::sys::*;

/// In a GRH, says that InfiniBand's transport header follows. RoCE v2 has UDP there.
const NEXT_HEADER_BTH: u8 = 0x1b;

#[repr(C)]
pub(super) struct Ah {
    c: UnsafeCell<ibv_ah>,
    pub raw: AddressHandle,
    _pd: Dependency,
}

// SAFETY: it is `repr(C)` and begins with an `ibv_ah`, which begins with the context.
unsafe impl Object for Ah {
    type C = ibv_ah;
    const KIND: Kind = Kind::Ah;
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah {
    or_null(|| {
        // SAFETY: the C contract.
        let (domain, attr) = unsafe { (Pd::from_c(pd)?, read(attr)?) };
        let c = ibv_ah { context: domain.context_pointer(), pd, handle: 0 }.into();
        let raw = domain.raw.create_ah(&attr.into())?;
        Ok(Ah { c, raw, _pd: domain.dependents.add() }.into_c(domain.context()))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the C contract.
    unsafe { Ah::destroy(ah, |_| Ok(())) }
}

/// The header that a datagram came with.
struct Received {
    /// The route back, without its `sgid_index`.
    route: ibv_global_route,
    destination: Gid,
    is_roce_v2: bool,
}

impl Received {
    /// `bytes` hold a GRH or an IPv6 header, or else end with an IPv4 header.
    fn parse(bytes: &[u8; GRH_BYTES]) -> Self {
        fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
            core::array::from_fn(|index| bytes[at + index])
        }
        // Only the checksum tells IPv4 from a GID that looks like it, or from leftover bytes.
        let ipv4 = &bytes[20..];
        let words = (0..ipv4.len()).step_by(2).map(|at| u16::from_be_bytes(field(ipv4, at)));
        let sum: u32 = words.map(u32::from).sum();
        let is_ipv4 = ipv4[0] == 0x45 && (bytes[0] >> 4 != 6 || sum.is_multiple_of(0xffff));

        let mut route = ibv_global_route::default();
        if is_ipv4 {
            let mapped = |at| Gid::from(Ipv4Addr::from(field::<4>(ipv4, at)).to_ipv6_mapped());
            (route.dgid, route.traffic_class, route.hop_limit) =
                (mapped(12).into(), ipv4[1], ipv4[8]);
            return Self { route, destination: mapped(16), is_roce_v2: true };
        }
        let first_word = u32::from_be_bytes(field(bytes, 0));
        (route.flow_label, route.traffic_class) = (first_word & 0xf_ffff, (first_word >> 20) as u8);
        (route.dgid.raw, route.hop_limit) = (field(bytes, 8), bytes[7]);
        Self { route, destination: Gid(field(bytes, 24)), is_roce_v2: bytes[6] != NEXT_HEADER_BTH }
    }

    fn route_back(self, context: &Context, port: u8) -> Result<ibv_global_route> {
        for entry in gid_table(context, port)? {
            let entry = entry?;
            let is_roce_v2 = entry.gid_type == GidKind::ROCE_V2.0;
            if Gid::from(entry.gid) == self.destination && is_roce_v2 == self.is_roce_v2 {
                return Ok(ibv_global_route { sgid_index: narrow(entry.gid_index), ..self.route });
            }
        }
        Err(Errno::ENOENT.into())
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_init_ah_from_wc(
    context: *mut ibv_context,
    port_num: u8,
    wc: *mut ibv_wc,
    grh: *mut [u8; GRH_BYTES],
    attr: *mut ibv_ah_attr,
) -> c_int {
    // SAFETY: the C contract. `grh` is read only if the completion says that there is one.
    or_minus_one(|| unsafe {
        let wc = read(wc)?;
        let (dlid, sl, src_path_bits) = (wc.slid, wc.sl, wc.dlid_path_bits);
        let mut back = ibv_ah_attr { dlid, sl, src_path_bits, port_num, ..Default::default() };
        if wc.wc_flags & u32::from(WcFlags::GRH.bits()) != 0 {
            back.is_global = 1;
            back.grh =
                Received::parse(&read(grh)?).route_back(Context::from_c(context)?, port_num)?;
        }
        write(attr, back)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_ah_from_wc(
    pd: *mut ibv_pd,
    wc: *mut ibv_wc,
    grh: *mut [u8; GRH_BYTES],
    port: u8,
) -> *mut ibv_ah {
    // SAFETY: the C contract, which is that of the two calls.
    or_null(|| unsafe {
        let (context, mut attr) = (Pd::from_c(pd)?.context_pointer(), ibv_ah_attr::default());
        Ok(match ibv_init_ah_from_wc(context, port, wc, grh, &raw mut attr) {
            0 => ibv_create_ah(pd, &raw mut attr),
            _ => core::ptr::null_mut(),
        })
    })
}

#[cfg(test)]
mod tests {
    use std::string::ToString;

    use super::*;

    #[test]
    fn an_ipv4_header_is_found_behind_bytes_that_look_like_ipv6() {
        let mut bytes = [0x60; GRH_BYTES];
        bytes[20..].copy_from_slice(&[
            0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 0x11, 0xb8, 0x61, 192, 168, 0, 1, 192, 168, 0,
            199,
        ]);
        let received = Received::parse(&bytes);
        assert_eq!(Gid::from(received.route.dgid).to_string(), "::ffff:192.168.0.1");
        assert_eq!(received.destination.to_string(), "::ffff:192.168.0.199");

        bytes[30] ^= 1;
        assert_eq!(Received::parse(&bytes).destination.0, bytes[24..]);
    }
}
