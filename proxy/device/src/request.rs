//! Checked requests, in the proxy's own memory.

use kernel_verbs_abi::verbs::{Access, Errno, Opcode, SendFlags, Sge};

use crate::ids::{AhId, MrId, MwId};

/// The binding of a memory window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bind {
    /// The window.
    pub window: MwId,
    /// The region under it.
    pub region: MrId,
    /// Where it starts.
    pub address: u64,
    /// Its length in bytes.
    pub length: u64,
    /// Its new key.
    pub rkey: u32,
    /// What peers may do through it.
    pub access: Access,
}

/// What a request acts on. The variant always suits the opcode and the transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// A connected SEND, or a local invalidation.
    None,
    /// A WRITE or READ.
    Memory {
        /// The peer's address.
        address: u64,
        /// The peer's key.
        rkey: u32,
    },
    /// An atomic.
    Atomic {
        /// The peer's address.
        address: u64,
        /// The peer's key.
        rkey: u32,
        /// The value to compare with, or to add.
        compare_add: u64,
        /// The value to swap in.
        swap: u64,
    },
    /// A SEND on UD.
    Datagram {
        /// The way to the destination.
        ah: AhId,
        /// The destination QP.
        qpn: u32,
        /// Its Q_Key.
        qkey: u32,
    },
    /// A bind.
    Window(Bind),
}

/// A request for a send queue, without its local data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendRequest {
    /// Comes back in the completion.
    pub id: u64,
    /// The operation.
    pub opcode: Opcode,
    /// Options. `INLINE` is set exactly when the data is [`Data::Inline`].
    pub flags: SendFlags,
    /// Immediate data in the machine's byte order, or the key to invalidate.
    pub immediate: u32,
    /// What it acts on.
    pub target: Target,
}

/// The local side of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data<'a> {
    /// Registered memory, by unchecked addresses and keys.
    Registered(&'a [Sge]),
    /// The proxy's own copy of inline bytes.
    Inline(&'a [u8]),
}

impl Data<'_> {
    /// The bytes of the whole message.
    #[inline(always)]
    pub fn length(self) -> u64 {
        match self {
            Self::Registered([sge]) => sge.length.into(),
            Self::Registered(sges) => sges.iter().map(|sge| u64::from(sge.length)).sum(),
            Self::Inline(bytes) => bytes.len() as u64,
        }
    }
}

/// Requests for one QP, in order, each with its data.
pub type SendList<'a> = [(SendRequest, Data<'a>)];

/// Receives for one queue, in order: the identifier of each, and its unchecked entries.
pub type ReceiveList<'a> = [(u64, &'a [Sge])];

/// What a device makes of a list.
pub type Posted = Result<(), PostRefusal>;

/// A device's refusal of one request in a list. Earlier ones run; this and later ones never do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PostRefusal {
    /// The request's index in the list.
    pub index: usize,
    /// Why. A full queue is `ENOMEM`.
    pub errno: Errno,
}
