//! The contract between a guest and the proxy. `docs/abi.md` specifies it in prose.
//!
//! | module | what it fixes |
//! |---|---|
//! | [`verbs`] | the vocabulary of verbs: attributes, flags, completions, events |
//! | [`mailbox`] | the shared page: version, status, and one hypercall at a time |
//! | [`command`], [`addressing`] | the hypercalls and their replies |
//! | [`submission`], [`completion`] | the rings of the data path |
//! | [`sleep`] | how a side goes to sleep without losing a wake-up |
//! | [`ready`] | how a guest learns which of its objects have changed |
//! | [`shared`] | access to memory that the other side may write at any moment |
//!
//! Applications use `kernel-verbs`, which re-exports what they need. The layouts are stable;
//! the Rust items outside [`verbs`] serve the two sides and may change with them.
#![no_std]

#[macro_use]
mod macros;

pub mod addressing;
pub mod command;
pub mod completion;
pub mod mailbox;
pub mod ready;
mod ring;
pub mod shared;
pub mod sleep;
pub mod submission;
pub mod verbs;

pub use ring::{CONTROL_BYTES, RingMemory};

/// The version of the boundary that this crate describes.
pub const VERSION: u32 = 1;

/// The oldest version that a proxy built from this crate still serves.
pub const OLDEST_VERSION: u32 = 1;

/// The granule of page runs, in bytes.
pub const PAGE_BYTES: u64 = 4096;

wire_struct! {
    /// Names an object of one context: a table index and a generation. Zero names nothing.
    #[derive(Hash, PartialOrd, Ord)]
    pub struct Handle {
        /// Opaque to the guest.
        pub bits: u32,
    }
}

impl Handle {
    /// The handle that names nothing.
    pub const NONE: Self = Self { bits: 0 };
}
