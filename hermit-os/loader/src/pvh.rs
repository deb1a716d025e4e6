//! What the firmware hands over in a PVH boot (`hvm_start_info`).

use core::ffi::CStr;
use core::ops::Range;
use core::slice;

const RAM: u32 = 1;

/// Only the firmware makes one, so its addresses are valid.
#[repr(C)]
pub struct StartInfo {
    _magic_version_and_flags: [u32; 3],
    module_count: u32,
    modules: *const Module,
    command_line: *const core::ffi::c_char,
    pub rsdp: u64,
    memory_map: *const MemoryEntry,
    memory_entries: u32,
}

#[repr(C)]
struct Module {
    start: *const u8,
    length: usize,
}

#[repr(C)]
struct MemoryEntry {
    start: u64,
    length: u64,
    kind: u32,
}

impl StartInfo {
    /// The file that QEMU's `-initrd` named.
    pub fn first_module(&self) -> Option<&[u8]> {
        // SAFETY: the firmware has placed this many modules in RAM.
        (self.module_count > 0).then(|| unsafe {
            slice::from_raw_parts((*self.modules).start, (*self.modules).length)
        })
    }

    pub fn command_line(&self) -> &str {
        // SAFETY: the firmware gives a terminated string, or none.
        let line =
            (!self.command_line.is_null()).then(|| unsafe { CStr::from_ptr(self.command_line) });
        line.and_then(|line| line.to_str().ok()).unwrap_or_default()
    }

    pub fn ram(&self) -> impl Iterator<Item = Range<u64>> {
        // SAFETY: the firmware has written this many entries, perhaps unaligned.
        let entry = |index| unsafe { self.memory_map.add(index as usize).read_unaligned() };
        (0..self.memory_entries)
            .map(entry)
            .filter(|entry| entry.kind == RAM)
            .map(|entry| entry.start..entry.start + entry.length)
    }
}
