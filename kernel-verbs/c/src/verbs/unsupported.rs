//! The functions of libibverbs for what no device here has. Each fails with `EOPNOTSUPP`.

use core::ffi::c_char;

/// Exports functions that ignore their arguments, and fail by returning an `errno`, `null`,
/// `minus_one` or `zero`. On x86-64 the caller owns the arguments, and every such result comes back
/// in the same register, so one signature serves them all.
macro_rules! refuse {
    (@result errno) => { kernel_verbs::Errno::EOPNOTSUPP.0 as isize };
    (@result null) => { 0 };
    (@result minus_one) => { -1 };
    (@result zero) => { 0 };
    ($result:ident: $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> isize {
            $crate::failure::UNSUPPORTED.report();
            refuse!(@result $result)
        }
    )*};
}
pub(super) use refuse;

refuse! { errno: ibv_query_ece ibv_set_ece ibv_resolve_eth_l2_from_gid }
refuse! { null: ibv_import_device ibv_import_pd ibv_import_mr ibv_import_dm ibv_reg_dmabuf_mr }
// The device is not in sysfs.
refuse! { minus_one: ibv_read_sysfs_file }
// Nothing can be imported, so these have nothing to act on.
refuse! { zero: ibv_unimport_pd ibv_unimport_mr ibv_unimport_dm }

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}
