//! Mistakes on the command line.

/// A mistake on the command line, as opposed to a run that failed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub(crate) String);

/// Returns a [`Usage`] error.
macro_rules! refuse {
    ($($reason:tt)*) => { return Err($crate::error::Usage(format!($($reason)*)).into()) };
}
pub(crate) use refuse;
