//! The ways in which C reports a failure. Each function must directly follow the call, which may
//! have set `errno`.

use std::io;

use univerbs_device::{Errno, Error, Result};

pub fn failed(what: &str, error: io::Error) -> Error {
    let errno =
        error.raw_os_error().filter(|&code| code > 0).map_or(Errno::EIO, |code| Errno(code as u32));
    let verdict = if errno == Errno::EOPNOTSUPP { "is unsupported" } else { "failed" };
    Error::new(errno, format!("{what} {verdict} on the host: {error}"))
}

/// The result of a call that returns null on failure.
pub fn created<T>(what: &str, object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(failed(what, io::Error::last_os_error())) } else { Ok(object) }
}

/// The result of a call that returns an errno, or -1 with `errno` set.
pub fn done(what: &str, code: i32) -> Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(failed(what, io::Error::last_os_error())),
        code => Err(failed(what, io::Error::from_raw_os_error(code.abs()))),
    }
}
