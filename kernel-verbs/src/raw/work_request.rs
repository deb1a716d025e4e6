//! Lists of work requests.
#![allow(unsafe_code)]

use kernel_verbs_abi::submission::Head;
use kernel_verbs_abi::verbs::{Access, Opcode, QpType, SendFlags, Sge};

use super::memory::{MemoryRegion, MemoryWindow};
use super::post::{PostFlags, SendHead};
use super::qp::QueuePair;
use super::sg_list::SgList;
use super::srq::SharedReceiveQueue;
use crate::address::{AddressHandle, Remote};
use crate::context::Context;
use crate::error::{Error, PostError};
use crate::submit::Payload;

/// The local side of a request.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Data<'a> {
    /// A scatter/gather list.
    Registered(&'a [Sge]),
    /// Bytes that are copied at the post, and need no registration.
    Inline(&'a [u8]),
}

/// Every `SgList` can be posted through the safe API. `Data` keeps nothing alive, so only this
/// private wrapper is one.
struct RawData<'a>(Data<'a>);

impl SgList for RawData<'_> {
    #[inline(always)]
    fn is_inline(&self) -> bool {
        matches!(self.0, Data::Inline(_))
    }

    #[inline(always)]
    fn count(&self) -> u32 {
        match self.0 {
            Data::Registered(sges) => sges.len().try_into().unwrap_or(u32::MAX),
            Data::Inline(bytes) => bytes.len().try_into().unwrap_or(u32::MAX),
        }
    }

    #[inline(always)]
    fn bytes(&self) -> u64 {
        match self.0 {
            Data::Registered(sges) => sges.iter().map(|sge| u64::from(sge.length)).sum(),
            Data::Inline(bytes) => bytes.len() as u64,
        }
    }

    #[inline(always)]
    fn describe(&self, payload: &mut Payload) {
        match self.0 {
            Data::Registered(sges) => sges.iter().for_each(|&sge| payload.sge(sge)),
            Data::Inline(bytes) => payload.bytes(bytes),
        }
    }
}

/// What a request acts on: the union in `ibv_send_wr`.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Target<'a> {
    /// For a connected SEND, or a local invalidation.
    None,
    /// For a WRITE or READ.
    Memory(Remote),
    /// For an atomic.
    Atomic {
        /// The word.
        remote: Remote,
        /// The value to compare with, or to add.
        compare_add: u64,
        /// The value to swap in.
        swap: u64,
    },
    /// For a SEND on UD.
    Datagram {
        /// The way to the destination.
        ah: &'a AddressHandle,
        /// The destination QP.
        qpn: u32,
        /// Its Q_Key.
        qkey: u32,
    },
    /// For a bind.
    Window {
        /// The window.
        window: &'a MemoryWindow,
        /// The region under it.
        region: &'a MemoryRegion,
        /// Where it starts, and its new key.
        start: Remote,
        /// Its length in bytes.
        length: u64,
        /// What peers may do through it.
        access: Access,
    },
}

impl Target<'_> {
    /// Adds the target to `head`.
    #[inline(always)]
    pub(crate) fn encode(&self, context: &Context, mut head: Head) -> Result<SendHead, PostError> {
        let (remote, operands) = match *self {
            Self::None => (Remote::default(), [0; 2]),
            Self::Memory(remote) => (remote, [0; 2]),
            Self::Atomic { remote, compare_add, swap } => (remote, [compare_add, swap]),
            Self::Datagram { ah, qpn, qkey } => {
                if !ah.0.context.is(context) {
                    return Err(PostError::OtherContext);
                }
                let address = u64::from(ah.0.handle().bits) | u64::from(qpn) << 32;
                (Remote { address, rkey: qkey }, [0; 2])
            }
            Self::Window { window, region, start, length, access } => {
                let (window, region) = (&window.object, &region.object);
                if !window.context.is(context) || !region.context.is(context) {
                    return Err(PostError::OtherContext);
                }
                head.immediate = access.bits();
                (
                    start,
                    [
                        u64::from(window.handle().bits) | u64::from(region.handle().bits) << 32,
                        length,
                    ],
                )
            }
        };
        (head.target, head.key) = (remote.address, remote.rkey);
        Ok(SendHead { head, operands })
    }

    #[inline(always)]
    fn suits(&self, opcode: Opcode, transport: QpType) -> bool {
        match opcode {
            _ if transport == QpType::UD => matches!(self, Self::Datagram { .. }),
            Opcode::WRITE | Opcode::WRITE_WITH_IMMEDIATE | Opcode::READ => {
                matches!(self, Self::Memory(_))
            }
            Opcode::COMPARE_SWAP | Opcode::FETCH_ADD => matches!(self, Self::Atomic { .. }),
            Opcode::BIND_WINDOW => matches!(self, Self::Window { .. }),
            _ => matches!(self, Self::None),
        }
    }
}

