//! The hypercalls, by which a guest asks the proxy for everything but posts and polls.
//!
//! Each has a number, a record for its command and a record for its reply. What has no fixed length,
//! such as a list of pages or a name, follows the record from the next multiple of 8 bytes, and is
//! called the *tail*. The record and the tail together are the *body* in the mailbox.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Handle;
use crate::addressing::*;
use crate::verbs::{
    Access, AddressAttr, DeviceAttr, EventKind, Gid, GidEntry, PortAttr, QpAttr, QpAttrMask,
    QpCapacity, QpType, SrqAttr,
};

/// The most streams that a guest can have. A *stream* is a TCP socket that the launcher grants it.
pub const MAX_STREAMS: usize = 64;
/// The most bytes that one hypercall moves on a stream.
pub const MAX_STREAM_BYTES: usize = 16 << 10;

/// The most bytes that one rank gives to a meeting of its job.
pub const MAX_PART_BYTES: usize = 4096;

/// A record that a guest sends as a hypercall.
pub trait Command: FromBytes + IntoBytes + Immutable {
    /// Its number.
    const VERB: Verb;
    /// The record that answers it.
    type Reply: FromBytes + IntoBytes + Immutable;
}

/// Where the tail starts in a body that begins with a `T`.
pub const fn tail_offset<T>() -> usize {
    size_of::<T>().next_multiple_of(8)
}

macro_rules! commands {
    ($($verb:ident = $code:literal, $phrase:literal, $command:ident -> $reply:ty;)*) => {
        wire_enum! {
            /// The number of a hypercall.
            pub struct Verb(u32) { $($verb = $code, $phrase;)* }
        }
        $(impl Command for $command {
            const VERB: Verb = Verb::$verb;
            type Reply = $reply;
        })*
    };
}

