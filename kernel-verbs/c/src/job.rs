//! The one function that is not libibverbs': a meeting of the job's ranks.

use core::ffi::c_int;
use core::slice;

use kernel_verbs::time::Deadline;
use kernel_verbs::{Errno, Job};

use crate::failure::{Failure, INVALID, or_errno};
use crate::system::system;

/// Gives the `length` bytes at `part`, and puts those of every rank at `all`. Returns 0 or an errno.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn univerbs_all_gather(
    part: *const u8,
    length: usize,
    all: *mut u8,
) -> c_int {
    or_errno(|| {
        system().attach().map_err(|_| Failure(Errno::ENODEV))?;
        if length == 0 {
            return Ok(Job::current()?.barrier(Deadline::NEVER)?);
        } else if part.is_null() || all.is_null() {
            return Err(INVALID);
        }
        // SAFETY: the caller gives `length` bytes.
        let part = unsafe { slice::from_raw_parts(part, length) };
        let parts = Job::current()?.all_gather(part, Deadline::NEVER)?;
        if parts.iter().any(|part| part.len() != length) {
            return Err(INVALID);
        }
        // SAFETY: the caller has room for `length` bytes of each rank.
        unsafe { all.copy_from(parts.concat().as_ptr(), parts.len() * length) };
        Ok(())
    })
}
