//! Runs the conformance suite: all of it, or the tests that match the argument.
#![allow(clippy::print_stdout, reason = "this is a guest")]
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering};

#[global_allocator]
static ALLOCATOR: Counting = Counting(AtomicU64::new(0));

struct Counting(AtomicU64);

// SAFETY: every call is passed on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(1, Ordering::Relaxed);
        // SAFETY: `GlobalAlloc` asks of our caller what `System` asks: a size that is not zero.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got this memory from `System`, with this layout.
        unsafe { System.dealloc(memory, layout) }
    }
}

fn main() -> kernel_verbs::Result<()> {
    kernel_verbs_hermit::attach()?;
    let runtime = conformance::Runtime {
        print: |line| println!("{line}"),
        allocations: || ALLOCATOR.0.load(Ordering::Relaxed),
        scattered: kernel_verbs_hermit::scattered,
    };
    conformance::run(runtime, &std::env::args().nth(1).unwrap_or_default());
    Ok(())
}
