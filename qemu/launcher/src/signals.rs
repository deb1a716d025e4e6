//! Ctrl-C and SIGTERM: a request to stop in order, with a time limit.

use std::io::{self, PipeReader};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

static PIPE: OnceLock<PipeReader> = OnceLock::new();
static HAS_COME: AtomicBool = AtomicBool::new(false);

/// Whether a signal has come since the first call of [`watch`].
pub fn has_come() -> bool {
    HAS_COME.load(Relaxed)
}

/// Returns a pipe that reads end-of-file from the first signal on. If the process is still there
/// after `grace`, whatever it is blocked in, it dies of that signal and takes its guests along.
/// Later calls return the same pipe, so that a signal between two boots is not lost.
pub fn watch(grace: Duration) -> io::Result<&'static PipeReader> {
    if let Some(reader) = PIPE.get() {
        return Ok(reader);
    }
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let (reader, writer) = io::pipe()?;
    thread::Builder::new().name("signals".into()).spawn(move || {
        if let Some(signal) = signals.forever().next() {
            HAS_COME.store(true, Relaxed);
            drop(writer);
            thread::sleep(grace);
            let _ = emulate_default_handler(signal);
        }
    })?;
    Ok(PIPE.get_or_init(|| reader))
}
