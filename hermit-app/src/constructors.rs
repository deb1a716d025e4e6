//! The constructors and destructors of C objects that are linked into the image.
#![allow(unsafe_code)]

use core::ffi::{c_char, c_int};
use core::sync::atomic::{AtomicBool, Ordering};
use core::{ptr, slice};

type Constructor = unsafe extern "C" fn(c_int, *const *const c_char, *const *const c_char);
type Destructor = unsafe extern "C" fn();

// The linker script gathers each kind between two symbols, sorted by priority.
unsafe extern "C" {
    static hermit_app_constructors: [Constructor; 0];
    static hermit_app_constructors_end: [Constructor; 0];
    static hermit_app_destructors: [Destructor; 0];
    static hermit_app_destructors_end: [Destructor; 0];
}

/// # Safety
/// `start` and `end` bound one of the linker script's tables.
unsafe fn table<T>(start: *const [T; 0], end: *const [T; 0]) -> &'static [T] {
    let length = (end.addr() - start.addr()) / size_of::<T>();
    // SAFETY: the table is read-only data of the image.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(start.addr()), length) }
}

/// # Safety
/// Called once, before `main`.
pub(crate) unsafe fn run_constructors() {
    // glibc passes `argc`, `argv` and `envp`, and some constructors read them. Here both are empty.
    const EMPTY: &[*const c_char; 1] = &[ptr::null()];
    // SAFETY: the objects ask for these calls, once each and in this order.
    unsafe {
        for call in
            table(&raw const hermit_app_constructors, &raw const hermit_app_constructors_end)
        {
            call(0, EMPTY.as_ptr(), EMPTY.as_ptr());
        }
    }
}

/// Runs the destructors, unless they have been started already.
pub(crate) fn run_destructors() {
    static STARTED: AtomicBool = AtomicBool::new(false);

    if !STARTED.swap(true, Ordering::Relaxed) {
        // SAFETY: the objects ask for these calls at exit, once each and in reverse order.
        unsafe {
            let all =
                table(&raw const hermit_app_destructors, &raw const hermit_app_destructors_end);
            all.iter().rev().for_each(|call| call());
        }
    }
}
