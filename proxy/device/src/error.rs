//! How a verb fails.

use kernel_verbs_abi::verbs::Errno;

/// A failed verb. Both fields reach the guest, so the hint holds no host address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{hint} ({errno:?})")]
pub struct Error {
    /// The kind of failure.
    pub errno: Errno,
    /// The offending value, and what to do next.
    pub hint: String,
}

impl Error {
    /// A failure of kind `errno`.
    pub fn new(errno: Errno, hint: impl Into<String>) -> Self {
        Self { errno, hint: hint.into() }
    }

    /// An `EINVAL`.
    pub fn invalid(hint: impl Into<String>) -> Self {
        Self::new(Errno::EINVAL, hint)
    }
}

/// The result of a verb.
pub type Result<T> = std::result::Result<T, Error>;
