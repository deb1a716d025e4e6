//! What the proxy asks of an RDMA device.
//!
//! The proxy calls a device from one thread, and no call may wait on a guest or a peer. A verb that
//! can take long has a second form, which returns [`Started`].
//!
//! The proxy guarantees:
//! - Every id names a live object, and the objects of one call share a context.
//! - Nothing is destroyed while a QP, SRQ, region, window or address handle depends on it, except
//!   a region under a bound window, and a region or address handle that a posted request names.
//! - A QP leaves its multicast groups before it is destroyed, and a context is empty when closed.
//! - Flags hold known bits only. Depths and list lengths are within [`Device::describe`]'s limits.
//! - A posted request suits its QP's transport, capacity and last requested state. A bind ends its list.
//!
//! Everything else comes from an untrusted guest: keys, addresses, lengths, attribute values, masks,
//! port numbers, and how many requests are outstanding.

mod activity;
mod connections;
mod error;
mod events;
mod ids;
mod mapping;
pub mod rates;
mod request;
mod started;

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::time::Duration;

pub use connections::*;
pub use kernel_verbs_abi::completion::Entry as CqEntry;
pub use kernel_verbs_abi::verbs::*;
pub use request::{Bind, Data, PostRefusal, Posted, ReceiveList, SendList, SendRequest, Target};

pub use crate::activity::{QpActivity, RequestSummary, Setbacks, completion_opcode};
pub use crate::error::{Error, Result};
pub use crate::events::{Event, Progress, Subject};
pub use crate::ids::*;
pub use crate::mapping::{Mapping, copy_racing};
pub use crate::started::{Finish, Job, Started};

/// A new memory region.
#[derive(Clone, Copy, Debug)]
pub struct Registered {
    /// The region.
    pub mr: MrId,
    /// Its local key.
    pub lkey: u32,
    /// Its remote key.
    pub rkey: u32,
}

/// What a queue pair is made of. Only requests flagged as signalled complete on success.
#[derive(Clone, Copy, Debug)]
pub struct QpInit {
    /// Its transport.
    pub transport: QpType,
    /// Where sends complete.
    pub send_cq: CqId,
    /// Where receives complete.
    pub recv_cq: CqId,
    /// Its shared receive queue.
    pub srq: Option<SrqId>,
    /// The least that its queues must hold.
    pub capacity: QpCapacity,
    /// Names it in events.
    pub cookie: Cookie,
}

/// A completion queue overran or failed, and is of no further use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overrun;

/// A device and its ports, as the first guest would find them.
#[derive(Clone, Debug)]
pub struct Description {
    /// The device.
    pub device: DeviceAttr,
    /// Its ports, from port 1 on.
    pub ports: Vec<PortAttr>,
    /// Each limit of `device` that a proxy's quota has lowered, by name, with that quota's flag.
    pub quota_flags: Vec<(String, String)>,
}

impl Description {
    /// Asks `device`.
    pub fn of(device: &mut dyn Device) -> Result<Self> {
        let (attr, context) = (device.describe(), device.open(GuestId(0))?);
        let ports = (1..=attr.port_count as u8)
            .map(|port| device.query_port(context, port))
            .collect::<Result<_>>();
        device.close(context);
        Ok(Self { device: attr, ports: ports?, quota_flags: Vec::new() })
    }

    /// The proxy's flag that has lowered `limit`, a field of [`DeviceAttr`] such as `max_qp_wr`.
    pub fn quota_flag(&self, limit: &str) -> Option<&str> {
        self.quota_flags.iter().find(|(name, _)| name == limit).map(|(_, flag)| flag.as_str())
    }
}

/// An RDMA device. Each method that has a namesake in libibverbs behaves like it.
pub trait Device: Any + Send {
    /// Its identity and limits.
    fn describe(&self) -> DeviceAttr;
    /// Whether registered memory counts against the locked-memory limit.
    fn locks_memory(&self) -> bool;
    /// The mappings that it makes for each send, receive or completion queue.
    fn mappings_per_queue(&self) -> u64 {
        0
    }
    /// How many objects of all kinds are alive, contexts included.
    fn object_count(&self) -> usize;

