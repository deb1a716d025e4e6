//! What every kind of open file can do.

use core::any::Any;

use hermit_app_abi::files::Status;
use linux_raw_sys::general as linux;

use crate::errno::{Errno, Result};
use crate::program::USER;

bitflags::bitflags! {
    /// The events of `poll` and `epoll`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Ready: u32 {
        const IN = linux::POLLIN | linux::POLLRDNORM;
        const URGENT = linux::POLLPRI;
        const OUT = linux::POLLOUT | linux::POLLWRNORM;
        const ERROR = linux::POLLERR;
        const HANG_UP = linux::POLLHUP;
        const READ_HANG_UP = linux::POLLRDHUP;
        /// These are reported whether they were asked for or not.
        const ALWAYS = linux::POLLERR | linux::POLLHUP;
    }
}

impl Ready {
    /// These events if `condition` holds, and otherwise none.
    pub fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::empty() }
    }
}

/// The particulars of a read or a write.
#[derive(Clone, Copy, Default)]
pub struct Transfer {
    /// Where in a file, if not at its own position.
    pub offset: Option<u64>,
    /// Whether a socket keeps what is read.
    pub peeks: bool,
}

/// No method waits. One that cannot go on fails with `EAGAIN`. An object that becomes ready calls
/// `wait::notify_all`, unless the host's interrupt does that.
pub trait Object: Any + Send + Sync {
    fn read(&self, _buffer: &mut [u8], _how: Transfer) -> Result {
        Err(Errno::EINVAL)
    }

    fn write(&self, _bytes: &[u8], _how: Transfer) -> Result {
        Err(Errno::EINVAL)
    }

    /// The events that hold now.
    fn ready(&self) -> Ready;

    /// A count that changes whenever one of `events` happens anew, though it may have held before.
    /// An edge-triggered `epoll` reports the object again only then.
    fn edges(&self, _events: Ready) -> u64 {
        0
    }

    /// Whether it has contents at offsets, and so never makes anyone wait. The others are streams.
    fn is_seekable(&self) -> bool {
        false
    }

    fn seek(&self, _offset: i64, _whence: u32) -> Result {
        Err(Errno::ESPIPE)
    }

    /// How many bytes a read would give.
    fn readable_bytes(&self) -> Result {
        Err(Errno::ENOTTY)
    }

    fn status(&self) -> Result<Status> {
        Ok(anonymous_status(0))
    }
}

/// The status of an object that has no name. `kind` is a value such as `S_IFIFO`.
pub fn anonymous_status(kind: u32) -> Status {
    Status {
        mode: kind | 0o600,
        links: 1,
        user: USER,
        group: USER,
        block_size: 4096,
        ..Status::default()
    }
}
