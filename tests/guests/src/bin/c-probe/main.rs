//! An image with a C object linked in, which has constructors, destructors and thread-local
//! variables.

#![no_std]
#![no_main]
#![allow(unsafe_code)]

extern crate alloc;

use alloc::string::ToString;
use core::ffi::c_int;

use hermit_app::{println, thread};

hermit_app::entry!(main);

unsafe extern "C" {
    safe fn count() -> c_int;
}

/// It allocates and prints, so a constructor that ran before the runtime was ready would show.
#[unsafe(no_mangle)]
extern "C" fn report(number: c_int) {
    let text = number.to_string();
    println!("{text}");
}

fn main() {
    assert_eq!(count(), 42);
    // The later threads get the storage of the first.
    for _ in 0..3 {
        assert_eq!(thread::spawn(|| [count(), count()]).join(), [42, 44]);
    }
    assert_eq!(count(), 44);
    println!("main");
}