/// A request for a send queue.
#[derive(Clone, Copy)]
#[non_exhaustive]
#[doc(alias = "ibv_send_wr")]
pub struct SendWr<'a> {
    /// Comes back in the completion.
    #[doc(alias = "wr_id")]
    pub id: u64,
    /// The operation.
    pub opcode: Opcode,
    /// Options. `INLINE` follows from `data`.
    pub flags: SendFlags,
    /// Immediate data in the machine's byte order, or the key to invalidate.
    #[doc(alias("imm_data", "invalidate_rkey"))]
    pub immediate: u32,
    /// The local side.
    pub data: Data<'a>,
    /// What it acts on.
    pub target: Target<'a>,
}

impl<'a> SendWr<'a> {
    /// An unsignalled request with no target.
    #[inline(always)]
    pub fn new(opcode: Opcode, data: Data<'a>) -> Self {
        Self { id: 0, opcode, flags: SendFlags::empty(), immediate: 0, data, target: Target::None }
    }
}

/// A receive.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "ibv_recv_wr")]
pub struct RecvWr<'a> {
    /// Comes back in the completion.
    #[doc(alias = "wr_id")]
    pub id: u64,
    /// Where the message goes.
    #[doc(alias = "sg_list")]
    pub sges: &'a [Sge],
}

/// The request at which a list stopped. Earlier ones run; it and later ones never do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("request {index} of the list: {error}")]
#[doc(alias = "bad_wr")]
pub struct BadRequest {
    /// Its index in the list.
    pub index: usize,
    /// Why it was refused.
    pub error: PostError,
}

impl From<BadRequest> for Error {
    fn from(bad: BadRequest) -> Self {
        bad.error.into()
    }
}

impl QueuePair {
    /// Posts `list` in order, and stops at the first request that is refused. Other threads'
    /// requests may come between those of the list.
    ///
    /// # Safety
    /// Until a request has completed, no reference exists to memory that it may write, and no
    /// mutable one to memory that it may read. The same holds for what a window exposes.
    #[inline(always)]
    #[doc(alias = "ibv_post_send")]
    pub unsafe fn post_send(&self, list: &[SendWr<'_>]) -> Result<(), BadRequest> {
        self.post_list(
            list,
            #[inline(always)]
            |request, post_flags| {
                let SendWr { id, opcode, flags, immediate, data, ref target } = *request;
                if !opcode.runs_on(self.transport) {
                    return Err(PostError::Unsupported(opcode, self.transport));
                } else if !target.suits(opcode, self.transport) {
                    return Err(PostError::WrongTarget(opcode));
                }
                let head = Head { opcode, flags, id, immediate, ..Head::default() };
                let head = target.encode(self.context(), head)?;
                let posted = self.post_one_send(
                    head,
                    RawData(data),
                    post_flags,
                    #[inline(always)]
                    |_| {
                        if let Target::Window { window, start, .. } = target {
                            window.set_rkey(start.rkey);
                        }
                    },
                );
                posted.map_err(|(error, _)| error)
            },
        )
    }

    /// Posts `list` in order, and stops at the first receive that is refused.
    ///
    /// # Safety
    /// No reference to a receive's memory exists until it has completed.
    #[inline(always)]
    #[doc(alias = "ibv_post_recv")]
    pub unsafe fn post_recv(&self, list: &[RecvWr<'_>]) -> Result<(), BadRequest> {
        self.post_list(
            list,
            #[inline(always)]
            |&RecvWr { id, sges }, flags| {
                let posted = self.post_one_receive(id, RawData(Data::Registered(sges)), flags);
                posted.map_err(|(error, _)| error)
            },
        )
    }

    /// The proxy sees the whole list at once, and can pass it to the device in one call.
    #[inline(always)]
    fn post_list<T>(
        &self,
        list: &[T],
        post: impl Fn(&T, PostFlags) -> Result<u64, PostError>,
    ) -> Result<(), BadRequest> {
        for (index, request) in list.iter().enumerate() {
            let flags =
                if index + 1 == list.len() { PostFlags::PUBLISH } else { PostFlags::empty() };
            if let Err(error) = post(request, flags) {
                core::hint::cold_path();
                self.publish();
                return Err(BadRequest { index, error });
            }
        }
        Ok(())
    }
}

impl SharedReceiveQueue {
    /// Posts `list` in order, and stops at the first receive that is refused.
    ///
    /// # Safety
    /// No reference to a receive's memory exists until it has completed.
    #[inline(always)]
    #[doc(alias = "ibv_post_srq_recv")]
    pub unsafe fn post_recv(&self, list: &[RecvWr<'_>]) -> Result<(), BadRequest> {
        for (index, &RecvWr { id, sges }) in list.iter().enumerate() {
            let posted = self.post_one(id, RawData(Data::Registered(sges)));
            posted.map_err(|(error, _)| BadRequest { index, error })?;
        }
        Ok(())
    }
}
