//! perftest's benchmarks on `kernel-verbs`.
//!
//! The launcher turns flags into [`Settings`], and an image answers with [`report`] records.
//!
//! | to follow | read |
//! |---|---|
//! | the order of a run, which is stock perftest's | `bench`, then `latency` or `bandwidth` |
//! | what is said to the peer | `peer`, `key`, and `line` for how it travels |
//! | connecting with `-R` | `manager` |
//! | one end's verbs | `end`, `post` |
//! | waiting, and the measured window | `run` |
//! | the figures | `statistics` |
#![no_std]

extern crate alloc;

mod bandwidth;
mod bench;
mod control;
mod endpoint;
mod failure;
mod key;
mod latency;
mod pattern;
mod peer;
mod placement;
mod post;
mod rdma_cm;
pub mod report;
mod run;
mod settings;
mod statistics;
mod timeouts;

pub use failure::Failure;
pub use key::Key;
pub use settings::{
    AtomicKind, ISOLATED_DEVICE, Kind, MAX_INLINE, MAX_SIZE, Role, SERVER_NAME, Settings,
    Transport, Verb,
};
pub use statistics::EXACT_SAMPLES;

/// Runs the latency benchmark that the encoded `settings` describe, and writes its records to `out`.
pub fn measure_latency(settings: &str, out: &mut dyn FnMut(&[u8])) -> Result<(), Failure> {
    bench::run(settings, out, latency::measure)
}

/// Runs the bandwidth benchmark that the encoded `settings` describe, and writes its records to `out`.
pub fn measure_bandwidth(settings: &str, out: &mut dyn FnMut(&[u8])) -> Result<(), Failure> {
    bench::run(settings, out, bandwidth::measure)
}
