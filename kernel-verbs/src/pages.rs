//! Memory that the host can reach: allocating it, and finding its physical pages.
#![allow(unsafe_code)]

use alloc::alloc::{Layout, alloc_zeroed, dealloc};
use alloc::format;
use alloc::vec::Vec;
use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::AtomicU64;

use kernel_verbs_abi::command::{PageRun, RingLocation};
use kernel_verbs_abi::mailbox::BODY_BYTES;
use kernel_verbs_abi::shared::{LINE_BYTES, SharedLines};
use kernel_verbs_abi::verbs::Errno;
use kernel_verbs_abi::{CONTROL_BYTES, PAGE_BYTES, RingMemory};

use crate::error::{Error, Result};
use crate::link::Link;
use crate::platform::{PinKind, Platform};

const PAGE: usize = PAGE_BYTES as usize;
/// What fits the mailbox behind a command.
const MAX_RUNS: usize = (BODY_BYTES - LINE_BYTES) / size_of::<PageRun>();

/// Memory that is offered to the host, and stays pinned until this is dropped.
pub(crate) struct Pages {
    start: *mut u8,
    length: usize,
    /// Absent for the application's memory.
    allocation: Option<Layout>,
    /// The platform that has pinned it, and the pin's handle.
    pin: Option<(&'static dyn Platform, u64)>,
}

// SAFETY: it owns its allocation as a `Box` would, and gives out only a raw pointer to the memory.
unsafe impl Send for Pages {}

impl Pages {
    /// Whole pages, so that the host maps nothing else along with them.
    pub fn zeroed(verb: &'static str, length: usize) -> Result<Self> {
        let allocate = || {
            let layout = Layout::from_size_align(length.max(1), PAGE).ok()?.pad_to_align();
            // SAFETY: `alloc_zeroed` needs a size above zero, and this is at least one page.
            let start = NonNull::new(unsafe { alloc_zeroed(layout) })?;
            Some(Self { start: start.as_ptr(), length, allocation: Some(layout), pin: None })
        };
        allocate().ok_or_else(|| {
            let hint = format!("too little guest memory for {length} more bytes: raise --memory");
            Error::verb(verb, Errno::ENOMEM, hint)
        })
    }

    /// A page that starts with `word`, and its physical address.
    pub fn holding(link: &Link, verb: &'static str, word: u64) -> Result<(Self, u64)> {
        let mut page = Self::zeroed(verb, size_of_val(&word))?;
        let address = page.pin(link, verb, true)?[0].address;
        // SAFETY: the page is ours, and is aligned.
        unsafe { page.start.cast::<u64>().write_volatile(word) };
        Ok((page, address))
    }

    pub fn adopt(memory: &'static mut [u8]) -> Self {
        // SAFETY: static memory is never unmapped.
        unsafe { Self::borrow(memory.as_mut_ptr(), memory.len()) }
    }

    /// # Safety
    /// No thread unmaps the memory until [`pin`](Self::pin) has returned.
    pub unsafe fn borrow(start: *mut u8, length: usize) -> Self {
        Self { start, length, allocation: None, pin: None }
    }

    /// Pins the memory, and lists its physical pages. Call it once, and on pages from
    /// [`zeroed`](Self::zeroed) before anything is written to them.
    pub fn pin(&mut self, link: &Link, verb: &'static str, writable: bool) -> Result<Vec<PageRun>> {
        let address = self.start.expose_provenance();
        let end =
            address.checked_add(self.length).and_then(|end| end.checked_next_multiple_of(PAGE));
        let pages = address / PAGE * PAGE..end.ok_or_else(|| no_page(verb, usize::MAX))?;
        let kind = match self.allocation {
            Some(_) => PinKind::Fresh,
            None if writable => PinKind::Write,
            None => PinKind::Read,
        };
        // The proxy refuses an empty range, and says so.
        if self.length == 0 {
            return Ok(Vec::new());
        }
        // SAFETY: an allocation is whole zeroed pages that nobody else knows yet, and `drop` unpins it
        // before it frees it. The caller of `borrow` keeps other memory mapped.
        let handle = unsafe { link.platform.pin(pages.clone(), kind) }
            .map_err(|(errno, hint)| Error::verb(verb, errno, hint))?;
        self.pin = Some((link.platform, handle));
        page_runs(link, verb, pages)
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn is_borrowed(&self) -> bool {
        self.allocation.is_none()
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
        if let Some((platform, handle)) = self.pin {
            // SAFETY: this is the handle's only use, and an allocation is unused and not yet freed.
            unsafe { platform.unpin(handle) };
        }
        if let Some(layout) = self.allocation {
            // SAFETY: only `zeroed` sets `allocation`, to the layout with which it allocated `start`.
            unsafe { dealloc(self.start, layout) };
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
        let mut pages = Pages::zeroed(verb, CONTROL_BYTES + lines * LINE_BYTES)?;
        let runs = pages.pin(link, verb, true)?;
        // SAFETY: an allocation is not null. It holds the whole ring, and its owner drops it after
        // the ring's last use.
        let memory = unsafe { RingMemory::at(NonNull::new_unchecked(pages.start), lines) };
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

fn no_page(verb: &'static str, address: usize) -> Error {
    let hint = format!("address {address:#x} has no physical page: register only memory in RAM");
    Error::verb(verb, Errno::EFAULT, hint)
}

/// The physical pages under virtual ones, in order.
fn page_runs(link: &Link, verb: &'static str, pages: Range<usize>) -> Result<Vec<PageRun>> {
    let mut runs = Vec::<PageRun>::new();
    for page in pages.step_by(PAGE) {
        let physical = link.platform.physical_address(page).ok_or_else(|| no_page(verb, page))?;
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
