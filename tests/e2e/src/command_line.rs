//! Command lines of `univerbs`, as the tests write them.

use std::process::Command;

use crate::products::{binary, image};

/// `univerbs LINE`, for [`run`](crate::run) or [`spawn`](crate::spawn). The line is split at spaces, and a word `@NAME`
/// stands for the path of that [`image`].
pub fn command(line: &str) -> Command {
    let mut command = Command::new(binary());
    let expand = |word: &str| word.strip_prefix('@').map_or(word.into(), image);
    command.args(line.split_whitespace().map(expand));
    command
}

/// Runs a formatted [`command`] line to its end.
#[macro_export]
macro_rules! univerbs {
    ($($line:tt)*) => { $crate::run(&mut $crate::command(&format!($($line)*))) };
}

/// Starts a formatted [`command`] line.
#[macro_export]
macro_rules! start {
    ($($line:tt)*) => { $crate::spawn(&mut $crate::command(&format!($($line)*))) };
}
