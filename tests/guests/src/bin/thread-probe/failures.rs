//! The ways in which a thread can end the guest, while other threads keep every processor busy.
#![allow(unsafe_code)]

use core::hint::{black_box, spin_loop};

use hermit_app::{println, thread};

pub fn cause(failure: &'static str) {
    for _ in 0..thread::available_parallelism().get() {
        thread::spawn(|| -> () {
            loop {
                spin_loop();
            }
        });
    }
    let fail = move || match failure {
        "panic" | "panic-everywhere" => panic!("the answer is {}", 6 * 7),
        "panic-in-print" => println!("{}", core::fmt::from_fn(|_| panic!("in the midst of it"))),
        "overflow-stack" => _ = black_box(recurse(0)),
        // SAFETY: nothing is mapped there, so the fault ends the guest.
        "write-null" => unsafe { core::arch::asm!("mov byte ptr [{}], 0", in(reg) 0_usize) },
        "exit" => hermit_app::exit(42),
        "return-from-main" => {}
        _ => panic!("there is no check {failure}"),
    };
    if failure == "panic-everywhere" {
        (0..8).for_each(|_| drop(thread::spawn(fail)));
    }
    thread::spawn(fail).join();
}

/// Each frame is larger than a page, so a guard page alone would not do.
fn recurse(depth: u64) -> u64 {
    let frame = black_box([depth; 1000]);
    if black_box(false) { 0 } else { recurse(depth + 1) + black_box(&frame)[999] }
}
