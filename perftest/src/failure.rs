//! How a run fails.

use alloc::boxed::Box;
use alloc::string::{String, ToString};

/// Why a run ended early. It is one pointer, so that the traffic loops return it in a register.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
#[allow(clippy::box_collection)]
pub struct Failure(Box<String>);

/// The outcome of a step of a benchmark.
pub type Result<T, E = Failure> = core::result::Result<T, E>;

impl Failure {
    /// A failure with this message.
    #[cold]
    pub fn new(cause: impl core::fmt::Display) -> Self {
        Self(Box::new(cause.to_string()))
    }
}

impl From<kernel_verbs::Error> for Failure {
    #[cold]
    fn from(error: kernel_verbs::Error) -> Self {
        Self::new(error)
    }
}

impl From<kernel_verbs::Refused> for Failure {
    #[cold]
    fn from(refused: kernel_verbs::Refused) -> Self {
        Self::new(refused)
    }
}

macro_rules! fail {
    ($($cause:tt)*) => { return Err($crate::Failure::new(format_args!($($cause)*))) };
}
pub(crate) use fail;

/// Cuts a long set-up short after Ctrl-C.
pub(crate) fn check_stop() -> Result<()> {
    if kernel_verbs::stop_requested() {
        fail!("interrupted");
    }
    Ok(())
}

/// Ignores a failure after Ctrl-C. The peer may be gone by then, and the results must still be
/// reported.
pub fn unless_stopped(outcome: Result<()>) -> Result<()> {
    if kernel_verbs::stop_requested() { Ok(()) } else { outcome }
}
