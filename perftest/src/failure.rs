//! How a run fails.

use alloc::boxed::Box;
use alloc::string::{String, ToString};

/// Why a run ended early. It is one pointer, so that the traffic loops return it in a register.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
#[allow(clippy::box_collection)]
pub struct Failure(Box<String>);

pub(crate) type Result<T, E = Failure> = core::result::Result<T, E>;

impl Failure {
    #[cold]
    pub(crate) fn new(cause: impl core::fmt::Display) -> Self {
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

/// After Ctrl-C the peer may be gone, and that must not lose what was measured.
pub(crate) fn unless_stopped(outcome: Result<()>) -> Result<()> {
    if kernel_verbs::stop_requested() { Ok(()) } else { outcome }
}
