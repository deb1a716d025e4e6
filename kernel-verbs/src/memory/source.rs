//! Which memory a request may read or write, and lists of it.

use crate::in_use::Usage;
use crate::raw::{SegmentList, SgList};
use crate::submit::Payload;

/// Registered memory, which can be part of a scatter/gather list.
pub trait Listable: SgList {}

/// Memory that a SEND or WRITE reads: a [`Buffer`], a [`SharedBuffer`] or a slice of one, a
/// [`RegionSlice`], or [`Inline`] bytes. A tuple, an array or [`Buffers`] is a gather list, and
/// `()` is an empty message.
///
/// [`Buffer`]: crate::Buffer
/// [`Buffers`]: crate::Buffers
/// [`RegionSlice`]: crate::RegionSlice
/// [`SharedBuffer`]: crate::SharedBuffer
pub trait Source: SgList {}

/// Memory that a receive, READ or atomic writes: a [`Buffer`] or a [`RegionSlice`]. A tuple, an
/// array or [`Buffers`] is a scatter list, and `()` takes an empty message.
///
/// [`Buffer`]: crate::Buffer
/// [`Buffers`]: crate::Buffers
/// [`RegionSlice`]: crate::RegionSlice
pub trait Sink: SgList {}

impl<M: SgList> Source for M {}

/// Bytes that are copied at the post, and need no registration.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "IBV_SEND_INLINE")]
pub struct Inline<'a>(pub &'a [u8]);

impl SgList for Inline<'_> {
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
}

macro_rules! tuple_lists {
    ($(($($piece:ident $index:tt),*))*) => {$(
        impl<$($piece: Listable),*> Listable for ($($piece,)*) {}
        impl<$($piece: Listable + Sink),*> Sink for ($($piece,)*) {}

        #[allow(unused_variables, unused_mut, reason = "the empty tuple")]
        impl<$($piece: Listable),*> SgList for ($($piece,)*) {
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
            fn for_each_region(&self, name: &mut impl FnMut(&Usage)) {
                $(self.$index.for_each_region(name);)*
            }

            #[inline(always)]
            fn into_segments(self) -> SegmentList {
                let mut segments = SegmentList::new();
                $(segments.append(self.$index.into_segments());)*
                segments
            }
        }
    )*};
}

tuple_lists! { () (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) }

impl<M: Listable, const N: usize> Listable for [M; N] {}
impl<M: Listable + Sink, const N: usize> Sink for [M; N] {}

impl<M: Listable, const N: usize> SgList for [M; N] {
    fn count(&self) -> u32 {
        self.iter().fold(0, |count, piece| count.saturating_add(piece.count()))
    }

    fn bytes(&self) -> u64 {
        self.iter().map(M::bytes).sum()
    }

    fn describe(&self, payload: &mut Payload) {
        self.iter().for_each(|piece| piece.describe(payload));
    }

    fn for_each_region(&self, name: &mut impl FnMut(&Usage)) {
        self.iter().for_each(|piece| piece.for_each_region(name));
    }

    fn into_segments(self) -> SegmentList {
        let mut segments = SegmentList::new();
        self.into_iter().for_each(|piece| segments.append(piece.into_segments()));
        segments
    }
}
