//! From a new queue pair to one that is ready to send.

use kernel_verbs_abi::verbs::{
    Access, AddressAttr, Mtu, QpAttr, QpAttrMask as Mask, QpCapacity, QpState, QpType,
};

use super::pair::QueuePair;
use super::state::{Init, Reset, Rtr, Rts};
use super::transport::{Connected, Transport, UD};
use crate::cq::CompletionQueue;
use crate::error::Result;
use crate::pd::ProtectionDomain;
use crate::port::Port;
use crate::raw;
use crate::srq::SharedReceiveQueue;

/// The value of `min_rnr_timer` that stands for 0.64 ms.
pub(crate) const SHORT_RNR_TIMER: u8 = 12;

/// What a queue pair is made of. Start from [`new`](Self::new), and change fields.
#[derive(Clone, Copy)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_init_attr")]
pub struct QpConfig<'a> {
    /// Where sends complete.
    pub send_cq: &'a CompletionQueue,
    /// Where receives complete.
    pub recv_cq: &'a CompletionQueue,
    /// Its shared receive queue.
    pub srq: Option<&'a SharedReceiveQueue>,
    /// The sizes of its queues.
    pub capacity: QpCapacity,
    /// Whether every send completes, whatever its own flag.
    pub sq_sig_all: bool,
}

impl<'a> QpConfig<'a> {
    /// Sends and receives complete on `cq`, and each queue gets half of its depth, up to 4096.
    /// A request has one piece of memory, or up to 64 inline bytes.
    pub fn new(cq: &'a CompletionQueue) -> Self {
        let depth = (cq.depth() / 2).clamp(1, 4096);
        let capacity = QpCapacity {
            max_send_wr: depth,
            max_recv_wr: depth,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 64,
        };
        Self { send_cq: cq, recv_cq: cq, srq: None, capacity, sq_sig_all: false }
    }
}

/// The peer and the path of a connected queue pair. UC ignores the fields from `timeout` on.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Connection {
    /// The path to the peer.
    pub address: AddressAttr,
    /// The peer's QP number.
    #[doc(alias = "dest_qp_num")]
    pub dest_qpn: u32,
    /// The path MTU.
    #[doc(alias = "path_mtu")]
    pub mtu: Mtu,
    /// The peer's first packet sequence number.
    pub rq_psn: u32,
    /// Our first packet sequence number.
    pub sq_psn: u32,
    /// The wait for an acknowledgement, as 4.096 µs × 2^value. Zero is for ever.
    pub timeout: u8,
    /// Retries after a timeout, up to 7.
    #[doc(alias = "retry_cnt")]
    pub retry_count: u8,
    /// Retries when the peer has no receive. 7 is for ever.
    pub rnr_retry: u8,
    /// The code of the delay that we ask of the peer when we have no receive.
    pub min_rnr_timer: u8,
    /// Our outstanding READs and atomics.
    pub max_rd_atomic: u8,
    /// The peer's outstanding READs and atomics.
    pub max_dest_rd_atomic: u8,
}

impl Connection {
    /// A connection from `port` to queue pair `dest_qpn` at `address`. It has the path's MTU,
    /// sequence numbers from 0, 7 retries of 67 ms, endless retries of 0.64 ms while the peer has no
    /// receive, and 4 outstanding READs.
    pub fn new(port: &Port, address: AddressAttr, dest_qpn: u32) -> Self {
        Self {
            address,
            dest_qpn,
            mtu: port.mtu_to(&address),
            rq_psn: 0,
            sq_psn: 0,
            timeout: 14,
            retry_count: 7,
            rnr_retry: 7,
            min_rnr_timer: SHORT_RNR_TIMER,
            max_rd_atomic: 4,
            max_dest_rd_atomic: 4,
        }
    }

