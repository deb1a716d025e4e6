//! The latency figures of a run, from clock ticks, in bounded memory. `docs/benchmarks.md` defines them.

use alloc::vec;
use alloc::vec::Vec;

/// Each power of two has this many buckets, so a percentile is within 0.05%.
const PRECISION_BITS: u32 = 10;
const BUCKETS: usize = ((u64::BITS - PRECISION_BITS + 1) as usize) << PRECISION_BITS;

/// In ticks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Distribution {
    pub min: f64,
    pub max: f64,
    pub typical: f64,
    pub average: f64,
    pub deviation: f64,
    pub p99: f64,
    pub p999: f64,
}

/// Exact sums, from which mean and deviation follow.
#[derive(Clone, Copy)]
struct Moments {
    count: u64,
    sum: u128,
    squares: u128,
    min: u64,
    max: u64,
}

impl Moments {
    const EMPTY: Self = Self { count: 0, sum: 0, squares: 0, min: u64::MAX, max: 0 };

    #[inline(always)]
    fn add(&mut self, ticks: u64) {
        self.count += 1;
        self.sum += u128::from(ticks);
        self.squares += u128::from(ticks) * u128::from(ticks);
        (self.min, self.max) = (self.min.min(ticks), self.max.max(ticks));
    }

    fn variance(&self) -> f64 {
        // Around the whole part of the mean the large terms cancel exactly.
        let count = u128::from(self.count);
        let (whole, rest) = (self.sum / count, self.sum % count);
        let around_whole = self.squares - whole * (self.sum + rest);
        let fraction = rest as f64 / count as f64;
        (around_whole as f64 / count as f64 - fraction * fraction).max(0.0)
    }
}

/// Every sample counts: none is dropped.
pub(crate) struct Samples {
    kept: Vec<u64>,
    /// The samples that did not fit in `kept`. They are counted in `buckets` too.
    beyond: Moments,
    buckets: Vec<u64>,
}

impl Samples {
    /// Keeps up to `room` of the `expected` samples, which is zero if unknown. All memory is touched
    /// now, so that no sample pays for it.
    pub fn new(expected: u64, room: usize) -> Self {
        let mut kept = vec![u64::MAX; room];
        core::hint::black_box(&mut kept).clear();
        let overflows = expected == 0 || expected > room as u64;
        Self { kept, beyond: Moments::EMPTY, buckets: vec![0; if overflows { BUCKETS } else { 0 }] }
    }

    pub fn clear(&mut self) {
        self.kept.clear();
        if core::mem::replace(&mut self.beyond, Moments::EMPTY).count > 0 {
            self.buckets.fill(0);
        }
    }

    #[inline(always)]
    pub fn record(&mut self, ticks: u64) {
        if self.kept.len() < self.kept.capacity() {
            self.kept.push(ticks);
        } else {
            self.beyond.add(ticks);
            self.buckets[bucket_of(ticks)] += 1;
        }
    }

    /// The samples in the order in which they were taken, until [`distribution`](Self::distribution) sorts them.
    pub fn kept(&self) -> &[u64] {
        &self.kept
    }

    pub fn distribution(&mut self) -> Option<Distribution> {
        let mut moments = self.beyond;
        self.kept.iter().for_each(|&ticks| moments.add(ticks));
        let count = Some(moments.count).filter(|&count| count > 0)?;
        if self.beyond.count == 0 {
            self.kept.sort_unstable();
        } else {
            self.kept.drain(..).for_each(|ticks| self.buckets[bucket_of(ticks)] += 1);
            self.beyond = moments;
        }
        let ranked = |rank: u64| self.ranked(rank).clamp(moments.min, moments.max) as f64;
        let per_mille = |share: u128| ranked((u128::from(count) * share).div_ceil(1000) as u64);
        Some(Distribution {
            min: moments.min as f64,
            max: moments.max as f64,
            typical: (ranked(count.div_ceil(2)) + ranked(count / 2 + 1)) / 2.0,
            average: moments.sum as f64 / count as f64,
            deviation: square_root(moments.variance()),
            p99: per_mille(990),
            p999: per_mille(999),
        })
    }

