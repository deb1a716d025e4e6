//! One identifier in the proxy's connection manager: its moves, its events and its queue pair.

use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::addressing::*;
use kernel_verbs_abi::command::ObjectKind;
use kernel_verbs_abi::verbs::{Errno, QpAttr, QpAttrMask, QpState};

use super::{ConnectError, Terms};
use crate::object::Object;
use crate::qp::SHORT_RNR_TIMER;
use crate::state::Init;
use crate::time::Deadline;
use crate::{Context, Error, QueuePair, RC, Result};

type Qp = QueuePair<RC, Init>;

pub(super) struct Id(Object);

pub(super) struct News {
    pub event: CmEvent,
    pub private_data: Vec<u8>,
}

impl News {
    /// What an event means to one who waits for another.
    fn into_error(self) -> Error {
        let CmEvent { kind, status, .. } = self.event;
        Error::Connect(match (kind, RejectReason(status)) {
            (CmEventKind::REJECTED, RejectReason::NO_LISTENER) => ConnectError::NoListener,
            (CmEventKind::REJECTED, RejectReason::GAVE_UP) => ConnectError::Abandoned,
            (CmEventKind::REJECTED, RejectReason::BY_THE_PEER) => {
                ConnectError::Rejected(self.private_data)
            }
            (CmEventKind::REJECTED, _) => ConnectError::Refused(status),
            (CmEventKind::DISCONNECTED, _) => ConnectError::Disconnected,
            _ => ConnectError::Unreachable {
                cause: kind.phrase(),
                errno: Errno(status.unsigned_abs()),
            },
        })
    }
}

impl Id {
    pub fn new(context: &Context, handle: Handle) -> Self {
        Self(Object::new(context, ObjectKind::CM_ID, handle))
    }

    pub fn context(&self) -> &Context {
        &self.0.context
    }

    fn next(&self, deadline: Deadline) -> Result<News> {
        let (context, ask) = (self.context(), CmNextEvent { id: self.0.handle() });
        let (link, mut private_data) = (context.link(), vec![0; ACCEPTANCE_DATA_BYTES]);
        let attempt = || link.call_with(context.0.submitter.context, &ask, &[], &mut private_data);
        let (event, length) = link.retry_on_notice(deadline, attempt)?;
        private_data.truncate(length);
        Ok(News { event, private_data })
    }

    pub fn expect(&self, kind: CmEventKind, deadline: Deadline) -> Result<News> {
        let news = self.next(deadline)?;
        if news.event.kind == kind { Ok(news) } else { Err(news.into_error()) }
    }

    /// What has ended the connection, if anything has by the deadline.
    pub fn ending(&self, deadline: Deadline) -> Option<Error> {
        match self.next(deadline) {
            Ok(news) => Some(news.into_error()),
            Err(Error::TimedOut) => None,
            Err(error) => Some(error),
        }
    }

    /// A move fails with `EINVAL` if the peer has left. The event that says so may trail it.
    fn explain(&self, error: Error) -> Error {
        let event = (error.errno() == Some(Errno::EINVAL))
            .then(|| self.ending(Duration::from_millis(100).into()));
        event.flatten().unwrap_or(error)
    }

    pub fn step(
        &self,
        step: Step,
        offer: Option<(&Qp, &Terms<'_>)>,
        private_data: &[u8],
    ) -> Result<()> {
        let (qp, terms) =
            offer.map(|(qp, terms)| (qp.raw.handle(), terms.on_the_wire())).unwrap_or_default();
        let command = CmStep { id: self.0.handle(), step, qp, param: terms };
        self.context().call_with(&command, private_data).map_err(|error| self.explain(error))
    }

    /// Moves `qp` to `state`, and returns the attributes that it got.
    pub fn move_qp(&self, qp: &Qp, state: QpState, terms: &Terms<'_>) -> Result<QpAttr> {
        if !qp.raw.context().is(self.context()) {
            return Err(Error::verb("rdma_cm", Errno::EINVAL, "the QP belongs to another context"));
        }
        let ask = CmQpAttr { id: self.0.handle(), state: state.0.into() };
        let QpChange { mask, mut attr } =
            self.context().call(&ask).map_err(|error| self.explain(error))?;
        attr.max_dest_rd_atomic = attr.max_dest_rd_atomic.min(terms.responder_resources);
        attr.max_rd_atomic = attr.max_rd_atomic.min(terms.initiator_depth);
        (attr.timeout, attr.min_rnr_timer) =
            (terms.timeout.unwrap_or(attr.timeout), SHORT_RNR_TIMER);
        // Remote access stays as the caller chose it.
        qp.raw.modify(&attr, mask - QpAttrMask::ACCESS).map(|()| attr)
    }

    /// Makes `qp` ready to send, and returns `terms` lowered to what the peer allows.
    pub fn make_ready<'a>(&self, qp: &Qp, terms: &Terms<'a>) -> Result<Terms<'a>> {
        let responder_resources = self.move_qp(qp, QpState::RTR, terms)?.max_dest_rd_atomic;
        let initiator_depth = self.move_qp(qp, QpState::RTS, terms)?.max_rd_atomic;
        Ok(Terms { responder_resources, initiator_depth, ..*terms })
    }
}
