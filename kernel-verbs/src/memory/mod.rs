//! The three kinds of memory: exclusive buffers, read-only buffers, and regions that peers reach.

mod buffer;
mod racing;
mod range;
mod region;
mod shared;
mod source;

pub use buffer::{Buffer, Buffers};
pub use region::{MemoryWindow, Region, RegionSlice};
pub use shared::{SharedBuffer, SharedSlice};
pub use source::{Inline, Sink, Source};
