//! Signals. For a guest, Ctrl-C and SIGTERM are a request to stop in order, with a time limit. To a
//! child that handles its own, they are passed on.

use std::io::{self, PipeReader};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::OnceLock;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use signal_hook::consts::signal::*;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use signal_hook::iterator::{Signals, SignalsInfo};
use signal_hook::low_level::emulate_default_handler;

static PIPE: OnceLock<PipeReader> = OnceLock::new();
/// The first signal, or 0.
static SIGNAL: AtomicI32 = AtomicI32::new(0);

/// Whether a signal has come since the first call of [`watch`].
pub fn has_come() -> bool {
    SIGNAL.load(SeqCst) != 0
}

/// Dies of the signal that has come, as a shell expects.
pub fn die() {
    let _ = emulate_default_handler(SIGNAL.load(SeqCst));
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
            SIGNAL.store(signal, SeqCst);
            drop(writer);
            thread::sleep(grace);
            die();
        }
    })?;
    Ok(PIPE.get_or_init(|| reader))
}

/// The signals that a launcher passes on to its children.
pub struct Forwarded(SignalsInfo<WithRawSiginfo>);

#[allow(unsafe_code)]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and the call only writes to it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

impl Forwarded {
    /// Catches what users and batch systems send to a job. Call it before the children start.
    pub fn new() -> io::Result<Self> {
        // Children inherit that a signal is ignored, as under `nohup`, only if it is left so.
        let hangup = (!is_ignored(SIGHUP)).then_some(SIGHUP);
        let signals = [SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGCHLD];
        SignalsInfo::new(signals.into_iter().chain(hangup)).map(Self)
    }

    /// Waits until a child has changed its state or a signal has come, and gives those to pass on.
    /// The terminal's are not among them: they have reached the whole process group already.
    pub fn wait(&mut self) -> impl Iterator<Item = Signal> {
        let sent = self.0.wait().filter(|info| info.si_signo != SIGCHLD && info.si_code <= 0);
        sent.filter_map(|info| Signal::from_named_raw(info.si_signo))
    }
}

/// A child's status, as a shell would report it.
pub fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
