//! The C library functions that compiled Rust calls.
//!
//! They loop over words, because TCG runs `rep movsb` ten to a hundred times slower. They are
//! assembly, because the compiler would turn such a loop back into a call of the same function.
#![allow(unsafe_code)]

core::arch::global_asm!(include_str!("builtins.s"));
