//! Serves verbs to untrusted guests from one RDMA device, on one thread.
//!
//! | to follow | read |
//! |---|---|
//! | the loop, and when it sleeps | `server`, `spin` |
//! | a request, from the ring to the device | `submit` |
//! | a completion, from the device to the ring | `relay` |
//! | a hypercall | `guest`, then `control` |
//! | the path cache | [`univerbs_paths`] |
//! | how a guest comes and goes | [`client`], `sessions` |
//! | what a device must do | [`univerbs_device`] |

pub mod client;
mod context;
mod control;
mod guest;
mod handles;
mod mapped;
mod protocol;
mod quota;
mod ram;
mod relay;
mod server;
mod sessions;
mod spin;
mod streams;
mod submit;

pub use kernel_verbs_abi::mailbox::DataPath;
pub use protocol::{Grant, GuestStatus, PortAddress, Segment, Status, Traffic};
pub use quota::Quotas;
pub use server::{Config, Proxy};
use univerbs_paths::{CacheEntry, PathCache};

/// The most guests that one proxy serves at a time.
pub const MAX_GUESTS: usize = 256;
