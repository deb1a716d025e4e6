//! Queries of the device, its ports and their tables.

use core::ffi::c_int;
use core::mem::offset_of;
use core::ptr;

use kernel_verbs::{DeviceFeatures, Errno, Gid, GidEntry, GidKind, LinkLayer};

use super::context::Context;
use super::convert::narrow;
use super::device::c_array;
use crate::failure::{Failure, INVALID, Result, or_errno, or_minus_one, write};
use crate::sys::*;

/// The GID table's entry is unused.
const ENODATA: Errno = Errno(61);

/// Stores the first `size` bytes of `value`, or all of it and then zeros. The program's header may
/// be older or newer than ours.
///
/// # Safety
/// `to` is null, or `size` bytes may be written there.
unsafe fn write_sized<T>(to: *mut T, size: usize, value: T) -> Result<()> {
    if to.is_null() {
        return Err(INVALID);
    }
    // SAFETY: both stay within `size` bytes at `to`, and the copy also stays within `value`.
    unsafe {
        to.cast::<u8>().write_bytes(0, size);
        to.cast::<u8>().copy_from(ptr::from_ref(&value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

fn device_attr(context: &Context) -> Result<ibv_device_attr> {
    let device = context.raw.device();
    let int = |limit: u32| c_int::try_from(limit).unwrap_or(c_int::MAX);
    let flag = |feature, flag| if device.features.contains(feature) { flag } else { 0 };
    Ok(ibv_device_attr {
        fw_ver: c_array(device.firmware()),
        node_guid: device.node_guid.to_be(),
        sys_image_guid: device.node_guid.to_be(),
        max_mr_size: device.max_mr_size,
        page_size_cap: !0xfff,
        vendor_id: device.vendor_id,
        vendor_part_id: device.vendor_part_id,
        max_qp: int(device.max_qp),
        max_qp_wr: int(device.max_qp_wr),
        device_cap_flags: IBV_DEVICE_CURR_QP_STATE_MOD
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | flag(DeviceFeatures::TYPE_1_WINDOWS, IBV_DEVICE_MEM_WINDOW)
            | flag(DeviceFeatures::MEMORY_WINDOWS, IBV_DEVICE_MEM_WINDOW_TYPE_2B),
        max_sge: int(device.max_sge),
        max_sge_rd: int(device.max_sge_rd),
        max_cq: int(device.max_cq),
        max_cqe: int(device.max_cqe),
        max_mr: int(device.max_mr),
        max_pd: int(device.max_pd),
        max_qp_rd_atom: int(device.max_qp_rd_atom),
        max_res_rd_atom: int(device.max_qp_rd_atom.saturating_mul(device.max_qp)),
        max_qp_init_rd_atom: int(device.max_qp_init_rd_atom),
        atomic_cap: flag(DeviceFeatures::ATOMICS, IBV_ATOMIC_HCA),
        max_mw: int(device.max_mw),
        max_mcast_grp: int(device.max_mcast_grp),
        max_mcast_qp_attach: int(device.max_mcast_qp_attach),
        max_total_mcast_qp_attach: int(device
            .max_mcast_grp
            .saturating_mul(device.max_mcast_qp_attach)),
        max_ah: int(device.max_ah),
        max_srq: int(device.max_srq),
        max_srq_wr: int(device.max_srq_wr),
        max_srq_sge: int(device.max_srq_sge),
        max_pkeys: context.raw.query_port(1)?.pkey_table_len,
        phys_port_cnt: narrow(device.port_count),
        ..ibv_device_attr::default()
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    attr: *mut ibv_device_attr,
) -> c_int {
    // SAFETY: the C contract.
    or_errno(|| unsafe { write(attr, device_attr(Context::from_c(context)?)?) })
}

pub(super) unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    input: *const ibv_query_device_ex_input,
    attr: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    or_errno(|| {
        // SAFETY: the C contract.
        let (context, input) = unsafe { (Context::from_c(context)?, input.as_ref()) };
        if input.is_some_and(|input| input.comp_mask != 0) || size < size_of::<ibv_device_attr>() {
            return Err(INVALID);
        }
        let orig_attr = device_attr(context)?;
        let extended = ibv_device_attr_ex {
            orig_attr,
            device_cap_flags_ex: orig_attr.device_cap_flags.into(),
            phys_port_cnt_ex: context.raw.device().port_count,
            ..ibv_device_attr_ex::default()
        };
        // SAFETY: the header passes the size of the program's struct.
        unsafe { write_sized(attr, size, extended) }
    })
}

fn port_attr(context: &Context, number: u8) -> Result<ibv_port_attr> {
    let port = context.raw.query_port(number)?;
    let is_roce = port.link_layer == LinkLayer::ETHERNET;
    let needs_grh = is_roce || context.raw.device().features.contains(DeviceFeatures::GRH_REQUIRED);
    Ok(ibv_port_attr {
        state: port.state.0.into(),
        max_mtu: port.max_mtu.0.into(),
        active_mtu: port.active_mtu.0.into(),
        gid_tbl_len: port.gid_table_len.try_into().unwrap_or(c_int::MAX),
        port_cap_flags: IBV_PORT_CM_SUP | if is_roce { IBV_PORT_IP_BASED_GIDS } else { 0 },
        max_msg_sz: port.max_message_size,
        pkey_tbl_len: port.pkey_table_len,
        lid: port.lid,
        sm_lid: port.sm_lid,
        lmc: port.lmc,
        max_vl_num: 1,
        subnet_timeout: port.subnet_timeout,
        active_width: port.active_width,
        active_speed: port.active_speed,
        phys_state: port.physical_state,
        link_layer: port.link_layer.0,
        flags: if needs_grh { IBV_QPF_GRH_REQUIRED } else { 0 },
        ..ibv_port_attr::default()
    })
}

pub(super) unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    // SAFETY: the C contract. The header passes the size of the program's struct.
    or_errno(|| unsafe { write_sized(attr, size, port_attr(Context::from_c(context)?, port)?) })
}

/// Programs that call this directly have the struct as it was before `port_cap_flags2`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the C contract.
    unsafe { query_port(context, port, attr, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    gid: *mut ibv_gid,
) -> c_int {
    // SAFETY: the C contract.
    or_minus_one(|| unsafe {
        write(gid, Context::from_c(context)?.raw.query_gid(port, index.cast_unsigned())?.gid.into())
    })
}

/// It is private to rdma-core, but `ibv_devinfo` and pyverbs call it. The type is 1 for RoCE v2.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_gid_type(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    gid_type: *mut u32,
) -> c_int {
    // SAFETY: the C contract.
    or_minus_one(|| unsafe {
        let entry = Context::from_c(context)?.raw.query_gid(port, index)?;
        write(gid_type, (entry.kind == GidKind::ROCE_V2).into())
    })
}

/// An entry of a GID table, if it is in use.
fn gid_entry(context: &Context, port_num: u32, gid_index: u32) -> Result<Option<ibv_gid_entry>> {
    let port = port_num.try_into().map_err(|_| INVALID)?;
    let GidEntry { gid, kind } = context.raw.query_gid(port, gid_index)?;
    let entry =
        ibv_gid_entry { gid: gid.into(), gid_index, port_num, gid_type: kind.0, ndev_ifindex: 0 };
    Ok((gid != Gid::default()).then_some(entry))
}

/// The entries in use of a port's GID table.
pub(super) fn gid_table(
    context: &Context,
    port: u8,
) -> Result<impl Iterator<Item = Result<ibv_gid_entry>>> {
    let indices = 0..context.raw.query_port(port)?.gid_table_len;
    Ok(indices.filter_map(move |index| gid_entry(context, port.into(), index).transpose()))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    entry: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    or_errno(|| {
        if flags != 0 || size < size_of::<ibv_gid_entry>() {
            return Err(INVALID);
        }
        // SAFETY: the C contract. The header passes the size of the program's struct.
        unsafe {
            let found = gid_entry(Context::from_c(context)?, port, index)?;
            write_sized(entry, size, found.ok_or(ENODATA)?)
        }
    })
}

/// Returns the number of entries, or the negative of an error's number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    entries: *mut ibv_gid_entry,
    capacity: usize,
    flags: u32,
    size: usize,
) -> isize {
    let fill = || {
        // SAFETY: the C contract.
        let (context, mut count) = (unsafe { Context::from_c(context) }?, 0);
        if flags != 0 || size < size_of::<ibv_gid_entry>() {
            return Err(INVALID);
        }
        for port in 1..=narrow(context.raw.device().port_count) {
            for entry in gid_table(context, port)? {
                if count == capacity {
                    return Err(INVALID);
                }
                // SAFETY: by the C contract the array has `capacity` entries of `size` bytes.
                unsafe { write_sized(entries.wrapping_byte_add(count * size), size, entry?) }?;
                count += 1;
            }
        }
        Ok(count.cast_signed())
    };
    fill().unwrap_or_else(|failure: Failure| -(failure.report() as isize))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    pkey: *mut u16,
) -> c_int {
    // SAFETY: the C contract.
    or_minus_one(|| unsafe {
        write(pkey, Context::from_c(context)?.raw.query_pkey(port, index.cast_unsigned())?.to_be())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_pkey_index(
    context: *mut ibv_context,
    port: u8,
    pkey: u16,
) -> c_int {
    let find = || {
        // SAFETY: the C contract.
        let raw = &unsafe { Context::from_c(context) }?.raw;
        for index in 0..raw.query_port(port)?.pkey_table_len {
            if raw.query_pkey(port, index.into())?.to_be() == pkey {
                return Ok(index.into());
            }
        }
        Err(Failure(Errno::ENOENT))
    };
    find().unwrap_or_else(|failure| or_minus_one(|| Err(failure)))
}
