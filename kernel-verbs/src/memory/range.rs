//! Checking a range of bytes.

use core::ops::{Bound, Range, RangeBounds};

/// `range` within `length` bytes, or a panic as for a slice.
#[inline(always)]
#[track_caller]
pub(super) fn checked_range(range: impl RangeBounds<usize>, length: usize) -> Range<usize> {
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
