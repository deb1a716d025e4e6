//! Turning a benchmark's messages into requests of the safe API.

use kernel_verbs::{Inline, Refused, Remote, Request, WorkCompletion};

use crate::end::{End, InlineBytes, Lane, QKEY, Qp};
use crate::failure::{Failure, fail};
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

    #[inline(always)]
    pub fn check_length(&self, received: &WorkCompletion) -> Result<(), Failure> {
        if received.byte_len as usize != self.header + self.size {
            let (length, size) =
                ((received.byte_len as usize).saturating_sub(self.header), self.size);
            fail!("a message of {length} bytes came, not of {size}: give both ends the same size");
        }
        Ok(())
    }

    /// The same, with what is `Known` as constants.
    #[inline(always)]
    pub fn given<K: Known>(&self) -> Self {
        match K::PLAIN {
            Some((verb, inline)) => Self { verb, inline, header: 0, swaps: false, size: self.size },
            None => *self,
        }
    }
}

/// What a traffic loop is compiled for. Under emulation each test of a setting costs nanoseconds,
/// so the usual runs get loops of their own, as each has a program of its own in perftest.
pub(crate) trait Known {
    /// The verb, and whether it is inline, of a run that [`Settings::is_plain`].
    const PLAIN: Option<(Verb, bool)>;
    const IS_PLAIN: bool = Self::PLAIN.is_some();
}

pub(crate) enum Nothing {}

impl Known for Nothing {
    const PLAIN: Option<(Verb, bool)> = None;
}

pub(crate) enum Plain<const VERB: u8, const INLINE: bool> {}

impl<const VERB: u8, const INLINE: bool> Known for Plain<VERB, INLINE> {
    const PLAIN: Option<(Verb, bool)> =
        Some(([Verb::Send, Verb::Write, Verb::Read, Verb::Atomic][VERB as usize], INLINE));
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

impl Lane {
    /// Posts `count` messages as one list. Inline ones are taken from `bytes`.
    #[inline(always)]
    pub fn post<K: Known>(
        &self,
        shape: Shape,
        bytes: &InlineBytes,
        count: u32,
        mut next: impl FnMut() -> Message,
    ) -> Result<(), Refused> {
        macro_rules! each {
            ($qp:ident, |$message:ident| $request:expr) => {{
                if count == 1 {
                    let $message = next();
                    return $qp.post($request.id($message.id).signalled($message.signalled));
                }
                let mut batch = $qp.batch();
                for _ in 0..count {
                    let $message = next();
                    batch.post($request.id($message.id).signalled($message.signalled))?;
                }
                Ok(())
            }};
        }
        let (size, region, start) = (shape.size, &*self.local.region, self.local.start);
        let peer = Remote { address: self.theirs.address, rkey: self.theirs.rkey };
        let area =
            |message: Message| region.slice(start + message.local..start + message.local + size);
        let inline = |message: Message| Inline(&bytes[message.local..][..size]);
        let target = |message: Message| peer.offset(message.remote as u64);
        macro_rules! send_or_write {
            ($qp:ident) => {
                match (shape.verb == Verb::Write, shape.inline) {
                    (true, true) => {
                        each!($qp, |message| Request::write(inline(message), target(message)))
                    }
                    (true, false) => {
                        each!($qp, |message| Request::write(area(message), target(message)))
                    }
                    (false, true) => each!($qp, |message| Request::send(inline(message))),
                    (false, false) => each!($qp, |message| Request::send(area(message))),
                }
            };
        }
        match (&self.qp, shape.verb) {
            (Qp::Rc(qp), Verb::Read) => {
                each!(qp, |message| Request::read(area(message), target(message)))
            }
            (Qp::Rc(qp), Verb::Atomic) if shape.swaps => each!(qp, |message| {
                Request::compare_swap(
                    area(message),
                    target(message),
                    message.number,
                    message.number + 1,
                )
            }),
            (Qp::Rc(qp), Verb::Atomic) => {
                each!(qp, |message| Request::fetch_add(area(message), target(message), 1))
            }
            (Qp::Rc(qp), _) => send_or_write!(qp),
            _ if K::IS_PLAIN => unreachable!("a plain run is on RC"),
            (Qp::Uc(qp), _) => send_or_write!(qp),
            (Qp::Ud(qp, ah, qpn), _) if shape.inline => {
                each!(qp, |message| Request::send(inline(message)).to(ah, *qpn, QKEY))
            }
            (Qp::Ud(qp, ah, qpn), _) => {
                each!(qp, |message| Request::send(area(message)).to(ah, *qpn, QKEY))
            }
        }
    }
}

impl End {
    /// Posts a receive at each of `offsets` in the exposed area of lane `index`.
    #[inline(always)]
    pub fn post_receives<K: Known>(
        &self,
        index: usize,
        shape: Shape,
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
        match (self.srq.as_ref().filter(|_| !K::IS_PLAIN), qp) {
            (None, Qp::Rc(qp)) => each!(qp.batch()),
            _ if K::IS_PLAIN => unreachable!("a plain run is on RC"),
            (Some(srq), _) => each!(srq),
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
