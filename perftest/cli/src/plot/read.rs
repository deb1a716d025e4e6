//! Opening a file, and telling which form it has.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::sweep::{Sweep, assemble};
use super::{documents, tables};
use crate::stderr;

const MAX_BYTES: u64 = 1 << 30;

/// There is at least one, and none is empty.
pub fn sweeps(path: &Path) -> Result<Vec<Sweep>> {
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
    let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\r', "\n");

    let mut failures = Vec::new();
    let parts = if tables::has_heading(&text) {
        tables::read(&text)?
    } else if let Some(parts) = documents::read_csv(&text, &mut failures)? {
        parts
    } else {
        documents::read_json(&text, &mut failures)?
    };
    let sweeps = assemble(parts);
    failures.dedup();
    match &failures[..] {
        [failure, ..] if sweeps.is_empty() => anyhow::bail!("its run gave no result: {failure}"),
        _ => ensure!(!sweeps.is_empty(), "it has no row with a figure above zero"),
    }
    for failure in failures {
        stderr::note(format!("a run in {} did not end well: {failure}", path.display()));
    }
    Ok(sweeps)
}
