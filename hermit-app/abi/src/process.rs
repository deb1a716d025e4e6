//! How a Linux program reaches the hypercall device when it runs as a process.
//!
//! Each process connects to a socket of the launcher, and is a guest until it closes the connection.
//! The launcher sends one packet. That is either [`ATTACHED`] with four descriptors (the RAM file,
//! the mailbox, the doorbell and the interrupt), or the reason for a refusal, in UTF-8. An offset in
//! the RAM file is a guest-physical address.

/// The environment variable that names the launcher's directory.
pub const DIRECTORY_VARIABLE: &str = "UNIVERBS_DIRECTORY";
/// The name of the `SOCK_SEQPACKET` socket in that directory.
pub const SOCKET: &str = "attach";
/// The packet that comes with the descriptors.
pub const ATTACHED: &[u8] = b"attached";
