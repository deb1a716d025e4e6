//! Where things lie in the guest's address space, and what the launcher left there.
//!
//! Both kinds of guest have the same layout:
//!
//! | from | holds |
//! |---|---|
//! | 2 MiB | the image: code, read-only data, and writable statics |
//! | [`RAM_BASE`] | the RAM file in one piece, with the main stack and the heap |
//! | [`SCATTERED`] | the buffers of `memory::scattered` |
//! | [`THREAD_STACKS`] | the stacks of spawned threads, with unmapped guards between them |
#![allow(unsafe_code)]

use core::ops::Range;

use hermit_app_abi::files::{CHANNEL, Channel, SETUP, Setup, VARIABLES};
use hermit_app_abi::{ARGUMENTS, BOOT_INFO, BootInfo, IMAGE, Layout, MAX_CPUS};

use crate::tls;

pub(crate) const PAGE_BYTES: usize = 4096;
/// The virtual address of the RAM file's first byte.
pub(crate) const RAM_BASE: u64 = 1 << 40;
pub(crate) const SCATTERED: Range<usize> = 2 << 40..3 << 40;
pub(crate) const THREAD_STACKS: Range<usize> = 3 << 40..4 << 40;

// The linker script sets these.
unsafe extern "C" {
    static hermit_app_rodata: u8;
    static hermit_app_data: u8;
    static hermit_app_bss: u8;
    static hermit_app_end: u8;
}

/// The parts of the image. An address in them is also its offset in the RAM file.
pub(crate) struct Sections {
    pub code: Range<u64>,
    pub read_only: Range<u64>,
    pub writable: Range<u64>,
    /// Where the writable statics that start as zeros begin.
    pub bss: u64,
}

pub(crate) fn sections() -> Sections {
    let (rodata, data) = (&raw const hermit_app_rodata as u64, &raw const hermit_app_data as u64);
    Sections {
        code: IMAGE..rodata,
        read_only: rodata..data,
        writable: data..(&raw const hermit_app_end as u64).next_multiple_of(PAGE_BYTES as u64),
        bss: &raw const hermit_app_bss as u64,
    }
}

/// The byte at `offset` in the RAM file.
pub(crate) fn ram(offset: u64) -> *mut u8 {
    (RAM_BASE + offset) as *mut u8
}

pub(crate) fn after_image() -> Layout {
    Layout::after(sections().writable.end)
}

/// The image's own part of RAM lies just below the main stack, and is left unmapped there.
pub(crate) fn main_stack_guard() -> Range<u64> {
    RAM_BASE + IMAGE..RAM_BASE + after_image().stack
}

/// The main thread's own storage. It is needed before there is a heap, so it lies in front.
///
/// Every post reads both this and the mailbox. A page is skipped, because two pages at multiples of
/// 2 MiB would evict each other from TCG's TLB.
pub(crate) fn main_tls() -> *mut u8 {
    ram(after_image().heap + PAGE_BYTES as u64)
}

pub(crate) fn heap() -> Range<usize> {
    let start = main_tls() as usize + tls::bytes().next_multiple_of(PAGE_BYTES);
    start..ram(boot_info().ram_bytes) as usize
}

pub(crate) fn boot_info() -> &'static BootInfo {
    // SAFETY: both entry points map RAM first, and nobody writes this part after the boot.
    unsafe { &*ram(BOOT_INFO).cast() }
}

pub(crate) fn file_setup() -> &'static Setup {
    // SAFETY: both entry points map RAM first, and nobody writes this part after the boot.
    unsafe { &*ram(SETUP).cast() }
}

pub(crate) fn file_channel() -> &'static Channel {
    // SAFETY: both entry points map RAM first, and a `Channel` is all atomics.
    unsafe { &*ram(CHANNEL).cast() }
}

/// The values of `--env`, each with a zero byte behind it.
pub(crate) fn variables() -> &'static str {
    let length = file_setup().variable_bytes as usize;
    // SAFETY: the launcher wrote this many bytes before the boot, and nobody changes them.
    let bytes = unsafe { core::slice::from_raw_parts(ram(VARIABLES), length) };
    str::from_utf8(bytes).expect("the launcher passes UTF-8")
}

/// The value of `--cpus`. A launcher that predates the flag leaves a zero.
pub(crate) fn cpus() -> usize {
    boot_info().cpus.clamp(1, MAX_CPUS.into()) as usize
}

/// The arguments that follow `--` on the command line. The image's name is not among them.
pub fn args() -> impl Iterator<Item = &'static str> + Clone {
    let length = boot_info().argument_bytes as usize;
    // SAFETY: the launcher wrote this many bytes before the boot, and nobody changes them.
    let bytes = unsafe { core::slice::from_raw_parts(ram(ARGUMENTS), length) };
    str::from_utf8(bytes).expect("the launcher passes UTF-8").split_terminator('\0')
}
