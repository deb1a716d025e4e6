//! Work requests and their completions.

use super::QpType;

/// Every UD receive begins with this many bytes of room for the global route header.
pub const GRH_BYTES: usize = 40;

wire_enum! {
    /// The operation of a request on a send queue (`ibv_wr_opcode`).
    #[doc(alias = "ibv_wr_opcode")]
    pub struct Opcode(u8) {
        #[doc(alias = "IBV_WR_RDMA_WRITE")]
        WRITE = 0, "WRITE";
        #[doc(alias = "IBV_WR_RDMA_WRITE_WITH_IMM")]
        WRITE_WITH_IMMEDIATE = 1, "WRITE with immediate";
        #[doc(alias = "IBV_WR_SEND")]
        SEND = 2, "SEND";
        #[doc(alias = "IBV_WR_SEND_WITH_IMM")]
        SEND_WITH_IMMEDIATE = 3, "SEND with immediate";
        #[doc(alias = "IBV_WR_RDMA_READ")]
        READ = 4, "READ";
        #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
        COMPARE_SWAP = 5, "compare-and-swap";
        #[doc(alias = "IBV_WR_ATOMIC_FETCH_AND_ADD")]
        FETCH_ADD = 6, "fetch-and-add";
        #[doc(alias = "IBV_WR_LOCAL_INV")]
        LOCAL_INVALIDATE = 7, "local invalidate";
        #[doc(alias = "IBV_WR_BIND_MW")]
        BIND_WINDOW = 8, "bind window";
        #[doc(alias = "IBV_WR_SEND_WITH_INV")]
        SEND_WITH_INVALIDATE = 9, "SEND with invalidate";
    }
}

impl Opcode {
    /// Whether `transport` has this operation.
    #[inline]
    pub const fn runs_on(self, transport: QpType) -> bool {
        match self {
            Self::SEND | Self::SEND_WITH_IMMEDIATE => true,
            Self::WRITE
            | Self::WRITE_WITH_IMMEDIATE
            | Self::LOCAL_INVALIDATE
            | Self::BIND_WINDOW => !matches!(transport, QpType::UD),
            Self::READ | Self::COMPARE_SWAP | Self::FETCH_ADD | Self::SEND_WITH_INVALIDATE => {
                matches!(transport, QpType::RC)
            }
            _ => false,
        }
    }

    /// Whether this is a SEND or a WRITE, whose data may travel inline.
    #[inline]
    pub const fn carries_data(self) -> bool {
        self.0 <= Self::SEND_WITH_IMMEDIATE.0 || self.0 == Self::SEND_WITH_INVALIDATE.0
    }

    /// Whether this is one of the two atomics.
    #[inline]
    pub const fn is_atomic(self) -> bool {
        matches!(self, Self::COMPARE_SWAP | Self::FETCH_ADD)
    }
}

wire_flags! {
    /// Options of a request on a send queue (`ibv_send_flags`).
    #[doc(alias = "ibv_send_flags")]
    pub struct SendFlags(u8) {
        /// Start only after earlier READs and atomics have finished.
        #[doc(alias = "IBV_SEND_FENCE")]
        const FENCE = 1;
        /// Give a completion on success too.
        #[doc(alias = "IBV_SEND_SIGNALED")]
        const SIGNALLED = 1 << 1;
        /// Wake a receiver that waits for solicited completions.
        #[doc(alias = "IBV_SEND_SOLICITED")]
        const SOLICITED = 1 << 2;
        /// Copy the data at the post.
        #[doc(alias = "IBV_SEND_INLINE")]
        const INLINE = 1 << 3;
    }
}

wire_enum! {
    /// The outcome of a work request (`ibv_wc_status`).
    #[doc(alias = "ibv_wc_status")]
    pub struct WcStatus(u8) {
        #[doc(alias = "IBV_WC_SUCCESS")]
        SUCCESS = 0, "success";
        #[doc(alias = "IBV_WC_LOC_LEN_ERR")]
        LOCAL_LENGTH_ERROR = 1, "local length error";
        #[doc(alias = "IBV_WC_LOC_QP_OP_ERR")]
        LOCAL_QP_OPERATION_ERROR = 2, "local QP operation error";
        #[doc(alias = "IBV_WC_LOC_PROT_ERR")]
        LOCAL_PROTECTION_ERROR = 4, "local protection error";
        #[doc(alias = "IBV_WC_WR_FLUSH_ERR")]
        FLUSHED = 5, "flushed";
        #[doc(alias = "IBV_WC_MW_BIND_ERR")]
        WINDOW_BIND_ERROR = 6, "memory window bind error";
        #[doc(alias = "IBV_WC_BAD_RESP_ERR")]
        BAD_RESPONSE = 7, "bad response";
        #[doc(alias = "IBV_WC_LOC_ACCESS_ERR")]
        LOCAL_ACCESS_ERROR = 8, "local access error";
        #[doc(alias = "IBV_WC_REM_INV_REQ_ERR")]
        REMOTE_INVALID_REQUEST = 9, "remote invalid request";
        #[doc(alias = "IBV_WC_REM_ACCESS_ERR")]
        REMOTE_ACCESS_ERROR = 10, "remote access error";
        #[doc(alias = "IBV_WC_REM_OP_ERR")]
        REMOTE_OPERATION_ERROR = 11, "remote operation error";
        #[doc(alias = "IBV_WC_RETRY_EXC_ERR")]
        RETRY_EXCEEDED = 12, "transport retries exceeded";
        #[doc(alias = "IBV_WC_RNR_RETRY_EXC_ERR")]
        RNR_RETRY_EXCEEDED = 13, "receiver-not-ready retries exceeded";
        #[doc(alias = "IBV_WC_REM_ABORT_ERR")]
        REMOTE_ABORTED = 16, "aborted by the peer";
        #[doc(alias = "IBV_WC_FATAL_ERR")]
        FATAL_ERROR = 19, "fatal error";
        #[doc(alias = "IBV_WC_RESP_TIMEOUT_ERR")]
        RESPONSE_TIMEOUT = 20, "response timeout";
        #[doc(alias = "IBV_WC_GENERAL_ERR")]
        GENERAL_ERROR = 21, "general error";
    }
}

