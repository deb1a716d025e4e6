//! Why a thread could not start.

use crate::types::MAX_THREADS;

/// Why [`Builder::spawn`](super::Builder::spawn) started no thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SpawnError {
    /// The heap has no room for a stack of this many bytes.
    #[error("no memory for a stack of {0} bytes: raise --memory, or lower the stack's size")]
    OutOfMemory(usize),
    /// The most threads that a guest can have are running.
    #[error("{MAX_THREADS} threads are running, which is the most: let some end first")]
    TooManyThreads,
    /// Linux refused a process guest the thread or its stack, with this `errno`.
    #[error("Linux refused the thread with errno {0}: see `ulimit -u` and `ulimit -v`")]
    Refused(i32),
}
