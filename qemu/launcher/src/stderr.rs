//! Messages for the user.

/// Prints a line on standard error. Unlike `eprintln!` it ignores a failure, such as a full disk:
/// there is nowhere left to report that, and the exit status should still tell how the run went.
macro_rules! report {
    ($($line:tt)*) => {{
        let line = format!($($line)*) + "\n";
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }};
}
pub(crate) use report;
