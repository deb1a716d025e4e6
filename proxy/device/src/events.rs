//! What a device reports without being asked.

use kernel_verbs_abi::verbs::EventKind;

use crate::ids::{ContextId, Cookie, GuestId};

/// What an asynchronous event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// The whole device.
    Device,
    /// A port, by number.
    Port(u8),
    /// A completion queue.
    Cq(Cookie),
    /// A queue pair.
    Qp(Cookie),
    /// A shared receive queue.
    Srq(Cookie),
    /// An identifier of the connection manager, which has queued an event. The kind means nothing.
    Connection(Cookie),
}

/// An asynchronous event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// The context that receives it.
    pub context: ContextId,
    /// What happened.
    pub kind: EventKind,
    /// To what.
    pub subject: Subject,
}

/// What a device has to report. The proxy empties it after each call of
/// [`Device::progress`](crate::Device::progress). Its events never name a context that has been closed.
#[derive(Debug, Default)]
pub struct Progress {
    /// CQs that may hold completions. A CQ must appear at least once after each new completion or
    /// overrun; the proxy then polls until a poll comes back short, though perhaps much later.
    pub ready_cqs: Vec<Cookie>,
    /// Guests whose memory a peer's WRITE or atomic changed, if the device can tell.
    pub touched_guests: Vec<GuestId>,
    /// Asynchronous events.
    pub events: Vec<Event>,
    /// Why requests have failed, in words. Each may be shown only to its guest, and in the log.
    pub diagnoses: Vec<(GuestId, String)>,
    /// Set if the device did work, or has more that it could do at once.
    pub busy: bool,
}
