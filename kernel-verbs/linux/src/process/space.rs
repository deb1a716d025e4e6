//! The RAM file's pages: how often each is pinned, and where new ones go.

use std::collections::BTreeMap;
use std::iter;
use std::ops::Range;

use kernel_verbs_abi::PAGE_BYTES;

/// The number of pins at each offset. An entry holds until the next one, and the last is zero.
#[derive(Default)]
pub(super) struct PinCounts(BTreeMap<u64, u32>);

impl PinCounts {
    pub fn add(&mut self, offsets: Range<u64>, change: i32) {
        for edge in [offsets.start, offsets.end] {
            self.0.insert(edge, self.at(edge));
        }
        for (_, count) in self.0.range_mut(offsets.clone()) {
            *count = count.strict_add_signed(change);
        }
        for edge in [offsets.start, offsets.end] {
            if self.at(edge) == edge.checked_sub(1).map_or(0, |before| self.at(before)) {
                self.0.remove(&edge);
            }
        }
    }

    fn at(&self, offset: u64) -> u32 {
        self.0.range(..=offset).next_back().map_or(0, |(_, &count)| count)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The parts of `offsets` that have no pin, in order. It does not allocate.
    pub fn unpinned(&self, offsets: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let inner = self.0.range(offsets.clone()).map(|(&start, &count)| (start, count));
        let ends = inner.clone().map(|(start, _)| start).chain([offsets.end]);
        let parts = iter::once((offsets.start, self.at(offsets.start))).chain(inner).zip(ends);
        parts.filter_map(|((start, count), end)| (count == 0 && start < end).then_some(start..end))
    }
}

/// Takes `length` bytes from the first of `gaps` that have them, in one piece if it can.
pub(super) fn allocate_packed(gaps: &[Range<u64>], length: u64) -> Option<Vec<Range<u64>>> {
    let whole = gaps.iter().position(|gap| gap.end - gap.start >= length);
    let (mut pieces, mut missing) = (Vec::new(), length);
    for gap in &gaps[whole.unwrap_or(0)..] {
        let taken = missing.min(gap.end - gap.start);
        pieces.push(gap.start..gap.start + taken);
        missing -= taken;
        if missing == 0 {
            return Some(pieces);
        }
    }
    None
}

/// Takes `length` bytes from the middle of the largest of `gaps`, and then of the next largest.
///
/// `mremap` grows a mapping over whatever follows it in the file. This keeps other pinned pages as far
/// from there as possible.
pub(super) fn allocate_apart(gaps: &mut Vec<Range<u64>>, length: u64) -> Option<Vec<Range<u64>>> {
    let (mut pieces, mut missing) = (Vec::new(), length);
    while missing > 0 {
        let size = |gap: &Range<u64>| gap.end - gap.start;
        let gap = gaps.iter_mut().max_by_key(|gap| size(gap)).filter(|gap| !gap.is_empty())?;
        let taken = missing.min((size(gap) / 2).next_multiple_of(PAGE_BYTES));
        let start = gap.start + (size(gap) - taken) / 2 / PAGE_BYTES * PAGE_BYTES;
        let rest = start + taken..gap.end;
        gap.end = start;
        gaps.push(rest);
        pieces.push(start..start + taken);
        missing -= taken;
    }
    Some(pieces)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_agree_with_a_count_for_each_offset() {
        let mut random = fastrand::Rng::with_seed(1);
        let range = |random: &mut fastrand::Rng| {
            let start = random.u64(..31);
            start..random.u64(start + 1..=32)
        };
        let (mut counts, mut pins) = (PinCounts::default(), Vec::new());
        for _ in 0..2000 {
            if pins.len() > random.usize(..6) {
                counts.add(pins.swap_remove(random.usize(..pins.len())), -1);
            } else {
                pins.push(range(&mut random));
                counts.add(pins[pins.len() - 1].clone(), 1);
            }
            let asked = range(&mut random);
            let is_unpinned = |offset: &u64| !pins.iter().any(|pin| pin.contains(offset));
            assert!(counts.unpinned(asked.clone()).flatten().eq(asked.filter(is_unpinned)));
            assert_eq!(counts.is_empty(), pins.is_empty());
        }
    }

    #[test]
    fn allocations_keep_apart_and_can_fill_the_file() {
        const PAGES: u64 = 1024;
        let mut gaps = vec![0..PAGES * PAGE_BYTES, 0..0];
        let mut pieces: Vec<_> =
            (0..15).flat_map(|_| allocate_apart(&mut gaps, PAGE_BYTES).unwrap()).collect();
        pieces.sort_by_key(|piece| piece.start);
        assert!(pieces.windows(2).all(|pair| pair[1].start - pair[0].end >= 60 * PAGE_BYTES));

        pieces.extend(allocate_apart(&mut gaps, (PAGES - 15) * PAGE_BYTES).unwrap());
        pieces.sort_by_key(|piece| piece.start);
        assert!(pieces.windows(2).all(|pair| pair[0].end == pair[1].start));
        assert_eq!(allocate_apart(&mut gaps, PAGE_BYTES), None);
    }

    #[test]
    fn packed_allocations_split_only_when_they_must() {
        let gaps = [0..2, 4..8];
        assert_eq!(allocate_packed(&gaps, 3).unwrap().first(), Some(&(4..7)));
        assert_eq!(allocate_packed(&gaps, 5), Some(vec![0..2, 4..7]));
        assert_eq!(allocate_packed(&gaps, 7), None);
    }
}
