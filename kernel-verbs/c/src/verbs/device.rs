//! The list of devices. It holds the one that the command line chose.

use alloc::boxed::Box;
use alloc::format;
use core::ffi::{c_char, c_int};
use core::ptr;

use spin::Once;

use crate::failure::{Result, or_null, write};
use crate::sys::{IBV_NODE_CA, IBV_TRANSPORT_IB, ibv_device};
use crate::system::system;

#[repr(C)]
struct Device {
    c: ibv_device,
    /// Vendors' libraries look here for their own table, to learn whether a device is theirs.
    vendor_table: usize,
    guid: u64,
}

/// The device, if there is one, and the null that ends the list.
type List = [*mut ibv_device; 2];

/// `text` as a C string, cut if it is too long.
pub(super) fn c_array<const N: usize>(text: &str) -> [u8; N] {
    let mut array = [0; N];
    array[..N - 1].iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte);
    array
}

fn device() -> Result<&'static Device> {
    static DEVICE: Once<Device> = Once::new();
    if let Some(device) = DEVICE.get() {
        return Ok(device);
    }
    let attr = *kernel_verbs::Context::open()?.device();
    let c = ibv_device {
        node_type: IBV_NODE_CA,
        transport_type: IBV_TRANSPORT_IB,
        name: c_array(attr.name()),
        dev_name: c_array("uverbs0"),
        dev_path: c_array("/sys/class/infiniband_verbs/uverbs0"),
        ibdev_path: c_array(&format!("/sys/class/infiniband/{}", attr.name())),
        ..ibv_device::default()
    };
    Ok(DEVICE.call_once(|| Device { c, vendor_table: 0, guid: attr.node_guid }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    or_null(|| {
        let mut list: List = [ptr::null_mut(); 2];
        if system().attach().is_ok() {
            list[0] = ptr::from_ref(device()?).cast_mut().cast();
        }
        // SAFETY: the C contract. The count is optional.
        let _ = unsafe { write(count, c_int::from(!list[0].is_null())) };
        Ok(Box::into_raw(Box::new(list)).cast())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    if !list.is_null() {
        // SAFETY: by the C contract, it is the box that `ibv_get_device_list` made.
        drop(unsafe { Box::from_raw(list.cast::<List>()) });
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    // SAFETY: the C contract.
    unsafe { device.as_ref() }.map_or(ptr::null(), |device| device.name.as_ptr().cast())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_device_guid(device: *mut ibv_device) -> u64 {
    // SAFETY: by the C contract it is from the list, and so is the start of a `Device`.
    unsafe { device.cast::<Device>().as_ref() }.map_or(0, |device| device.guid.to_be())
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_index(_: *mut ibv_device) -> c_int {
    0
}
