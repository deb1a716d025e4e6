//! Medians over rounds, without the rounds in which the floor dipped.
//!
//! On a virtual machine the floor may fall to a fraction of its usual value for seconds at a time,
//! probably while two virtual cores sit on one physical core. All that crosses between cores is then
//! faster, so a ratio of one measurement in such a dip and one outside it means nothing.

use std::ops::Div;

/// A floor below this share of the usual one is a dip.
const DIP: f64 = 0.5;

/// The middle of `values`.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// One measurement, or a ratio of measurements.
#[derive(Clone, Copy)]
pub struct Sample {
    pub value: f64,
    /// The lowest reading of the floor just before and after its measurements.
    pub lowest_floor: f64,
}

/// For a measurement on which the floor has no bearing.
impl From<f64> for Sample {
    fn from(value: f64) -> Self {
        Self { value, lowest_floor: f64::INFINITY }
    }
}

impl<Divisor: Into<Self>> Div<Divisor> for Sample {
    type Output = Self;

    fn div(self, divisor: Divisor) -> Self {
        let Self { value, lowest_floor } = divisor.into();
        Self { value: self.value / value, lowest_floor: self.lowest_floor.min(lowest_floor) }
    }
}

/// The values of the `samples` that were taken outside dips, given all readings of the floor.
pub fn outside_dips(samples: &[Sample], floors: &[f64]) -> Vec<f64> {
    let mut floors = floors.to_vec();
    floors.sort_by(f64::total_cmp);
    // The upper quartile is the usual floor even if dips took most of the time.
    let least = floors.get(floors.len() * 3 / 4).map_or(0.0, |usual| usual * DIP);
    samples
        .iter()
        .filter(|sample| sample.lowest_floor >= least)
        .map(|sample| sample.value)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_left_out_if_either_side_met_a_dip() {
        let sample = |value, lowest_floor| Sample { value, lowest_floor };
        let ratios = [
            sample(0.6, 0.28) / sample(0.3, 0.36),
            sample(0.6, 0.3) / sample(0.05, 0.05),
            sample(0.1, 0.05) / sample(0.3, 0.3),
            Sample::from(6.0) / 2.0,
        ];
        let floors = [0.05, 0.28, 0.05, 0.05, 0.3, 0.05, 0.36];
        assert_eq!(outside_dips(&ratios, &floors), [2.0, 3.0]);
        assert_eq!(outside_dips(&ratios, &[]).len(), 4);
    }
}
