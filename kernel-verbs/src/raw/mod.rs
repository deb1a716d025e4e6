//! libibverbs as it is, for kernels and bindings: pointers, keys, attribute masks and lists.
//!
//! [`Context`](crate::Context), [`ProtectionDomain`](crate::ProtectionDomain) and
//! [`AddressHandle`](crate::AddressHandle) serve both layers. The caller keeps memory and objects
//! alive while requests name them.
//!
//! ```no_run
//! use kernel_verbs::{Opcode, Remote, SendFlags, raw};
//!
//! fn write(qp: &raw::QueuePair, mr: &raw::MemoryRegion, to: Remote) -> Result<(), raw::BadRequest> {
//!     let sges = [mr.sge(0, 8)];
//!     let mut request = raw::SendWr::new(Opcode::WRITE, raw::Data::Registered(&sges));
//!     (request.target, request.flags) = (raw::Target::Memory(to), SendFlags::SIGNALLED);
//!     // SAFETY: the caller leaves the region alone until the request has completed.
//!     unsafe { qp.post_send(&[request]) }
//! }
//! ```

pub mod cm;
pub(crate) mod cq;
mod memory;
mod post;
mod qp;
mod receive;
mod segment;
mod sg_list;
pub(crate) mod work_queue;

pub use cq::CompletionQueue;
pub use memory::{MemoryRegion, MemoryWindow};
pub use post::{BadRequest, Data, RecvWr, SendWr, Target};
pub use qp::{QpInit, QueuePair};
pub use receive::SharedReceiveQueue;

pub(crate) use qp::Manner;
pub(crate) use receive::ReceiveQueue;
pub(crate) use segment::{Segment, SegmentList};
pub(crate) use sg_list::SgList;
pub(crate) use work_queue::Holder;
