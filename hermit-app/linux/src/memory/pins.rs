//! Registered memory. The device goes on using its frames even if the program unmaps it, so those
//! frames must serve nothing else until the registration has ended.

use alloc::collections::BTreeMap;
use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

pub struct Pins {
    /// For each handle, the addresses at which its frames are mapped, or were.
    pins: BTreeMap<usize, Vec<Range<usize>>>,
    next_handle: usize,
    /// Frames that were unmapped under a pin, each with its last address.
    unmapped: Vec<(usize, u64)>,
}

impl Pins {
    pub const fn new() -> Self {
        Self { pins: BTreeMap::new(), next_handle: 1, unmapped: Vec::new() }
    }

    pub fn add(&mut self, range: Range<usize>) -> usize {
        self.pins.insert(self.next_handle, vec![range]);
        self.next_handle += 1;
        self.next_handle - 1
    }

    /// Ends a pin, and gives the frames that are now free.
    pub fn remove(&mut self, handle: usize) -> Option<Vec<u64>> {
        self.pins.remove(&handle)?;
        let is_free = |(address, _): &mut (usize, u64)| {
            !self.pins.values().flatten().any(|range| range.contains(address))
        };
        Some(self.unmapped.extract_if(.., is_free).map(|(_, frame)| frame).collect())
    }

    /// The pinned ranges that reach into `range`.
    pub fn overlapping(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        self.pins.values().flatten().filter(|pinned| overlap(pinned, range)).cloned().collect()
    }

    /// Keeps a frame that was mapped at a pinned `address`.
    pub fn keep(&mut self, address: usize, frame: u64) {
        self.unmapped.push((address, frame));
    }

    /// Notes that the frames of `from` have moved to `to`.
    pub fn follow(&mut self, from: &Range<usize>, to: usize) {
        for ranges in self.pins.values_mut() {
            let moved = |address: usize| address.clamp(from.start, from.end) - from.start + to;
            let parts = ranges.iter().filter(|pinned| overlap(pinned, from));
            let parts: Vec<_> = parts.map(|part| moved(part.start)..moved(part.end)).collect();
            ranges.extend(parts);
        }
    }
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}
