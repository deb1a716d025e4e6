//! The samples of one section by name, and the tables that are made of them.

use crate::bare::probe_floor;
use crate::machine::Guest;
use crate::statistics::{Sample, median, outside_dips};

/// What a ratio is to be.
#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    None,
}

struct Row {
    name: String,
    samples: Vec<Sample>,
    /// Only a ratio has one.
    target: Option<Target>,
}

/// One section's figures and ratios. Each round adds a sample to each.
pub struct Sheet {
    /// The kinds of guest to measure.
    pub guests: Vec<Guest>,
    /// Every reading of the floor.
    pub floors: Vec<f64>,
    rows: Vec<Row>,
}

impl Sheet {
    pub fn new(guests: &[Guest]) -> Self {
        Self { guests: guests.into(), floors: Vec::new(), rows: Vec::new() }
    }

    /// Takes a measurement between two readings of the floor.
    pub fn sample(&mut self, measure: impl FnOnce() -> f64) -> Sample {
        let (before, value, after) = (probe_floor(), measure(), probe_floor());
        self.floors.extend([before, after]);
        Sample { value, lowest_floor: before.min(after) }
    }

    /// As [`sample`](Self::sample), and notes the measurement under `name`.
    pub fn measure(&mut self, name: &str, measure: impl FnOnce() -> f64) -> Sample {
        let sample = self.sample(measure);
        self.figure(name, sample)
    }

    /// Notes a measurement, and hands it on.
    pub fn figure(&mut self, name: &str, sample: impl Into<Sample>) -> Sample {
        let sample = sample.into();
        self.add(name, sample, None);
        sample
    }

    /// Notes the ratio of two measurements of this round.
    pub fn ratio(&mut self, name: &str, sample: impl Into<Sample>, target: Target) {
        self.add(name, sample.into(), Some(target));
    }

    fn add(&mut self, name: &str, sample: Sample, target: Option<Target>) {
        match self.rows.iter_mut().find(|row| row.name == name) {
            Some(row) => row.samples.push(sample),
            None => self.rows.push(Row { name: name.into(), samples: vec![sample], target }),
        }
    }

    /// Prints Markdown tables. `floors` are the readings of the whole run.
    pub fn print(&self, floors: &[f64]) {
        for (heading, ratios) in [
            ("| ratio | median | range | counted | target | |\n|---|---|---|---|---|---|", true),
            ("| figure | median | range | counted |\n|---|---|---|---|", false),
        ] {
            let rows = self.rows.iter().filter(|row| row.target.is_some() == ratios);
            let lines: String = rows.map(|row| row.line(floors)).collect();
            if !lines.is_empty() {
                print!("\n{heading}\n{lines}");
            }
        }
    }
}

impl Row {
    fn line(&self, floors: &[f64]) -> String {
        let (name, values) = (&self.name, outside_dips(&self.samples, floors));
        let counted = format!("{} of {}", values.len(), self.samples.len());
        if values.is_empty() {
            return format!("| {name} | | | {counted} |\n");
        }
        let [low, high] = [f64::min, f64::max]
            .map(|pick| three_digits(values.iter().copied().fold(f64::NAN, pick)));
        let (found, verdict) = (median(values), |met| if met { "met" } else { "**missed**" });
        let judgement = match self.target {
            Some(Target::AtMost(most)) => format!(" ≤ {most} | {} |", verdict(found <= most)),
            Some(Target::AtLeast(least)) => format!(" ≥ {least} | {} |", verdict(found >= least)),
            Some(Target::None) => " | |".into(),
            None => String::new(),
        };
        format!("| {name} | {} | {low} to {high} | {counted} |{judgement}\n", three_digits(found))
    }
}

fn three_digits(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize)
}
