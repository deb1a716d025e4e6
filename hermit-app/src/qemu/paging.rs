//! The page tables: the image where it was linked, RAM from `RAM_BASE` on, and devices at their
//! physical addresses. Everything else faults, address 0 included.

use core::ops::Range;

use hermit_app_abi::{IMAGE, LARGE_PAGE_BYTES, physical_address};
use spin::{Mutex, Once};
use x86_64::registers::control::{Cr3, Cr3Flags};
use x86_64::structures::paging::{
    FrameAllocator, Mapper, OffsetPageTable, Page, PageSize, PageTable, PageTableFlags as Flags,
    PhysFrame, Size2MiB, Size4KiB,
};
use x86_64::{PhysAddr, VirtAddr};

use crate::layout::boot_info;
use crate::memory::{self, PAGE_BYTES, RAM_BASE};

const DATA: Flags = Flags::WRITABLE.union(Flags::NO_EXECUTE);
pub(super) const SHARED_MEMORY: Flags = DATA;
pub(super) const REGISTERS: Flags = DATA.union(Flags::NO_CACHE).union(Flags::WRITE_THROUGH);

static TABLES: Once<Mutex<Tables>> = Once::new();

unsafe extern "C" {
    /// Set by the linker script.
    static hermit_app_rodata: u8;
    static hermit_app_data: u8;
}

struct Tables {
    mapper: OffsetPageTable<'static>,
    unused: UnusedFrames,
}

struct UnusedFrames(Range<u64>);

// SAFETY: the range is set aside for page tables, and each frame leaves it once.
unsafe impl FrameAllocator<Size4KiB> for UnusedFrames {
    fn allocate_frame(&mut self) -> Option<PhysFrame> {
        let address = self.0.start;
        self.0.nth(PAGE_BYTES - 1)?;
        Some(PhysFrame::containing_address(PhysAddr::new(address)))
    }
}

impl Tables {
    /// # Safety
    /// The new mapping must not let safe code reach memory that something else owns.
    unsafe fn map<S: PageSize>(&mut self, address: u64, physical: u64, flags: Flags)
    where
        OffsetPageTable<'static>: Mapper<S>,
    {
        let page = Page::<S>::containing_address(VirtAddr::new(address));
        let frame = PhysFrame::containing_address(PhysAddr::new(physical));
        // SAFETY: the caller's promise.
        match unsafe { self.mapper.map_to(page, frame, flags | Flags::PRESENT, &mut self.unused) } {
            // The page was absent, and the TLB does not remember absent pages.
            Ok(flush) => flush.ignore(),
            Err(_) => panic!("no room in the page tables for address {address:#x}"),
        }
    }
}

/// Replaces the boot code's tables.
///
/// # Safety
/// Called once, on the boot code's tables.
pub(super) unsafe fn init() {
    let layout = memory::layout();
    let root = memory::ram(layout.page_tables).cast::<PageTable>();
    // SAFETY: this frame is set aside for the root. All tables lie in the first GiB, which the
    // old tables and the new both show at `RAM_BASE`.
    let mapper = unsafe {
        root.write(PageTable::new());
        OffsetPageTable::new(&mut *root, VirtAddr::new(RAM_BASE))
    };
    let unused = UnusedFrames(layout.page_tables + PAGE_BYTES as u64..layout.heap);
    let mut tables = Tables { mapper, unused };

    let (rodata, data) = (&raw const hermit_app_rodata as u64, &raw const hermit_app_data as u64);
    let sections = [
        (IMAGE..rodata, Flags::empty()),
        (rodata..data, Flags::NO_EXECUTE),
        (data..memory::image_end(), DATA),
    ];
    for (section, flags) in sections {
        for address in section.step_by(PAGE_BYTES) {
            // SAFETY: the image stays where it is.
            unsafe { tables.map::<Size4KiB>(address, address, flags) };
        }
    }
    for offset in (0..boot_info().ram_bytes).step_by(LARGE_PAGE_BYTES as usize) {
        if !memory::stack_guard().contains(&(RAM_BASE + offset)) {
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
pub(super) fn map_device(address: u64, flags: Flags) {
    // SAFETY: no Rust object lives in the PCI hole.
    unsafe { TABLES.wait().lock().map::<Size2MiB>(address, address, flags) };
}

/// # Safety
/// As `Machine::map_page`.
pub(super) unsafe fn map_ram_page(address: u64, offset: u64) {
    // SAFETY: the caller's promise.
    unsafe { TABLES.wait().lock().map::<Size4KiB>(address, physical_address(offset), DATA) };
}
