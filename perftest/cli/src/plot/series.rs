//! Reading saved results: our JSON, or a table in perftest's format.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use perftest::Kind;
use serde::Deserialize;

use crate::json::FORMAT;

const MAX_BYTES: u64 = 1 << 30;
const MIB_PER_GBIT: f64 = 1e9 / 8.0 / (1 << 20) as f64;

pub struct Series {
    pub label: String,
    pub kind: Kind,
    /// The verb, if the file names it.
    pub verb: Option<String>,
    pub points: Vec<Point>,
}

#[derive(Clone, Copy)]
pub struct Point {
    pub bytes: u64,
    /// The typical latency in µs, or the average bandwidth in MiB/s.
    pub value: f64,
    pub p99: Option<f64>,
}

impl Series {
    pub fn read(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let too_long = format!("it is over the limit of {} MiB", MAX_BYTES >> 20);
        ensure!(file.metadata()?.len() <= MAX_BYTES, "{too_long}");
        let mut bytes = Vec::new();
        DecodeReaderBytesBuilder::new()
            .strip_bom(true)
            .bom_override(true)
            .build(file.take(MAX_BYTES + 1))
            .read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "{too_long}");
        let text = String::from_utf8_lossy(&bytes);

        // Lines before the document may be a title, or diagnostics that were saved along with it.
        let document = text.lines().find(|line| line.trim_start().starts_with('{'));
        let (kind, verb, mut points) = match document {
            Some(line) => from_json(&text[line.as_ptr().addr() - text.as_ptr().addr()..])?,
            None => from_table(&text)?,
        };
        points.retain(|point| point.bytes > 0 && point.value.is_normal() && point.value > 0.0);
        points
            .iter_mut()
            .for_each(|point| point.p99 = point.p99.filter(|p99| p99.is_normal() && *p99 > 0.0));
        points.sort_by_key(|point| point.bytes);
        ensure!(!points.is_empty(), "it has no row with a figure above zero");
        Ok(Self {
            label: path.file_stem().unwrap_or_default().to_string_lossy().into(),
            kind,
            verb,
            points,
        })
    }
}

type Contents = (Kind, Option<String>, Vec<Point>);

fn from_json(text: &str) -> Result<Contents> {
    #[derive(Deserialize)]
    struct Version {
        format: Option<u64>,
    }
    #[derive(Deserialize)]
    struct Document {
        test: String,
        results: Vec<Row>,
    }
    #[derive(Deserialize)]
    struct Row {
        bytes: u64,
        t_typical_us: Option<f64>,
        t_p99_us: Option<f64>,
        bw_avg_mib_s: Option<f64>,
    }

    const NOT_OURS: &str = "it is not one document saved from --json";
    let format = serde_json::from_str::<Version>(text).context(NOT_OURS)?.format.unwrap_or(1);
    ensure!(
        format <= FORMAT,
        "it has format {format}, and this univerbs reads up to {FORMAT}: upgrade it"
    );
    let document: Document = serde_json::from_str(text).context(NOT_OURS)?;
    let (verb, kind) = match document.test.split_once('_') {
        Some((verb, "lat")) => (verb, Kind::Latency),
        Some((verb, "bw")) => (verb, Kind::Bandwidth),
        _ => bail!("its test, {:?}, is unknown", document.test),
    };
    let point = |row: &Row| {
        Some(Point {
            bytes: row.bytes,
            value: row.t_typical_us.or(row.bw_avg_mib_s)?,
            p99: row.t_p99_us,
        })
    };
    Ok((kind, Some(verb.into()), document.results.iter().filter_map(point).collect()))
}

/// Where a table keeps its figures.
#[derive(Clone, Copy, PartialEq)]
struct Columns {
    kind: Kind,
    count: usize,
    value: usize,
    p99: Option<usize>,
    rate: Option<usize>,
    scale: f64,
}

impl Columns {
    /// `heading` is in lower case.
    fn of(heading: &str) -> Result<Self> {
        ensure!(!heading.contains("[cycles]"), "its times are in cycles: save it without -C");
        // These words belong to two-word column names, such as "BW peak" and "99% percentile".
        let is_name =
            |word: &&str| !["bw", "average"].contains(word) && !word.starts_with("percentile");
        let names: Vec<_> = heading.split_whitespace().filter(is_name).collect();
        let find = |start: &str| names.iter().position(|name| name.starts_with(start));
        let (count, p99, rate) = (names.len(), find("99%"), find("msgrate"));
        match (find("t_typical").or(find("t_avg")), find("average[")) {
            (Some(value), _) => {
                Ok(Self { kind: Kind::Latency, count, value, p99, rate, scale: 1.0 })
            }
            (_, Some(value)) => {
                let scale = if names[value].contains("[gb") { MIB_PER_GBIT } else { 1.0 };
                Ok(Self { kind: Kind::Bandwidth, count, value, p99, rate, scale })
            }
            _ => bail!("its heading names neither a latency nor an average bandwidth"),
        }
    }

    fn point(&self, fields: &[&str]) -> Option<Point> {
        let number = |index: usize| fields.get(index)?.parse::<f64>().ok();
        let (bytes, mut value) =
            (fields.first()?.parse::<u64>().ok()?, number(self.value)? * self.scale);
        // A slow bandwidth is printed as 0.00, and its message rate with six places.
        if let Some(rate) = self.rate.filter(|_| value == 0.0) {
            value = perftest::report::bandwidth(number(rate)? * 1e6, bytes, false);
        }
        let p99 = self.p99.map_or(Some(None), |index| number(index).map(Some))?;
        (fields.len() >= self.count).then_some(Point { bytes, value, p99 })
    }
}

fn from_table(text: &str) -> Result<Contents> {
    let (mut columns, mut verb, mut points, mut skipping) =
        (None::<Columns>, None, Vec::new(), false);
    for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
        let line = line.to_lowercase();
        let fields: Vec<_> = line.split_whitespace().collect();
        match fields[..] {
            ["#bytes", ..] => {
                let found = Columns::of(&line).with_context(|| format!("line {number}"))?;
                ensure!(
                    columns.is_none_or(|known| known.kind == found.kind),
                    "line {number} starts a table of another kind"
                );
                columns = Some(found);
            }
            [first, .., "test"] => {
                let named = ["send", "write", "read", "atomic"]
                    .into_iter()
                    .find(|verb| first.ends_with(verb))
                    .map(String::from);
                ensure!(
                    points.is_empty() || named.is_none() || named == verb,
                    "line {number} starts another test: save each by itself"
                );
                verb = named.or(verb);
            }
            // The row after this is one direction of the row before.
            ["local" | "remote", "results:"] => skipping = true,
            [first, _, ..]
                if first.bytes().all(|byte| byte.is_ascii_digit())
                    && !std::mem::take(&mut skipping) =>
            {
                if let Some(columns) = columns {
                    let fault = || {
                        format!(
                            "line {number} is not a row of {} numbers, with decimal points",
                            columns.count
                        )
                    };
                    points.push(columns.point(&fields).with_context(fault)?);
                }
            }
            _ => {}
        }
    }
    let columns =
        columns.context("it is neither JSON nor a table with perftest's `#bytes` heading")?;
    Ok((columns.kind, verb, points))
}
