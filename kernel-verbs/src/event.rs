//! Asynchronous events.

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{NextEvent, ObjectKind};
use kernel_verbs_abi::verbs::EventKind;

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
    pub fn next_event(&self, deadline: impl Into<Deadline>) -> Result<AsyncEvent> {
        let deadline = deadline.into().instant();
        loop {
            let event =
                self.link().retry_on_notice(deadline.into(), || self.call(&NextEvent {}))?;
            let subject = match event.subject {
                ObjectKind::PORT => Subject::Port(event.object as u8),
                ObjectKind::CQ => Subject::Cq(event.object),
                ObjectKind::SRQ => Subject::Srq(event.object),
                ObjectKind::QP => {
                    match self.0.qp_numbers.borrow().get(&Handle { bits: event.object }) {
                        Some(&number) => Subject::Qp(number),
                        None => continue,
                    }
                }
                _ => Subject::Device,
            };
            return Ok(AsyncEvent { kind: event.kind, subject });
        }
    }
}
