//! One context of a guest, and its objects.

use std::collections::VecDeque;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{Event, ObjectKind};
use univerbs_device::{
    AhId, CmId, ContextId, Cookie, Errno, Error, Gid, MrId, MwId, PdId, QpCapacity, QpId, QpState,
    QpType, Result, SrqId,
};

use crate::handles::{Handles, INDEX_BITS, MAX_HANDLES};
use crate::quota::Usage;
use crate::relay::Relay;

const CONTEXT_BITS: u32 = 4;
pub(crate) const MAX_CONTEXTS: u32 = 1 << CONTEXT_BITS;
/// A guest that never asks for its events loses the newest.
const MAX_EVENTS: usize = 1 << 14;

/// The indices that lead to an object. They are its cookie in the device.
#[derive(Clone, Copy)]
pub(crate) struct ObjectPath {
    pub guest: u32,
    pub context: u32,
    pub object: u32,
}

impl From<ObjectPath> for Cookie {
    fn from(ObjectPath { guest, context, object }: ObjectPath) -> Self {
        Self((guest << CONTEXT_BITS | context) << INDEX_BITS | object)
    }
}

impl From<Cookie> for ObjectPath {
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
    pub objects: Handles<Object>,
    pub events: VecDeque<Event>,
    /// What the context and its rings count against the quotas, without its objects.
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
        mr: MR, Body::Mr(id) => id, &mut MrId;
        cq: CQ, Body::Cq(relay) => relay, &mut Relay;
        qp: QP, Body::Qp(qp) => qp, &mut Qp;
        srq: SRQ, Body::Srq { id, .. } => *id, SrqId;
        cm: CM_ID, Body::Cm(id) => *id, CmId;
    }

    /// The completion queue at an index of the table.
    #[inline(always)]
    pub fn relay_at(&mut self, index: u32) -> Option<&mut Relay> {
        match &mut self.objects.at(index)?.1.body {
            Body::Cq(relay) => Some(relay),
            _ => None,
        }
    }

    pub fn queue_event(&mut self, event: Event) {
        if self.events.len() < MAX_EVENTS {
            self.events.push_back(event);
        }
    }
}
