//! The kernel's page tables, which lie in its identity map of all RAM.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use x86_64::registers::control::Cr3;
use x86_64::structures::paging::{
    FrameAllocator, Mapper, OffsetPageTable, Page, PageTable, PageTableFlags as Flags, PhysFrame,
    Size4KiB, Translate,
};
use x86_64::{PhysAddr, VirtAddr};

const PAGE_BYTES: usize = 4096;
const DATA: Flags = Flags::PRESENT.union(Flags::WRITABLE).union(Flags::NO_EXECUTE);

/// The next free address under the second entry of the root table, which the kernel does not use.
static UNUSED: AtomicU64 = AtomicU64::new(1 << 39);

/// The kernel changes its own entries meanwhile, but none that leads to a page in use, and none
/// under the root's second entry. The lock keeps this crate's threads apart.
fn with_tables<T>(act: impl FnOnce(&mut OffsetPageTable<'_>) -> T) -> T {
    static LOCK: Mutex<()> = Mutex::new(());

    let _lock = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    let root = Cr3::read().0.start_address().as_u64() as *mut PageTable;
    // SAFETY: each table is at its physical address, and nobody else writes what `act` uses.
    act(&mut unsafe { OffsetPageTable::new(&mut *root, VirtAddr::zero()) })
}

pub fn physical_address(address: usize) -> Option<u64> {
    let address = VirtAddr::try_new(address as u64).ok()?;
    with_tables(|tables| tables.translate_addr(address)).map(PhysAddr::as_u64)
}

/// The physical address of a zeroed page of the heap, which is never freed.
fn leak_page() -> u64 {
    let page = Box::into_raw(Box::new(PageTable::new()));
    physical_address(page.expose_provenance()).expect("the heap is mapped")
}

/// Pages for new tables. They are taken from the heap beforehand, since finding their addresses
/// needs the tables.
struct Spare(Vec<u64>);

// SAFETY: each page was leaked for this, and leaves the list once.
unsafe impl FrameAllocator<Size4KiB> for Spare {
    fn allocate_frame(&mut self) -> Option<PhysFrame> {
        self.0.pop().map(|address| PhysFrame::containing_address(PhysAddr::new(address)))
    }
}

/// Maps `pages`, which no Rust object uses, one after another.
fn map(pages: &[u64], flags: Flags) -> NonNull<u8> {
    let start = UNUSED.fetch_add((pages.len() * PAGE_BYTES) as u64, Ordering::Relaxed);
    let mut spare = Spare(Vec::new());
    for (address, &physical) in (start..).step_by(PAGE_BYTES).zip(pages) {
        // One page needs at most a table on each of three levels.
        spare.0.resize_with(3, leak_page);
        let page = Page::<Size4KiB>::containing_address(VirtAddr::new(address));
        let frame = PhysFrame::containing_address(PhysAddr::new(physical));
        // SAFETY: the address is new, and the frame is the caller's.
        let mapped = with_tables(|tables| unsafe { tables.map_to(page, frame, flags, &mut spare) });
        mapped.expect("the address is unused").flush();
    }
    NonNull::new(start as *mut u8).expect("the addresses start above zero")
}

/// Maps a page of a device's registers, and gives the one at `address`.
pub fn map_registers(address: u64) -> NonNull<u32> {
    let page = map(&[address], DATA | Flags::NO_CACHE | Flags::WRITE_THROUGH);
    // SAFETY: the offset lies in the page.
    unsafe { page.add(address as usize % PAGE_BYTES) }.cast()
}

/// Maps a device's memory.
pub fn map_memory(address: u64, bytes: usize) -> NonNull<u8> {
    map(&(address..address + bytes as u64).step_by(PAGE_BYTES).collect::<Vec<_>>(), DATA)
}

pub fn scattered(bytes: usize) -> &'static mut [u8] {
    let mut pages: Vec<_> = (0..bytes.div_ceil(PAGE_BYTES)).map(|_| leak_page()).collect();
    pages.sort_unstable_by(|one, other| other.cmp(one));
    // SAFETY: the pages were just mapped, and nothing else refers to them.
    unsafe { std::slice::from_raw_parts_mut(map(&pages, DATA).as_ptr(), bytes) }
}
