//! Memory that peers can reach. It may change at any moment, so no reference to it is ever formed.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use core::ops::RangeBounds;

use kernel_verbs_abi::verbs::Access;

use super::racing;
use super::range::checked_range;
use super::shared::{SharedSlice, sg_list_by_slice};
use super::source::{Listable, Sink};
use crate::address::Remote;
use crate::error::Result;
use crate::in_use::Usage;
use crate::pages::Pages;
use crate::pd::ProtectionDomain;
use crate::raw::{self, SgList};
use crate::submit::Payload;

/// Registered memory that peers, threads and posted requests may read and write at any moment. It
/// offers copies and atomics, but never a `&[u8]`. Its methods panic on a range that lies outside,
/// and the `u64` ones on an address that is no multiple of 8.
///
/// Its memory is reused only after the host has confirmed that nobody can reach it. If it is dropped
/// while a request names it, it stays registered until the first control verb after that
/// request has been polled.
#[doc(alias("ibv_mr", "ibv_dereg_mr"))]
pub struct Region(pub(crate) raw::MemoryRegion);

impl ProtectionDomain {
    /// Allocates a zeroed, page-aligned region. `access` says what peers and windows may do.
    #[doc(alias = "ibv_reg_mr")]
    pub fn region(&self, length: usize, access: Access) -> Result<Region> {
        raw::MemoryRegion::zeroed(self, length, access | Access::LOCAL_WRITE).map(Region)
    }

    /// Registers `memory` as a region. It need not be physically contiguous.
    #[doc(alias = "ibv_reg_mr")]
    pub fn region_in(&self, memory: &'static mut [u8], access: Access) -> Result<Region> {
        raw::MemoryRegion::owning(self, Pages::adopt(memory), access | Access::LOCAL_WRITE)
            .map(Region)
    }

    /// Allocates an unbound memory window.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn alloc_window(&self) -> Result<MemoryWindow> {
        raw::MemoryWindow::alloc(self).map(|window| MemoryWindow(Arc::new(window)))
    }
}

impl Region {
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
        RegionSlice(SharedSlice {
            sge: self.0.sge(range.start, length),
            region: &self.0.object.usage,
        })
    }

    /// Fills `bytes` from `offset`. A WRITE in progress may show in part.
    #[inline]
    #[track_caller]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        let source = self.locate(offset, bytes.len());
        // SAFETY: `locate` has checked the range. No slice can overlap a region.
        unsafe { racing::copy(source, bytes.as_mut_ptr(), bytes.len()) };
    }

    /// Copies `bytes` to `offset`.
    #[inline]
    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let target = self.locate(offset, bytes.len());
        // SAFETY: `locate` has checked the range. No slice can overlap a region.
        unsafe { racing::copy(bytes.as_ptr(), target, bytes.len()) };
    }

    /// The byte at `offset`, with acquire ordering: the way to watch for the end of a WRITE.
    #[inline(always)]
    #[track_caller]
    pub fn load_u8(&self, offset: usize) -> u8 {
        // SAFETY: `locate` has checked that the byte lies in the region.
        unsafe { racing::load_u8(self.locate(offset, 1)) }
    }

    /// Sets the byte at `offset`, with release ordering.
    #[inline(always)]
    #[track_caller]
    pub fn store_u8(&self, offset: usize, value: u8) {
        // SAFETY: `locate` has checked that the byte lies in the region.
        unsafe { racing::store_u8(self.locate(offset, 1), value) }
    }

    /// The word at `offset`, with acquire ordering.
    #[inline(always)]
    #[track_caller]
    pub fn load_u64(&self, offset: usize) -> u64 {
        // SAFETY: `locate_word` has checked that the word lies in the region, and is aligned.
        unsafe { racing::load_u64(self.locate_word(offset)) }
    }

    /// Sets the word at `offset`, with release ordering.
    #[inline(always)]
    #[track_caller]
    pub fn store_u64(&self, offset: usize, value: u64) {
        // SAFETY: `locate_word` has checked that the word lies in the region, and is aligned.
        unsafe { racing::store_u64(self.locate_word(offset), value) }
    }

    /// Adds to the word at `offset`, and returns its old value. This is atomic with respect to
    /// other threads, and to peers on soft0. Most HCAs do not promise the latter.
    #[track_caller]
    pub fn fetch_add(&self, offset: usize, addend: u64) -> u64 {
        // SAFETY: `locate_word` has checked that the word lies in the region, and is aligned.
        unsafe { racing::fetch_add(self.locate_word(offset), addend) }
    }

    /// Sets the word at `offset` to `swap` if it equals `compare`, and returns its old value.
    /// It is as atomic as [`fetch_add`](Self::fetch_add).
    #[track_caller]
    pub fn compare_swap(&self, offset: usize, compare: u64, swap: u64) -> u64 {
        // SAFETY: `locate_word` has checked that the word lies in the region, and is aligned.
        unsafe { racing::compare_swap(self.locate_word(offset), compare, swap) }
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
    fn locate_word(&self, offset: usize) -> *mut u64 {
        let word = self.locate(offset, 8).cast::<u64>();
        assert!(word.is_aligned(), "the word at offset {offset} is not aligned to 8");
        word
    }
}

/// A part of a [`Region`]. The region's memory lives until the request has completed.
#[derive(Clone, Copy)]
pub struct RegionSlice<'a>(SharedSlice<'a>);

impl Sink for RegionSlice<'_> {}
sg_list_by_slice!(RegionSlice<'_>, |self| self.0);

/// A type 2 memory window: a key for part of a [`Region`] that a request grants and
/// either side can take back. It keeps the region alive until it is dropped or bound again.
#[derive(Clone)]
#[doc(alias("ibv_mw", "ibv_dealloc_mw"))]
pub struct MemoryWindow(pub(crate) Arc<raw::MemoryWindow>);

impl MemoryWindow {
    /// The key of the last bind that was posted. Peers use it with the region's addresses.
    pub fn rkey(&self) -> u32 {
        self.0.rkey()
    }
}
