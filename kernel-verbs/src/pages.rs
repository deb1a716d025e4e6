//! Memory that the host can reach: allocating it, and finding its physical pages.
#![allow(unsafe_code)]

use alloc::alloc::{Layout, alloc_zeroed, dealloc};
use alloc::format;
use alloc::vec::Vec;
use core::ptr::NonNull;

use kernel_verbs_abi::command::{PageRun, RingLocation};
use kernel_verbs_abi::mailbox::BODY_BYTES;
use kernel_verbs_abi::shared::{LINE_BYTES, SharedLines};
use kernel_verbs_abi::verbs::Errno;
use kernel_verbs_abi::{CONTROL_BYTES, PAGE_BYTES, RingMemory};

use crate::link::Link;
use crate::{Error, Result};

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

impl Pages {
    /// Whole pages, so that the host maps nothing else along with them.
    pub fn zeroed(verb: &'static str, length: usize) -> Result<Self> {
        let allocate = || {
            let layout = Layout::from_size_align(length.max(1), PAGE).ok()?.pad_to_align();
            // SAFETY: the size is not zero.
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
            // SAFETY: `zeroed` allocated it with this layout.
            unsafe { dealloc(self.start.as_ptr(), layout) };
        }
    }
}

/// A new ring, ready to be named in a command.
pub(crate) struct NewRing<const LINES: usize = 0> {
    pub pages: Pages,
    /// Valid only while `pages` lives, so the two are stored together.
    pub memory: RingMemory<SharedLines<LINES>>,
    pub place: RingLocation,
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
        Ok(Self { pages, memory, place: RingLocation { offset: 0, slots }, runs })
    }
}

/// The physical pages under a virtual range, in order.
pub(crate) fn page_runs(
    link: &Link,
    verb: &'static str,
    address: usize,
    length: usize,
) -> Result<Vec<PageRun>> {
    let unreachable = |at: usize| {
        let hint = format!("address {at:#x} has no physical page: use memory from the heap");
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
