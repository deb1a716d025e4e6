//! The context and the protection domain that all identifiers of a process share.

use alloc::boxed::Box;
use core::ffi::c_int;
use core::ptr::null_mut;

use kernel_verbs::Errno;
use kernel_verbs::internal::Mutex;

use crate::failure::{Result, or_null, write};
use crate::per_process::PerProcess;
use crate::sys::{ibv_context, ibv_pd};
use crate::verbs;

/// It is opened on first use, and never closed.
#[derive(Clone, Copy)]
pub(super) struct Device {
    pub verbs: *mut ibv_context,
    pub pd: *mut ibv_pd,
    pub context: &'static kernel_verbs::Context,
}

// SAFETY: the pointers lead to objects of libibverbs, which any thread may use.
unsafe impl Send for Device {}

impl Device {
    pub fn get() -> Result<Self> {
        static DEVICE: PerProcess<Mutex<Option<Device>>> = PerProcess::new();
        let mut device = DEVICE.get().lock();
        match *device {
            Some(device) => Ok(device),
            None => Self::open().inspect(|opened| *device = Some(*opened)),
        }
    }

    fn open() -> Result<Self> {
        // SAFETY: each call gets what the one before it returned, and a list ends with null. The
        // context is closed only if nothing refers to it.
        unsafe {
            let list = verbs::ibv_get_device_list(null_mut());
            let first = list.as_ref().filter(|first| !first.is_null());
            let verbs = first.map_or(null_mut(), |first| verbs::ibv_open_device(*first));
            verbs::ibv_free_device_list(list);
            if verbs.is_null() {
                return Err(Errno::ENODEV.into());
            }
            let pd = verbs::ibv_alloc_pd(verbs);
            if pd.is_null() {
                verbs::ibv_close_device(verbs);
                return Err(Errno::ENOMEM.into());
            }
            Ok(Self { verbs, pd, context: &verbs::Context::from_c(verbs)?.raw })
        }
    }
}

type List = [*mut ibv_context; 2];

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_devices(count: *mut c_int) -> *mut *mut ibv_context {
    let list = or_null(|| Ok(Box::<List>::into_raw(Box::new([Device::get()?.verbs, null_mut()]))));
    // SAFETY: the C contract, which makes the count optional.
    _ = unsafe { write(count, (!list.is_null()).into()) };
    list.cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_free_devices(list: *mut *mut ibv_context) {
    if !list.is_null() {
        // SAFETY: by the C contract it came from `rdma_get_devices`, as this box.
        drop(unsafe { Box::from_raw(list.cast::<List>()) });
    }
}
