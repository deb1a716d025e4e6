//! `univerbs plot`: `series` reads saved results, and `chart` draws them.

mod chart;
mod series;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

use self::series::Series;
use crate::error::{Usage, refuse};

/// The flags of `univerbs plot`.
#[derive(Args)]
#[command(
 about = None,
    after_help = "Example:\n  univerbs lat write -a --json > guest.json\n  univerbs plot guest.json native.txt -o latency.svg"
)]
pub struct Flags {
    /// Saved --json results, or saved tables of univerbs or stock perftest. The legend uses their names
    #[arg(required = true, num_args = 1..=chart::MAX_SERIES, value_name = "FILE")]
    files: Vec<PathBuf>,

    /// The SVG file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// The chart's title [default: the test's name]
    #[arg(long)]
    title: Option<String>,
}

/// Draws the chart that `flags` ask for.
pub fn main(flags: &Flags) -> Result<()> {
    let read = |path: &PathBuf| {
        Series::read(path)
            .map_err(|error| Usage(format!("cannot plot {}: {error:#}", path.display())))
    };
    let mut all = flags.files.iter().map(read).collect::<Result<Vec<_>, _>>()?;
    if let Some(other) = all.iter().position(|series| series.kind != all[0].kind) {
        let (first, other) = (flags.files[0].display(), flags.files[other].display());
        refuse!("one of {first} and {other} is latency and the other bandwidth: plot them apart");
    } else if flags
        .files
        .iter()
        .any(|file| file.canonicalize().ok() == flags.output.canonicalize().ok())
    {
        refuse!("-o {} is one of the inputs, and would be overwritten", flags.output.display());
    }
    // Files of one name are told apart by their paths.
    let labels: Vec<_> = all.iter().map(|series| series.label.clone()).collect();
    for (series, path) in all.iter_mut().zip(&flags.files) {
        if labels.iter().filter(|label| **label == series.label).count() > 1 {
            series.label = path.display().to_string();
        }
    }
    let svg = chart::draw(&all, flags.title.as_deref())?;
    std::fs::write(&flags.output, svg)
        .with_context(|| format!("cannot write {}", flags.output.display()))
}
