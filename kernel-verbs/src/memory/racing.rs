//! Reading and writing memory that a device or another thread may change at the same time.
//!
//! Rust's atomics may not race with a copy, or with an atomic of another size, but x86-64 defines
//! the outcome of each such race. So these are instructions that the compiler cannot see into. On
//! x86-64 every load has acquire ordering and every store has release ordering, and the compiler
//! moves no memory access across these blocks.
//!
//! # Safety
//! Each function needs the memory that it names to be readable and writable, and aligned for its
//! type. No reference to the memory of a region may exist.
#![allow(unsafe_code)]

use core::arch::asm;

#[inline(always)]
pub(super) unsafe fn load_u8(byte: *mut u8) -> u8 {
    let value: u8;
    // SAFETY: it only reads the byte, which the caller says is readable.
    unsafe { asm!("mov {}, [{}]", out(reg_byte) value, in(reg) byte, options(nostack)) };
    value
}

#[inline(always)]
pub(super) unsafe fn store_u8(byte: *mut u8, value: u8) {
    // SAFETY: it only writes the byte, which the caller says is writable.
    unsafe { asm!("mov [{}], {}", in(reg) byte, in(reg_byte) value, options(nostack)) };
}

#[inline(always)]
pub(super) unsafe fn load_u64(word: *mut u64) -> u64 {
    let value;
    // SAFETY: it only reads the word, which the caller says is readable.
    unsafe { asm!("mov {}, [{}]", lateout(reg) value, in(reg) word, options(nostack)) };
    value
}

#[inline(always)]
pub(super) unsafe fn store_u64(word: *mut u64, value: u64) {
    // SAFETY: it only writes the word, which the caller says is writable.
    unsafe { asm!("mov [{}], {}", in(reg) word, in(reg) value, options(nostack)) };
}

/// Returns the old value.
#[inline(always)]
pub(super) unsafe fn fetch_add(word: *mut u64, addend: u64) -> u64 {
    let old;
    // SAFETY: it touches only the word, which the caller says is readable and writable.
    unsafe { asm!("lock xadd [{}], {}", in(reg) word, inout(reg) addend => old, options(nostack)) };
    old
}

/// Returns the old value.
#[inline(always)]
pub(super) unsafe fn compare_swap(word: *mut u64, compare: u64, swap: u64) -> u64 {
    let old;
    // SAFETY: it touches only the word, which the caller says is readable and writable.
    unsafe {
        asm!(
            "lock cmpxchg [{}], {}",
            in(reg) word, in(reg) swap, inout("rax") compare => old, options(nostack),
        );
    }
    old
}

/// The two ranges must not overlap.
#[inline(always)]
pub(super) unsafe fn copy(source: *const u8, target: *mut u8, length: usize) {
    unsafe extern "C" {
        fn memcpy(target: *mut u8, source: *const u8, length: usize) -> *mut u8;
    }
    // SAFETY: the caller says that the ranges are accessible and apart, which is all that `memcpy`
    // needs. The call follows the System V convention, whose registers are declared as clobbered.
    unsafe {
        asm!(
            "call {}", sym memcpy,
            in("rdi") target, in("rsi") source, in("rdx") length, clobber_abi("sysv64"),
        );
    }
}
