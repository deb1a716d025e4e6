//! Where the guest's memory is.
//!
//! Both kinds of guest see all their RAM in one piece, so even an allocation that crosses the PCI
//! hole is contiguous in virtual addresses.
#![allow(unsafe_code)]

use alloc::alloc::{alloc_zeroed, handle_alloc_error};
use alloc::vec::Vec;
use core::ops::Range;

use hermit_app_abi::{IMAGE, Layout};
use spin::Mutex;

pub use crate::heap::allocations;
use crate::layout::boot_info;
use crate::machine::machine;

/// The virtual address of the RAM file's first byte.
pub(crate) const RAM_BASE: u64 = 1 << 40;
pub(crate) const PAGE_BYTES: usize = 4096;
const SCATTERED_BASE: usize = 2 << 40;

/// The RAM offset of each page from `SCATTERED_BASE` on.
static SCATTERED_PAGES: Mutex<Vec<u64>> = Mutex::new(Vec::new());

unsafe extern "C" {
    /// Set by the linker script.
    static hermit_app_end: u8;
}

pub(crate) fn ram(offset: u64) -> *mut u8 {
    (RAM_BASE + offset) as *mut u8
}

pub(crate) fn image_end() -> u64 {
    (&raw const hermit_app_end) as u64
}

pub(crate) fn layout() -> Layout {
    Layout::after(image_end())
}

/// The image's own part of RAM lies just below the stack, and is left unmapped there.
pub(crate) fn stack_guard() -> Range<u64> {
    RAM_BASE + IMAGE..RAM_BASE + layout().stack
}

pub(crate) fn heap() -> Range<usize> {
    ram(layout().heap) as usize..ram(boot_info().ram_bytes) as usize
}

/// The guest-physical address of a byte on the heap or the stack. Code and statics have none,
/// because a process guest does not share them with the proxy.
pub fn physical_address(address: usize) -> Option<u64> {
    let offset = match address.checked_sub(SCATTERED_BASE) {
        Some(at) => SCATTERED_PAGES.lock().get(at / PAGE_BYTES)? + (at % PAGE_BYTES) as u64,
        None => (address as u64).checked_sub(RAM_BASE)?,
    };
    let usable = layout().stack..boot_info().ram_bytes;
    usable.contains(&offset).then(|| hermit_app_abi::physical_address(offset))
}

/// A zeroed, page-aligned buffer of which no two pages are physical neighbours, as the heap of a
/// paging kernel would give. It takes twice its size from the heap, for good.
///
/// # Panics
/// If the heap or the page tables are exhausted. The tables hold 256 MiB at least.
pub fn scattered(bytes: usize) -> &'static mut [u8] {
    let count = bytes.div_ceil(PAGE_BYTES).max(1);
    let backing =
        alloc::alloc::Layout::from_size_align(count.saturating_mul(2 * PAGE_BYTES), PAGE_BYTES)
            .expect("the buffer fits the address space");
    // SAFETY: the size is not zero.
    let first = unsafe { alloc_zeroed(backing) };
    if first.is_null() {
        handle_alloc_error(backing);
    }

    let mut pages = SCATTERED_PAGES.lock();
    let start = SCATTERED_BASE + pages.len() * PAGE_BYTES;
    for (index, source) in (0..count).rev().enumerate() {
        let offset = first as u64 - RAM_BASE + (source * 2 * PAGE_BYTES) as u64;
        // SAFETY: the address is past every earlier buffer, and the allocation is never freed.
        unsafe { machine().map_page(start + index * PAGE_BYTES, offset) };
        pages.push(offset);
    }
    // SAFETY: these pages were just mapped, and nothing else refers to them.
    unsafe { core::slice::from_raw_parts_mut(start as *mut u8, bytes) }
}
