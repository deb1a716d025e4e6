//! The ways in which a guest can go wrong.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::arch::asm;
use core::fmt;
use core::hint::black_box;

pub fn cause(failure: &str) -> Result<(), &'static str> {
    match failure {
        "panic" => panic!("the answer is {}", 6 * 7),
        "panic-twice" => panic!("{PanicsWhenShown}"),
        "overflow-stack" => _ = black_box(recurse(0)),
        "exhaust-heap" => loop {
            core::mem::forget(black_box(Vec::<u8>::with_capacity(64 << 20)));
        },
        "write-null" => write_to(0),
        "write-code" => write_to(cause as *const () as usize),
        "write-non-canonical" => write_to(1 << 60),
        // SAFETY: the instruction always faults, which ends the guest.
        "invalid-instruction" => unsafe { asm!("ud2") },
        // SAFETY: the divisor is zero, so the instruction faults, which ends the guest.
        "divide-by-zero" => unsafe { asm!("div {:e}", in(reg) 0, out("eax") _, out("edx") _) },
        // SAFETY: with an empty interrupt table, the fault resets the machine.
        "triple-fault" => unsafe { asm!("lidt [{}]", "ud2", in(reg) &[0_u8; 10]) },
        _ => return Err("unknown request"),
    }
    Ok(())
}

fn write_to(address: usize) {
    // SAFETY: no caller's address is writable, so the fault ends the guest.
    unsafe { asm!("mov byte ptr [{}], 0", in(reg) address) };
}

/// Each frame is larger than a page, so a guard page alone would not do.
fn recurse(depth: u64) -> u64 {
    let frame = black_box([depth; 1000]);
    if black_box(false) { 0 } else { recurse(depth + 1) + black_box(&frame)[999] }
}

struct PanicsWhenShown;

impl fmt::Display for PanicsWhenShown {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        panic!("{PanicsWhenShown}")
    }
}
