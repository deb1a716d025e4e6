//! The vocabulary of verbs, shared by guests, the proxy and devices.
//!
//! Numeric values equal those of libibverbs wherever it has one.

mod address;
mod device;
mod event;
mod queue;
mod work;

pub use address::{AddressAttr, Gid, GidEntry, GidKind, MULTICAST_QPN};
pub use device::{DeviceAttr, DeviceFeatures, Errno, LinkLayer, Mtu, PortAttr, PortState};
pub use event::EventKind;
pub use queue::{Access, QpAttr, QpAttrMask, QpCapacity, QpState, QpType, SrqAttr};
pub use work::{GRH_BYTES, Opcode, SendFlags, Sge, WcFlags, WcOpcode, WcStatus, WorkCompletion};
