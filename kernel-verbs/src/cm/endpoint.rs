//! An identifier as the safe API uses it: it waits for one particular event at a time, and any other
//! event is an error.

use core::net::{Ipv4Addr, SocketAddr};

use kernel_verbs_abi::verbs::Errno;

use crate::clock::Deadline;
use crate::connect_error::ConnectError;
use crate::mutex::Mutex;
use crate::pollable::Probe;
use crate::raw::cm::{CmEventKind, Event, Id, RejectReason, SidrStatus};
use crate::{Error, Result};

/// Stands in where a device gives no address.
pub(super) const NO_ADDRESS: SocketAddr =
    SocketAddr::new(core::net::IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

pub(super) struct Endpoint {
    pub id: Id,
    /// An event that was fetched by a peek and has not been taken. While there is one the proxy is
    /// not asked again, and so a wait set goes on reporting the identifier.
    peeked: Mutex<Option<Event>>,
}

impl Endpoint {
    pub fn new(id: Id) -> Self {
        Self { id, peeked: Mutex::new(None) }
    }

    pub fn local_addr(&self) -> Result<SocketAddr> {
        Ok(self.id.addresses()?.local.unwrap_or(NO_ADDRESS))
    }

    pub fn probe(&self) -> Probe {
        self.id.readiness.probe()
    }

    /// Takes the next event, which must be of this kind.
    pub fn expect(&self, kind: CmEventKind, deadline: Deadline) -> Result<Event> {
        self.id.readiness.wait(deadline, || self.take(kind))
    }

    pub async fn expect_async(&self, kind: CmEventKind) -> Result<Event> {
        self.id.readiness.next(|| self.take(kind)).await
    }

    /// Waits for an event without taking it, and returns the error that it is if it is unexpected.
    pub fn peek(&self, deadline: Deadline) -> Result<ConnectError> {
        self.id.readiness.wait(deadline, || self.fetch_and_keep())
    }

    pub async fn peek_async(&self) -> Result<ConnectError> {
        self.id.readiness.next(|| self.fetch_and_keep()).await
    }

    /// As [`peek`](Self::peek) with a deadline of zero, but it does not read the clock.
    pub fn try_peek(&self) -> Result<Option<ConnectError>> {
        self.id.readiness.try_take(|| self.fetch_and_keep())
    }

    fn take(&self, kind: CmEventKind) -> Result<Event> {
        let peeked = self.peeked.lock().take();
        let event = peeked.map_or_else(|| self.fetch(), Ok)?;
        if event.kind == kind { Ok(event) } else { Err(Error::Connect(as_error(&event))) }
    }

    fn fetch_and_keep(&self) -> Result<ConnectError> {
        let mut peeked = self.peeked.lock();
        let event = peeked.take().map_or_else(|| self.fetch(), Ok)?;
        Ok(as_error(peeked.insert(event)))
    }

    /// The next event, skipping `ADDRESS_CHANGE`, `TIMEWAIT_EXIT` and any newer kind, which change
    /// nothing for a connection.
    fn fetch(&self) -> Result<Event> {
        loop {
            let event = self.id.fetch_event()?;
            if event.kind <= CmEventKind::MULTICAST_ERROR {
                return Ok(event);
            }
        }
    }
}

/// The error for a caller that has got `event` in place of the one that it waits for.
fn as_error(event: &Event) -> ConnectError {
    let Event { kind, status, .. } = *event;
    match (kind, RejectReason(status), SidrStatus(status)) {
        (CmEventKind::REJECTED, RejectReason::NO_LISTENER, _)
        | (CmEventKind::UNREACHABLE, _, SidrStatus::NO_LISTENER) => ConnectError::NoListener,
        (CmEventKind::REJECTED, RejectReason::BY_THE_PEER, _)
        | (CmEventKind::UNREACHABLE, _, SidrStatus::REJECTED) => {
            ConnectError::Rejected(event.private_data.clone())
        }
        (CmEventKind::REJECTED, RejectReason::GAVE_UP, _) => ConnectError::Abandoned,
        (CmEventKind::REJECTED, ..) | (CmEventKind::UNREACHABLE, RejectReason(1..), _) => {
            ConnectError::Refused(status)
        }
        (CmEventKind::DISCONNECTED, ..) => ConnectError::Disconnected,
        _ => {
            ConnectError::Unreachable { cause: kind.phrase(), errno: Errno(status.unsigned_abs()) }
        }
    }
}
