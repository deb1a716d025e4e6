//! Reading perftest's tables, and the lines of settings above them.

use anyhow::{Context, Result, bail, ensure};
use perftest::Kind;
use perftest::report::bandwidth;

use super::sweep::{Point, Settings, Sweep};

const MIB_PER_GBIT: f64 = 1e9 / 8.0 / (1 << 20) as f64;

/// The words of perftest's header, each with its name in `--json`.
const HEADER: [(&str, &str); 10] = [
    ("number of qps", "qps"),
    ("connection type", "connection"),
    ("tx depth", "tx_depth"),
    ("rx depth", "rx_depth"),
    ("post list", "post_list"),
    ("cq moderation", "cq_moderation"),
    ("mtu", "mtu"),
    ("max inline data", "inline_size"),
    ("outstand reads", "outstanding_reads"),
    ("device", "device"),
];

/// The settings that a title such as `rdma_write bidirectional bw test` gives, if it is one.
pub fn settings_of_title(title: &str) -> Option<Settings> {
    let words: Vec<_> = title
        .split(|letter: char| !letter.is_alphabetic())
        .filter(|word| !word.is_empty())
        .collect();
    let has = |word| words.contains(&word);
    let verb = ["send", "write", "read", "atomic"]
        .into_iter()
        .find(|verb| words.iter().take(2).any(|word| word == verb))?;
    let switches =
        [("immediate", "imm"), ("bidirectional", "bidirectional"), ("multicast", "multicast")];
    let mut settings: Settings =
        switches.into_iter().map(|(name, word)| (name, has(word).to_string())).collect();
    // perftest names the length of a list only if it is more than one.
    settings.extend([("verb", verb.into()), ("post_list", "1".into())]);
    (has("test") && (has("bw") || has("latency"))).then_some(settings)
}

/// Adds the settings that a `line` of the header gives. It is in lower case.
pub fn add_settings(line: &str, settings: &mut Settings) {
    let value_after = |words| line.split_once(words)?.1.trim_start().strip_prefix(':');
    for (words, name) in HEADER {
        if let Some(value) = value_after(words).and_then(|rest| rest.split_whitespace().next()) {
            settings.insert(name, value.trim_end_matches("[b]").into());
        }
    }
    // A list of moderations belongs to `--sizes`, and not to any one row.
    settings.retain(|_, value| !value.ends_with(','));
    if let Some((guest, path)) = value_after("guest").and_then(|rest| rest.split_once(',')) {
        let path = path.split_whitespace().next().unwrap_or_default();
        settings.extend([("guest", guest.trim().into()), ("data_path", path.into())]);
    }
}

/// The average bandwidth in MiB/s. perftest prints it and the message rate to fixed numbers of
/// places, so this takes whichever has more digits.
fn best_bandwidth(average: &str, scale: f64, rate: &str, bytes: u64) -> Option<f64> {
    let digits = |text: &str| text.replace('.', "").trim_start_matches('0').len();
    let from_rate = bandwidth(rate.parse::<f64>().ok()? * 1e6, bytes, false);
    let from_average = average.parse::<f64>().ok()? * scale;
    Some(if digits(average) < digits(rate).min(3) { from_rate } else { from_average })
}

/// Where a table keeps its figures.
#[derive(Clone, Copy)]
struct Columns {
    kind: Kind,
    count: usize,
    value: usize,
    is_mean: bool,
    p99: Option<usize>,
    rate: Option<usize>,
    lowest: Option<usize>,
    scale: f64,
}

