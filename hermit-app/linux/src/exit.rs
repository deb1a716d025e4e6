//! The end of the program.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use hermit_app::eprintln;
use linux_raw_sys::general::{SIGINT, SIGPIPE};

use crate::memory::{END, SPACE};
use crate::signals::Report;
use crate::thread;

static IS_ENDING: AtomicBool = AtomicBool::new(false);

/// Ends the program with all its threads.
pub fn with_status(status: u8) -> ! {
    finish();
    hermit_app::exit(status)
}

/// Ends it because of a signal, with the status that a shell would report.
pub fn by_signal(report: &Report) -> ! {
    finish();
    // A shell says nothing about these two either.
    if ![SIGINT, SIGPIPE].contains(&report.signal) {
        eprintln!("error: {report}");
    }
    hermit_app::exit(128 + report.signal as u8)
}

/// Stops the other threads, and brings the changes to mapped files to the host.
fn finish() {
    if IS_ENDING.swap(true, SeqCst) {
        stand_still();
    }
    thread::all().iter().for_each(|thread| thread.execution.interrupt());
    if let Err(errno) = SPACE.lock().sync(0..END) {
        eprintln!("warning: the changes to a mapped file could not be written: {errno}");
    }
}

/// Never returns once another thread is ending the program.
pub fn stop_if_ending() {
    if IS_ENDING.load(SeqCst) {
        stand_still();
    }
}

/// Blocks the calling thread for good.
pub fn stand_still() -> ! {
    loop {
        hermit_app::thread::park();
    }
}