commands! {
    HELLO = 1, "handshake", Hello -> ();
    READ_CLOCK = 2, "read_clock", ReadClock -> u64;
    DRAIN = 3, "drain", Drain -> ();
    OPEN = 4, "open_device", Open -> Handle;
    DESTROY = 5, "destroy", Destroy -> ();
    QUERY_DEVICE = 6, "query_device", QueryDevice -> DeviceAttr;
    QUERY_PORT = 7, "query_port", QueryPort -> PortAttr;
    QUERY_GID = 8, "query_gid", QueryGid -> GidEntry;
    QUERY_PKEY = 9, "query_pkey", QueryPkey -> u16;
    ALLOC_PD = 10, "alloc_pd", AllocPd -> Handle;
    REGISTER_MEMORY = 11, "reg_mr", RegisterMemory -> Keys;
    ALLOC_WINDOW = 12, "alloc_mw", AllocWindow -> Keys;
    CREATE_CQ = 13, "create_cq", CreateCq -> Handle;
    RESIZE_CQ = 14, "resize_cq", ResizeCq -> ();
    CREATE_QP = 15, "create_qp", CreateQp -> CreatedQp;
    MODIFY_QP = 16, "modify_qp", ModifyQp -> ();
    QUERY_QP = 17, "query_qp", QueryQp -> QpAttr;
    CREATE_SRQ = 18, "create_srq", CreateSrq -> Handle;
    SET_SRQ_LIMIT = 19, "modify_srq", SetSrqLimit -> ();
    QUERY_SRQ = 20, "query_srq", QuerySrq -> SrqAttr;
    CREATE_AH = 21, "create_ah", CreateAh -> Handle;
    ATTACH_MULTICAST = 22, "attach_mcast", AttachMulticast -> ();
    DETACH_MULTICAST = 23, "detach_mcast", DetachMulticast -> ();
    NEXT_EVENT = 24, "get_async_event", NextEvent -> Event;
    OPEN_STREAM = 25, "open_stream", OpenStream -> ();
    READ_STREAM = 26, "read_stream", ReadStream -> ();
    WRITE_STREAM = 27, "write_stream", WriteStream -> u32;
    CLOSE_STREAM = 28, "close_stream", CloseStream -> ();
    CM_RESOLVE = 29, "rdma_resolve_addr", CmResolve -> Handle;
    CM_LISTEN = 30, "rdma_listen", CmListen -> Handle;
    CM_QP_ATTR = 31, "rdma_init_qp_attr", CmQpAttr -> QpChange;
    CM_STEP = 32, "rdma_cm", CmStep -> ();
    CM_NEXT_EVENT = 33, "rdma_get_cm_event", CmNextEvent -> CmEvent;
    RESOLVE_PATH = 34, "resolve_path", ResolvePath -> PathRecord;
    OPEN_RING = 35, "open_ring", OpenRing -> ();
    WATCH_CQ = 36, "watch_cq", WatchCq -> ();
    CM_GET_ADDR_INFO = 37, "rdma_getaddrinfo", CmGetAddrInfo -> SocketAddress;
    CM_CREATE_ID = 38, "rdma_create_id", CmCreateId -> Handle;
    CM_BIND_ADDR = 39, "rdma_bind_addr", CmBindAddr -> ();
    CM_RESOLVE_ADDR = 40, "rdma_resolve_addr", CmResolveAddr -> ();
    CM_RESOLVE_ROUTE = 41, "rdma_resolve_route", CmResolveRoute -> ();
    CM_LISTEN_ON = 42, "rdma_listen", CmListenOn -> ();
    CM_QUERY_ID = 43, "rdma_get_local_addr", CmQueryId -> CmIdAttr;
    CM_SET_OPTION = 44, "rdma_set_option", CmSetOption -> ();
    CM_JOIN_MULTICAST = 45, "rdma_join_multicast", CmJoinMulticast -> ();
    CM_LEAVE_MULTICAST = 46, "rdma_leave_multicast", CmLeaveMulticast -> ();
    CM_GET_EVENT = 47, "rdma_get_cm_event", CmGetEvent -> CmEventRecord;
    ALLOC_TYPE_1_WINDOW = 48, "alloc_mw", AllocType1Window -> Keys;
    SWAP_KEYS = 49, "rereg_mr", SwapKeys -> ();
    QUERY_JOB = 50, "query_job", QueryJob -> JobAttr;
}

wire_enum! {
    /// A kind of object.
    pub struct ObjectKind(u32) {
        CONTEXT = 1, "context";
        PD = 2, "protection domain";
        MR = 3, "memory region";
        MW = 4, "memory window";
        CQ = 5, "completion queue";
        QP = 6, "queue pair";
        SRQ = 7, "shared receive queue";
        AH = 8, "address handle";
        PORT = 9, "port";
        CM_ID = 10, "connection or listener";
    }
}

