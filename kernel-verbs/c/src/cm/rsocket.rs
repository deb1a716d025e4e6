//! rsockets, the socket API over RDMA, which we lack. Its names exist so that programs load.

use core::ffi::{c_int, c_ulong, c_void};

use crate::failure::{UNSUPPORTED, or_minus_one};

unsafe extern "C" {
    fn poll(fds: *mut c_void, count: c_ulong, timeout_ms: c_int) -> c_int;
}

/// It takes ordinary descriptors too, and there are no others.
#[unsafe(no_mangle)]
unsafe extern "C" fn rpoll(fds: *mut c_void, count: c_ulong, timeout_ms: c_int) -> c_int {
    // SAFETY: the C contract, which is that of `poll`.
    unsafe { poll(fds, count, timeout_ms) }
}

/// Each ignores its arguments. A wide -1 also serves those that return an `int`.
macro_rules! unsupported {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> isize {
            or_minus_one(|| Err(UNSUPPORTED)) as isize
        }
    )*};
}

unsupported! {
    raccept rbind rclose rconnect rfcntl rgetpeername rgetsockname rgetsockopt riomap riounmap
    riowrite rlisten rread rreadv rrecv rrecvfrom rrecvmsg rselect rsend rsendmsg rsendto
    rsetsockopt rshutdown rsocket rwrite rwritev
}
