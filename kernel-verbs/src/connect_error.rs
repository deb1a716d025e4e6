//! How connecting by address fails.

use alloc::vec::Vec;
use core::fmt;

use kernel_verbs_abi::verbs::Errno;

/// Why there is no connection, or none any more. A deadline gives
/// [`Error::TimedOut`](crate::Error::TimedOut).
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// Nothing listens at the address.
    #[error("nothing listens there: start the server first")]
    NoListener,
    /// The peer said no, with this private data. The fabric does not carry its length, so it is padded
    /// with zeros, which `{:?}` leaves out. A listener that closes, dies or has a full backlog
    /// rejects with zeros only.
    #[error("the peer rejected the connection, or closed its listener")]
    Rejected(Vec<u8>),
    /// The connecting side gave up, or died, before it had an answer.
    #[error("the peer gave up during the handshake")]
    Abandoned,
    /// The peer has disconnected, or died.
    #[error("the peer has disconnected")]
    Disconnected,
    /// The address or the route could not be resolved on this device, or nobody answered.
    #[error("{cause} ({errno}): check the address, and that it belongs to this device's network")]
    #[non_exhaustive]
    Unreachable {
        /// Which of those it was.
        cause: &'static str,
        /// The host's reason.
        errno: Errno,
    },
    /// The peer's connection manager refused, with this InfiniBand reason code.
    #[error("the peer's connection manager refused with reason {0}")]
    Refused(i32),
}

impl fmt::Debug for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoListener => f.write_str("NoListener"),
            Self::Rejected(padded) => {
                let length = padded.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
                write!(f, "Rejected(b\"{}\")", padded[..length].escape_ascii())
            }
            Self::Abandoned => f.write_str("Abandoned"),
            Self::Disconnected => f.write_str("Disconnected"),
            Self::Unreachable { cause, errno } => {
                f.debug_struct("Unreachable").field("cause", cause).field("errno", errno).finish()
            }
            Self::Refused(reason) => f.debug_tuple("Refused").field(reason).finish(),
        }
    }
}