impl Columns {
    /// `heading` is in lower case.
    fn of(heading: &str) -> Result<Self> {
        ensure!(!heading.contains("[cycles]"), "its times are in cycles: save it without -C");
        // These words belong to two-word column names, such as "BW peak" and "99% percentile".
        let is_name = |word: &&str| {
            !["bw", "average", "highest"].contains(word) && !word.starts_with("percentile")
        };
        let mut names: Vec<_> = heading.split_whitespace().filter(is_name).collect();
        let lowest = names
            .iter()
            .position(|name| *name == "lowest")
            .inspect(|&index| _ = names.remove(index));
        let find = |start: &str| names.iter().position(|name| name.starts_with(start));
        let (kind, value) = match (find("t_typical").or(find("t_avg")), find("average[")) {
            (Some(value), _) => (Kind::Latency, value),
            (_, Some(value)) => (Kind::Bandwidth, value),
            _ => bail!("its heading names neither a latency nor an average bandwidth"),
        };
        Ok(Self {
            kind,
            count: names.len(),
            value,
            is_mean: names[value].starts_with("t_avg"),
            p99: find("99%"),
            rate: find("msgrate"),
            lowest,
            scale: if names[value].contains("[gb") { MIB_PER_GBIT } else { 1.0 },
        })
    }

    fn point(&self, fields: &[&str]) -> Option<Point> {
        let fields = fields.get(..self.count)?;
        let numbers =
            fields.iter().map(|field| field.parse::<f64>().ok()).collect::<Option<Vec<_>>>()?;
        let (bytes, scaled) =
            (fields[0].parse().ok()?, |index: usize| Some(numbers.get(index)? * self.scale));
        Some(Point {
            bytes,
            value: match self.rate {
                Some(rate) => best_bandwidth(fields[self.value], self.scale, fields[rate], bytes)?,
                None => scaled(self.value)?,
            },
            is_mean: self.is_mean,
            p99: self.p99.and_then(scaled),
            spread: self.lowest.and_then(|lowest| Some([scaled(lowest)?, scaled(lowest + 1)?])),
            ..Point::default()
        })
    }
}

pub fn has_heading(text: &str) -> bool {
    text.lines().any(|line| {
        line.split_whitespace().next().is_some_and(|word| word.eq_ignore_ascii_case("#bytes"))
    })
}

/// A part for each table in `text`.
pub fn read(text: &str) -> Result<Vec<Sweep>> {
    let (mut parts, mut settings, mut samples) =
        (Vec::<Sweep>::new(), Settings::new(), None::<Vec<f64>>);
    // A table is open from its heading to the next rule.
    let (mut columns, mut is_open, mut is_one_direction) = (None::<Columns>, false, false);
    for (number, line) in (1..).zip(text.lines()) {
        let line = line.to_lowercase();
        let fields: Vec<_> = line.split_whitespace().collect();
        let is_numeral = |field: &str| field.starts_with(|first: char| first.is_ascii_digit());
        match fields[..] {
            ["#bytes", ..] => {
                let found = Columns::of(&line).with_context(|| format!("line {number}"))?;
                (columns, is_open) = (Some(found), true);
                if !is_one_direction {
                    parts.push(Sweep {
                        kind: found.kind,
                        settings: settings.clone(),
                        points: Vec::new(),
                    });
                }
            }
            [rule] if rule.starts_with("---") => is_open = false,
            // The row after this is one direction of the row before.
            ["local" | "remote", "results:"] => is_one_direction = true,
            ["#,", _] => samples = Some(Vec::new()),
            [index, sample] if index.ends_with(',') && is_numeral(index) && samples.is_some() => {
                let fault = || format!("line {number} is not a sample, with a decimal point");
                samples.get_or_insert_default().push(sample.parse().with_context(fault)?);
            }
            [first, second, ..] if is_numeral(first) && is_numeral(second) => {
                let (Some(columns), Some(part)) = (columns, parts.last_mut()) else { continue };
                match columns.point(&fields) {
                    Some(_) if std::mem::take(&mut is_one_direction) => {}
                    Some(point) => part
                        .points
                        .push(Point { samples: samples.take().unwrap_or_default(), ..point }),
                    None if is_open => {
                        bail!(
                            "line {number} is not a row of {} numbers, with decimal points",
                            columns.count
                        )
                    }
                    None => {}
                }
            }
            [_, .., "test"] if let Some(named) = settings_of_title(&line) => {
                (settings, columns, samples) = (named, None, None)
            }
            _ if !is_open => add_settings(&line, &mut settings),
            _ => {}
        }
    }
    Ok(parts)
}
