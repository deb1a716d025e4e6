//! What a device and its ports say about themselves.

wire_enum! {
    /// Why a verb failed, as Linux numbers it.
    pub struct Errno(u32) {
        EPERM = 1, "not permitted";
        ENOENT = 2, "no such object";
        EIO = 5, "input/output error";
        EAGAIN = 11, "try again";
        ENOMEM = 12, "out of memory";
        EACCES = 13, "permission denied";
        EFAULT = 14, "bad address";
        EBUSY = 16, "still in use";
        ENODEV = 19, "no such device";
        EINVAL = 22, "invalid argument";
        ENOSPC = 28, "no space left";
        EPIPE = 32, "closed by the peer";
        EPROTO = 71, "protocol error";
        EOPNOTSUPP = 95, "unsupported";
        EADDRINUSE = 98, "address in use";
        EADDRNOTAVAIL = 99, "address not available";
        ENETDOWN = 100, "network down";
        ENETUNREACH = 101, "network unreachable";
        ECONNRESET = 104, "connection reset";
        ETIMEDOUT = 110, "timed out";
        ECONNREFUSED = 111, "connection refused";
        EHOSTUNREACH = 113, "host unreachable";
        EDQUOT = 122, "quota exceeded";
    }
}

wire_enum! {
    /// A path MTU (`ibv_mtu`).
    #[doc(alias = "ibv_mtu")]
    pub struct Mtu(u8) {
        B256 = 1, "256";
        B512 = 2, "512";
        B1024 = 3, "1024";
        B2048 = 4, "2048";
        B4096 = 5, "4096";
    }
}

impl Mtu {
    /// The size in bytes, or zero for an unknown code.
    pub const fn bytes(self) -> u32 {
        match self.0 {
            1..=5 => 128 << self.0,
            _ => 0,
        }
    }

    /// The MTU of exactly `bytes`, if there is one.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        (1..=5).map(Self).find(|mtu| mtu.bytes() == bytes)
    }
}

wire_enum! {
    /// The logical state of a port (`ibv_port_state`).
    #[doc(alias = "ibv_port_state")]
    pub struct PortState(u8) {
        DOWN = 1, "down";
        INIT = 2, "initializing";
        ARMED = 3, "armed";
        ACTIVE = 4, "active";
        ACTIVE_DEFER = 5, "active, deferring";
    }
}

wire_enum! {
    /// What a port is plugged into.
    pub struct LinkLayer(u8) {
        INFINIBAND = 1, "InfiniBand";
        ETHERNET = 2, "Ethernet";
    }
}

wire_flags! {
    /// Optional abilities of a device.
    pub struct DeviceFeatures(u32) {
        /// Fetch-and-add and compare-and-swap.
        const ATOMICS = 1;
        /// Type 2 memory windows, with local and remote invalidation.
        const MEMORY_WINDOWS = 1 << 1;
        /// A peer's WRITE or atomic wakes a guest that waits for its memory to change. Without this
        /// such a guest has to wake by a timer and look.
        const WAKES_MEMORY_WATCHERS = 1 << 2;
        /// The last byte of a message becomes visible after all the others.
        const LAST_BYTE_LAST = 1 << 3;
        /// Every address needs a GRH, on InfiniBand too (`IBV_QPF_GRH_REQUIRED`).
        const GRH_REQUIRED = 1 << 4;
        /// Type 1 memory windows.
        const TYPE_1_WINDOWS = 1 << 5;
    }
}

wire_struct! {
    /// A device's identity and limits (`ibv_device_attr`), lowered to the guest's quotas.
    #[doc(alias = "ibv_device_attr")]
    pub struct DeviceAttr {
        /// The name, padded with zeros. See [`DeviceAttr::name`].
        pub name: [u8; 64],
        /// The firmware version, padded with zeros.
        pub firmware: [u8; 64],
        /// The node GUID, as a number.
        pub node_guid: u64,
        /// The largest registration, in bytes.
        pub max_mr_size: u64,
        /// The vendor's IEEE OUI.
        pub vendor_id: u32,
        /// The vendor's part number.
        pub vendor_part_id: u32,
        /// Optional abilities.
        pub features: DeviceFeatures,
        /// Queue pairs.
        pub max_qp: u32,
        /// Outstanding requests on one work queue.
        pub max_qp_wr: u32,
        /// Scatter/gather entries in one request.
        pub max_sge: u32,
        /// Scatter entries in one READ.
        pub max_sge_rd: u32,
        /// Completion queues.
        pub max_cq: u32,
        /// Entries in one completion queue.
        pub max_cqe: u32,
        /// Memory regions.
        pub max_mr: u32,
        /// Protection domains.
        pub max_pd: u32,
        /// READs and atomics that one QP can have outstanding as the target.
        pub max_qp_rd_atom: u32,
        /// READs and atomics that one QP can have outstanding as the initiator.
        pub max_qp_init_rd_atom: u32,
        /// Memory windows.
        pub max_mw: u32,
        /// Multicast groups.
        pub max_mcast_grp: u32,
        /// QPs in one multicast group.
        pub max_mcast_qp_attach: u32,
        /// Address handles.
        pub max_ah: u32,
        /// Shared receive queues.
        pub max_srq: u32,
        /// Outstanding receives on one shared receive queue.
        pub max_srq_wr: u32,
        /// Scatter entries in one shared receive.
        pub max_srq_sge: u32,
        /// Ports, which are numbered from 1.
        pub port_count: u32,
        /// Zero.
        pub reserved: u32,
    }

    /// The state of one port (`ibv_port_attr`).
    #[doc(alias = "ibv_port_attr")]
    pub struct PortAttr {
        /// The largest message, in bytes.
        pub max_message_size: u32,
        /// Entries in the GID table, used or not.
        pub gid_table_len: u32,
        /// Entries in the P_Key table.
        pub pkey_table_len: u16,
        /// The base LID. Zero on RoCE.
        pub lid: u16,
        /// The subnet manager's LID.
        pub sm_lid: u16,
        /// The logical state.
        pub state: PortState,
        /// The largest MTU that the port supports.
        pub max_mtu: Mtu,
        /// The MTU in effect.
        pub active_mtu: Mtu,
        /// InfiniBand or Ethernet.
        pub link_layer: LinkLayer,
        /// How many low bits of a LID select a path.
        pub lmc: u8,
        /// The subnet's propagation delay, as 4.096 µs × 2^value.
        pub subnet_timeout: u8,
        /// The width code of libibverbs.
        pub active_width: u8,
        /// The speed code of libibverbs.
        pub active_speed: u8,
        /// The physical state code of libibverbs.
        pub physical_state: u8,
        /// Nonzero if paths from this port were preloaded.
        pub has_paths: u8,
    }
}

impl DeviceAttr {
    /// The name, such as `soft0` or `mlx5_0`.
    pub fn name(&self) -> &str {
        padded_text(&self.name)
    }

    /// The firmware version.
    pub fn firmware(&self) -> &str {
        padded_text(&self.firmware)
    }
}

fn padded_text(field: &[u8]) -> &str {
    field.utf8_chunks().next().map_or("", |chunk| chunk.valid()).trim_end_matches('\0')
}