    /// Whether it was found to be gone from the host. Its verbs then fail with `ENODEV`.
    fn removed(&self) -> bool {
        false
    }

    /// Its connection manager.
    fn connections(&mut self) -> &mut dyn ConnectionManager;

    /// Opens a context. Contexts of one guest share their port addresses.
    fn open(&mut self, guest: GuestId) -> Result<ContextId>;
    /// Closes a context, and releases whatever a failed destruction left in it.
    fn close(&mut self, context: ContextId);
    /// The state of a port.
    fn query_port(&mut self, context: ContextId, port: u8) -> Result<PortAttr>;
    /// An entry of a port's GID table. An unused one is all zeros, not an error.
    fn query_gid(&mut self, context: ContextId, port: u8, index: u32) -> Result<GidEntry>;
    /// An entry of a port's P_Key table, in the machine's byte order.
    fn query_pkey(&mut self, context: ContextId, port: u8, index: u32) -> Result<u16>;

    /// Allocates a protection domain.
    fn alloc_pd(&mut self, context: ContextId) -> Result<PdId>;
    /// Frees a protection domain.
    fn dealloc_pd(&mut self, pd: PdId) -> Result<()>;
    /// Registers `memory` under the address `iova`, which has the same offset in its page.
    fn register(
        &mut self,
        pd: PdId,
        memory: Mapping,
        iova: u64,
        access: Access,
    ) -> Result<Registered>;
    /// Deregisters a region. After success the device never touches its memory again.
    fn deregister(&mut self, mr: MrId) -> Result<()>;
    /// Makes each of two regions' identifiers, with its keys, stand for the other's memory, domain
    /// and access.
    fn swap_keys(&mut self, _first: MrId, _second: MrId) -> Result<()> {
        Err(Error::new(Errno::EOPNOTSUPP, "a region's keys cannot move on this device"))
    }
    /// Allocates a type 2 memory window, and returns its first key too.
    fn alloc_window(&mut self, pd: PdId) -> Result<(MwId, u32)>;
    /// As [`alloc_window`](Self::alloc_window), for type 1. It is asked only of a device that has
    /// [`DeviceFeatures::TYPE_1_WINDOWS`].
    fn alloc_type_1_window(&mut self, _pd: PdId) -> Result<(MwId, u32)> {
        Err(Error::new(Errno::EOPNOTSUPP, "type 1 memory windows are unsupported"))
    }
    /// Frees a memory window, bound or not.
    fn dealloc_window(&mut self, mw: MwId) -> Result<()>;

    /// Creates a completion queue of at least `depth` entries.
    fn create_cq(&mut self, context: ContextId, depth: u32, cookie: Cookie) -> Result<CqId>;
    /// Resizes a completion queue, keeping its completions.
    fn resize_cq(&mut self, cq: CqId, depth: u32) -> Result<()>;
    /// Destroys a completion queue.
    fn destroy_cq(&mut self, cq: CqId) -> Result<()>;

    /// Creates a queue pair, and returns its number too.
    fn create_qp(&mut self, pd: PdId, init: &QpInit) -> Result<(QpId, u32)>;
    /// Changes a queue pair. After a move to reset, its old requests touch no memory.
    fn modify_qp(&mut self, qp: QpId, attr: &QpAttr, mask: QpAttrMask) -> Result<()>;
    /// A queue pair's state and attributes.
    fn query_qp(&mut self, qp: QpId) -> Result<QpAttr>;
    /// What a queue pair is doing.
    fn inspect_qp(&mut self, qp: QpId) -> QpActivity;
    /// Destroys a queue pair. After success its requests touch no memory.
    fn destroy_qp(&mut self, qp: QpId) -> Result<()>;
    /// Adds a UD queue pair to a multicast group that it is not in.
    fn attach_multicast(&mut self, qp: QpId, gid: Gid, lid: u16) -> Result<()>;
    /// Removes a UD queue pair from a multicast group that it is in.
    fn detach_multicast(&mut self, qp: QpId, gid: Gid, lid: u16) -> Result<()>;

