//! How a failure reaches C: as a return value, in `errno`, and sometimes as a line for the user.

use core::ffi::c_int;
use core::{mem, ptr};

use kernel_verbs::internal::Mutex;
use kernel_verbs::{Errno, Error};

use crate::per_process::PerProcess;
use crate::system::system;

/// The `errno` of a failed call. Converting an [`Error`] to it shows the error's message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Failure(pub Errno);

pub(crate) type Result<T> = core::result::Result<T, Failure>;

pub(crate) const INVALID: Failure = Failure(Errno::EINVAL);
pub(crate) const BUSY: Failure = Failure(Errno::EBUSY);
pub(crate) const UNSUPPORTED: Failure = Failure(Errno::EOPNOTSUPP);

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self(errno)
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        // It stays locked until the line is out, so that no other thread ends the program first.
        static LOSS_REPORTED: PerProcess<Mutex<bool>> = PerProcess::new();
        let mut is_reported = matches!(error, Error::Lost(_)).then(|| LOSS_REPORTED.get().lock());
        let errno = match error {
            Error::Verb { errno, .. } => errno,
            Error::TimedOut => Errno::ETIMEDOUT,
            _ => Errno::EIO,
        };
        // Quotas and grants are set on the command line, and the message names the flag.
        // Memory can be refused for reasons that Linux's own devices do not have.
        let needs_words = match error {
            _ if let Some(is_reported) = &mut is_reported => {
                !mem::replace(&mut **is_reported, true)
            }
            Error::Verb { verb: "reg_mr", .. } if errno != Errno::EINVAL => true,
            _ => matches!(errno, Errno::EDQUOT | Errno::EACCES),
        };
        if needs_words {
            system().warn(format_args!("{error}"));
        } else {
            system().debug(format_args!("{error}"));
        }
        Self(errno)
    }
}

impl Failure {
    /// Sets `errno`, and returns the same number.
    #[cold]
    pub fn report(self) -> c_int {
        system().set_errno(self.0);
        self.0.0.cast_signed()
    }
}

/// The body of a function that returns 0, or else the error's number.
#[inline(always)]
pub(crate) fn or_errno(body: impl FnOnce() -> Result<()>) -> c_int {
    body().map_or_else(Failure::report, |()| 0)
}

/// The body of a function that returns 0, or else -1.
pub(crate) fn or_minus_one(body: impl FnOnce() -> Result<()>) -> c_int {
    if or_errno(body) == 0 { 0 } else { -1 }
}

/// The body of a function that returns a pointer, or else null.
pub(crate) fn or_null<T>(body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    body().unwrap_or_else(|failure| {
        failure.report();
        ptr::null_mut()
    })
}

/// A copy of an argument.
///
/// # Safety
/// `from` is null, or may be read.
pub(crate) unsafe fn read<T>(from: *const T) -> Result<T> {
    // SAFETY: the caller promises that it may be read, unless it is null.
    if from.is_null() { Err(INVALID) } else { Ok(unsafe { from.read() }) }
}

/// Stores a result.
///
/// # Safety
/// `to` is null, or may be written.
pub(crate) unsafe fn write<T>(to: *mut T, value: T) -> Result<()> {
    if to.is_null() {
        return Err(INVALID);
    }
    // SAFETY: the caller promises that it may be written, unless it is null.
    unsafe { to.write(value) };
    Ok(())
}
