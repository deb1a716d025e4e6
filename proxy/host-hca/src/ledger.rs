//! What each queue has outstanding. An HCA tells neither that, nor what a failed request asked for.

use std::collections::VecDeque;

use univerbs_device::RequestSummary;

/// The requests of one queue, oldest first.
pub struct Ledger {
    requests: VecDeque<RequestSummary>,
    limit: usize,
}

impl Ledger {
    /// Some providers free a place before its completion is polled, hence the room to spare.
    pub fn new(depth: u32) -> Self {
        Self { requests: VecDeque::new(), limit: 2 * depth as usize + 64 }
    }

    #[inline(always)]
    pub fn add(&mut self, request: RequestSummary) {
        if self.requests.len() == self.limit {
            self.requests.pop_front();
        }
        self.requests.push_back(request);
    }

    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn clear(&mut self) {
        self.requests.clear();
    }

    /// A send's completion also stands for the unsignalled ones before it.
    #[inline(always)]
    pub fn retire_up_to(&mut self, id: u64) -> Option<RequestSummary> {
        let index = self.requests.iter().position(|request| request.id == id)?;
        self.requests.drain(..=index).next_back()
    }

    #[inline(always)]
    pub fn retire(&mut self, id: u64) -> Option<RequestSummary> {
        self.requests.remove(self.requests.iter().position(|request| request.id == id)?)
    }
}
