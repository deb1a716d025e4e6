//! Queue pairs that take turns. Any can leave cheaply, so that a teardown is not quadratic.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};

use univerbs_device::QpId;

#[derive(Default)]
pub struct RoundRobin {
    waiting: BTreeSet<QpId>,
    last_served: Option<QpId>,
}

impl RoundRobin {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn join(&mut self, id: QpId) {
        self.waiting.insert(id);
    }

    pub fn leave(&mut self, id: QpId) {
        self.waiting.remove(&id);
    }

    /// Takes out the one whose turn it is.
    #[inline]
    pub fn take_next(&mut self) -> Option<QpId> {
        let later = (self.last_served.map_or(Unbounded, Excluded), Unbounded);
        let id = *self.waiting.range(later).next().or(self.waiting.first())?;
        self.leave(id);
        self.last_served = Some(id);
        Some(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_that_joins_again_waits_for_the_others() {
        let mut queue = RoundRobin::default();
        [5, 1, 3, 9].into_iter().for_each(|id| queue.join(QpId(id)));
        queue.leave(QpId(3));
        let turns = [(); 6].map(|()| queue.take_next().inspect(|&id| queue.join(id)).unwrap().0);
        assert_eq!(turns, [1, 5, 9, 1, 5, 9]);
    }
}
