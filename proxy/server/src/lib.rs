//! Serves verbs to untrusted guests from one RDMA device.
//!
//! | to follow | read |
//! |---|---|
//! | the loop, and when it sleeps | `server`, `spin` |
//! | one turn of the loop | `guests`, then `guest` |
//! | a request, from the ring to the device | `submit` |
//! | a completion, from the device to the ring | `relay` |
//! | a hypercall | `control` |
//! | what `--trace` and `--status` show | `trace`, `survey` |
//! | how a guest comes and goes | [`client`], `listener`, `requests`, `guests` |
//! | the service, and its worker processes | [`service`], `supervisor`, [`sandbox`], `log` |
//! | what a device must do | [`univerbs_device`] |
//! | the path cache | [`univerbs_paths`] |

mod background;
pub mod client;
mod context;
mod control;
mod guest;
mod guests;
mod handles;
mod host;
mod listener;
mod log;
mod mapped;
mod poller;
mod protocol;
mod quota;
mod ram;
mod relay;
mod requests;
pub mod sandbox;
mod server;
pub mod service;
mod spin;
mod status;
mod streams;
mod submit;
mod supervisor;
mod survey;
mod trace;
mod violation;

pub use kernel_verbs_abi::mailbox::DataPath;
pub use listener::Connector;
pub use protocol::{Grant, MAX_GUESTS, Rank, Segment, new_socket};
pub use quota::Quotas;
pub use server::{Config, Proxy};
pub use status::{GuestStatus, QpStatus, Status, Traffic};
pub use univerbs_paths::PortAddress;
