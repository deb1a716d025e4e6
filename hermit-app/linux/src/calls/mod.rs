//! The system calls. Each module serves one subject, and gives `None` for a call that is not its own.

mod descriptors;
mod device;
mod io;
mod memory;
mod paths;
mod poll;
mod process;
mod signals;
mod sockets;
mod threads;
mod time;

use hermit_app::kernel::Context;
use linux_raw_sys::general as linux;

use crate::errno::{Errno, Result};

pub fn dispatch(context: &mut Context, number: u32, arguments: [usize; 6]) -> Result {
    time::dispatch(number, arguments)
        .or_else(|| threads::dispatch(context, number, arguments))
        .or_else(|| device::dispatch(number, arguments))
        .or_else(|| memory::dispatch(number, arguments))
        .or_else(|| signals::dispatch(context, number, arguments))
        .or_else(|| process::dispatch(number, arguments))
        .or_else(|| io::dispatch(number, arguments))
        .or_else(|| poll::dispatch(number, arguments))
        .or_else(|| descriptors::dispatch(number, arguments))
        .or_else(|| paths::dispatch(number, arguments))
        .or_else(|| sockets::dispatch(number, arguments))
        .unwrap_or(Err(Errno::ENOSYS))
}

/// Whether a call that a signal has interrupted is made again under `SA_RESTART`. As on Linux, one
/// that has a timeout or waits for signals is not.
pub fn can_restart(number: u32, arguments: [usize; 6]) -> bool {
    match number {
        linux::__NR_futex => arguments[3] == 0,
        linux::__NR_read
        | linux::__NR_readv
        | linux::__NR_write
        | linux::__NR_writev
        | linux::__NR_preadv2
        | linux::__NR_pwritev2
        | linux::__NR_flock
        | linux::__NR_accept
        | linux::__NR_accept4
        | linux::__NR_connect
        | linux::__NR_recvfrom
        | linux::__NR_recvmsg
        | linux::__NR_sendto
        | linux::__NR_sendmsg => true,
        _ => false,
    }
}
