//! What is known of rdma-core's providers. docs/devices.md has the table.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::{env, fs};

use crate::ffi::verbs::{IBV_TRANSPORT_IB, IBV_TRANSPORT_IWARP};

/// Unless this is 0, mlx5's `ibv_poll_cq` copies a small message to its receive's address.
const MLX5_SCATTER: &str = "MLX5_SCATTER_TO_CQE";

/// Sets the variables that providers read, whatever the user has made of them.
///
/// # Safety
/// The process has no other thread.
pub unsafe fn prepare_environment() {
    // SAFETY: without another thread, nothing reads the environment meanwhile.
    unsafe {
        env::set_var(MLX5_SCATTER, "0");
        // This would drop mlx5's locks, and slow verbs run on a second thread.
        env::remove_var("MLX5_SINGLE_THREADED");
        // This would make `ibv_poll_cq` sleep for ever at a request that fails.
        env::remove_var("MLX5_FREEZE_ON_ERROR_CQE");
    }
}

/// Refuses the devices that are neither InfiniBand nor RoCE.
pub fn check_transport(transport: c_int) -> Result<(), &'static str> {
    match transport {
        IBV_TRANSPORT_IB => Ok(()),
        IBV_TRANSPORT_IWARP => Err("it is an iWARP device, whose QPs only librdmacm can connect"),
        _ => Err("like EFA and usNIC, it is neither InfiniBand nor RoCE, and has no RC QPs"),
    }
}

/// The vendor's library behind a device.
#[derive(Clone, Debug, Default)]
pub struct Provider {
    name: String,
}

impl Provider {
    /// The provider whose file holds `function`. A device's name tells nothing, since udev and users
    /// change it.
    pub(crate) fn owning(function: *const c_void) -> Self {
        // SAFETY: `Dl_info` is plain pointers. `dladdr` only compares the address, and the name that
        // it gives lasts while the library is loaded, which libibverbs never ends.
        let path = unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(function, &mut found) != 0 && !found.dli_fname.is_null())
                .then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()))
        };
        let file = path.and_then(|path| fs::canonicalize(path).ok()).unwrap_or_default();
        Self::of_file(&file.file_name().unwrap_or_default().to_string_lossy())
    }

    fn of_file(file: &str) -> Self {
        let name = file.strip_prefix("lib").and_then(|rest| rest.split(['-', '.']).next());
        Self { name: name.unwrap_or("unknown").into() }
    }

    /// Its name in rdma-core, such as `mlx5`.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn check(&self) -> Result<(), &'static str> {
        match self.name() {
            "vmw_pvrdma" => Err("its driver cannot register memory under a guest's address"),
            _ => Ok(()),
        }
    }

    /// Whether its scatter/gather entries must hold addresses of this process. That is assumed of
    /// every provider that is not known to leave an entry's address to the hardware.
    pub fn takes_host_addresses(&self) -> bool {
        match self.name() {
            "bnxt_re" | "irdma" | "mlx4" | "rxe" => false,
            "mlx5" => env::var_os(MLX5_SCATTER).is_none_or(|value| value != "0"),
            _ => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_provider_is_named_after_its_file() {
        for (file, name, takes_host_addresses) in [
            ("librxe-rdmav34.so", "rxe", false),
            ("libbnxt_re-rdmav59.so", "bnxt_re", false),
            ("libmlx4.so.1.0.44.0", "mlx4", false),
            ("libhns.so.1.0.56.1", "hns", true),
            ("libhfi1verbs-rdmav34.so", "hfi1verbs", true),
            ("shim.so", "unknown", true),
        ] {
            let provider = Provider::of_file(file);
            assert_eq!(
                (provider.name(), provider.takes_host_addresses()),
                (name, takes_host_addresses)
            );
        }
    }
}