wire_struct! {
    /// Physically contiguous pages. A tail of these lists, in order, the pages under a range.
    pub struct PageRun {
        /// The guest-physical address of the first page.
        pub address: u64,
        /// How many pages.
        pub pages: u64,
    }

    /// Where a zeroed ring lies. The command's tail is its page runs.
    pub struct RingLocation {
        /// Its offset in the first page, a multiple of 64.
        pub offset: u32,
        /// Its slots, a power of two.
        pub slots: u32,
    }

    /// Must come first. Proves that both sides speak one version and see one memory.
    pub struct Hello {
        /// The guest's ABI version.
        pub version: u64,
        /// The guest-physical address of an aligned word.
        pub probe_address: u64,
        /// The hard-to-guess value that the guest stored there.
        pub probe_value: u64,
    }

    /// Reads the host's monotonic clock, in nanoseconds.
    pub struct ReadClock {}

    /// Makes the proxy take the posted requests and fill the completion rings, as any hypercall
    /// does, and nothing else. On the hypercall data path it follows each post and precedes each poll.
    pub struct Drain {}

    /// Opens a context.
    #[doc(alias = "ibv_open_device")]
    pub struct Open {
        /// Its submission ring.
        pub ring: RingLocation,
    }

    /// Gives a context one more submission ring, so that its threads need not share one. The ring
    /// lasts until the context is destroyed.
    pub struct OpenRing {
        /// The ring.
        pub ring: RingLocation,
    }

    /// Destroys an object that nothing else uses, or a context with all that is in it.
    pub struct Destroy {
        /// Its kind.
        pub kind: ObjectKind,
        /// The object.
        pub object: Handle,
    }

    /// Asks for the device's identity and limits.
    #[doc(alias = "ibv_query_device")]
    pub struct QueryDevice {}

    /// Asks for a port's state.
    #[doc(alias = "ibv_query_port")]
    pub struct QueryPort {
        /// The port, from 1.
        pub port: u32,
    }

    /// Asks for an entry of a port's GID table.
    #[doc(alias = "ibv_query_gid")]
    pub struct QueryGid {
        /// The port, from 1.
        pub port: u32,
        /// The entry.
        pub index: u32,
    }

    /// Asks for an entry of a port's P_Key table.
    #[doc(alias = "ibv_query_pkey")]
    pub struct QueryPkey {
        /// The port, from 1.
        pub port: u32,
        /// The entry.
        pub index: u32,
    }

    /// Allocates a protection domain.
    #[doc(alias = "ibv_alloc_pd")]
    pub struct AllocPd {}

    /// Registers memory. The tail is its page runs.
    #[doc(alias = "ibv_reg_mr")]
    pub struct RegisterMemory {
        /// Its guest-virtual address, by which requests and peers name it.
        pub address: u64,
        /// Its length in bytes.
        pub length: u64,
        /// Its protection domain.
        pub pd: Handle,
        /// What may be done to it.
        pub access: Access,
    }

    /// A new region or window.
    pub struct Keys {
        /// The object.
        pub handle: Handle,
        /// A region's local key.
        pub lkey: u32,
        /// The remote key.
        pub rkey: u32,
    }

    /// Gives each of two regions the other's keys. Neither may have a window bound to it.
    pub struct SwapKeys {
        /// One region.
        pub first: Handle,
        /// The other.
        pub second: Handle,
    }

    /// Allocates a type 1 memory window.
    pub struct AllocType1Window {
        /// Its protection domain.
        pub pd: Handle,
    }

    /// Allocates a type 2 memory window.
    #[doc(alias = "ibv_alloc_mw")]
    pub struct AllocWindow {
        /// Its protection domain.
        pub pd: Handle,
    }

    /// Creates a completion queue.
    #[doc(alias = "ibv_create_cq")]
    pub struct CreateCq {
        /// Entries in the device's queue.
        pub depth: u32,
        /// Its completion ring.
        pub ring: RingLocation,
    }

    /// Resizes a completion queue. Unread completions move to the start of the new ring.
    #[doc(alias = "ibv_resize_cq")]
    pub struct ResizeCq {
        /// The queue.
        pub cq: Handle,
        /// Entries in the device's queue.
        pub depth: u32,
        /// Its new completion ring.
        pub ring: RingLocation,
    }

    /// Asks the proxy to set a completion queue's [ready bit](crate::ready) whenever its ring changes.
    pub struct WatchCq {
        /// The queue.
        pub cq: Handle,
    }

    /// Creates a queue pair, in the reset state.
    #[doc(alias = "ibv_create_qp")]
    pub struct CreateQp {
        /// Its protection domain.
        pub pd: Handle,
        /// Where sends complete.
        pub send_cq: Handle,
        /// Where receives complete.
        pub recv_cq: Handle,
        /// Its shared receive queue, or none.
        pub srq: Handle,
        /// The sizes of its queues.
        pub capacity: QpCapacity,
        /// Its transport.
        pub transport: QpType,
        /// Zero.
        pub reserved: [u8; 3],
    }

    /// A new queue pair.
    pub struct CreatedQp {
        /// The object.
        pub handle: Handle,
        /// Its number on the fabric.
        pub number: u32,
    }

    /// Changes a queue pair's state or attributes.
    #[doc(alias = "ibv_modify_qp")]
    pub struct ModifyQp {
        /// The queue pair.
        pub qp: Handle,
        /// The fields to set.
        pub mask: QpAttrMask,
        /// Their values.
        pub attr: QpAttr,
    }

    /// Asks for a queue pair's state and attributes.
    #[doc(alias = "ibv_query_qp")]
    pub struct QueryQp {
        /// The queue pair.
        pub qp: Handle,
    }

    /// Creates a shared receive queue.
    #[doc(alias = "ibv_create_srq")]
    pub struct CreateSrq {
        /// Its protection domain.
        pub pd: Handle,
        /// Outstanding receives.
        pub max_wr: u32,
        /// Scatter entries in one receive.
        pub max_sge: u32,
    }

    /// Arms the limit event of a shared receive queue.
    #[doc(alias = "ibv_modify_srq")]
    pub struct SetSrqLimit {
        /// The queue.
        pub srq: Handle,
        /// The event fires when fewer receives than this remain.
        pub limit: u32,
    }

    /// Asks for a shared receive queue's sizes and limit.
    #[doc(alias = "ibv_query_srq")]
    pub struct QuerySrq {
        /// The queue.
        pub srq: Handle,
    }

    /// Creates an address handle.
    #[doc(alias = "ibv_create_ah")]
    pub struct CreateAh {
        /// Its protection domain.
        pub pd: Handle,
        /// The way to the destination.
        pub address: AddressAttr,
    }

    /// A UD queue pair and a multicast group.
    pub struct Membership {
        /// The queue pair.
        pub qp: Handle,
        /// The group's GID.
        pub gid: Gid,
        /// The group's LID.
        pub lid: u16,
        /// Zero.
        pub reserved: u16,
    }

    /// Attaches a queue pair to a multicast group.
    #[doc(alias = "ibv_attach_mcast")]
    pub struct AttachMulticast {
        /// The queue pair and the group.
        pub membership: Membership,
    }

    /// Detaches a queue pair from a multicast group.
    #[doc(alias = "ibv_detach_mcast")]
    pub struct DetachMulticast {
        /// The queue pair and the group.
        pub membership: Membership,
    }

    /// Takes the context's oldest asynchronous event, or fails with `EAGAIN`.
    #[doc(alias = "ibv_get_async_event")]
    pub struct NextEvent {}

    /// An asynchronous event.
    #[doc(alias = "ibv_async_event")]
    pub struct Event {
        /// What happened.
        pub kind: EventKind,
        /// To what kind of object. The context stands for the whole device.
        pub subject: ObjectKind,
        /// The object's handle, or the port's number.
        pub object: u32,
    }

    /// Asks for the guest's place in its job. A guest that runs alone is rank 0 of 1.
    pub struct QueryJob {}

    /// A guest's place in its job.
    pub struct JobAttr {
        /// Its number, from 0.
        pub rank: u32,
        /// The number of guests.
        pub size: u32,
        /// The stream on which the ranks meet, if there are several. Each writes one *part*: a length
        /// in 4 bytes, and that many bytes. It then reads the parts of all, in the order of their ranks.
        pub stream: u32,
    }

    /// Opens a granted socket. A listening one accepts its next peer, or fails with `EAGAIN`.
    pub struct OpenStream {
        /// Which socket.
        pub stream: u32,
    }

    /// Reads into the reply's tail, which is empty at the end. Fails with `EAGAIN` if nothing waits.
    pub struct ReadStream {
        /// Which socket.
        pub stream: u32,
        /// The most bytes to read.
        pub length: u32,
    }

    /// Writes the tail, and answers how much of it was taken. Fails with `EAGAIN` if none was.
    pub struct WriteStream {
        /// Which socket.
        pub stream: u32,
    }

    /// Tells the peer that no more will be written. Reading goes on.
    pub struct CloseStream {
        /// Which socket.
        pub stream: u32,
    }
}
