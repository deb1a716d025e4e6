//! Attributes of queue pairs and shared receive queues.

use super::{AddressAttr, Mtu};

wire_flags! {
    /// What may be done to memory, or through a QP (`ibv_access_flags`).
    #[doc(alias = "ibv_access_flags")]
    pub struct Access(u32) {
        /// The device may write: receives, READ results and atomic results.
        const LOCAL_WRITE = 1;
        /// Peers may WRITE.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may READ.
        const REMOTE_READ = 1 << 2;
        /// Peers may use atomics.
        const REMOTE_ATOMIC = 1 << 3;
        /// Memory windows may be bound to it.
        const MW_BIND = 1 << 4;
    }
}

impl Access {
    /// WRITE, READ and atomics.
    pub const REMOTE: Self = Self::REMOTE_WRITE.union(Self::REMOTE_READ).union(Self::REMOTE_ATOMIC);
}

wire_enum! {
    /// A transport (`ibv_qp_type`).
    #[doc(alias = "ibv_qp_type")]
    pub struct QpType(u8) {
        RC = 2, "RC";
        UC = 3, "UC";
        UD = 4, "UD";
    }
}

wire_enum! {
    /// The state of a queue pair (`ibv_qp_state`).
    #[doc(alias = "ibv_qp_state")]
    pub struct QpState(u8) {
        RESET = 0, "reset";
        INIT = 1, "init";
        RTR = 2, "ready to receive";
        RTS = 3, "ready to send";
        SQD = 4, "send queue drained";
        SQE = 5, "send queue error";
        ERROR = 6, "error";
    }
}

impl QpState {
    /// Whether a send may be posted. In the error states it completes as flushed.
    #[inline]
    pub const fn takes_sends(self) -> bool {
        self.0 >= Self::RTS.0
    }

    /// Whether a receive may be posted.
    #[inline]
    pub const fn takes_receives(self) -> bool {
        self.0 >= Self::INIT.0
    }
}

wire_flags! {
    /// The fields of a [`QpAttr`] that a modification sets (`ibv_qp_attr_mask`).
    #[doc(alias = "ibv_qp_attr_mask")]
    pub struct QpAttrMask(u32) {
        /// `state`.
        const STATE = 1;
        /// `current_state`.
        const CURRENT_STATE = 1 << 1;
        /// `notify_sq_drained`.
        const NOTIFY_SQ_DRAINED = 1 << 2;
        /// `access`.
        const ACCESS = 1 << 3;
        /// `pkey_index`.
        const PKEY_INDEX = 1 << 4;
        /// `port`.
        const PORT = 1 << 5;
        /// `qkey`.
        const QKEY = 1 << 6;
        /// `address`.
        const ADDRESS = 1 << 7;
        /// `path_mtu`.
        const PATH_MTU = 1 << 8;
        /// `timeout`.
        const TIMEOUT = 1 << 9;
        /// `retry_count`.
        const RETRY_COUNT = 1 << 10;
        /// `rnr_retry`.
        const RNR_RETRY = 1 << 11;
        /// `rq_psn`.
        const RQ_PSN = 1 << 12;
        /// `max_rd_atomic`.
        const MAX_RD_ATOMIC = 1 << 13;
        /// `min_rnr_timer`.
        const MIN_RNR_TIMER = 1 << 15;
        /// `sq_psn`.
        const SQ_PSN = 1 << 16;
        /// `max_dest_rd_atomic`.
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        /// `dest_qpn`.
        const DEST_QPN = 1 << 20;
    }
}

wire_struct! {
    /// The sizes of a QP's queues (`ibv_qp_cap`).
    #[doc(alias = "ibv_qp_cap")]
    pub struct QpCapacity {
        /// Outstanding sends.
        pub max_send_wr: u32,
        /// Outstanding receives. Unused with a shared receive queue.
        pub max_recv_wr: u32,
        /// Gather entries in one send.
        pub max_send_sge: u32,
        /// Scatter entries in one receive.
        pub max_recv_sge: u32,
        /// Bytes in one inline send.
        pub max_inline_data: u32,
    }

    /// The changeable attributes of a QP (`ibv_qp_attr`).
    #[doc(alias = "ibv_qp_attr")]
    pub struct QpAttr {
        /// The way to the connected peer.
        pub address: AddressAttr,
        /// What peers may do through this QP.
        pub access: Access,
        /// The Q_Key of a UD QP.
        pub qkey: u32,
        /// The first packet sequence number to expect.
        pub rq_psn: u32,
        /// The first packet sequence number to send.
        pub sq_psn: u32,
        /// The connected peer's QP number.
        pub dest_qpn: u32,
        /// The index of the P_Key.
        pub pkey_index: u16,
        /// The state to move to, or the present one in a query.
        pub state: QpState,
        /// The state that the caller assumes.
        pub current_state: QpState,
        /// The path MTU.
        pub path_mtu: Mtu,
        /// The local port, from 1.
        pub port: u8,
        /// The wait for an acknowledgement, as 4.096 µs × 2^value. Zero is for ever.
        pub timeout: u8,
        /// Retries after a timeout, up to 7.
        pub retry_count: u8,
        /// Retries when the receiver is not ready. 7 is for ever.
        pub rnr_retry: u8,
        /// The code of the delay that this QP asks of a sender when it has no receive.
        pub min_rnr_timer: u8,
        /// Outstanding READs and atomics as the initiator.
        pub max_rd_atomic: u8,
        /// Outstanding READs and atomics as the target.
        pub max_dest_rd_atomic: u8,
        /// Nonzero to ask for an event when the send queue has drained.
        pub notify_sq_drained: u8,
        /// In a query, nonzero while the send queue drains.
        pub sq_draining: u8,
        /// Zero.
        pub reserved: [u8; 2],
    }

    /// The sizes and limit of a shared receive queue (`ibv_srq_attr`).
    #[doc(alias = "ibv_srq_attr")]
    pub struct SrqAttr {
        /// Outstanding receives.
        pub max_wr: u32,
        /// Scatter entries in one receive.
        pub max_sge: u32,
        /// One event fires when fewer receives than this remain. Zero is off.
        pub limit: u32,
    }
}