wire_enum! {
    /// The operation that completed (`ibv_wc_opcode`).
    #[doc(alias = "ibv_wc_opcode")]
    pub struct WcOpcode(u8) {
        SEND = 0, "SEND";
        WRITE = 1, "WRITE";
        READ = 2, "READ";
        COMPARE_SWAP = 3, "compare-and-swap";
        FETCH_ADD = 4, "fetch-and-add";
        BIND_WINDOW = 5, "bind window";
        LOCAL_INVALIDATE = 6, "local invalidate";
        RECEIVE = 128, "receive";
        RECEIVE_WRITE_IMMEDIATE = 129, "receive of a WRITE with immediate";
    }
}

wire_flags! {
    /// Facts about a completed receive (`ibv_wc_flags`).
    #[doc(alias = "ibv_wc_flags")]
    pub struct WcFlags(u8) {
        /// The first 40 bytes of the buffer hold a GRH.
        const GRH = 1;
        /// `immediate` holds immediate data.
        const WITH_IMMEDIATE = 1 << 1;
        /// `immediate` holds the key that the sender invalidated.
        const WITH_INVALIDATE = 1 << 3;
        /// A failure has its request's opcode, length and [address](WorkCompletion::failed_address).
        const DESCRIBES_REQUEST = 1 << 6;
        /// The sender may have asked for an event. Devices that cannot tell set it on every receive.
        const SOLICITED = 1 << 7;
    }
}

wire_struct! {
    /// One piece of local memory (`ibv_sge`).
    #[doc(alias = "ibv_sge")]
    pub struct Sge {
        /// The guest's own virtual address.
        pub address: u64,
        /// The length in bytes.
        pub length: u32,
        /// The local key of a region that covers it.
        pub lkey: u32,
    }
}

/// A work completion (`ibv_wc`).
///
/// On failure only `id`, `status`, `vendor_error` and `qp_number` mean anything, unless it has the flag
/// [`DESCRIBES_REQUEST`](WcFlags::DESCRIBES_REQUEST).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(alias = "ibv_wc")]
pub struct WorkCompletion {
    /// The request's identifier.
    pub id: u64,
    /// The outcome.
    pub status: WcStatus,
    /// The operation.
    pub opcode: WcOpcode,
    /// Facts about a receive.
    pub flags: WcFlags,
    /// The sender's service level (UD).
    pub sl: u8,
    /// Bytes received or read, with the 40 bytes of the GRH on UD.
    pub byte_len: u32,
    /// Immediate data or an invalidated key, in the machine's byte order; see `flags`.
    pub immediate: u32,
    /// The device's own code for a failure.
    pub vendor_error: u32,
    /// The local QP.
    pub qp_number: u32,
    /// The sender's QP (UD).
    pub source_qp: u32,
    /// The sender's LID (UD).
    pub slid: u16,
    /// The index of the P_Key.
    pub pkey_index: u16,
    /// The low bits of the LID that the sender addressed (UD).
    pub dlid_path_bits: u8,
}

impl WorkCompletion {
    /// The address of a request that has failed. That is the peer's address for a WRITE, READ or
    /// atomic that the peer did not carry out, and else that of the first local entry.
    pub fn failed_address(&self) -> Option<u64> {
        self.flags.contains(WcFlags::DESCRIBES_REQUEST).then(|| {
            u64::from(self.source_qp)
                | u64::from(self.dlid_path_bits) << 24
                | u64::from(self.slid) << 32
                | u64::from(self.pkey_index) << 48
        })
    }

    /// For devices. The address takes the place of a datagram's sender, which a failure lacks.
    #[doc(hidden)]
    pub fn with_failed_address(self, address: u64) -> Self {
        Self {
            flags: WcFlags::DESCRIBES_REQUEST,
            source_qp: address as u32 & 0xff_ffff,
            dlid_path_bits: (address >> 24) as u8,
            slid: (address >> 32) as u16,
            pkey_index: (address >> 48) as u16,
            ..self
        }
    }
}
