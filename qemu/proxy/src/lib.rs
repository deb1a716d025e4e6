//! Serves verbs to untrusted guests from one RDMA device.

pub mod device;
mod mapping;
mod slab;