    /// The `rank`th smallest, from 1.
    fn ranked(&self, rank: u64) -> u64 {
        if self.beyond.count == 0 {
            return self.kept[rank as usize - 1];
        }
        let mut seen = 0;
        let reaches_rank = |count: &u64| {
            seen += count;
            seen >= rank
        };
        middle_of(self.buckets.iter().position(reaches_rank).unwrap_or(BUCKETS - 1))
    }
}

#[inline(always)]
fn bucket_of(ticks: u64) -> usize {
    let shift = (ticks | 1).ilog2().saturating_sub(PRECISION_BITS);
    ((shift as usize) << PRECISION_BITS) + (ticks >> shift) as usize
}

fn middle_of(bucket: usize) -> u64 {
    let shift = (bucket >> PRECISION_BITS).saturating_sub(1);
    (((bucket - (shift << PRECISION_BITS)) as u64) << shift) + (1 << shift >> 1)
}

/// `core` has a square root only for integers.
fn square_root(value: f64) -> f64 {
    const SCALE: f64 = (1 << 16) as f64;
    ((value * SCALE * SCALE) as u128).isqrt() as f64 / SCALE
}

#[cfg(test)]
mod tests {
    use perftest::EXACT_SAMPLES;

    use super::*;

    fn distribution(expected: u64, samples: impl Iterator<Item = u64>) -> Distribution {
        let mut all = Samples::new(expected, expected as usize);
        samples.for_each(|ticks| all.record(ticks));
        all.distribution().unwrap()
    }

    #[test]
    fn no_sample_is_dropped_and_no_deviation_truncated() {
        let found = distribution(1000, (0..1000).map(|index| [1000, 1800][index % 2]));
        let expected = Distribution {
            min: 1000.0,
            max: 1800.0,
            typical: 1400.0,
            average: 1400.0,
            deviation: 400.0,
            p99: 1800.0,
            p999: 1800.0,
        };
        assert_eq!(found, expected);
    }

    #[test]
    fn percentiles_are_nearest_ranks() {
        let found = distribution(1000, (1..=1000).rev());
        assert_eq!(
            [found.min, found.typical, found.p99, found.p999, found.max],
            [1.0, 500.5, 990.0, 999.0, 1000.0]
        );
        let found = distribution(5, [5, 1, 900, 3, 2].into_iter());
        assert_eq!([found.typical, found.p99, found.max], [3.0, 900.0, 900.0]);
        assert_eq!(Samples::new(5, 5).distribution(), None);
    }

    #[test]
    fn a_long_run_keeps_its_distribution_in_fixed_memory() {
        let (count, mut samples) = (3 * EXACT_SAMPLES as u64, Samples::new(0, EXACT_SAMPLES));
        (1..=count).for_each(|ticks| samples.record(ticks));
        assert_eq!(
            (samples.kept.capacity() + samples.buckets.capacity()) as u64 * 8,
            (EXACT_SAMPLES * 8 + perftest::HISTOGRAM_BYTES) as u64
        );
        let (found, count) = (samples.distribution().unwrap(), count as f64);
        assert_eq!([found.min, found.max, found.average], [1.0, count, (count + 1.0) / 2.0]);
        for (value, share) in [
            (found.typical, 0.5),
            (found.p99, 0.99),
            (found.p999, 0.999),
            (found.deviation, 0.288_675),
        ] {
            assert!((value / (share * count) - 1.0).abs() < 0.0005, "{found:?}");
        }
    }

    #[test]
    fn every_value_lies_close_to_the_middle_of_its_bucket() {
        for ticks in (0..64)
            .flat_map(|bit| [(1_u64 << bit) - 1, 1 << bit, (1 << bit) + (1 << bit) / 3])
            .chain([u64::MAX])
        {
            assert!(
                bucket_of(ticks) < BUCKETS
                    && middle_of(bucket_of(ticks)).abs_diff(ticks) <= ticks >> 11,
                "{ticks}"
            );
        }
    }

    #[test]
    fn a_small_deviation_survives_huge_samples() {
        let sixty_hours = 60 * 3600 * 3_000_000_000;
        let found = distribution(4, [0, 2, 0, 2].into_iter().map(|jitter| sixty_hours + jitter));
        assert_eq!((found.deviation, found.average), (1.0, (sixty_hours + 1) as f64));
    }
}
