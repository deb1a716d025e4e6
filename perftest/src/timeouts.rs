//! How long one end waits for the other during set-up.

use core::time::Duration;

use kernel_verbs::{Error, stop_requested};

pub(crate) const SETUP_TIMEOUT: Duration = Duration::from_secs(60);
/// A peer's last message, and the news that it has left, may arrive this far apart.
pub(crate) const PEER_EXIT_GRACE: Duration = Duration::from_secs(1);
/// A wait for the peer is cut into slices of this length, so that it notices Ctrl-C.
pub(crate) const SLICE: Duration = Duration::from_millis(250);

/// Repeats `wait`, a slice at a time, until it no longer times out or the user presses Ctrl-C.
pub(crate) fn until_stopped<T>(
    mut wait: impl FnMut(Duration) -> kernel_verbs::Result<T>,
) -> kernel_verbs::Result<T> {
    loop {
        match wait(SLICE) {
            Err(Error::TimedOut) if !stop_requested() => {}
            outcome => return outcome,
        }
    }
}
