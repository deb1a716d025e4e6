//! Asynchronous events.

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{NextEvent, ObjectKind};
use kernel_verbs_abi::verbs::EventKind;

use crate::pollable::{Pollable, Probe};
use crate::time::Deadline;
use crate::{Context, Result};

/// Something that happened outside any request (`ibv_async_event`). It needs no acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AsyncEvent {
    /// What happened.
    pub kind: EventKind,
    /// To what.
    pub subject: Subject,
}

/// What an event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Subject {
    /// The whole device.
    Device,
    /// The port with this number.
    Port(u8),
    /// The completion queue with this `handle()`.
    Cq(u32),
    /// The queue pair with this `number()`.
    Qp(u32),
    /// The shared receive queue with this `handle()`.
    Srq(u32),
}

impl Context {
    /// The oldest asynchronous event. With a deadline of zero it only looks.
    #[doc(alias = "ibv_get_async_event")]
    pub fn next_event(&self, deadline: impl Into<Deadline>) -> Result<AsyncEvent> {
        self.0.events.asynchronous.wait(deadline.into(), || self.fetch_event())
    }

    /// The oldest asynchronous event, as a future. Dropping the future loses nothing.
    pub async fn next_event_async(&self) -> Result<AsyncEvent> {
        self.0.events.asynchronous.next(|| self.fetch_event()).await
    }

    /// Fails with `EAGAIN` if there is none. The events of a destroyed QP are skipped.
    fn fetch_event(&self) -> Result<AsyncEvent> {
        loop {
            let event = self.call(&NextEvent {})?;
            let subject = match event.subject {
                ObjectKind::PORT => Subject::Port(event.object as u8),
                ObjectKind::CQ => Subject::Cq(event.object),
                ObjectKind::SRQ => Subject::Srq(event.object),
                ObjectKind::QP => match self.qp_number(Handle { bits: event.object }) {
                    Some(number) => Subject::Qp(number),
                    None => continue,
                },
                _ => Subject::Device,
            };
            return Ok(AsyncEvent { kind: event.kind, subject });
        }
    }
}

impl Pollable for Context {
    fn probe(&self) -> Result<Probe> {
        Ok(self.0.events.asynchronous.probe())
    }
}
