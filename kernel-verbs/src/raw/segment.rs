//! Registered memory that a work queue can own while a request is outstanding.
//!
//! The safe API's buffers are segments. Requests of the public raw layer own none.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;
use core::{iter, ptr};

use kernel_verbs_abi::verbs::Sge;

use crate::object::Object;

/// A part of a memory region, which it keeps registered.
///
/// Posts write it, and segments of one pool may belong to different threads. So it fills a cache line.
#[repr(align(64))]
pub struct Segment {
    pub(crate) start: *mut u8,
    /// How many bytes a request uses. It is at most `capacity`.
    pub(crate) length: u32,
    lkey: u32,
    pub(crate) capacity: u32,
    /// The next of a [`SegmentList`]. It means nothing outside one.
    next: NonNull<Segment>,
    pub(crate) region: Arc<Object>,
}

// SAFETY: it is the only owner of its bytes, as a `Box<[u8]>` is, and its region is thread-safe.
unsafe impl Send for Segment {}
// SAFETY: a shared reference allows no more than reading the fields and the bytes.
unsafe impl Sync for Segment {}

impl Segment {
    pub(crate) fn new(region: Arc<Object>, lkey: u32, start: *mut u8, capacity: u32) -> Box<Self> {
        let next = NonNull::dangling();
        Box::new(Self { start, length: capacity, lkey, capacity, next, region })
    }

    #[inline(always)]
    pub(crate) fn sge(&self) -> Sge {
        Sge { address: self.start.addr() as u64, length: self.length, lkey: self.lkey }
    }
}

/// A first-in, first-out list that is linked through its segments, so that it never allocates.
#[derive(Default)]
pub struct SegmentList {
    /// The segments form a circle. Each came from `Box::leak`, and only this list refers to it.
    last: Option<NonNull<Segment>>,
}

// SAFETY: it owns its segments as a `Vec<Box<Segment>>` would, and they are `Send`.
unsafe impl Send for SegmentList {}
// SAFETY: a shared reference gives only shared references to the segments, which are `Sync`.
unsafe impl Sync for SegmentList {}

impl SegmentList {
    #[inline(always)]
    pub(crate) const fn new() -> Self {
        Self { last: None }
    }

    #[inline(always)]
    pub(crate) fn of(segment: Box<Segment>) -> Self {
        let segment = NonNull::from(Box::leak(segment));
        // SAFETY: the segment was just leaked, so nothing else refers to it.
        unsafe { (*segment.as_ptr()).next = segment };
        Self { last: Some(segment) }
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.last.is_none()
    }

    /// Moves all of `other` to the end.
    #[inline(always)]
    pub(crate) fn append(&mut self, other: Self) {
        let Some(new_last) = ManuallyDrop::new(other).last else { return };
        if let Some(old_last) = self.last.replace(new_last) {
            // SAFETY: the two lists own their segments, so the pointers are valid and differ.
            // Exchanging these two links joins the circles into one, which `self` now owns.
            unsafe {
                core::mem::swap(&mut (*old_last.as_ptr()).next, &mut (*new_last.as_ptr()).next)
            };
        }
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<Box<Segment>> {
        let last = self.last?.as_ptr();
        // SAFETY: the list owns its segments, which came from boxes. The first is unlinked before
        // it becomes a box again, so the list no longer refers to it.
        unsafe {
            let first = (*last).next.as_ptr();
            if first == last {
                self.last = None
            } else {
                (*last).next = (*first).next
            }
            Some(Box::from_raw(first))
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Segment> {
        // SAFETY: the list owns its segments, and is borrowed for as long as the references live.
        let follow = |segment: NonNull<Segment>| unsafe { segment.as_ref() };
        let last = self.last.map(follow);
        iter::successors(last.map(|last| follow(last.next)), move |&segment| {
            last.is_some_and(|last| !ptr::eq(segment, last)).then(|| follow(segment.next))
        })
    }
}

impl Drop for SegmentList {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn drop_all(mut list: ManuallyDrop<SegmentList>) {
            while list.pop().is_some() {}
        }
        if self.last.is_some() {
            drop_all(ManuallyDrop::new(Self { last: self.last }));
        }
    }
}
