//! The identifier that travels with a request, and comes back in its completion.
//!
//! It holds the index of the request's queue and a sequence number. Sequence numbers go on across a
//! reset, and when an index passes to a new queue. So a stale completion matches no request.

use alloc::vec::Vec;

const SEQUENCE_BITS: u32 = 40;
pub(crate) const SEQUENCE_MASK: u64 = (1 << SEQUENCE_BITS) - 1;
/// The request has a future of its own.
pub(crate) const AWAITED: u64 = 1 << 61;
/// The index is that of an SRQ in its context. Otherwise it is that of a work queue in its CQ.
pub(crate) const SHARED: u64 = 1 << 62;

/// The index of the queue. It is too large for any table if [`AWAITED`] or [`SHARED`] is set.
#[inline(always)]
pub(crate) fn queue_index(id: u64) -> usize {
    (id >> SEQUENCE_BITS) as usize
}

/// Hands out the indices of one table. The proxy allows a context 2^20 objects, so they fit.
#[derive(Default)]
pub(crate) struct IndexPool {
    next_index: u64,
    free: Vec<u64>,
}

impl IndexPool {
    /// The first identifier for a new queue.
    pub fn take(&mut self) -> u64 {
        self.free.pop().unwrap_or_else(|| {
            self.next_index += 1;
            (self.next_index - 1) << SEQUENCE_BITS
        })
    }

    /// Takes an index back, as the first identifier that its queue has not used.
    pub fn give_back(&mut self, next_id: u64) {
        self.free.push(next_id);
    }
}
