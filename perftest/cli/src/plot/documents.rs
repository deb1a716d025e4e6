//! Reading `--json`, `--csv`, and the `--out_json` of univerbs and of stock perftest.

use anyhow::{Context, Result, bail, ensure};
use perftest::Kind;
use perftest::report::bandwidth;
use serde_json::{Deserializer, Map, Value, json};

use super::sweep::{Point, Settings, Sweep};
use super::tables::{add_settings, settings_of_title};
use crate::json::FORMAT;

/// The settings of `--json` that tell lines apart, or can go on an axis.
const SETTINGS: [&str; 16] = [
    "qps",
    "connection",
    "tx_depth",
    "rx_depth",
    "post_list",
    "cq_moderation",
    "mtu",
    "inline_size",
    "outstanding_reads",
    "immediate",
    "bidirectional",
    "multicast",
    "events",
    "srq",
    "guests",
    "verify",
];
const NOT_OURS: &str = "it is not a document saved from --json or --out_json";

/// A part for each document in `text`. Lines between them may be titles, or saved diagnostics.
/// The errors that the documents record are added to `failures`.
pub fn read_json(mut text: &str, failures: &mut Vec<String>) -> Result<Vec<Sweep>> {
    let (whole, mut parts, mut is_first) = (text, Vec::new(), true);
    while let Some(line) = text.lines().find(|line| line.trim_start().starts_with('{')) {
        text = &text[line.as_ptr().addr() - text.as_ptr().addr()..];
        let first_line = whole[..whole.len() - text.len()].matches('\n').count() + 1;
        let mut stream = Deserializer::from_str(text).into_iter::<Value>();
        let (document, length) = match stream.next().context(NOT_OURS)? {
            Ok(document) => (document, stream.byte_offset()),
            Err(error) => stock_document(text)
                .ok_or(error)
                .with_context(|| format!("{NOT_OURS}, counting from line {first_line}"))?,
        };
        parts.extend(match document.get("test_info") {
            Some(_) => Some(from_out_json(&document)?),
            None => from_ours(&document, failures)?,
        });
        (text, is_first) = (&text[length..], false);
    }
    ensure!(
        !is_first,
        "it is neither JSON nor a table with perftest's `#bytes` heading, nor the output of --csv"
    );
    Ok(parts)
}

/// A setting as the header of a table would give it, in lower case.
fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.to_lowercase()),
        value => Some(value.to_string()),
    }
}

/// The number in the field `name`, if there is such a field.
fn number(row: &Value, name: &str) -> Result<Option<f64>> {
    match &row[name] {
        Value::Null => Ok(None),
        value => value
            .as_f64()
            .map(Some)
            .with_context(|| format!("its {name} is {value}, which is no number")),
    }
}

fn size(row: &Value, name: &str) -> Result<u64> {
    let whole = number(row, name)?.filter(|size| size.fract() == 0.0 && *size >= 0.0);
    Ok(whole.with_context(|| format!("a result has no whole number in {name}"))? as u64)
}

fn from_ours(document: &Value, failures: &mut Vec<String>) -> Result<Option<Sweep>> {
    let format = number(document, "format")?.unwrap_or(1.0);
    ensure!(
        format <= FORMAT as f64,
        "it has format {format}, and this univerbs reads up to {FORMAT}: upgrade it"
    );
    let (test, rows) =
        text_of(&document["test"]).zip(document["results"].as_array()).context(NOT_OURS)?;
    let (verb, kind, figure) = match test.split_once('_') {
        Some((verb, "lat")) => (verb, Kind::Latency, "t_typical_us"),
        Some((verb, "bw")) => (verb, Kind::Bandwidth, "bw_avg_mib_s"),
        _ => bail!("its test, {test:?}, is unknown"),
    };
    failures.extend(document["error"].as_str().map(String::from));
    failures.extend((document["interrupted"] == true).then(|| "it was interrupted".into()));

    let of_run = ["device", "data_path"].map(|name| (name, text_of(&document[name])));
    let guest = text_of(&document["accel"])
        .map(|accel| format!("qemu ({accel})"))
        .or(text_of(&document["guest"]));
    let settings = (SETTINGS.into_iter().map(|name| (name, text_of(&document["settings"][name]))))
        .chain(of_run)
        .chain([("verb", Some(verb.into())), ("guest", guest)]);
    let point = |row: &Value| {
        let samples = row["samples_us"].as_array().into_iter().flatten();
        let spread = number(&row["lowest"], figure)?.zip(number(&row["highest"], figure)?);
        Ok(Point {
            bytes: size(row, "bytes")?,
            value: number(row, figure)?.with_context(|| format!("a result has no {figure}"))?,
            is_mean: false,
            p99: number(row, "t_p99_us")?,
            spread: spread.map(Into::into),
            samples: samples
                .map(|sample| sample.as_f64().context("a sample is no number"))
                .collect::<Result<_>>()?,
            cq_moderation: text_of(&row["cq_moderation"]),
        })
    };
    let points: Vec<_> = rows.iter().map(point).collect::<Result<_>>()?;
    let settings = settings.filter_map(|(name, value)| Some((name, value?))).collect();
    Ok((!points.is_empty()).then_some(Sweep { kind, settings, points }))
}