    /// Creates a shared receive queue, with its limit off.
    fn create_srq(&mut self, pd: PdId, max_wr: u32, max_sge: u32, cookie: Cookie) -> Result<SrqId>;
    /// Arms the limit event.
    fn set_srq_limit(&mut self, srq: SrqId, limit: u32) -> Result<()>;
    /// A shared receive queue's sizes and limit.
    fn query_srq(&mut self, srq: SrqId) -> Result<SrqAttr>;
    /// Destroys a shared receive queue.
    fn destroy_srq(&mut self, srq: SrqId) -> Result<()>;

    /// Creates an address handle.
    fn create_ah(&mut self, pd: PdId, address: &AddressAttr) -> Result<AhId>;
    /// Destroys an address handle.
    fn destroy_ah(&mut self, ah: AhId) -> Result<()>;

    /// Whether any of the methods below can return [`Started::Slow`].
    fn has_slow_verbs(&self) -> bool {
        false
    }
    /// Starts [`register`](Self::register).
    fn start_register(
        &mut self,
        pd: PdId,
        memory: Mapping,
        iova: u64,
        access: Access,
    ) -> Result<Started<Registered>> {
        self.register(pd, memory, iova, access).map(Started::Done)
    }
    /// Starts [`deregister`](Self::deregister).
    fn start_deregister(&mut self, mr: MrId) -> Result<Started<()>> {
        self.deregister(mr).map(Started::Done)
    }
    /// Starts [`create_cq`](Self::create_cq).
    fn start_create_cq(
        &mut self,
        context: ContextId,
        depth: u32,
        cookie: Cookie,
    ) -> Result<Started<CqId>> {
        self.create_cq(context, depth, cookie).map(Started::Done)
    }
    /// Starts [`create_qp`](Self::create_qp).
    fn start_create_qp(&mut self, pd: PdId, init: &QpInit) -> Result<Started<(QpId, u32)>> {
        self.create_qp(pd, init).map(Started::Done)
    }
    /// Starts [`modify_qp`](Self::modify_qp).
    fn start_modify_qp(
        &mut self,
        qp: QpId,
        attr: &QpAttr,
        mask: QpAttrMask,
    ) -> Result<Started<()>> {
        self.modify_qp(qp, attr, mask).map(Started::Done)
    }
    /// Starts [`create_ah`](Self::create_ah).
    fn start_create_ah(&mut self, pd: PdId, address: &AddressAttr) -> Result<Started<AhId>> {
        self.create_ah(pd, address).map(Started::Done)
    }

    /// Posts `list` in order, and stops at the first request that it refuses. Inline data is
    /// copied before the call returns. The work done inside the call is small and bounded.
    fn post_send(&mut self, qp: QpId, list: &SendList) -> Posted;
    /// Posts `list` in order, and stops at the first receive that it refuses.
    fn post_receive(&mut self, qp: QpId, list: &ReceiveList) -> Posted;
    /// As [`post_receive`](Self::post_receive), on a shared receive queue.
    fn post_shared_receive(&mut self, srq: SrqId, list: &ReceiveList) -> Posted;
    /// Moves completions to the start of `into`, and returns how many.
    fn poll_cq(&mut self, cq: CqId, into: &mut [CqEntry]) -> std::result::Result<usize, Overrun>;

    /// Does a bounded slice of work, fairly among guests, and reports. The proxy calls it on every
    /// turn of its loop, so with nothing to do it costs nanoseconds, however many objects exist.
    fn progress(&mut self) -> &mut Progress;
    /// Makes sure that later completions make [`event_source`](Self::event_source) readable. The
    /// proxy calls `progress` once more before it blocks.
    fn prepare_to_sleep(&mut self) {}
    /// When a timer needs `progress` next.
    fn next_timer(&self) -> Option<Duration> {
        None
    }
    /// A descriptor, fixed for the device's life, that is readable while it has events to collect.
    fn event_source(&self) -> Option<BorrowedFd<'_>> {
        None
    }
    /// Collects, without blocking, what made the event source readable. `progress` reports it.
    fn collect_events(&mut self) {}
}
