//! What the latency and bandwidth benchmarks share in the guest. Their loops are in `bench-lat` and
//! `bench-bw`.
//!
//! The host turns flags into [`Settings`], and an image answers with [`report`] records. As in
//! perftest, a run has two ends, the client and the server. A guest holds one of them or both.
//!
//! | to follow | read |
//! |---|---|
//! | the set-up, in stock perftest's order | [`bench`](mod@bench) |
//! | the protocol with a remote peer | [`peer`], `key` and `negotiation`, and `control` for what carries it |
//! | connecting with `-R` | `rdma_cm` |
//! | one end's verbs | [`endpoint`], [`post`] |
//! | waiting, and the measured window | [`run`], `burst` |
//! | the payloads of `--verify` | [`pattern`] |
#![no_std]

extern crate alloc;

pub mod bench;
mod burst;
mod control;
pub mod endpoint;
mod failure;
mod key;
mod negotiation;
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
    LAST_SIZE, LAST_STOCK_SIZE, MAX_FLOW_LABELS, MAX_INLINE, Role, SERVER_NAME, SOURCE_NAME,
    Settings, Transport, Verb,
};
