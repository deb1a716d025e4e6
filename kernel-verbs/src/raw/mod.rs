//! libibverbs as it is, for kernels and bindings: pointers, keys, attribute masks and lists.
//!
//! [`Context`](crate::Context), [`ProtectionDomain`](crate::ProtectionDomain) and
//! [`AddressHandle`](crate::AddressHandle) serve both layers. The caller keeps memory and objects
//! alive while requests name them. As in libibverbs, any thread may make any call at any time.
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

mod awaited;
mod bindings;
mod circular;
pub mod cm;
mod completions;
pub(crate) mod cq;
mod memory;
mod post;
mod qp;
mod queue_table;
mod segment;
mod sg_list;
mod shared_queue;
mod srq;
mod use_log;
mod work_queue;
mod work_request;

pub use cq::CompletionQueue;
pub use memory::{MemoryRegion, MemoryWindow};
pub use qp::{QpInit, QueuePair};
pub use srq::SharedReceiveQueue;
pub use work_request::{BadRequest, Data, RecvWr, SendWr, Target};

pub(crate) use awaited::AwaitedRequest;
pub(crate) use post::{PostFlags, UseRecorder};
pub(crate) use segment::{Segment, SegmentList};
pub(crate) use sg_list::SgList;
