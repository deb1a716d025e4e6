//! One context of a guest: its rings and its objects.

use std::collections::VecDeque;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{Event, ObjectKind};
use kernel_verbs_abi::shared::SharedLines;
use kernel_verbs_abi::submission::Consumer;

use crate::handles::{Handles, INDEX_BITS, MAX_HANDLES};
use crate::mapped::Mapped;
use crate::quota::Usage;
use crate::relay::{Relay, RelayQueues};
use univerbs_device::{
    AhId, CmId, ContextId, Cookie, Errno, Error, Gid, MrId, MwId, PdId, QpCapacity, QpId, QpState,
    QpType, Result, SrqId,
};

const CONTEXT_BITS: u32 = 4;
pub(crate) const MAX_CONTEXTS: u32 = 1 << CONTEXT_BITS;
/// A guest that never asks for its events loses the newest.
const MAX_EVENTS: usize = 1 << 14;

/// The indices that lead to an object. They are its cookie in the device.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub guest: u32,
    pub context: u32,
    pub object: u32,
}

impl From<Place> for Cookie {
    fn from(Place { guest, context, object }: Place) -> Self {
        Self((guest << CONTEXT_BITS | context) << INDEX_BITS | object)
    }
}

impl From<Cookie> for Place {
    #[inline(always)]
    fn from(Cookie(bits): Cookie) -> Self {
        let owner = bits >> INDEX_BITS;
        Self {
            guest: owner >> CONTEXT_BITS,
            context: owner % MAX_CONTEXTS,
            object: bits % MAX_HANDLES,
        }
    }
}

pub(crate) struct Context {
    pub id: ContextId,
    pub ring: Mapped<Consumer<SharedLines>>,
    pub objects: Handles<Object>,
    pub relays: RelayQueues,
    pub events: VecDeque<Event>,
    pub usage: Usage,
}

pub(crate) struct Object {
    pub body: Body,
    /// The objects that cannot go before it.
    pub parents: [Handle; 4],
    pub children: u32,
    pub usage: Usage,
}

pub(crate) enum Body {
    Pd(PdId),
    Mr(MrId),
    Mw(MwId),
    Cq(Relay),
    Qp(Qp),
    Srq { id: SrqId, max_sge: u32 },
    Ah(AhId),
    Cm(CmId),
}

pub(crate) struct Qp {
    pub id: QpId,
    pub number: u32,
    pub transport: QpType,
    /// The last that the guest asked for.
    pub state: QpState,
    pub capacity: QpCapacity,
    pub has_srq: bool,
    pub groups: Vec<(Gid, u16)>,
}

impl Body {
    pub fn kind(&self) -> ObjectKind {
        match self {
            Self::Pd(_) => ObjectKind::PD,
            Self::Mr(_) => ObjectKind::MR,
            Self::Mw(_) => ObjectKind::MW,
            Self::Cq(_) => ObjectKind::CQ,
            Self::Qp(_) => ObjectKind::QP,
            Self::Srq { .. } => ObjectKind::SRQ,
            Self::Ah(_) => ObjectKind::AH,
            Self::Cm(_) => ObjectKind::CM_ID,
        }
    }
}

pub(crate) fn unknown(kind: ObjectKind, handle: Handle) -> Error {
    Error::new(Errno::ENOENT, format!("handle {:#x} names no {kind} of this context", handle.bits))
}

macro_rules! lookups {
    ($($name:ident: $kind:ident, $pattern:pat => $value:expr, $type:ty;)*) => {$(
        pub fn $name(&mut self, handle: Handle) -> Result<$type> {
            match self.objects.get_mut(handle).map(|object| &mut object.body) {
                Some($pattern) => Ok($value),
                _ => Err(unknown(ObjectKind::$kind, handle)),
            }
        }
    )*};
}

impl Context {
    lookups! {
        pd: PD, Body::Pd(id) => *id, PdId;
        cq: CQ, Body::Cq(relay) => relay, &mut Relay;
        qp: QP, Body::Qp(qp) => qp, &mut Qp;
        srq: SRQ, Body::Srq { id, .. } => *id, SrqId;
        cm: CM_ID, Body::Cm(id) => *id, CmId;
    }

    pub fn queue_event(&mut self, event: Event) {
        if self.events.len() < MAX_EVENTS {
            self.events.push_back(event);
        }
    }
}
