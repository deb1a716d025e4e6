//! Reading a text file line by line, in bounded memory, and warning about lines that are skipped.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

const MAX_LINE_BYTES: usize = 1 << 20;
const MAX_WARNINGS: usize = 10;

/// Passes on each line that is neither empty nor a comment, trimmed, with its number.
pub fn for_each(source: impl Read, mut take: impl FnMut(u64, &str) -> Result<()>) -> Result<()> {
    let decoded = DecodeReaderBytesBuilder::new().strip_bom(true).bom_override(true).build(source);
    let mut reader = BufReader::new(decoded.chain(&b"\n"[..]));
    let (mut line, mut number, mut after_return) = (Vec::new(), 1, false);
    let is_break = |byte: &u8| matches!(byte, b'\n' | b'\r');
    loop {
        let chunk = reader.fill_buf()?;
        if chunk.is_empty() {
            return Ok(());
        }
        for piece in chunk.split_inclusive(is_break) {
            if std::mem::replace(&mut after_return, piece.ends_with(b"\r")) && piece == b"\n" {
                continue;
            }
            line.extend_from_slice(piece);
            ensure!(!piece.contains(&0), "line {number} has a zero byte: it is no text file");
            ensure!(line.len() <= MAX_LINE_BYTES, "line {number} is over {MAX_LINE_BYTES} bytes");
            if piece.last().is_some_and(is_break) {
                match String::from_utf8_lossy(&line).trim() {
                    text if text.is_empty() || text.starts_with('#') => {}
                    text => take(number, text).with_context(|| format!("line {number}"))?,
                }
                line.clear();
                number += 1;
            }
        }
        let length = chunk.len();
        reader.consume(length);
    }
}

/// `line` up to its comment.
pub fn without_comment(line: &str) -> &str {
    line.split_once('#').map_or(line, |(text, _)| text.trim_end())
}

/// Why lines were skipped. Only the first few reasons are kept.
#[derive(Debug, Default)]
pub struct Warnings {
    first: Vec<String>,
    further: u64,
}

impl Warnings {
    pub fn skip(&mut self, line: u64, reason: impl Display) {
        if self.first.len() < MAX_WARNINGS {
            self.first.push(format!("line {line} is skipped: {reason}"));
        } else {
            self.further += 1;
        }
    }

    pub fn into_lines(self) -> impl Iterator<Item = String> {
        let rest = (self.further > 0).then(|| format!("{} more lines are skipped", self.further));
        self.first.into_iter().chain(rest)
    }
}
