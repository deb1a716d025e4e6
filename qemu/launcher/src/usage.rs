//! Mistakes on the command line, which give exit status 2.

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// Returns a [`Usage`] error with a formatted message.
macro_rules! refuse {
    ($($reason:tt)*) => { return Err($crate::usage::Usage(format!($($reason)*)).into()) };
}
pub(crate) use refuse;
