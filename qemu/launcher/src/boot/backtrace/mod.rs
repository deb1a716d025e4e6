//! Backtraces of hermit-app's threads. The guest gives only a [`Frame`]. `unwind` finds the callers
//! in the guest's `memory`, and the image's debug information names them.

mod memory;
mod unwind;

use std::borrow::Cow;
use std::fmt::Write;
use std::fs::File;

use addr2line::Loader;
use anyhow::{Result, anyhow};
use hermit_app_abi::Frame;

pub use self::memory::Memory;
use crate::memfd;

/// Beyond this many functions, as in an endless recursion, the rest is left out.
const MAX_FUNCTIONS: usize = 48;
/// The functions that report a panic. A backtrace starts after them.
const PANIC_FUNCTIONS: [&str; 5] = [
    "hermit_app::backtrace::",
    "hermit_app::exit::panic",
    "hermit_app_panic",
    "rust_begin_unwind",
    "core::panicking::",
];
/// The function that calls the user's `main`. A backtrace ends with it.
const ENTRY_FUNCTION: &str = "hermit_app_main";
const NO_LINES: &str =
    "For files and lines, build the image with `debug = \"line-tables-only\"`.\n";

struct Function {
    name: String,
    /// The file and the line.
    place: Option<String>,
}

/// The backtrace from `frame`, as lines of text.
pub fn describe(image: &File, memory: &Memory<'_>, frame: Frame) -> Result<String> {
    let path = memfd::path(image);
    let symbols = Loader::new(&path).map_err(|error| anyhow!("{error}"))?;
    let addresses = unwind::callers(&std::fs::read(&path)?, memory, frame)?;
    let functions: Vec<_> =
        addresses.into_iter().flat_map(|address| functions_at(&symbols, address)).collect();
    let is_panic = |it: &&Function| PANIC_FUNCTIONS.iter().any(|name| it.name.contains(name));
    let functions = &functions[functions.iter().take_while(is_panic).count()..];
    let end = functions.iter().position(|function| function.name == ENTRY_FUNCTION);
    let functions = &functions[..end.map_or(functions.len(), |end| end + 1)];

    let mut text = String::from("backtrace:\n");
    for (number, Function { name, place }) in functions.iter().take(MAX_FUNCTIONS).enumerate() {
        writeln!(text, "{number:4}: {name}")?;
        place.iter().try_for_each(|place| writeln!(text, "        at {place}"))?;
    }
    if functions.len() > MAX_FUNCTIONS {
        text += "      and more\n";
    }
    if functions.iter().all(|function| function.place.is_none()) {
        text += NO_LINES;
    }
    Ok(text)
}

/// The function at `address`, after those that are inlined there.
fn functions_at(symbols: &Loader, address: u64) -> Vec<Function> {
    let symbol = || match symbols.find_symbol(address) {
        Some(name) => addr2line::demangle_auto(name.into(), None).into_owned(),
        None => format!("{address:#x}"),
    };
    let mut functions = Vec::new();
    if let Ok(mut frames) = symbols.find_frames(address) {
        while let Ok(Some(frame)) = frames.next() {
            let name = frame.function.and_then(|name| name.demangle().ok().map(Cow::into_owned));
            let place = frame.location.and_then(|at| Some(format!("{}:{}", at.file?, at.line?)));
            functions.push(Function { name: name.unwrap_or_else(symbol), place });
        }
    }
    // Line tables give an inlined function no path, but the outermost one has it in its symbol.
    match functions.last_mut() {
        Some(outermost) => outermost.name = symbol(),
        None => functions.push(Function { name: symbol(), place: None }),
    }
    functions
}
