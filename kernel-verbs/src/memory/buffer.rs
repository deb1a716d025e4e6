//! Exclusive buffers, and lists of them that need no allocation.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::format;
use core::ops::{Deref, DerefMut};
use core::{fmt, slice};

use kernel_verbs_abi::verbs::{Access, Errno};

use super::range::checked_range;
use super::source::{Listable, Sink};
use crate::error::{Error, Result};
use crate::pages::Pages;
use crate::pd::ProtectionDomain;
use crate::raw::{MemoryRegion, Segment, SegmentList, SgList};
use crate::submit::Payload;

/// Buffers of one pool start on cache lines of their own.
const ALIGNMENT: usize = 64;

/// Registered memory with one owner, which no peer can reach. It derefs to its bytes.
///
/// Posting takes it by value, and the completion or the refusal hands it back. Every request,
/// receives too, uses the first [`len`](slice::len) bytes.
pub struct Buffer(pub(super) Box<Segment>);

impl Buffer {
    /// The most that [`set_len`](Self::set_len) allows.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.0.capacity as usize
    }

    /// Changes how many bytes count. Those beyond keep their values.
    ///
    /// # Panics
    /// If `length` is over the capacity.
    #[inline(always)]
    #[track_caller]
    pub fn set_len(&mut self, length: usize) {
        self.0.length = checked_range(..length, self.capacity()).end as u32;
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the region keeps the bytes allocated, no other buffer overlaps them, and the
        // device writes them only while a queue owns the buffer.
        unsafe { slice::from_raw_parts(self.0.start, self.0.length as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the region keeps the bytes allocated, and no other buffer overlaps them. The device
        // touches them only while a queue owns the buffer, or once it has become a `SharedBuffer`.
        unsafe { slice::from_raw_parts_mut(self.0.start, self.0.length as usize) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes at {:p})", self.len(), self.capacity(), self.0.start)
    }
}

impl Listable for Buffer {}
impl Sink for Buffer {}

impl SgList for Buffer {
    #[inline(always)]
    fn count(&self) -> u32 {
        1
    }

    #[inline(always)]
    fn bytes(&self) -> u64 {
        self.0.length.into()
    }

    #[inline(always)]
    fn describe(&self, payload: &mut Payload) {
        payload.sge(self.0.sge());
    }

    #[inline(always)]
    fn into_segments(self) -> SegmentList {
        SegmentList::of(self.0)
    }
}

/// A first-in, first-out list of buffers. No operation on it allocates.
#[derive(Default)]
pub struct Buffers(pub(crate) SegmentList);

impl Buffers {
    /// An empty list.
    #[inline(always)]
    pub const fn new() -> Self {
        Self(SegmentList::new())
    }

    /// Whether it holds none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Counts them.
    pub fn len(&self) -> usize {
        self.0.iter().count()
    }

    /// Adds a buffer at the end.
    #[inline(always)]
    pub fn push(&mut self, buffer: Buffer) {
        self.0.append(SegmentList::of(buffer.0));
    }

    /// Moves all of `other` to the end.
    #[inline(always)]
    pub fn append(&mut self, other: Self) {
        self.0.append(other.0);
    }

    /// Takes the first buffer.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Buffer> {
        self.0.pop().map(Buffer)
    }
}

impl IntoIterator for Buffers {
    type Item = Buffer;
    type IntoIter = IntoIter;

    fn into_iter(self) -> IntoIter {
        IntoIter(self)
    }
}

/// Takes the buffers of a list, first to last.
pub struct IntoIter(Buffers);

impl Iterator for IntoIter {
    type Item = Buffer;

    #[inline(always)]
    fn next(&mut self) -> Option<Buffer> {
        self.0.pop()
    }
}

impl FromIterator<Buffer> for Buffers {
    fn from_iter<I: IntoIterator<Item = Buffer>>(buffers: I) -> Self {
        let mut list = Self::new();
        buffers.into_iter().for_each(|buffer| list.push(buffer));
        list
    }
}

impl fmt::Debug for Buffers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffers({})", self.len())
    }
}

impl Listable for Buffers {}
impl Sink for Buffers {}

impl SgList for Buffers {
    fn count(&self) -> u32 {
        self.len().try_into().unwrap_or(u32::MAX)
    }

    fn bytes(&self) -> u64 {
        self.0.iter().map(|segment| u64::from(segment.length)).sum()
    }

    fn describe(&self, payload: &mut Payload) {
        self.0.iter().for_each(|segment| payload.sge(segment.sge()));
    }

    fn into_segments(self) -> SegmentList {
        self.0
    }
}

impl ProtectionDomain {
    /// Allocates and registers a zeroed buffer.
    #[doc(alias = "ibv_reg_mr")]
    pub fn buffer(&self, length: usize) -> Result<Buffer> {
        let capacity = checked_length(length)?;
        Ok(carve(&MemoryRegion::zeroed(self, length.max(1), Access::LOCAL_WRITE)?, 0, capacity))
    }

    /// Registers `memory` as a buffer. It need not be physically contiguous.
    #[doc(alias = "ibv_reg_mr")]
    pub fn buffer_in(&self, memory: &'static mut [u8]) -> Result<Buffer> {
        let (capacity, pages) = (checked_length(memory.len())?, Pages::adopt(memory));
        Ok(carve(&MemoryRegion::owning(self, pages, Access::LOCAL_WRITE)?, 0, capacity))
    }

    /// Allocates `count` zeroed buffers under one registration, which ends with the last of them.
    pub fn buffers(&self, count: usize, length: usize) -> Result<Buffers> {
        let capacity = checked_length(length)?;
        let stride = length.next_multiple_of(ALIGNMENT);
        let total = count.saturating_mul(stride).max(1);
        let region = MemoryRegion::zeroed(self, total, Access::LOCAL_WRITE)?;
        Ok((0..count).map(|index| carve(&region, index * stride, capacity)).collect())
    }
}

/// Makes a buffer of a part of `region`. The callers give no byte to two buffers.
fn carve(region: &MemoryRegion, offset: usize, capacity: u32) -> Buffer {
    let start = region.start.wrapping_add(offset);
    Buffer(Segment::new(region.object.clone(), region.lkey(), start, capacity))
}

fn checked_length(length: usize) -> Result<u32> {
    length.try_into().map_err(|_| {
        Error::verb("reg_mr", Errno::EINVAL, format!("a buffer of {length} bytes is over 4 GiB"))
    })
}
