//! Where the guest's memory is.
//!
//! Both kinds of guest see all their RAM in one piece, so even an allocation that crosses the PCI
//! hole is contiguous in virtual addresses.
#![allow(unsafe_code)]

use alloc::alloc::{Layout, alloc_zeroed, handle_alloc_error};

use hermit_app_abi::{ARGUMENTS, IMAGE};

pub use crate::heap::allocations;
use crate::layout::{self, PAGE_BYTES, RAM_BASE};
use crate::{alias, machine};

/// The guest-physical address of a byte of the program: on the heap, on any thread's stack, in a
/// static, in its code or among its arguments. All of these can be registered.
pub fn physical_address(address: usize) -> Option<u64> {
    ram_offset(address).map(hermit_app_abi::physical_address)
}

pub(crate) fn ram_offset(address: usize) -> Option<u64> {
    let in_ram = (address as u64).wrapping_sub(RAM_BASE);
    let stack_and_heap = layout::after_image().stack..layout::boot_info().ram_bytes;
    if stack_and_heap.contains(&in_ram) || (ARGUMENTS..IMAGE).contains(&in_ram) {
        Some(in_ram)
    } else if layout::sections().writable.contains(&(address as u64)) {
        Some(address as u64)
    } else if is_read_only(address) {
        machine::share_read_only_sections().then_some(address as u64)
    } else {
        alias::THREAD_STACKS.ram_offset(address).or_else(|| alias::SCATTERED.ram_offset(address))
    }
}

fn is_read_only(address: usize) -> bool {
    let sections = layout::sections();
    (sections.code.start..sections.read_only.end).contains(&(address as u64))
}

/// A zeroed, page-aligned buffer of which no two pages are physical neighbours, as the heap of a
/// paging kernel would give. It takes twice its size from the heap, for good.
///
/// # Panics
/// If the heap is exhausted, or Linux allows a process guest no more mappings.
pub fn scattered(bytes: usize) -> &'static mut [u8] {
    let count = bytes.div_ceil(PAGE_BYTES).max(1);
    let backing = Layout::from_size_align(count.saturating_mul(2 * PAGE_BYTES), PAGE_BYTES)
        .expect("the buffer fits the address space");
    // SAFETY: the size is not zero.
    let first = unsafe { alloc_zeroed(backing) };
    if first.is_null() {
        handle_alloc_error(backing);
    }

    let every_other_page = (0..count).rev().map(|index| first as usize + index * 2 * PAGE_BYTES);
    let pieces = every_other_page.map(|page| page..page + PAGE_BYTES);
    // SAFETY: the pages belong to the allocation above, which is never freed.
    let start = unsafe { alias::SCATTERED.map(0, pieces) }
        .unwrap_or_else(|errno| panic!("cannot map {count} scattered pages: errno {errno}"));
    // SAFETY: these pages were just mapped, and nothing else refers to them.
    unsafe { core::slice::from_raw_parts_mut(start as *mut u8, bytes) }
}
