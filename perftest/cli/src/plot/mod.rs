//! `univerbs plot`.
//!
//! | to follow | read |
//! |---|---|
//! | how files become sweeps | `read`, with `documents` and `tables`; `sweep` |
//! | how sweeps become the lines that were asked for | `curves` |
//! | how those are laid out | `chart`, `axis` |
//! | how the picture becomes SVG or PNG | `canvas` |

mod axis;
mod canvas;
mod chart;
mod curves;
mod documents;
mod flags;
mod read;
mod sweep;
mod tables;

use std::path::PathBuf;

use anyhow::{Context, Result};

pub use self::flags::Flags;
use crate::error::{Usage, refuse};

/// Draws the chart that `flags` ask for.
pub fn main(flags: &Flags) -> Result<()> {
    let (output, extension) = (flags.output.display(), flags.output.extension());
    let is_png = match extension.map(|text| text.to_string_lossy().to_lowercase()).as_deref() {
        None | Some("svg") => false,
        Some("png") => true,
        Some(_) => refuse!("-o {output}: a chart is written as .svg or .png"),
    };
    let read = |path: &PathBuf| {
        read::sweeps(path)
            .map_err(|error| Usage(format!("cannot plot {}: {error:#}", path.display())))
    };
    let files = flags.files.iter().map(read).collect::<Result<Vec<_>, _>>()?;
    if flags.files.iter().any(|file| {
        file.canonicalize().is_ok_and(|file| Some(file) == flags.output.canonicalize().ok())
    }) {
        refuse!("-o {output} is one of the inputs, and would be overwritten");
    }
    let canvas = chart::draw(&curves::choose(flags, &files)?);
    let bytes = if is_png { canvas.to_png()? } else { canvas.to_svg().into_bytes() };
    std::fs::write(&flags.output, bytes).with_context(|| format!("cannot write {output}"))
}
