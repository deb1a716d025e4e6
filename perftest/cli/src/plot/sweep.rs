//! Saved results, whichever form they were saved in.

use std::collections::BTreeMap;

use perftest::Kind;

use crate::results::median;

/// Settings by their names in `--json`, as far as the file tells them.
pub type Settings = BTreeMap<&'static str, String>;

/// Settings whose defaults follow from others, and so do not show that two runs are of different kinds.
pub const DERIVED: [&str; 2] = ["cq_moderation", "rx_depth"];

/// The results of one test with one set of flags, for one or more sizes.
#[derive(Clone)]
pub struct Sweep {
    pub kind: Kind,
    /// The verb is among them, as `verb`.
    pub settings: Settings,
    pub points: Vec<Point>,
}

#[derive(Clone, Default)]
pub struct Point {
    pub bytes: u64,
    /// The latency in µs, or the average bandwidth in MiB/s.
    pub value: f64,
    /// The latency is the mean, because the file has no typical one.
    pub is_mean: bool,
    pub p99: Option<f64>,
    /// The lowest and the highest `value` of repeated measurements.
    pub spread: Option<[f64; 2]>,
    /// In µs.
    pub samples: Vec<f64>,
    /// The one setting that may change within a sweep.
    pub cq_moderation: Option<String>,
}

fn is_drawable(value: f64) -> bool {
    (1e-15..1e15).contains(&value)
}

/// Makes sweeps of a file's tables or documents. Runs with the same settings join, as those of a
/// shell's loop over sizes should, until a size comes a second time.
pub fn assemble(parts: Vec<Sweep>) -> Vec<Sweep> {
    let main_settings = |sweep: &Sweep| {
        let mut settings = sweep.settings.clone();
        settings.remove("cq_moderation");
        (sweep.kind, settings)
    };
    let mut sweeps: Vec<Sweep> = Vec::new();
    for mut part in parts {
        let mut points = std::mem::take(&mut part.points);
        points.retain(|point| point.bytes > 0 && is_drawable(point.value));
        let mut latest =
            sweeps.iter().rposition(|sweep| main_settings(sweep) == main_settings(&part));
        let has = |sweep: &Sweep, bytes| sweep.points.iter().any(|point| point.bytes == bytes);
        latest.take_if(|&mut index| points.iter().any(|point| has(&sweeps[index], point.bytes)));
        for periods in points.chunk_by(|one, next| one.bytes == next.bytes) {
            let mut point = combine(periods);
            point.cq_moderation =
                point.cq_moderation.or(part.settings.get("cq_moderation").cloned());
            let index =
                latest.filter(|&index| !has(&sweeps[index], point.bytes)).unwrap_or_else(|| {
                    sweeps.push(part.clone());
                    sweeps.len() - 1
                });
            sweeps[*latest.insert(index)].points.push(point);
        }
    }
    sweeps.iter_mut().for_each(|sweep| sweep.points.sort_by_key(|point| point.bytes));
    sweeps
}

/// The rows of `--run_infinitely` count as repeats.
fn combine(periods: &[Point]) -> Point {
    let mut point = periods[0].clone();
    if periods.len() > 1 {
        let mut values: Vec<_> = periods.iter().map(|point| point.value).collect();
        values.sort_by(f64::total_cmp);
        (point.value, point.spread) =
            (median(&values), Some([values[0], values[values.len() - 1]]));
    }
    point.p99 = point.p99.filter(|&p99| is_drawable(p99));
    point.spread = point.spread.filter(|spread| spread.iter().all(|&value| is_drawable(value)));
    point.samples.retain(|&sample| is_drawable(sample));
    point
}
