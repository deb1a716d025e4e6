//! The samples of one section by name, and the tables that are made of them.

use crate::machine::Guest;
use crate::statistics::median;
use crate::steady;

/// What a ratio is to be.
#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    None,
}

struct Row {
    name: String,
    /// NaN stands for a measurement that could not be taken.
    samples: Vec<f64>,
    /// Only a ratio has one.
    target: Option<Target>,
}

/// One section's figures and ratios. Each round adds a sample to each.
pub struct Sheet {
    /// The kinds of guest to measure.
    pub guests: Vec<Guest>,
    /// The floor at which small messages are measured, in µs, if not at the usual one.
    floor: Option<f64>,
    rows: Vec<Row>,
}

impl Sheet {
    pub fn new(guests: &[Guest], floor: Option<f64>) -> Self {
        Self { guests: guests.into(), floor, rows: Vec::new() }
    }

    /// Takes a measurement that depends on the floor, and notes it under `name`.
    pub fn measure(&mut self, name: &str, measure: impl FnMut() -> f64) -> f64 {
        let floor = self.floor.unwrap_or_else(|| *steady::USUAL_FLOOR);
        self.figure(name, steady::at_floor(floor, measure))
    }

    /// Notes a measurement, and hands it on.
    pub fn figure(&mut self, name: &str, sample: f64) -> f64 {
        self.add(name, sample, None);
        sample
    }

    /// Notes the ratio of two measurements of this round.
    pub fn ratio(&mut self, name: &str, sample: f64, target: Target) {
        self.add(name, sample, Some(target));
    }

    fn add(&mut self, name: &str, sample: f64, target: Option<Target>) {
        match self.rows.iter_mut().find(|row| row.name == name) {
            Some(row) => row.samples.push(sample),
            None => self.rows.push(Row { name: name.into(), samples: vec![sample], target }),
        }
    }

    /// Prints Markdown tables.
    pub fn print(&self) {
        for (heading, ratios) in [
            ("| ratio | median | range | counted | target | |\n|---|---|---|---|---|---|", true),
            ("| figure | median | range | counted |\n|---|---|---|---|", false),
        ] {
            let rows = self.rows.iter().filter(|row| row.target.is_some() == ratios);
            let lines: String = rows.map(Row::line).collect();
            if !lines.is_empty() {
                print!("\n{heading}\n{lines}");
            }
        }
    }
}

impl Row {
    fn line(&self) -> String {
        let name = &self.name;
        let values: Vec<_> = self.samples.iter().copied().filter(|value| !value.is_nan()).collect();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_judged_without_the_rounds_that_lack_a_measurement() {
        let samples = vec![1.0, 9.0 / f64::NAN, 4.0, 3.0];
        let row = Row { name: "a".into(), samples, target: Some(Target::AtMost(2.5)) };
        assert_eq!(row.line(), "| a | 3.00 | 1.00 to 4.00 | 3 of 4 | ≤ 2.5 | **missed** |\n");
    }
}
