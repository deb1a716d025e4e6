//! A process guest's memory. The proxy reaches only what lies in the RAM file, but Linux loads the
//! image into private pages. So the image is copied into the file, where a QEMU guest has it.

use core::ops::Range;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};

use hermit_app_abi::{BOOT_INFO, BootInfo};

use super::linux::{self, STDIN, syscall};
use crate::layout::{self, RAM_BASE};

/// Maps RAM, and moves the writable statics into it.
///
/// # Safety
/// Called once, before any static has been written.
pub(super) unsafe fn init() -> Result<(), &'static str> {
    let mut header = [0_u64; 2];
    let arguments =
        [STDIN as usize, header.as_mut_ptr() as usize, size_of_val(&header), BOOT_INFO as usize];
    // SAFETY: the kernel writes only `header`. After a failure it is still zero.
    let _ = unsafe { syscall(linux::PREAD, arguments) };
    let [BootInfo::MAGIC, ram_bytes] = header else {
        return Err("this is a unikernel image: start it with `univerbs run IMAGE`\n");
    };

    let map = || {
        map_ram(RAM_BASE as usize, 0, ram_bytes as usize)?;
        let guard = layout::main_stack_guard();
        // SAFETY: nothing uses this part of the new mapping.
        unsafe { syscall(linux::MUNMAP, [guard.start, guard.end - guard.start].map(|n| n as _)) }?;

        let layout::Sections { writable, bss, .. } = layout::sections();
        copy_to_ram(writable.start..bss)?;
        let (start, bytes) = (writable.start as usize, (writable.end - writable.start) as usize);
        // SAFETY: the file holds the same bytes. The rest of it is zero, as the bss still is.
        unsafe { linux::replace_with_shared(start, bytes, STDIN, writable.start) }
    };
    map().map_err(|_| "cannot map the guest's RAM: lower --memory, or raise `ulimit -v`\n")
}

/// Writes a part of the image to the same offsets of the RAM file.
fn copy_to_ram(mut part: Range<u64>) -> Result<(), i32> {
    while !part.is_empty() {
        let (start, bytes) = (part.start as usize, (part.end - part.start) as usize);
        // SAFETY: the kernel only reads the image, and the file has nothing else at these offsets.
        part.start +=
            unsafe { syscall(linux::PWRITE, [STDIN as usize, start, bytes, start]) }? as u64;
    }
    Ok(())
}

/// These sections never change, so a copy serves the proxy. It is made when it is first needed.
pub(crate) fn share_read_only_sections() -> bool {
    static COPIED: AtomicBool = AtomicBool::new(false);

    let sections = layout::sections();
    // Threads that race here write the same bytes.
    if !COPIED.load(Acquire) && copy_to_ram(sections.code.start..sections.read_only.end).is_ok() {
        COPIED.store(true, Release);
    }
    COPIED.load(Acquire)
}

pub(crate) fn map_ram(address: usize, offset: u64, bytes: usize) -> Result<(), i32> {
    linux::map_shared(address, bytes, STDIN, offset)
}
