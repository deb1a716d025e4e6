//! Queue pairs whose type carries their transport and how far they are set up.

mod pair;
mod post;
mod setup;
pub mod state;
pub mod transport;

pub use pair::QueuePair;
pub use post::Batch;
pub(crate) use setup::SHORT_RNR_TIMER;
pub use setup::{Connection, QpConfig};
pub use transport::{RC, UC, UD};
