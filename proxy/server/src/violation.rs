//! A breach of the protocol, for which the proxy detaches a guest.

/// What the guest did. It holds numbers that the guest chose, but none of its text.
pub(crate) type Violation = String;
