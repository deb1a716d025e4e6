//! Samples by name, and the tables that are made of them.

/// The middle of `values`.
pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// What a ratio is to be.
#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    None,
}

/// One section's figures. Each round adds one sample to each.
#[derive(Default)]
pub struct Sheet {
    figures: Vec<(String, Vec<f64>)>,
    ratios: Vec<(String, Vec<f64>)>,
    targets: Vec<Target>,
}

/// Returns whether the row is new.
fn append(rows: &mut Vec<(String, Vec<f64>)>, name: &str, value: f64) -> bool {
    match rows.iter_mut().find(|row| row.0 == name) {
        Some(row) => row.1.push(value),
        None => rows.push((name.into(), vec![value])),
    }
    rows.iter().any(|row| row.0 == name && row.1.len() == 1)
}

fn three_digits(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize)
}

fn cells(name: &str, values: &[f64]) -> String {
    let extreme = |pick| three_digits(values.iter().copied().reduce(pick).unwrap_or(f64::NAN));
    let [low, high] = [f64::min as fn(f64, f64) -> f64, f64::max].map(extreme);
    format!("| {name} | {} | {low} to {high} |", three_digits(median(values.into())))
}

impl Sheet {
    /// Notes a measurement, and hands it on.
    pub fn figure(&mut self, name: &str, value: f64) -> f64 {
        append(&mut self.figures, name, value);
        value
    }

    /// Notes the ratio of two measurements of this round.
    pub fn ratio(&mut self, name: &str, value: f64, target: Target) {
        if append(&mut self.ratios, name, value) {
            self.targets.push(target);
        }
    }

    /// Prints Markdown tables.
    pub fn print(&self) {
        if !self.ratios.is_empty() {
            println!("\n| ratio | median | range | target | |\n|---|---|---|---|---|");
        }
        for ((name, values), target) in self.ratios.iter().zip(&self.targets) {
            let verdict = |met| if met { "met" } else { "**missed**" };
            let judgement = match (*target, median(values.clone())) {
                (Target::AtMost(most), found) => format!("≤ {most} | {}", verdict(found <= most)),
                (Target::AtLeast(least), found) => {
                    format!("≥ {least} | {}", verdict(found >= least))
                }
                (Target::None, _) => "|".into(),
            };
            println!("{} {judgement} |", cells(name, values));
        }
        println!("\n| figure | median | range |\n|---|---|---|");
        self.figures.iter().for_each(|(name, values)| println!("{}", cells(name, values)));
    }
}
