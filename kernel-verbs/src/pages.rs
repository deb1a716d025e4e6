//! Memory that the host can reach: allocating it, and finding its physical pages.
#![allow(unsafe_code)]

use alloc::alloc::{Layout, alloc_zeroed, dealloc};
use alloc::format;
use alloc::vec::Vec;
use core::ptr::NonNull;
use core::sync::atomic::AtomicU64;

use kernel_verbs_abi::command::{PageRun, RingLocation};
use kernel_verbs_abi::mailbox::BODY_BYTES;
use kernel_verbs_abi::shared::{LINE_BYTES, SharedLines};
use kernel_verbs_abi::verbs::Errno;
use kernel_verbs_abi::{CONTROL_BYTES, PAGE_BYTES, RingMemory};

use crate::error::{Error, Result};
use crate::link::Link;

const PAGE: usize = PAGE_BYTES as usize;
/// What fits the mailbox behind a command.
const MAX_RUNS: usize = (BODY_BYTES - LINE_BYTES) / size_of::<PageRun>();

/// Owned memory to which no reference exists.
pub(crate) struct Pages {
    start: NonNull<u8>,
    length: usize,
    /// Absent for static memory.
    allocation: Option<Layout>,
}

// SAFETY: it owns the memory as a `Box` would, and gives out only a raw pointer to it.
unsafe impl Send for Pages {}

impl Pages {
    /// Whole pages, so that the host maps nothing else along with them.
    pub fn zeroed(verb: &'static str, length: usize) -> Result<Self> {
        let allocate = || {
            let layout = Layout::from_size_align(length.max(1), PAGE).ok()?.pad_to_align();
            // SAFETY: `alloc_zeroed` needs a size above zero, and this is at least one page.
            let start = NonNull::new(unsafe { alloc_zeroed(layout) })?;
            Some(Self { start, length, allocation: Some(layout) })
        };
        allocate().ok_or_else(|| {
            let hint = format!("too little guest memory for {length} more bytes: raise --memory");
            Error::verb(verb, Errno::ENOMEM, hint)
        })
    }

    pub fn adopt(memory: &'static mut [u8]) -> Self {
        Self { length: memory.len(), start: NonNull::from(memory).cast(), allocation: None }
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn len(&self) -> usize {
        self.length
    }

    /// Follows the hypercall that named these pages. A call that was lost may yet be carried out,
    /// so then they are never freed.
    pub fn offered<T>(self, outcome: Result<T>) -> Result<(Self, T)> {
        match outcome {
            Ok(reply) => Ok((self, reply)),
            Err(error @ Error::Lost(_)) => {
                core::mem::forget(self);
                Err(error)
            }
            Err(error) => Err(error),
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if let Some(layout) = self.allocation {
            // SAFETY: only `zeroed` sets `allocation`, to the layout with which it allocated `start`.
            unsafe { dealloc(self.start.as_ptr(), layout) };
        }
    }
}

/// A new ring, ready to be named in a command.
pub(crate) struct NewRing<const LINES: usize = 0> {
    pub pages: Pages,
    /// Valid only while `pages` lives, so the two are stored together.
    pub memory: RingMemory<SharedLines<LINES>>,
    pub location: RingLocation,
    pub runs: Vec<PageRun>,
}

impl<const LINES: usize> NewRing<LINES> {
    /// `slots` and `slots_per_line` are powers of two.
    pub fn new(link: &Link, verb: &'static str, slots: u32, slots_per_line: u32) -> Result<Self> {
        let lines = (slots / slots_per_line) as usize;
        let pages = Pages::zeroed(verb, CONTROL_BYTES + lines * LINE_BYTES)?;
        let runs = page_runs(link, verb, pages.start.as_ptr().expose_provenance(), pages.length)?;
        // SAFETY: the pages hold the whole ring, and its owner drops them after its last use.
        let memory = unsafe { RingMemory::at(pages.start, lines) };
        Ok(Self { pages, memory, location: RingLocation { offset: 0, slots }, runs })
    }
}

/// A ring in which nothing ever arrives.
pub(crate) fn empty_ring() -> RingMemory<SharedLines> {
    static ZEROS: [AtomicU64; (CONTROL_BYTES + LINE_BYTES) / 8] = [const { AtomicU64::new(0) }; _];
    // SAFETY: the static is aligned to 8, and has room for a ring of one line. It consists of
    // atomics, so it may be written through a shared reference.
    unsafe { RingMemory::at(NonNull::from(&ZEROS).cast(), 1) }
}

/// The physical pages under a virtual range, in order.
pub(crate) fn page_runs(
    link: &Link,
    verb: &'static str,
    address: usize,
    length: usize,
) -> Result<Vec<PageRun>> {
    let unreachable = |at: usize| {
        let hint = format!("address {at:#x} has no physical page: register only memory in RAM");
        Error::verb(verb, Errno::EFAULT, hint)
    };
    let end = address.checked_add(length).ok_or_else(|| unreachable(usize::MAX))?;
    let mut runs = Vec::<PageRun>::new();
    for page in (address / PAGE * PAGE..end).step_by(PAGE) {
        let physical = link.platform.physical_address(page).ok_or_else(|| unreachable(page))?;
        match runs.last_mut() {
            Some(run) if run.address + run.pages * PAGE_BYTES == physical => run.pages += 1,
            _ => runs.push(PageRun { address: physical, pages: 1 }),
        }
        if runs.len() > MAX_RUNS {
            let hint = format!("the memory lies in over {MAX_RUNS} pieces: register it in parts");
            return Err(Error::verb(verb, Errno::ENOMEM, hint));
        }
    }
    Ok(runs)
}
