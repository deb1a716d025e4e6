//! `univerbs new`: a package from `template/`, with a copy of the crates that it needs.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;

use crate::usage::refuse;

/// Each file's path in the package, and its text.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/package.rs"));
/// Cargo keeps these for its own directories, and so refuses them as names of binaries.
const RESERVED_NAMES: [&str; 4] = ["build", "deps", "examples", "incremental"];
const OUR_PREFIXES: [&str; 2] = ["hermit-app", "kernel-verbs"];

#[derive(Args)]
pub struct Flags {
    /// The directory to make. Its last part is the package's name
    #[arg(value_name = "NAME")]
    directory: PathBuf,
}

fn package_name(directory: &Path) -> Result<&str> {
    let name = directory.file_name().unwrap_or_default().to_str().unwrap_or_default();
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if !name.starts_with(|first: char| first.is_ascii_alphabetic()) || !name.bytes().all(is_allowed)
    {
        refuse!(
            "{directory:?} is no name for a package: use letters, digits, - and _, from a letter"
        );
    } else if RESERVED_NAMES.contains(&name) || OUR_PREFIXES.iter().any(|it| name.starts_with(it)) {
        refuse!("cargo or a dependency uses the name {name:?}: pick another");
    }
    Ok(name)
}

pub fn main(Flags { directory }: &Flags) -> Result<()> {
    let name = package_name(directory)?;
    if fs::read_dir(directory).is_ok_and(|mut entries| entries.next().is_some()) {
        refuse!("{} exists and is not empty: pick another name", directory.display());
    }
    for (path, text) in FILES {
        let text = if *path == "Cargo.toml" { &text.replace("NAME", name) } else { *text };
        let path = directory.join(path);
        let write =
            || fs::create_dir_all(path.parent().unwrap_or(directory)).and(fs::write(&path, text));
        write().with_context(|| format!("cannot write {}", path.display()))?;
    }
    let directory = directory.display();
    Ok(writeln!(
        io::stdout(),
        "Made {directory}. There, try `cargo run -- hello` and `cargo test`."
    )?)
}
