//! The device's node under `/dev`. Programs check that they may open it before they trust a device,
//! and only root could make one. So the two calls that they use for this take `/dev/null` for it.

use std::ffi::{CStr, c_char, c_int};

const NODE: &CStr = c"/dev/infiniband/uverbs0";

/// # Safety
/// `path` is null, or a C string.
unsafe fn redirect(path: *const c_char) -> *const c_char {
    // SAFETY: the caller promises a C string.
    let is_node = !path.is_null() && unsafe { CStr::from_ptr(path) } == NODE;
    if is_node { c"/dev/null".as_ptr() } else { path }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: this is how the C library defines `stat`, with the caller's own arguments.
    unsafe { libc::fstatat(libc::AT_FDCWD, redirect(path), status, 0) }
}

/// Programs that are built for large files call `stat` by this name.
#[unsafe(no_mangle)]
unsafe extern "C" fn stat64(path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: on x86-64 the two have the same contract.
    unsafe { libc::fstatat(libc::AT_FDCWD, redirect(path), status, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: this is how the C library defines `access`, with the caller's own arguments.
    unsafe { libc::faccessat(libc::AT_FDCWD, redirect(path), mode, 0) }
}
