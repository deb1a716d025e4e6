//! The host's half of the benchmarks. It boots nothing: its caller gives the settings to a guest,
//! and passes the guest's output to a [`Report`].
//!
//! | to follow | read |
//! |---|---|
//! | the command line | `flags`, and `lacking` for the flags that are refused |
//! | how flags become settings | `rules` |
//! | how a guest's records become results | `report`, `results` |
//! | how results are printed | `table`, `json` |
//! | charts of saved results | [`plot`] |

mod error;
mod flags;
mod json;
mod lacking;
pub mod plot;
mod report;
mod results;
mod rules;
mod stderr;
mod table;

pub use error::Usage;
pub use flags::{BANDWIDTH_EXAMPLES, Flags, LATENCY_EXAMPLES, hide_for};
pub use report::{INTERRUPTED, Report};
pub use results::GuestInfo;
pub use rules::{Target, settle};
