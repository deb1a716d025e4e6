//! Exclusive buffers, and lists of them that need no allocation.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::format;
use alloc::rc::Rc;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;
use core::{fmt, iter, slice};

use kernel_verbs_abi::verbs::{Access, Errno, Sge};

use super::{Listable, Local, Sink};
use crate::object::Object;
use crate::pages::Pages;
use crate::raw::MemoryRegion;
use crate::submit::Payload;
use crate::work_queue::Holder;
use crate::{Error, ProtectionDomain, Result};

/// Buffers of one pool start on cache lines of their own.
const ALIGNMENT: usize = 64;

struct Node {
    start: *mut u8,
    length: u32,
    lkey: u32,
    capacity: u32,
    /// The next of a circular list. Meaningless outside one.
    next: NonNull<Node>,
    region: Rc<Object>,
}

impl Node {
    #[inline(always)]
    fn sge(&self) -> Sge {
        Sge { address: self.start.addr() as u64, length: self.length, lkey: self.lkey }
    }
}

/// Registered memory with one owner, which no peer can reach. It derefs to its bytes.
///
/// Posting takes it by value, and the completion or the refusal hands it back. Every request,
/// receives too, uses the first [`len`](slice::len) bytes.
pub struct Buffer(Box<Node>);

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
        self.0.length = super::checked_range(..length, self.capacity()).end as u32;
    }

    #[inline(always)]
    pub(super) fn sge(&self) -> Sge {
        self.0.sge()
    }

    #[inline(always)]
    pub(super) fn region(&self) -> &Rc<Object> {
        &self.0.region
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
        // SAFETY: as in `deref`; nor does the device read them while the buffer is the user's.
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

impl Local for Buffer {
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
        payload.sge(self.sge());
    }

    #[inline(always)]
    fn hand_over(self, holder: &mut Holder<'_>) {
        holder.buffers.push(self);
    }
}

/// A first-in, first-out list of buffers. No operation on it allocates.
#[derive(Default)]
pub struct Buffers {
    /// The list is a circle of nodes that it owns, each from `Box::leak`.
    last: Option<NonNull<Node>>,
}

impl Buffers {
    /// An empty list.
    #[inline(always)]
    pub const fn new() -> Self {
        Self { last: None }
    }

    /// Whether it holds none.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.last.is_none()
    }

    /// Counts them.
    pub fn len(&self) -> usize {
        self.nodes().count()
    }

    /// Adds a buffer at the end.
    #[inline(always)]
    pub fn push(&mut self, buffer: Buffer) {
        let node = NonNull::from(Box::leak(buffer.0));
        // SAFETY: the node was just leaked, so nothing else refers to it.
        unsafe { (*node.as_ptr()).next = node };
        self.append(Self { last: Some(node) });
    }

    /// Moves all of `other` to the end.
    #[inline(always)]
    pub fn append(&mut self, other: Self) {
        let Some(new_last) = ManuallyDrop::new(other).last else { return };
        if let Some(old_last) = self.last.replace(new_last) {
            // SAFETY: both lists own their nodes. Exchanging these two links joins the circles.
            unsafe {
                core::mem::swap(&mut (*old_last.as_ptr()).next, &mut (*new_last.as_ptr()).next)
            };
        }
    }

    /// Takes the first buffer.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Buffer> {
        let last = self.last?.as_ptr();
        // SAFETY: the list owns its nodes, and `first` is unlinked before it is boxed again.
        unsafe {
            let first = (*last).next.as_ptr();
            if first == last {
                self.last = None
            } else {
                (*last).next = (*first).next
            }
            Some(Buffer(Box::from_raw(first)))
        }
    }

    fn nodes(&self) -> impl Iterator<Item = &Node> {
        // SAFETY: the list owns its nodes, and is borrowed for as long as the references live.
        let follow = |node: NonNull<Node>| unsafe { node.as_ref() };
        let last = self.last.map(follow);
        iter::successors(last.map(|last| follow(last.next)), move |&node| {
            last.is_some_and(|last| !core::ptr::eq(node, last)).then(|| follow(node.next))
        })
    }
}

impl Drop for Buffers {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn drop_all(mut buffers: ManuallyDrop<Buffers>) {
            while buffers.pop().is_some() {}
        }
        if self.last.is_some() {
            drop_all(ManuallyDrop::new(Self { last: self.last }));
        }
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

impl Local for Buffers {
    fn count(&self) -> u32 {
        self.len().try_into().unwrap_or(u32::MAX)
    }

    fn bytes(&self) -> u64 {
        self.nodes().map(|node| u64::from(node.length)).sum()
    }

    fn describe(&self, payload: &mut Payload) {
        self.nodes().for_each(|node| payload.sge(node.sge()));
    }

    fn hand_over(self, holder: &mut Holder<'_>) {
        holder.buffers.append(self);
    }
}

impl ProtectionDomain {
    /// Allocates and registers a zeroed buffer.
    pub fn buffer(&self, length: usize) -> Result<Buffer> {
        self.whole_buffer(checked_length(length)?, Pages::zeroed("reg_mr", length.max(1))?)
    }

    /// Registers `memory` as a buffer. It need not be physically contiguous.
    pub fn buffer_in(&self, memory: &'static mut [u8]) -> Result<Buffer> {
        self.whole_buffer(checked_length(memory.len())?, Pages::adopt(memory))
    }

    /// Allocates `count` zeroed buffers under one registration, which ends with the last of them.
    pub fn buffers(&self, count: usize, length: usize) -> Result<Buffers> {
        let capacity = checked_length(length)?;
        let stride = length.next_multiple_of(ALIGNMENT);
        let pages = Pages::zeroed("reg_mr", count.saturating_mul(stride).max(1))?;
        let region = MemoryRegion::owning(self, pages, Access::LOCAL_WRITE)?;
        Ok((0..count).map(|index| carve(&region, index * stride, capacity)).collect())
    }

    fn whole_buffer(&self, capacity: u32, pages: Pages) -> Result<Buffer> {
        Ok(carve(&MemoryRegion::owning(self, pages, Access::LOCAL_WRITE)?, 0, capacity))
    }
}

/// The callers give each part of a region to one buffer only.
fn carve(region: &MemoryRegion, offset: usize, capacity: u32) -> Buffer {
    Buffer(Box::new(Node {
        start: region.start.wrapping_add(offset),
        length: capacity,
        lkey: region.lkey(),
        capacity,
        next: NonNull::dangling(),
        region: region.object.clone(),
    }))
}

fn checked_length(length: usize) -> Result<u32> {
    length.try_into().map_err(|_| {
        Error::verb("reg_mr", Errno::EINVAL, format!("a buffer of {length} bytes is over 4 GiB"))
    })
}
