//! The three kinds of memory, and which of them a request may read or write.

mod buffer;
mod region;
mod shared;

pub use buffer::{Buffer, Buffers};
pub use region::{MemoryWindow, Region, RegionSlice};
pub use shared::{SharedBuffer, SharedSlice};

pub(crate) use sealed::{Listable, Local};

use core::ops::{Bound, Range, RangeBounds};

use crate::submit::Payload;
use crate::work_queue::Holder;

mod sealed {
    use super::{Holder, Payload};

    /// The local side of a request.
    pub trait Local {
        #[inline(always)]
        fn is_inline(&self) -> bool {
            false
        }
        /// Inline bytes, or else scatter/gather entries.
        fn count(&self) -> u32;
        fn bytes(&self) -> u64;
        fn describe(&self, payload: &mut Payload);
        /// Gives up what must outlive the request.
        fn hand_over(self, holder: &mut Holder<'_>);
    }

    /// Registered memory, which can be part of a scatter/gather list.
    pub trait Listable: Local {}
}

/// Memory that a SEND or WRITE reads: a [`Buffer`], a [`SharedBuffer`] or a slice of one, a
/// [`RegionSlice`], or [`Inline`] bytes. A tuple, an array or [`Buffers`] is a gather list, and
/// `()` is an empty message.
pub trait Source: Local {}

/// Memory that a receive, READ or atomic writes: a [`Buffer`] or a [`RegionSlice`]. A tuple, an
/// array or [`Buffers`] is a scatter list, and `()` takes an empty message.
pub trait Sink: Local {}

impl<M: Local> Source for M {}

/// Bytes that are copied at the post, and need no registration.
#[derive(Clone, Copy, Debug)]
pub struct Inline<'a>(pub &'a [u8]);

impl Local for Inline<'_> {
    #[inline(always)]
    fn is_inline(&self) -> bool {
        true
    }

    #[inline(always)]
    fn count(&self) -> u32 {
        self.0.len().try_into().unwrap_or(u32::MAX)
    }

    #[inline(always)]
    fn bytes(&self) -> u64 {
        self.0.len() as u64
    }

    #[inline(always)]
    fn describe(&self, payload: &mut Payload) {
        payload.bytes(self.0);
    }

    #[inline(always)]
    fn hand_over(self, _: &mut Holder<'_>) {}
}

macro_rules! tuple_lists {
    ($(($($piece:ident $index:tt),*))*) => {$(
        impl<$($piece: Listable),*> Listable for ($($piece,)*) {}
        impl<$($piece: Listable + Sink),*> Sink for ($($piece,)*) {}

        #[allow(unused_variables, reason = "the empty tuple")]
        impl<$($piece: Listable),*> Local for ($($piece,)*) {
            #[inline(always)]
            fn count(&self) -> u32 {
                0_u32 $(.saturating_add(self.$index.count()))*
            }

            #[inline(always)]
            fn bytes(&self) -> u64 {
                0 $(+ self.$index.bytes())*
            }

            #[inline(always)]
            fn describe(&self, payload: &mut Payload) {
                $(self.$index.describe(payload);)*
            }

            #[inline(always)]
            fn hand_over(self, holder: &mut Holder<'_>) {
                $(self.$index.hand_over(holder);)*
            }
        }
    )*};
}

tuple_lists! { () (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) }

impl<M: Listable, const N: usize> Listable for [M; N] {}
impl<M: Listable + Sink, const N: usize> Sink for [M; N] {}

impl<M: Listable, const N: usize> Local for [M; N] {
    fn count(&self) -> u32 {
        self.iter().fold(0, |count, piece| count.saturating_add(piece.count()))
    }

    fn bytes(&self) -> u64 {
        self.iter().map(M::bytes).sum()
    }

    fn describe(&self, payload: &mut Payload) {
        self.iter().for_each(|piece| piece.describe(payload));
    }

    fn hand_over(self, holder: &mut Holder<'_>) {
        self.into_iter().for_each(|piece| piece.hand_over(holder));
    }
}

/// `range` within `length` bytes, or a panic as for a slice.
#[inline(always)]
#[track_caller]
fn checked_range(range: impl RangeBounds<usize>, length: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => length,
    };
    if start > end || end > length {
        out_of_range(start, end, length);
    }
    start..end
}

#[cold]
#[track_caller]
fn out_of_range(start: usize, end: usize, length: usize) -> ! {
    panic!("the range {start}..{end} does not lie within {length} bytes")
}
