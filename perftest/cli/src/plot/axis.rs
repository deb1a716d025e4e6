//! The range of an axis, and its ticks.

/// How an axis spaces and names its values.
#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// Logarithmic, over whole powers of ten.
    Decades,
    /// From zero.
    Linear,
    /// From zero to one.
    Fraction,
    /// Bytes, with a tick at each power of two.
    Sizes,
    /// Bytes, from zero.
    LinearSizes,
    /// The values of a setting, with a tick at each.
    Counts { is_linear: bool },
}

pub struct Tick {
    pub value: f64,
    /// Without one, it is only a faint line.
    pub label: Option<String>,
}

pub struct Axis {
    is_logarithmic: bool,
    /// The values at its ends, or their logarithms.
    ends: [f64; 2],
    /// In rising order.
    pub ticks: Vec<Tick>,
}

pub fn size_label(bytes: f64) -> String {
    let units = (0..).map(|power| 1024_f64.powi(power)).zip(["B", "KiB", "MiB", "GiB"]);
    // A half or a quarter of a unit still reads well.
    let (unit, name) = units
        .filter(|(unit, _)| bytes >= *unit && (4.0 * bytes) % unit == 0.0)
        .last()
        .unwrap_or((1.0, "B"));
    format!("{} {name}", bytes / unit)
}

/// A multiple of `step`, with no more places than `step` needs.
fn number_label(value: f64, step: f64) -> String {
    format!("{value:.*}", (-step.log10() - 1e-9).ceil().max(0.0) as usize)
}

impl Axis {
    /// An axis that holds `values`, of which there is at least one.
    pub fn new(scale: Scale, mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        values.dedup();
        let (least, most) = (values[0], values[values.len() - 1]);
        match scale {
            Scale::Decades => Self::decades(least, most),
            Scale::Fraction => Self::linear(1.0, 0.2, number_label),
            Scale::Linear => {
                let power = 10_f64.powf((most / 6.0).log10().floor());
                let step = [1.0, 2.0, 5.0]
                    .into_iter()
                    .find(|step| 6.0 * step * power >= most)
                    .unwrap_or(10.0);
                Self::linear(most * 1.02, step * power, number_label)
            }
            Scale::LinearSizes => {
                let step = (most / 8.0).log2().ceil().max(0.0).exp2();
                Self::linear(most, step, |value, _| size_label(value))
            }
            Scale::Sizes => {
                let (first, last) = (least.log2().floor() as i32, most.log2().ceil() as i32);
                let stride = if last - first > 11 { 2 } else { 1 };
                let tick = |power| {
                    let value = 2_f64.powi(power);
                    Tick {
                        value,
                        label: ((power - first) % stride == 0).then(|| size_label(value)),
                    }
                };
                let ends = [f64::from(first) - 0.5, f64::from(last) + 0.5]
                    .map(|power| power * 2_f64.log10());
                Self { is_logarithmic: true, ends, ticks: (first..=last).map(tick).collect() }
            }
            Scale::Counts { is_linear } => {
                let [first, last] =
                    [least, most].map(|value| if is_linear { value } else { value.log10() });
                let margin = if first == last { 1.0 } else { (last - first) / 25.0 };
                let ticks =
                    values.into_iter().map(|value| Tick { value, label: Some(value.to_string()) });
                Self {
                    is_logarithmic: !is_linear,
                    ends: [first - margin, last + margin],
                    ticks: ticks.collect(),
                }
            }
        }
    }

    fn decades(least: f64, most: f64) -> Self {
        let (first, last) = (least.log10().floor() as i32, most.log10().floor() as i32 + 1);
        let named: &[i32] = if last - first <= 2 { &[1, 2, 5] } else { &[1] };
        let multiples =
            (first..last).flat_map(|power| (1..10).map(move |multiple| (power, multiple)));
        let tick = |(power, multiple)| {
            let (step, value) = (10_f64.powi(power), 10_f64.powi(power) * f64::from(multiple));
            Tick { value, label: named.contains(&multiple).then(|| number_label(value, step)) }
        };
        let ticks = multiples.chain([(last, 1)]).map(tick).collect();
        Self { is_logarithmic: true, ends: [first, last].map(f64::from), ticks }
    }

    fn linear(most: f64, step: f64, label: fn(f64, f64) -> String) -> Self {
        let steps = (most / step).ceil().max(1.0);
        let values = (0..=steps as u32).map(|index| f64::from(index) * step);
        let ticks = values.map(|value| Tick { value, label: Some(label(value, step)) }).collect();
        Self { is_logarithmic: false, ends: [0.0, steps * step], ticks }
    }

    /// How far along the axis `value` lies, from 0 to 1.
    pub fn share(&self, value: f64) -> f32 {
        let place = if self.is_logarithmic { value.log10() } else { value };
        ((place - self.ends[0]) / (self.ends[1] - self.ends[0])) as f32
    }
}
