//! libibverbs and librdmacm over [`kernel_verbs::raw`], for C programs that are not rebuilt.
//!
//! The crate exports the C functions under their own names, and matches the layouts of the
//! distribution's headers. It has no code for any operating system. Whoever links it into a library
//! supplies a global allocator and a panic handler that does not unwind, and passes a [`System`] to
//! [`install`] before the program's first call.
//!
//! Every exported function has the contract of its manual page: pointers are null or lead to what
//! the page says, and no object is used during or after its destruction. The SAFETY comments call
//! this *the C contract*.
#![no_std]
// Nearly every function here takes pointers from C.
#![allow(unsafe_code)]

extern crate alloc;
#[cfg(test)]
extern crate std;

mod cm;
mod event_queue;
mod event_thread;
mod failure;
mod job;
mod per_process;
mod sys;
mod system;
mod unacknowledged;
mod verbs;

pub use system::{System, after_fork_in_child, install};
