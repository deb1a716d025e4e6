//! What the launcher left in RAM before the boot.
#![allow(unsafe_code)]

use hermit_app_abi::{ARGUMENTS, BOOT_INFO, BootInfo};

use crate::memory::ram;

pub(crate) fn boot_info() -> &'static BootInfo {
    // SAFETY: RAM is mapped before any caller runs, and nobody writes this part after the boot.
    unsafe { &*ram(BOOT_INFO).cast() }
}

/// The arguments that follow `--` on the command line. The image's name is not among them.
pub fn args() -> impl Iterator<Item = &'static str> + Clone {
    let length = boot_info().argument_bytes as usize;
    // SAFETY: as in `boot_info`; the launcher wrote this many bytes.
    let bytes = unsafe { core::slice::from_raw_parts(ram(ARGUMENTS), length) };
    str::from_utf8(bytes).expect("the launcher passes UTF-8").split_terminator('\0')
}
