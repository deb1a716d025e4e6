//! The local side of a request, as the posting code sees it.

use super::work_queue::Holder;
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
    /// Gives up what must outlive the request.
    fn hand_over(self, holder: &mut Holder<'_>);
}
