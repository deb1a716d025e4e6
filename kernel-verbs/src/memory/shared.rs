//! Read-only buffers, which many requests may send at once.

use core::ops::{Deref, RangeBounds};

use kernel_verbs_abi::verbs::Sge;

use super::buffer::Buffer;
use super::range::checked_range;
use super::source::Listable;
use crate::in_use::Usage;
use crate::raw::SgList;
use crate::submit::Payload;

/// A buffer that can no longer change. Post a reference to it, or a [`slice`](Self::slice), any
/// number of times: its memory lives until the last such request has completed.
#[derive(Debug)]
pub struct SharedBuffer(Buffer);

impl From<Buffer> for SharedBuffer {
    fn from(buffer: Buffer) -> Self {
        Self(buffer)
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl SharedBuffer {
    /// A part of it, to send.
    ///
    /// # Panics
    /// If `range` does not lie inside.
    #[inline(always)]
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> SharedSlice<'_> {
        let (range, whole) = (checked_range(range, self.len()), self.0.0.sge());
        let sge = Sge {
            address: whole.address + range.start as u64,
            length: range.len() as u32,
            ..whole
        };
        SharedSlice { sge, region: &self.0.0.region.usage }
    }
}

/// A part of a [`SharedBuffer`].
#[derive(Clone, Copy)]
pub struct SharedSlice<'a> {
    pub(super) sge: Sge,
    pub(super) region: &'a Usage,
}

impl Listable for SharedSlice<'_> {}

impl SgList for SharedSlice<'_> {
    #[inline(always)]
    fn count(&self) -> u32 {
        1
    }

    #[inline(always)]
    fn bytes(&self) -> u64 {
        self.sge.length.into()
    }

    #[inline(always)]
    fn describe(&self, payload: &mut Payload) {
        payload.sge(self.sge);
    }

    #[inline(always)]
    fn for_each_region(&self, name: &mut impl FnMut(&Usage)) {
        name(self.region);
    }
}

/// Makes a type a one-entry list, by way of the [`SharedSlice`] that describes it.
macro_rules! sg_list_by_slice {
    ($type:ty, |$this:ident| $slice:expr) => {
        impl Listable for $type {}

        impl SgList for $type {
            #[inline(always)]
            fn count(&self) -> u32 {
                1
            }

            #[inline(always)]
            fn bytes(&$this) -> u64 {
                $slice.bytes()
            }

            #[inline(always)]
            fn describe(&$this, payload: &mut Payload) {
                $slice.describe(payload);
            }

            #[inline(always)]
            fn for_each_region(&$this, name: &mut impl FnMut(&Usage)) {
                $slice.for_each_region(name);
            }
        }
    };
}
pub(super) use sg_list_by_slice;

sg_list_by_slice!(&SharedBuffer, |self| self.slice(..));
