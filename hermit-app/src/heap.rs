//! The global allocator. It touches only the RAM that it hands out.
//!
//! The linked list searches all its holes on every call, and small blocks between page-aligned
//! rings would leave one hole each. So the list deals in whole pages only, and small blocks come
//! from one free list for each power of two.
#![allow(unsafe_code)]

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicUsize, Ordering};

use crate::layout::{self, PAGE_BYTES};
use crate::sync::Mutex;
use crate::tls;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator(Mutex::new(Heap {
    pages: linked_list_allocator::Heap::empty(),
    free_blocks: [None; PAGE_BYTES.ilog2() as usize],
    allocations: 0,
}));
/// The thread pointer of a thread whose latest allocation failed, or zero.
static FAILED_THREAD: AtomicUsize = AtomicUsize::new(0);

/// The lock sleeps, because its holder may be preempted.
struct Allocator(Mutex<Heap>);

struct Heap {
    pages: linked_list_allocator::Heap,
    /// Indexed by the logarithm of the block's size.
    free_blocks: [Option<NonNull<FreeBlock>>; PAGE_BYTES.ilog2() as usize],
    allocations: u64,
}

// SAFETY: the heap owns the free blocks that it points to.
unsafe impl Send for Heap {}

struct FreeBlock {
    next: Option<NonNull<FreeBlock>>,
}

/// How a request is served.
enum Size {
    Block { class: usize },
    Pages(Layout),
}

impl Size {
    fn of(layout: Layout) -> Option<Self> {
        let bytes = layout.size().max(layout.align()).max(size_of::<FreeBlock>());
        if bytes <= PAGE_BYTES / 2 {
            Some(Self::Block { class: bytes.next_power_of_two().ilog2() as usize })
        } else {
            Some(Self::Pages(layout.align_to(PAGE_BYTES).ok()?.pad_to_align()))
        }
    }
}

impl Heap {
    fn allocate(&mut self, size: Size) -> Option<NonNull<u8>> {
        self.allocations += 1;
        match size {
            Size::Pages(layout) => self.pages.allocate_first_fit(layout).ok(),
            Size::Block { class } => {
                if self.free_blocks[class].is_none() {
                    self.split_page(class)?;
                }
                let block = self.free_blocks[class]?;
                // SAFETY: `free_block` initialised every block on the list.
                self.free_blocks[class] = unsafe { block.read() }.next;
                Some(block.cast())
            }
        }
    }

    fn split_page(&mut self, class: usize) -> Option<()> {
        let layout = Layout::from_size_align(PAGE_BYTES, PAGE_BYTES).ok()?;
        let page = self.pages.allocate_first_fit(layout).ok()?;
        for offset in (0..PAGE_BYTES).step_by(1 << class).rev() {
            // SAFETY: the block lies in the page that was just allocated.
            unsafe { self.free_block(page.add(offset), class) };
        }
        Some(())
    }

    /// # Safety
    /// `block` is unused, and has the size and alignment of `class`.
    unsafe fn free_block(&mut self, block: NonNull<u8>, class: usize) {
        let next = self.free_blocks[class].replace(block.cast());
        // SAFETY: the block is unused, and every class has the size and alignment of a `FreeBlock`.
        unsafe { block.cast().write(FreeBlock { next }) };
    }
}

// SAFETY: a block is aligned to its size, which covers the layout's size and alignment; pages
// come from the list with the layout that later returns them.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let memory = Size::of(layout).and_then(|size| self.0.lock().allocate(size));
        match memory {
            Some(_) => forget_failure(),
            None => FAILED_THREAD.store(tls::thread_pointer(), Ordering::Relaxed),
        }
        memory.map_or(ptr::null_mut(), NonNull::as_ptr)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        let mut heap = self.0.lock();
        // SAFETY: `alloc` returned `memory` for this layout, so it has this `Size`.
        unsafe {
            let memory = NonNull::new_unchecked(memory);
            match Size::of(layout).unwrap_unchecked() {
                Size::Block { class } => heap.free_block(memory, class),
                Size::Pages(layout) => heap.pages.deallocate(memory, layout),
            }
        }
    }
}

/// # Safety
/// Called once, with all of RAM mapped.
pub(crate) unsafe fn init() {
    let heap = layout::heap();
    // SAFETY: nothing else uses this part of RAM.
    unsafe { ALLOCATOR.0.lock().pages.init(heap.start as *mut u8, heap.len()) };
}

/// How many allocations the guest has made.
pub fn allocations() -> u64 {
    ALLOCATOR.0.lock().allocations
}

/// Lets the panic that follows a failed allocation name its remedy.
pub(crate) fn last_allocation_failed() -> bool {
    FAILED_THREAD.load(Ordering::Relaxed) == tls::thread_pointer()
}

/// Says that this thread's next panic is not about a failed allocation.
pub(crate) fn forget_failure() {
    if last_allocation_failed() {
        FAILED_THREAD.store(0, Ordering::Relaxed);
    }
}
