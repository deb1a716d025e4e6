//! A test double that stands where `libibverbs.so.1` and `librdmacm.so.1` do. It has one device,
//! `awkward0`, and each process that loads it has a fabric of its own.
//!
//! soft0 plays the hardware. Around it are the habits of real providers that rxe lacks, which
//! `habits` lists. Tests reach it through `harness::Awkward`, and it is never part of the product.
//!
//! # Safety
//! Each exported function has the contract of its namesake: a pointer is to an object that this
//! library made and has not destroyed, or to a record of the declared type.
#![allow(unsafe_code, reason = "this is a C library")]

/// Exports C functions. Each body runs with the hardware locked, under the name before the `;`.
macro_rules! export {
    ($hardware:ident; $($(#[$meta:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$meta])*
        #[unsafe(no_mangle)]
        #[allow(unused_variables, unused_unsafe, clippy::redundant_closure_call)]
        pub unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            crate::hardware::with(|$hardware| {
                // SAFETY: the caller keeps the contract at the head of this crate.
                crate::Outcome::to_c(unsafe { (|| -> univerbs_device::Result<_> { Ok($body) })() })
            })
        }
    )*};
}

mod connections;
mod control;
mod data_path;
mod habits;
mod hardware;
mod memory;
mod scatter;

// host-hca's tests hold these declarations against the real headers.
#[path = "../../../proxy/host-hca/src/convert.rs"]
#[allow(dead_code)]
mod convert;
#[path = "../../../proxy/host-hca/src/ffi/mod.rs"]
#[allow(dead_code)]
mod ffi;

use std::ffi::c_int;

use univerbs_device::{Errno, Result};

/// How C reports a failure of a function that returns this type.
trait Outcome: Sized {
    fn failure(errno: Errno) -> Self;

    fn to_c(outcome: Result<Self>) -> Self {
        outcome.unwrap_or_else(|error| {
            // SAFETY: the C library gives each thread an `errno` of its own.
            unsafe { *libc::__errno_location() = error.errno.0 as c_int };
            Self::failure(error.errno)
        })
    }
}

impl Outcome for () {
    fn failure(_: Errno) {}
}

impl Outcome for c_int {
    fn failure(errno: Errno) -> Self {
        errno.0 as c_int
    }
}

impl<T> Outcome for *mut T {
    fn failure(_: Errno) -> Self {
        std::ptr::null_mut()
    }
}

/// The result of a function that returns -1 on failure.
#[repr(transparent)]
struct Status(c_int);

impl Outcome for Status {
    fn failure(_: Errno) -> Self {
        Self(-1)
    }
}
