//! The page tables, which all processors share: the image where it was linked, RAM from `RAM_BASE`
//! on, devices at their physical addresses, and what `map_ram` adds. Everything else faults,
//! address 0 included.

use alloc::boxed::Box;
use core::ops::Range;

use hermit_app_abi::{HIGH_RAM_ADDRESS, LARGE_PAGE_BYTES, LOW_RAM_BYTES, physical_address};
use spin::{Mutex, Once};
use x86_64::registers::control::{Cr3, Cr3Flags};
use x86_64::structures::paging::mapper::{MappedPageTable, PageTableFrameMapping};
use x86_64::structures::paging::{
    FrameAllocator, Mapper, Page, PageSize, PageTable, PageTableFlags as Flags, PhysFrame,
    Size2MiB, Size4KiB,
};
use x86_64::{PhysAddr, VirtAddr};

use crate::layout::{self, PAGE_BYTES, RAM_BASE};

const DATA: Flags = Flags::WRITABLE.union(Flags::NO_EXECUTE);
pub(super) const SHARED_MEMORY: Flags = DATA;
pub(super) const REGISTERS: Flags = DATA.union(Flags::NO_CACHE).union(Flags::WRITE_THROUGH);

/// Its holder may be preempted. A thread that then spins for it is preempted in turn.
static TABLES: Once<Mutex<Tables>> = Once::new();

struct Tables {
    mapper: MappedPageTable<'static, RamView>,
    unused: UnusedFrames,
}

/// Finds a table in the view of RAM at `RAM_BASE`.
struct RamView;

// SAFETY: every table lies in RAM, all of which `ram_at` finds.
unsafe impl PageTableFrameMapping for RamView {
    fn frame_to_pointer(&self, frame: PhysFrame) -> *mut PageTable {
        ram_at(frame.start_address().as_u64()).cast()
    }
}

/// The byte of RAM at a physical address. This is the inverse of `physical_address`.
pub fn ram_at(address: u64) -> *mut u8 {
    let high = address.checked_sub(HIGH_RAM_ADDRESS);
    layout::ram(high.map_or(address, |beyond| LOW_RAM_BYTES + beyond))
}

/// Pages for new tables: first a range that suffices for the boot, and then the heap.
struct UnusedFrames(Range<u64>);

// SAFETY: each frame leaves the range once, and a page from the heap is never freed.
unsafe impl FrameAllocator<Size4KiB> for UnusedFrames {
    fn allocate_frame(&mut self) -> Option<PhysFrame> {
        let mut offset = self.0.start;
        if self.0.nth(PAGE_BYTES - 1).is_none() {
            offset = Box::into_raw(Box::<PageTable>::new_uninit()) as u64 - RAM_BASE;
        }
        Some(PhysFrame::containing_address(PhysAddr::new(physical_address(offset))))
    }
}

impl Tables {
    /// # Safety
    /// The new mapping must not let safe code reach memory that something else owns.
    unsafe fn map<S: PageSize>(&mut self, address: u64, physical: u64, flags: Flags)
    where
        MappedPageTable<'static, RamView>: Mapper<S>,
    {
        let page = Page::<S>::containing_address(VirtAddr::new(address));
        let frame = PhysFrame::containing_address(PhysAddr::new(physical));
        // SAFETY: the caller has ruled out aliasing, and new tables take only unused frames.
        match unsafe { self.mapper.map_to(page, frame, flags | Flags::PRESENT, &mut self.unused) } {
            // The page was absent, and no processor's TLB remembers absent pages.
            Ok(flush) => flush.ignore(),
            Err(_) => panic!("address {address:#x} is mapped already"),
        }
    }
}

/// Replaces the boot code's tables.
///
/// # Safety
/// Called once, on the boot code's tables.
pub(super) unsafe fn init() {
    let layout = layout::after_image();
    let root = layout::ram(layout.page_tables).cast::<PageTable>();
    // SAFETY: this frame is set aside for the root. The boot's tables lie in the first GiB, which
    // the old tables and the new both show at `RAM_BASE`.
    let mapper = unsafe {
        root.write(PageTable::new());
        MappedPageTable::new(&mut *root, RamView)
    };
    let unused = UnusedFrames(layout.page_tables + PAGE_BYTES as u64..layout.heap);
    let mut tables = Tables { mapper, unused };

    let layout::Sections { code, read_only, writable, .. } = layout::sections();
    let sections = [(code, Flags::empty()), (read_only, Flags::NO_EXECUTE), (writable, DATA)];
    for (section, flags) in sections {
        for address in section.step_by(PAGE_BYTES) {
            // SAFETY: the image stays where it is.
            unsafe { tables.map::<Size4KiB>(address, address, flags) };
        }
    }
    for offset in (0..layout::boot_info().ram_bytes).step_by(LARGE_PAGE_BYTES as usize) {
        if !layout::main_stack_guard().contains(&(RAM_BASE + offset)) {
            // SAFETY: this is the one view of RAM outside the image.
            unsafe { tables.map::<Size2MiB>(RAM_BASE + offset, physical_address(offset), DATA) };
        }
    }

    let root = PhysFrame::containing_address(PhysAddr::new(layout.page_tables));
    // SAFETY: the code, the statics and the stack keep their addresses.
    unsafe { Cr3::write(root, Cr3Flags::empty()) };
    TABLES.call_once(|| Mutex::new(tables));
}

/// Maps the 2 MiB of device space around `address` at their physical address.
pub(super) fn map_device(address: usize, flags: Flags) {
    // SAFETY: no Rust object lives in the PCI hole.
    unsafe { TABLES.wait().lock().map::<Size2MiB>(address as u64, address as u64, flags) };
}

/// # Safety
/// As for `machine::map_ram`.
pub(crate) unsafe fn map_ram(address: usize, offset: u64, bytes: usize) {
    let mut tables = TABLES.wait().lock();
    for at in (0..bytes as u64).step_by(PAGE_BYTES) {
        // SAFETY: the caller owns these pages, and nothing is mapped at the address.
        unsafe { tables.map::<Size4KiB>(address as u64 + at, physical_address(offset + at), DATA) };
    }
}
