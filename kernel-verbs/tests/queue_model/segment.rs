//! Stands in for `src/raw/segment.rs`. A segment is a number.

#[derive(Debug, Default)]
pub struct SegmentList(pub Vec<u64>);

impl SegmentList {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }
}
