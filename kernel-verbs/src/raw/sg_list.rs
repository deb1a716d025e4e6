//! The local side of a request, as the posting code sees it.

use super::segment::SegmentList;
use crate::in_use::Usage;
use crate::submit::Payload;

/// A scatter/gather list, or inline data. Other crates cannot name it, and so cannot implement it.
pub trait SgList {
    #[inline(always)]
    fn is_inline(&self) -> bool {
        false
    }
    /// The number of inline bytes, or else of scatter/gather entries.
    fn count(&self) -> u32;
    /// The length of the message.
    fn bytes(&self) -> u64;
    /// Writes exactly [`count`](Self::count) bytes or entries to the submission ring.
    fn describe(&self, payload: &mut Payload);
    /// Passes `name` each region that it borrows, and that must therefore outlive the request.
    #[inline(always)]
    fn for_each_region(&self, name: &mut impl FnMut(&Usage))
    where
        Self: Sized,
    {
        let _ = name;
    }
    /// The memory that it owns.
    #[inline(always)]
    fn into_segments(self) -> SegmentList
    where
        Self: Sized,
    {
        SegmentList::new()
    }
}
