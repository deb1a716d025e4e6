//! Remarks for the user.

use std::io::{self, Write};

/// Unlike `eprint!` it never panics: a remark that cannot be written is no reason to end a run.
pub fn write(text: impl AsRef<[u8]>) {
    let _ = io::stderr().write_all(text.as_ref());
}

/// Says in one line that something is not as the user may expect.
pub fn note(text: impl std::fmt::Display) {
    write(format!("note: {text}\n"));
}
