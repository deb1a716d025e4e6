//! How a Linux program reaches the hypercall device when it runs as a unikernel.
//!
//! The auxiliary vector says where the device is mapped. The rest takes system calls whose numbers
//! Linux does not use. They fail as Linux's calls do.

/// Where a position-independent program is loaded, in every run.
pub const PROGRAM_ADDRESS: u64 = 0x5555_5555_4000;

/// The entry of the auxiliary vector that holds the mailbox's address. Linux gives none.
pub const AT_MAILBOX: u64 = 0x7576_0001;
/// The entry that holds the address of the doorbell. Writing a 32-bit zero there rings it.
pub const AT_DOORBELL: u64 = 0x7576_0002;

/// `(nanoseconds)`: waits at most so long for the proxy's interrupt. One that has come since the
/// last call ends it at once.
pub const SLEEP: u32 = 0x7576_0001;
/// `()`: ends the current [`SLEEP`], or else the next.
pub const END_SLEEP: u32 = 0x7576_0002;
/// `(address)`: gives the guest-physical address of a byte, which holds until it is unmapped.
pub const PHYSICAL_ADDRESS: u32 = 0x7576_0003;
/// `(address, length, is_writable)`: keeps the pages of a range from being used for anything else,
/// even if the program unmaps them. It gives a handle.
pub const PIN: u32 = 0x7576_0004;
/// `(handle)`: undoes a [`PIN`].
pub const UNPIN: u32 = 0x7576_0005;
