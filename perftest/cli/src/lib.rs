//! The host's half of the benchmarks. It boots nothing: its caller gives the settings to a guest,
//! and passes the guest's output to a [`Report`].
//!
//! | to follow | read |
//! |---|---|
//! | the command line | `flags` and `values`, and `unused` for perftest's other flags |
//! | how flags become settings | `refusals`, `overrides`, `rules`, `target` |
//! | how a guest's records become results | `report`, `results`, `machine` |
//! | how results are printed | `table`, `json`, `csv`, `out_json` |
//! | charts of saved results | [`plot`] |

mod csv;
mod error;
mod flags;
mod json;
mod machine;
mod out_json;
mod overrides;
pub mod plot;
mod refusals;
mod report;
mod results;
mod rules;
mod stderr;
mod table;
mod target;
mod unused;
mod values;

pub use error::Usage;
pub use flags::{BANDWIDTH_EXAMPLES, Flags, LATENCY_EXAMPLES, hide_for};
pub use report::{INTERRUPTED, Report, report_failure};
pub use results::{GuestInfo, Placement};
pub use rules::{Benchmark, settle};
pub use target::Target;
