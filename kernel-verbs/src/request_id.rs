//! The identifier that travels with a request, and comes back in its completion.
//!
//! It holds the index of the request's queue above a sequence number. Sequence numbers go on across
//! a reset, and when an index passes to a new queue. So a stale completion matches no request.

use alloc::vec::Vec;

/// The request has a future of its own.
pub(crate) const AWAITED: u64 = 1 << 61;
/// The request is a receive of an SRQ.
pub(crate) const SHARED: u64 = 1 << 62;

/// For the work queues of one CQ. Their numbers cannot wrap around while a stale completion waits,
/// because the completions that return their credits wait behind it.
pub(crate) type WorkQueueIds = IdPool<32>;
/// For the SRQs of one context. A stale completion may wait in any CQ, so their numbers are longer.
pub(crate) type SharedQueueIds = IdPool<40>;

/// Hands out the indices of one table. The proxy allows a context 2^20 objects, so they fit.
#[derive(Default)]
pub(crate) struct IdPool<const SEQUENCE_BITS: u32> {
    next_index: u64,
    free: Vec<u64>,
}

impl<const SEQUENCE_BITS: u32> IdPool<SEQUENCE_BITS> {
    pub const SEQUENCE_MASK: u64 = (1 << SEQUENCE_BITS) - 1;

    /// The index of the queue. It is too large for any table if [`AWAITED`] or [`SHARED`] is set.
    #[inline(always)]
    pub fn index(id: u64) -> usize {
        (id >> SEQUENCE_BITS) as usize
    }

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
