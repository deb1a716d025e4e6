//! How verbs fail.

use alloc::format;
use alloc::string::String;

use kernel_verbs_abi::verbs::{Errno, Opcode, QpState, QpType, WcOpcode, WcStatus, WorkCompletion};

use crate::connect_error::ConnectError;

/// The result of a verb.
pub type Result<T, E = Error> = core::result::Result<T, E>;

/// A failed verb or wait.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The proxy, the device or this library refused a verb. Nothing was changed.
    #[error("{verb} failed with {errno:?}: {hint}")]
    #[non_exhaustive]
    Verb {
        /// The verb, as libibverbs names it without `ibv_`, or as librdmacm does.
        verb: &'static str,
        /// The kind of failure. What the device lacks is `EOPNOTSUPP`.
        errno: Errno,
        /// The offending value, and what to do next.
        hint: String,
    },
    /// A request was not posted.
    #[error(transparent)]
    Post(#[from] PostError),
    /// A request completed with an error.
    #[error(
        "request {id} on QP {qp_number:#x}{} ended with \"{status}\"{}",
        .request.map(|request| format!(" ({request})")).unwrap_or_default(),
        explain(*.status)
    )]
    #[non_exhaustive]
    Completion {
        /// Its outcome.
        status: WcStatus,
        /// Its queue pair.
        qp_number: u32,
        /// The identifier that it was posted with.
        id: u64,
        /// What it asked for, if the device knows.
        request: Option<FailedRequest>,
    },
    /// A connection by address was not made, or has ended.
    #[error(transparent)]
    Connect(#[from] ConnectError),
    /// The deadline passed.
    #[error("the deadline passed")]
    TimedOut,
    /// Completions were lost, and the queue is of no further use.
    #[error(
        "the completion queue overran: make it as deep as the requests that can be outstanding"
    )]
    Overrun,
    /// The proxy is gone, or has detached this guest. Memory that it could reach is never reused.
    #[error("the device is lost: {0}")]
    Lost(String),
}

/// What a request that has failed asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailedRequest {
    /// Its operation.
    pub opcode: WcOpcode,
    /// As [`WorkCompletion::failed_address`] gives it. Inline data has no local address, and gives 0.
    pub address: u64,
    /// The length of its message, or for a receive that of its buffers.
    pub length: u32,
}

impl core::fmt::Display for FailedRequest {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "{} of {} bytes", self.opcode, self.length)?;
        if self.address == 0 { Ok(()) } else { write!(f, " at {:#x}", self.address) }
    }
}

impl Error {
    /// Inlined, so that a completion that has succeeded need not be put in memory.
    #[inline(always)]
    pub(crate) fn completion(wc: WorkCompletion) -> Self {
        let WorkCompletion { status, qp_number, id, opcode, byte_len: length, .. } = wc;
        let request = wc.failed_address().map(|address| FailedRequest { opcode, address, length });
        Self::Completion { status, qp_number, id, request }
    }

    /// The errno of a refused verb.
    pub fn errno(&self) -> Option<Errno> {
        match self {
            Self::Verb { errno, .. } => Some(*errno),
            _ => None,
        }
    }

    pub(crate) fn verb(verb: &'static str, errno: Errno, hint: impl Into<String>) -> Self {
        Self::Verb { verb, errno, hint: hint.into() }
    }
}

fn explain(status: WcStatus) -> &'static str {
    match status {
        WcStatus::RETRY_EXCEEDED => {
            ": the peer did not answer. It may have ended, or the address or GID index leads nowhere"
        }
        WcStatus::RNR_RETRY_EXCEEDED => ": the peer has posted no receive",
        WcStatus::REMOTE_ACCESS_ERROR => {
            ": check the remote key, range and access flags. On soft0, the peer's --trace says which"
        }
        WcStatus::REMOTE_INVALID_REQUEST => {
            ": the peer's receive is too short, or its QP does not allow the operation"
        }
        WcStatus::LOCAL_PROTECTION_ERROR => {
            ": check the memory's key, range and protection domain. On soft0, --trace says which"
        }
        WcStatus::LOCAL_LENGTH_ERROR => {
            ": the message is longer than the buffer or the path allows"
        }
        WcStatus::FLUSHED => ": the QP is in the error state, after an earlier failure",
        _ => "",
    }
}

/// Why a request was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PostError {
    /// As many requests are outstanding as the queue, of this depth, holds.
    #[error("the queue holds its {0} requests: poll for completions, then post again")]
    QueueFull(u32),
    /// The proxy has taken nothing from the submission ring for a long time, or is lost.
    #[error("the submission ring stays full: poll to learn whether the device is lost, then retry")]
    RingFull,
    /// The queue pair is in this state, which takes no such request.
    #[error("the QP is in state \"{0}\" and cannot take the request yet")]
    WrongState(QpState),
    /// The transport lacks the operation.
    #[error("{0} is unsupported on {1}")]
    Unsupported(Opcode, QpType),
    /// The scatter/gather list is too long.
    #[error("{count} scatter/gather entries, and the queue was created for {max}")]
    TooManyEntries {
        /// The list's length.
        count: u32,
        /// The queue's limit.
        max: u32,
    },
    /// The inline data is too long.
    #[error("{length} inline bytes, and the QP was created for {max}")]
    InlineTooLong {
        /// The data's length.
        length: u32,
        /// The queue pair's limit.
        max: u32,
    },
    /// Only a SEND or a WRITE can carry inline data.
    #[error("{0} cannot carry inline data")]
    NotInlinable(Opcode),
    /// An atomic needs 8 local bytes in one piece, and a remote address that is a multiple of 8.
    #[error("an atomic needs one 8-byte buffer, and a remote address aligned to 8")]
    BadAtomic,
    /// The request's target does not suit its operation.
    #[error("the target does not suit {0}")]
    WrongTarget(Opcode),
    /// The address handle, window or region comes from another context.
    #[error("the request names an object of another context")]
    OtherContext,
    /// The queue pair has no receive queue of its own.
    #[error("the QP uses a shared receive queue: post the receive there")]
    UsesSharedQueue,
}
