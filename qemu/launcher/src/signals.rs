//! Ctrl-C and SIGTERM: a request to stop in order, with a time limit.

use std::io::{self, PipeReader};
use std::thread;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// Returns a pipe that reads end-of-file from the first signal on. If the process is still there
/// after `grace`, whatever it is blocked in, it dies of that signal and takes its guests along.
pub fn watch(grace: Duration) -> io::Result<PipeReader> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let (reader, writer) = io::pipe()?;
    thread::Builder::new().name("signals".into()).spawn(move || {
        if let Some(signal) = signals.forever().next() {
            drop(writer);
            thread::sleep(grace);
            let _ = emulate_default_handler(signal);
        }
    })?;
    Ok(reader)
}
