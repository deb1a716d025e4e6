//! Listing the host's devices.

use std::ffi::CStr;
use std::path::PathBuf;
use std::{env, fs};

use univerbs_device::{Errno, Error, Result};

use crate::errors::created;
use crate::ffi::verbs::{Verbs, ibv_device};

pub struct DeviceList {
    pub api: &'static Verbs,
    start: *mut *mut ibv_device,
    length: usize,
}

impl DeviceList {
    pub fn get() -> Result<Self> {
        let api = Verbs::load().map_err(|cause| {
            Error::new(Errno::ENODEV, format!("{cause}: install libibverbs1 and ibverbs-providers"))
        })?;
        let mut length = 0;
        // SAFETY: the call writes only `length`.
        let start = unsafe { (api.ibv_get_device_list)(&mut length) };
        Ok(Self { api, start: created("listing the devices", start)?, length: length as usize })
    }

    pub fn iter(&self) -> impl Iterator<Item = (String, *mut ibv_device)> {
        // SAFETY: the list has this many devices, each with a name, until it is freed.
        (0..self.length).map(|index| unsafe {
            let device = self.start.add(index).read();
            let name = CStr::from_ptr((self.api.ibv_get_device_name)(device));
            (name.to_string_lossy().into(), device)
        })
    }

    /// A device that has gone and come back has its old name, but a new record.
    pub fn contains(&self, device: *mut ibv_device) -> bool {
        self.iter().any(|(_, listed)| listed == device)
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list came from `ibv_get_device_list`, and only this frees it.
        unsafe { (self.api.ibv_free_device_list)(self.start) };
    }
}

/// Whether the kernel has an RDMA device, whatever libibverbs can make of it.
pub fn kernel_has_devices() -> bool {
    // libibverbs looks for sysfs in the same way.
    let sysfs = PathBuf::from(env::var_os("SYSFS_PATH").unwrap_or("/sys".into()));
    fs::read_dir(sysfs.join("class/infiniband")).is_ok_and(|mut entries| entries.next().is_some())
}

/// Checks that libibverbs loads, and has all that is called.
pub fn check_library() -> std::result::Result<(), String> {
    Verbs::load().map(drop)
}

/// The names of the host's devices. Where the kernel has none, libibverbs is not even loaded.
pub fn device_names() -> Result<Vec<String>> {
    if !kernel_has_devices() {
        return Ok(Vec::new());
    }
    let mut names: Vec<_> = DeviceList::get()?.iter().map(|(name, _)| name).collect();
    names.sort();
    Ok(names)
}
