//! The errors of system calls.

use core::fmt;

/// A Linux error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub u32);

/// What a system call gives.
pub type Result<T = usize> = core::result::Result<T, Errno>;

macro_rules! errors {
    ($($name:ident)*) => {
        impl Errno {
            $(pub const $name: Self = Self(linux_raw_sys::errno::$name);)*
        }

        impl fmt::Display for Errno {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {
                    $(Self::$name => f.write_str(stringify!($name)),)*
                    Self(number) => write!(f, "errno {number}"),
                }
            }
        }
    };
}

errors! {
    EACCES EADDRINUSE EAFNOSUPPORT EAGAIN EALREADY EBADF ECHILD ECONNREFUSED EEXIST EFAULT
    EINPROGRESS EINTR EINVAL EIO EISCONN EISDIR ELOOP EMFILE EMSGSIZE ENAMETOOLONG ENODEV ENOENT
    ENOLCK ENOMEM ENOPROTOOPT ENOSPC ENOSYS ENOTCONN ENOTDIR ENOTSOCK ENOTTY EOPNOTSUPP EOVERFLOW
    EPERM EPIPE EPROTONOSUPPORT ERANGE EROFS ESPIPE ESRCH ETIMEDOUT
}

/// The file server's errors are Linux's.
impl From<u32> for Errno {
    fn from(number: u32) -> Self {
        Self(number)
    }
}

/// Fails with `errno` unless `condition` holds.
pub fn ensure(condition: bool, errno: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(errno) }
}
