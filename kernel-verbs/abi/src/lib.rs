//! The contract between a guest and the proxy, the host process that drives the device for it.
//! `docs/abi.md` specifies the same contract for guests in other languages.
//!
//! The two sides share memory. Control verbs are *hypercalls*: the guest writes a command into the
//! mailbox, and waits for the reply. Work requests and completions go through rings in the guest's
//! RAM, which the other side polls. Only a side that has gone to sleep needs a signal. The guest gives
//! it by writing a device register, the *doorbell*, and the proxy by an interrupt.
//!
//! | module | what it defines |
//! |---|---|
//! | [`verbs`] | the vocabulary of verbs: attributes, flags, completions, events |
//! | [`mailbox`] | the host's shared memory: version, status, and one hypercall at a time |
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

/// The size of the pages in which a guest describes its memory to the proxy.
pub const PAGE_BYTES: u64 = 4096;

wire_struct! {
    /// The number by which a guest names an object of one context. Zero names nothing.
    ///
    /// It holds an index into the proxy's table, and a generation that changes when the entry is
    /// reused, so that the handle of a destroyed object is refused.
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
