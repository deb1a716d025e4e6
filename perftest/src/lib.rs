//! What the latency and bandwidth benchmarks share in the guest. Their loops are in `bench-lat` and
//! `bench-bw`.
//!
//! The host turns flags into [`Settings`], and an image answers with [`report`] records. As in
//! perftest, a run has two ends, the client and the server. A guest holds one of them or both.
//!
//! | to follow | read |
//! |---|---|
//! | the set-up, in stock perftest's order | [`bench`](mod@bench) |
//! | the protocol with a remote peer | [`peer`] and `key`, and `control` for what carries it |
//! | connecting with `-R` | `rdma_cm` |
//! | one end's verbs | [`endpoint`], [`post`] |
//! | waiting, and the measured window | [`run`] |
//! | the payloads of `--verify` | [`pattern`] |
#![no_std]

extern crate alloc;

pub mod bench;
mod control;
pub mod endpoint;
mod failure;
mod key;
pub mod pattern;
pub mod peer;
pub mod placement;
pub mod post;
mod rdma_cm;
pub mod report;
pub mod run;
mod settings;
mod timeouts;

pub use failure::{Failure, Result, unless_stopped};
pub use key::Key;
pub use settings::{
    AtomicKind, CACHE_LINE, CYCLE_BYTES, EXACT_SAMPLES, HISTOGRAM_BYTES, ISOLATED_DEVICE, Kind,
    MAX_INLINE, MAX_SIZE, Role, SERVER_NAME, Settings, Transport, Verb, kept_samples,
};