    fn attr(&self) -> QpAttr {
        QpAttr {
            address: self.address,
            dest_qpn: self.dest_qpn,
            path_mtu: self.mtu,
            rq_psn: self.rq_psn,
            sq_psn: self.sq_psn,
            timeout: self.timeout,
            retry_count: self.retry_count,
            rnr_retry: self.rnr_retry,
            min_rnr_timer: self.min_rnr_timer,
            max_rd_atomic: self.max_rd_atomic,
            max_dest_rd_atomic: self.max_dest_rd_atomic,
            ..QpAttr::default()
        }
    }
}

impl ProtectionDomain {
    /// Creates a queue pair.
    #[doc(alias = "ibv_create_qp")]
    pub fn create_qp<T: Transport>(&self, config: &QpConfig<'_>) -> Result<QueuePair<T, Reset>> {
        let init = raw::QpInit {
            transport: T::TYPE,
            send_cq: &config.send_cq.0,
            recv_cq: &config.recv_cq.0,
            srq: config.srq.map(|srq| &srq.0),
            capacity: config.capacity,
            sq_sig_all: config.sq_sig_all,
        };
        raw::QueuePair::create(self, &init).map(QueuePair::new)
    }
}

impl<T: Transport, S> QueuePair<T, S> {
    fn advance<Next>(self, state: QpState, attr: QpAttr, mask: Mask) -> Result<QueuePair<T, Next>> {
        self.raw.modify(&QpAttr { state, ..attr }, mask | Mask::STATE)?;
        Ok(QueuePair::new(self.raw))
    }

    fn enter_init(self, port: &Port, attr: QpAttr, mask: Mask) -> Result<QueuePair<T, Init>> {
        let attr = QpAttr { port: port.number, pkey_index: port.pkey_index, ..attr };
        self.advance(QpState::INIT, attr, mask | Mask::PORT | Mask::PKEY_INDEX)
    }

    fn if_reliable(mask: Mask) -> Mask {
        if T::TYPE == QpType::RC { mask } else { Mask::empty() }
    }
}

impl<T: Connected> QueuePair<T, Reset> {
    /// Puts it on `port`. `access` is what the peer may do through it.
    #[doc(alias = "IBV_QPS_INIT")]
    pub fn init(self, port: &Port, access: Access) -> Result<QueuePair<T, Init>> {
        self.enter_init(port, QpAttr { access, ..QpAttr::default() }, Mask::ACCESS)
    }
}

impl<T: Connected> QueuePair<T, Init> {
    /// Moves it to the state RTR, in which it takes the peer's requests.
    #[doc(alias = "IBV_QPS_RTR")]
    pub fn ready_to_receive(self, connection: &Connection) -> Result<QueuePair<T, Rtr>> {
        let mask = Mask::ADDRESS | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
        let reliable = Self::if_reliable(Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER);
        self.advance(QpState::RTR, connection.attr(), mask | reliable)
    }

    /// Makes it ready to receive, and then ready to send.
    #[doc(alias = "ibv_modify_qp")]
    pub fn connect(self, connection: &Connection) -> Result<QueuePair<T, Rts>> {
        self.ready_to_receive(connection)?.ready_to_send(connection)
    }
}

impl<T: Connected> QueuePair<T, Rtr> {
    /// Moves it to the state RTS, in which it can send.
    #[doc(alias = "IBV_QPS_RTS")]
    pub fn ready_to_send(self, connection: &Connection) -> Result<QueuePair<T, Rts>> {
        let retries = Mask::TIMEOUT | Mask::RETRY_COUNT | Mask::RNR_RETRY;
        let reliable = Self::if_reliable(retries | Mask::MAX_RD_ATOMIC);
        self.advance(QpState::RTS, connection.attr(), Mask::SQ_PSN | reliable)
    }
}

impl QueuePair<UD, Reset> {
    /// Puts it on `port`, ready to send, and to receive datagrams that carry `qkey`.
    pub fn activate(self, port: &Port, qkey: u32) -> Result<QueuePair<UD, Rts>> {
        self.enter_init(port, QpAttr { qkey, ..QpAttr::default() }, Mask::QKEY)?
            .advance::<Rtr>(QpState::RTR, QpAttr::default(), Mask::empty())?
            .advance(QpState::RTS, QpAttr::default(), Mask::SQ_PSN)
    }
}