/// Stock perftest's file is often no JSON: 4.5 quotes nothing, and later versions leave commas over.
/// All write one field on a line. Returns the document that `text` begins with, and its length.
fn stock_document(text: &str) -> Option<(Value, usize)> {
    let (mut document, mut section, mut length) = (json!({}), None, 0);
    for line in text.split_inclusive('\n') {
        length += line.len();
        let bare = |text: &str| {
            text.trim_matches(|letter: char| letter.is_whitespace() || "\",".contains(letter))
                .to_owned()
        };
        match (line.split_once(':').map(|(name, value)| (bare(name), bare(value))), section.clone())
        {
            (Some((name, value)), None) if value == "{" => section = Some(name),
            (Some((_, value)), _) if value.starts_with(['{', '[']) => return None,
            (Some((name, value)), Some(section)) => document[&section][name] = cell(&value),
            (None, _) if bare(line) == "}" && section.take().is_none() => {
                return document.get("test_info").is_some().then_some((document, length));
            }
            _ => {}
        }
    }
    None
}

/// The value that an unquoted `text` stands for.
fn cell(text: &str) -> Value {
    match text.trim() {
        "" => Value::Null,
        text => text
            .to_lowercase()
            .parse()
            .ok()
            .filter(|value: &Value| value.is_number() || value.is_boolean())
            .unwrap_or_else(|| text.into()),
    }
}

fn from_out_json(document: &Value) -> Result<Sweep> {
    let info = document["test_info"].as_object().context(NOT_OURS)?;
    let title = info.get("test").and_then(text_of).unwrap_or_default();
    let mut settings: Settings =
        settings_of_title(&title).with_context(|| format!("its test, {title:?}, is unknown"))?;
    for (name, value) in info.iter().filter_map(|(name, value)| Some((name, text_of(value)?))) {
        add_settings(&format!("{}: {value}", name.to_lowercase().replace('_', " ")), &mut settings);
    }
    let kind = if title.contains("latency") { Kind::Latency } else { Kind::Bandwidth };
    let point = |row: &Value| {
        ensure!(row.get("MsgSize").is_some(), "it names no message size: save it without --output");
        let (bytes, typical) = (size(row, "MsgSize")?, number(row, "t_typical")?);
        // The file does not say whether `BW_average` is in MiB/s or in Gbit/s, and the rate shows which.
        let bandwidth =
            number(row, "MsgRate")?.zip(number(row, "BW_average")?).map(|(rate, average)| {
                let [mebibytes, gigabits] =
                    [false, true].map(|gbits| bandwidth(rate * 1e6, bytes, gbits));
                match average {
                    _ if rate >= 1e-4 => mebibytes,
                    _ if (average - gigabits).abs() < (average - mebibytes).abs() => {
                        average * mebibytes / gigabits
                    }
                    _ => average,
                }
            });
        let value =
            if kind == Kind::Latency { typical.or(number(row, "t_avg")?) } else { bandwidth };
        let (is_mean, p99) =
            (kind == Kind::Latency && typical.is_none(), number(row, "percentile_99")?);
        Ok(Point {
            bytes,
            value: value.context("its result lacks a figure")?,
            is_mean,
            p99,
            ..Point::default()
        })
    };
    let last = std::slice::from_ref(&document["results"]);
    let rows = document["all_results"].as_array().map_or(last, Vec::as_slice);
    Ok(Sweep { kind, settings, points: rows.iter().map(point).collect::<Result<_>>()? })
}

/// A part for each line, if `text` has the heading of `--csv`. Files may have been joined, each with
/// its heading.
pub fn read_csv(text: &str, failures: &mut Vec<String>) -> Result<Option<Vec<Sweep>>> {
    let is_heading = |line: &str| {
        let line = line.to_lowercase();
        let has = |name| {
            line.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
                .any(|word| word == name)
        };
        has("test")
            && has("bytes")
            && (has("t_typical_us") || has("bw_avg_mib_s"))
            && !line.contains('{')
    };
    let Some(skipped) = text.lines().position(is_heading) else { return Ok(None) };
    let body = text.splitn(skipped + 1, '\n').last().unwrap_or_default();
    // A spreadsheet may have saved it again with another separator.
    let separator = body.bytes().find(|byte| b",;\t".contains(byte)).unwrap_or(b',');
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(body.as_bytes());
    let (mut names, mut parts) = (Vec::new(), Vec::new());
    for record in reader.records() {
        let record = record?;
        let line = skipped as u64 + record.position().map_or(0, csv::Position::line);
        let cells: Vec<_> = record.iter().map(str::trim).collect();
        if is_heading(&cells.join(",")) {
            ensure!(
                cells.len() > 2,
                "line {line} is not separated by commas: save it as --csv wrote it"
            );
            names = cells.iter().map(|name| name.to_lowercase()).collect();
            continue;
        } else if cells.iter().filter(|cell| !cell.is_empty()).count() <= 1
            || cells[0].starts_with("note:")
        {
            continue;
        }
        ensure!(
            cells.len() == names.len(),
            "line {line} has {} values under {} names",
            cells.len(),
            names.len()
        );
        let flat: Map<_, _> = names.iter().cloned().zip(cells.into_iter().map(cell)).collect();
        ensure!(
            flat.get("test").and_then(Value::as_str).is_some_and(|test| test.contains('_')),
            "line {line} names no test: remove the lines that --csv did not write, such as totals"
        );
        let part = |prefix: &str| -> Map<_, _> {
            flat.iter()
                .filter_map(|(name, value)| {
                    Some((name.strip_prefix(prefix)?.into(), value.clone()))
                })
                .collect()
        };
        let (mut document, mut result) = (Value::from(flat.clone()), Value::from(flat.clone()));
        (result["lowest"], result["highest"]) = (part("lowest_").into(), part("highest_").into());
        (document["settings"], document["results"]) = (flat.into(), json!([result]));
        parts.extend(from_ours(&document, failures).with_context(|| format!("line {line}"))?);
    }
    Ok(Some(parts))
}
