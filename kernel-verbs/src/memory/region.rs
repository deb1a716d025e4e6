//! Memory that peers can reach. It may change at any moment, so no reference to it is ever formed.
#![allow(unsafe_code)]

use alloc::rc::Rc;
use core::ops::RangeBounds;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use core::sync::atomic::{AtomicU8, AtomicU64, fence};

use kernel_verbs_abi::verbs::Access;

use super::range::checked_range;
use super::shared::{SharedSlice, sg_list_by_slice};
use super::source::{Listable, Sink};
use crate::pages::Pages;
use crate::raw::{Holder, SgList};
use crate::submit::Payload;
use crate::{ProtectionDomain, Remote, Result, raw};

/// Registered memory that peers and posted requests may read and write at any moment. It offers
/// copies and atomics, but never a `&[u8]`. Its methods panic on a range that lies outside, and the
/// `u64` ones on an address that is no multiple of 8.
///
/// Its memory is reused only after the host has confirmed that nobody can reach it.
pub struct Region(pub(crate) raw::MemoryRegion);

impl ProtectionDomain {
    /// Allocates a zeroed, page-aligned region. `access` says what peers and windows may do.
    pub fn region(&self, length: usize, access: Access) -> Result<Region> {
        Region::new(self, Pages::zeroed("reg_mr", length)?, access)
    }

    /// Registers `memory` as a region. It need not be physically contiguous.
    pub fn region_in(&self, memory: &'static mut [u8], access: Access) -> Result<Region> {
        Region::new(self, Pages::adopt(memory), access)
    }

    /// Allocates an unbound memory window.
    pub fn alloc_window(&self) -> Result<MemoryWindow> {
        raw::MemoryWindow::alloc(self).map(|window| MemoryWindow(Rc::new(window)))
    }
}

impl Region {
    fn new(pd: &ProtectionDomain, pages: Pages, access: Access) -> Result<Self> {
        raw::MemoryRegion::owning(pd, pages, access | Access::LOCAL_WRITE).map(Self)
    }

    /// Its length in bytes, which is never zero.
    #[inline(always)]
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.0.length
    }

    /// What a peer needs in order to reach the byte at `offset`.
    #[inline(always)]
    #[track_caller]
    pub fn remote(&self, offset: usize) -> Remote {
        Remote { address: self.locate(offset, 0).addr() as u64, rkey: self.0.rkey() }
    }

    /// A part of it, as the local side of a request.
    #[inline(always)]
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> RegionSlice<'_> {
        let range = checked_range(range, self.len());
        let length = range.len().try_into().expect("a request moves less than 4 GiB");
        RegionSlice(SharedSlice { sge: self.0.sge(range.start, length), region: &self.0.object })
    }

    /// Fills `bytes` from `offset`. A WRITE in progress may show in part.
    #[inline]
    #[track_caller]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        let source = self.locate(offset, bytes.len());
        fence(Acquire);
        // SAFETY: the range is ours, and no slice can overlap it.
        unsafe { racing_copy(source, bytes.as_mut_ptr(), bytes.len()) };
    }

    /// Copies `bytes` to `offset`.
    #[inline]
    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let target = self.locate(offset, bytes.len());
        // SAFETY: the range is ours, and no slice can overlap it.
        unsafe { racing_copy(bytes.as_ptr(), target, bytes.len()) };
        fence(Release);
    }

    /// The byte at `offset`, with acquire ordering: the way to watch for the end of a WRITE.
    #[inline(always)]
    #[track_caller]
    pub fn load_u8(&self, offset: usize) -> u8 {
        self.byte(offset).load(Acquire)
    }

    /// Sets the byte at `offset`, with release ordering.
    #[inline(always)]
    #[track_caller]
    pub fn store_u8(&self, offset: usize, value: u8) {
        self.byte(offset).store(value, Release);
    }

    /// The word at `offset`, with acquire ordering.
    #[inline(always)]
    #[track_caller]
    pub fn load_u64(&self, offset: usize) -> u64 {
        self.word(offset).load(Acquire)
    }

    /// Sets the word at `offset`, with release ordering.
    #[inline(always)]
    #[track_caller]
    pub fn store_u64(&self, offset: usize, value: u64) {
        self.word(offset).store(value, Release);
    }

    /// Adds to the word at `offset`, and returns its old value. This is atomic with respect to
    /// peers on soft0; most HCAs do not promise that.
    #[track_caller]
    pub fn fetch_add(&self, offset: usize, addend: u64) -> u64 {
        self.word(offset).fetch_add(addend, AcqRel)
    }

    /// Sets the word at `offset` to `swap` if it equals `compare`, and returns its old value.
    /// It is as atomic as [`fetch_add`](Self::fetch_add).
    #[track_caller]
    pub fn compare_swap(&self, offset: usize, compare: u64, swap: u64) -> u64 {
        let (Ok(old) | Err(old)) =
            self.word(offset).compare_exchange(compare, swap, AcqRel, Acquire);
        old
    }

    #[inline(always)]
    #[track_caller]
    fn locate(&self, offset: usize, length: usize) -> *mut u8 {
        self.0
            .start
            .wrapping_add(checked_range(offset..offset.wrapping_add(length), self.len()).start)
    }

    #[inline(always)]
    #[track_caller]
    fn byte(&self, offset: usize) -> &AtomicU8 {
        // SAFETY: the byte is ours, and the reference never leaves this thread.
        unsafe { AtomicU8::from_ptr(self.locate(offset, 1)) }
    }

    #[inline(always)]
    #[track_caller]
    fn word(&self, offset: usize) -> &AtomicU64 {
        let word = self.locate(offset, 8).cast::<u64>();
        assert!(word.is_aligned(), "the word at offset {offset} is not aligned to 8");
        // SAFETY: the word is ours and aligned, and the reference never leaves this thread.
        unsafe { AtomicU64::from_ptr(word) }
    }
}

/// A copy that the compiler cannot see into, and so cannot repeat or assume to be free of races.
///
/// # Safety
/// `length` bytes are readable at `source` and writable at `target`, and the two do not overlap.
#[inline(always)]
unsafe fn racing_copy(source: *const u8, target: *mut u8, length: usize) {
    unsafe extern "C" {
        fn memcpy(target: *mut u8, source: *const u8, length: usize) -> *mut u8;
    }
    // SAFETY: the caller's promise. It acts as relaxed loads and stores of each byte.
    unsafe {
        core::arch::asm!(
            "call {}", sym memcpy,
            in("rdi") target, in("rsi") source, in("rdx") length, clobber_abi("sysv64"),
        );
    }
}

/// A part of a [`Region`]. The region's memory lives until the request has completed.
#[derive(Clone, Copy)]
pub struct RegionSlice<'a>(SharedSlice<'a>);

impl Sink for RegionSlice<'_> {}
sg_list_by_slice!(RegionSlice<'_>, |self| self.0);

/// A type 2 memory window (`ibv_mw`): a key for part of a [`Region`] that a request grants and
/// either side can take back. It keeps the region alive until it is dropped or bound again.
#[derive(Clone)]
pub struct MemoryWindow(pub(crate) Rc<raw::MemoryWindow>);

impl MemoryWindow {
    /// The key of the last bind that was posted. Peers use it with the region's addresses.
    pub fn rkey(&self) -> u32 {
        self.0.rkey()
    }
}
