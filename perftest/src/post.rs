//! Turning a benchmark's messages into requests of the safe API.

use kernel_verbs::transport::Supports;
use kernel_verbs::{Batch, Inline, Refused, Remote, Request, Source};

use crate::end::{End, Lane, QKEY, Qp};
use crate::{AtomicKind, Settings, Verb};

/// Marks the identifiers of receives.
pub(crate) const RECEIVE: u64 = 1 << 63;

/// What all messages of one size have in common.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub verb: Verb,
    pub size: usize,
    pub inline: bool,
    pub header: usize,
    swaps: bool,
}

impl Shape {
    pub fn new(settings: &Settings, size: usize) -> Self {
        let (inline, swaps) =
            (size <= settings.inline_size as usize, settings.atomic == AtomicKind::CompareSwap);
        Self { verb: settings.verb, size, inline, header: settings.header_bytes(), swaps }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Message {
    pub id: u64,
    /// Its place in the local area.
    pub local: usize,
    /// Its place in the peer's exposed area.
    pub remote: usize,
    /// What an atomic expects to find.
    pub number: u64,
    pub signalled: bool,
}

impl Message {
    #[inline(always)]
    fn post<T: Supports<Op>, Op>(
        &self,
        batch: &mut Batch<'_, T>,
        request: Request<'_, Op, impl Source>,
    ) -> Result<(), Refused> {
        batch.post(request.id(self.id).signalled(self.signalled))
    }

    #[inline(always)]
    fn target(&self, lane: &Lane) -> Remote {
        Remote { address: lane.theirs.address, rkey: lane.theirs.rkey }.offset(self.remote as u64)
    }
}

impl End {
    /// Posts `count` messages as one list.
    #[inline(always)]
    pub fn post(
        &self,
        lane: &Lane,
        shape: &Shape,
        count: u32,
        mut next: impl FnMut() -> Message,
    ) -> Result<(), Refused> {
        macro_rules! each {
            ($qp:ident, |$message:ident| $request:expr) => {{
                let mut batch = $qp.batch();
                for _ in 0..count {
                    let $message = next();
                    $message.post(&mut batch, $request)?;
                }
                Ok(())
            }};
        }
        let size = shape.size;
        let area = |message: &Message| {
            let start = lane.local.start + message.local;
            lane.local.region.slice(start..start + size)
        };
        let inline = |message: &Message| Inline(&self.inline[message.local..][..size]);
        macro_rules! send_or_write {
            ($qp:ident) => {
                match (shape.verb == Verb::Write, shape.inline) {
                    (true, true) => {
                        each!($qp, |message| Request::write(inline(&message), message.target(lane)))
                    }
                    (true, false) => {
                        each!($qp, |message| Request::write(area(&message), message.target(lane)))
                    }
                    (false, true) => each!($qp, |message| Request::send(inline(&message))),
                    (false, false) => each!($qp, |message| Request::send(area(&message))),
                }
            };
        }
        match (&lane.qp, shape.verb) {
            (Qp::Rc(qp), Verb::Read) => {
                each!(qp, |message| Request::read(area(&message), message.target(lane)))
            }
            (Qp::Rc(qp), Verb::Atomic) if shape.swaps => each!(qp, |message| {
                Request::compare_swap(
                    area(&message),
                    message.target(lane),
                    message.number,
                    message.number + 1,
                )
            }),
            (Qp::Rc(qp), Verb::Atomic) => {
                each!(qp, |message| Request::fetch_add(area(&message), message.target(lane), 1))
            }
            (Qp::Rc(qp), _) => send_or_write!(qp),
            (Qp::Uc(qp), _) => send_or_write!(qp),
            (Qp::Ud(qp, ah, qpn), _) if shape.inline => {
                each!(qp, |message| Request::send(inline(&message)).to(ah, *qpn, QKEY))
            }
            (Qp::Ud(qp, ah, qpn), _) => {
                each!(qp, |message| Request::send(area(&message)).to(ah, *qpn, QKEY))
            }
        }
    }

    /// Posts a receive at each of `offsets` in the exposed area of lane `index`.
    #[inline(always)]
    pub fn post_receives(
        &self,
        index: usize,
        shape: &Shape,
        offsets: impl Iterator<Item = usize>,
    ) -> Result<(), Refused> {
        let Lane { qp, exposed, .. } = &self.lanes[index];
        macro_rules! each {
            ($queue:expr) => {{
                #[allow(unused_mut, reason = "only a batch changes")]
                let mut queue = $queue;
                for offset in offsets {
                    let (id, start) =
                        (RECEIVE | (index as u64) << 32 | offset as u64, exposed.start + offset);
                    queue.post_receive(
                        id,
                        exposed.region.slice(start..start + shape.header + shape.size),
                    )?;
                }
                Ok(())
            }};
        }
        match (&self.srq, qp) {
            (Some(srq), _) => each!(srq),
            (None, Qp::Rc(qp)) => each!(qp.batch()),
            (None, Qp::Uc(qp)) => each!(qp.batch()),
            (None, Qp::Ud(qp, ..)) => each!(qp.batch()),
        }
    }
}

/// The lane and offset that the identifier of a receive names.
#[inline(always)]
pub(crate) fn place_of_receive(id: u64) -> (usize, usize) {
    (((id & !RECEIVE) >> 32) as usize, id as u32 as usize)
}
