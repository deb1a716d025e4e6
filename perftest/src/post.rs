//! Turning a benchmark's messages into requests of the safe API.

use kernel_verbs::{Inline, Refused, Remote, Request, WorkCompletion};

use crate::endpoint::{AnyQp, BenchQp, Endpoint, InlineBytes};
use crate::failure::{Failure, fail};
use crate::{AtomicKind, Settings, Verb};

/// Marks the identifiers of receives.
pub const RECEIVE: u64 = 1 << 63;

/// What all messages of one size have in common.
#[derive(Clone, Copy)]
pub struct MessageFormat {
    /// The operation.
    pub verb: Verb,
    /// Bytes of payload.
    pub size: usize,
    /// Whether they are sent inline.
    pub inline: bool,
    /// Bytes that a receive gets before the payload: the GRH, on UD.
    pub header: usize,
    /// Whether they carry immediate data.
    pub immediate: bool,
    is_compare_swap: bool,
}

impl MessageFormat {
    /// The format of messages of `size` bytes.
    pub fn new(settings: &Settings, size: usize) -> Self {
        let (inline, is_compare_swap) =
            (size <= settings.inline_size as usize, settings.atomic == AtomicKind::CompareSwap);
        let Settings { verb, immediate, .. } = *settings;
        Self { verb, size, inline, header: settings.header_bytes(), immediate, is_compare_swap }
    }

    /// Whether each takes one of its target's receives.
    #[inline(always)]
    pub fn is_two_sided(&self) -> bool {
        self.verb == Verb::Send || self.immediate
    }

    /// Fails unless the `received` message has this size.
    #[inline(always)]
    pub fn check_length(&self, received: &WorkCompletion) -> Result<(), Failure> {
        if received.byte_len as usize != self.header + self.size {
            let (length, size) =
                ((received.byte_len as usize).saturating_sub(self.header), self.size);
            fail!("a message of {length} bytes came, not of {size}: give both ends the same size");
        }
        Ok(())
    }

    /// A copy in which the fields that `S` fixes are constants, so that tests of them compile away.
    #[inline(always)]
    pub fn specialised<S: Specialisation>(&self) -> Self {
        match S::FIXED {
            Some((verb, inline, immediate)) => {
                Self { verb, inline, immediate, header: 0, is_compare_swap: false, size: self.size }
            }
            None => *self,
        }
    }
}

/// The settings that a copy of a traffic loop has as constants. Under emulation each test of a
/// setting costs nanoseconds, so the loops are compiled once for each of the common runs, much as
/// perftest has a program for each verb. All copies make the same calls to the library.
pub trait Specialisation {
    /// The verb, whether it is sent inline, and whether with immediate data, if the loop is only for
    /// runs that are basic: on RC, with no checking, pausing, shared receive queue or compare-and-swap.
    const FIXED: Option<(Verb, bool, bool)>;
    /// Whether the loop may leave out what those runs never do.
    const IS_BASIC: bool = Self::FIXED.is_some();
    /// Whether the loop is only for runs without `--post_list`.
    const POSTS_SINGLY: bool = false;
}

/// The loop for any settings.
pub enum General {}

impl Specialisation for General {
    const FIXED: Option<(Verb, bool, bool)> = None;
}

/// The loop for one kind of message in a basic run, with lists or without.
pub(crate) enum Specialised<
    const VERB: u8,
    const INLINE: bool,
    const IMMEDIATE: bool,
    const LISTS: bool,
> {}

impl<const VERB: u8, const INLINE: bool, const IMMEDIATE: bool, const LISTS: bool> Specialisation
    for Specialised<VERB, INLINE, IMMEDIATE, LISTS>
{
    const POSTS_SINGLY: bool = !LISTS;
    const FIXED: Option<(Verb, bool, bool)> = Some((
        [Verb::Send, Verb::Write, Verb::Read, Verb::Atomic][VERB as usize],
        INLINE,
        IMMEDIATE,
    ));
}

/// What differs from one message to the next.
#[derive(Clone, Copy, Default)]
pub struct Message {
    /// Its work request identifier.
    pub id: u64,
    /// Its offset in the local area.
    pub local: usize,
    /// Its offset in the peer's exposed area.
    pub remote: usize,
    /// What an atomic expects to find.
    pub number: u64,
    /// Whether it gets a completion.
    pub signalled: bool,
}

impl BenchQp {
    /// Posts `count` messages as one list. Inline ones are taken from `bytes`.
    #[inline(always)]
    pub fn post<S: Specialisation>(
        &self,
        format: MessageFormat,
        bytes: &InlineBytes,
        count: u32,
        mut next: impl FnMut() -> Message,
    ) -> Result<(), Refused> {
        macro_rules! each {
            ($qp:ident, |$message:ident| $request:expr) => {{
                if S::POSTS_SINGLY || !S::IS_BASIC && count == 1 {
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
        let (size, region, start) = (format.size, &*self.local.region, self.local.start);
        let peer = Remote { address: self.theirs.address, rkey: self.theirs.rkey };
        let area =
            |message: Message| region.slice(start + message.local..start + message.local + size);
        let inline = |message: Message| Inline(&bytes[message.local..][..size]);
        let target = |message: Message| peer.offset(message.remote as u64);
        macro_rules! with_immediate {
            ($message:ident, $request:expr) => {
                if format.immediate { $request.immediate($message.number as u32) } else { $request }
            };
        }
        macro_rules! send_or_write {
            ($qp:ident) => {
                match (format.verb == Verb::Write, format.inline) {
                    (true, true) => {
                        each!($qp, |message| with_immediate!(
                            message,
                            Request::write(inline(message), target(message))
                        ))
                    }
                    (true, false) => {
                        each!($qp, |message| with_immediate!(
                            message,
                            Request::write(area(message), target(message))
                        ))
                    }
                    (false, true) => each!($qp, |message| with_immediate!(
                        message,
                        Request::send(inline(message))
                    )),
                    (false, false) => {
                        each!($qp, |message| with_immediate!(message, Request::send(area(message))))
                    }
                }
            };
        }
        match (&self.qp, format.verb) {
            (AnyQp::Rc(qp), Verb::Read) => {
                each!(qp, |message| Request::read(area(message), target(message)))
            }
            (AnyQp::Rc(qp), Verb::Atomic) if format.is_compare_swap => each!(qp, |message| {
                Request::compare_swap(
                    area(message),
                    target(message),
                    message.number,
                    message.number + 1,
                )
            }),
            (AnyQp::Rc(qp), Verb::Atomic) => {
                each!(qp, |message| Request::fetch_add(area(message), target(message), 1))
            }
            (AnyQp::Rc(qp), _) => send_or_write!(qp),
            _ if S::IS_BASIC => unreachable!("a basic run is on RC"),
            (AnyQp::Uc(qp), _) => send_or_write!(qp),
            (AnyQp::Ud(qp, to), _) if format.inline => {
                each!(qp, |message| with_immediate!(message, Request::send(inline(message)))
                    .to(&to.ah, to.qpn, to.qkey))
            }
            (AnyQp::Ud(qp, to), _) => {
                each!(qp, |message| with_immediate!(message, Request::send(area(message)))
                    .to(&to.ah, to.qpn, to.qkey))
            }
        }
    }
}

impl Endpoint {
    /// Posts a receive at each of `offsets` in the exposed area of the QP `index`.
    #[inline(always)]
    pub fn post_receives<S: Specialisation>(
        &self,
        index: usize,
        format: MessageFormat,
        offsets: impl Iterator<Item = usize>,
    ) -> Result<(), Refused> {
        let BenchQp { qp, exposed, .. } = &self.qps[index];
        macro_rules! each {
            ($queue:expr) => {{
                #[allow(unused_mut, reason = "only a batch changes")]
                let mut queue = $queue;
                for offset in offsets {
                    let (id, start) =
                        (RECEIVE | (index as u64) << 32 | offset as u64, exposed.start + offset);
                    queue.post_receive(
                        id,
                        exposed.region.slice(start..start + format.header + format.size),
                    )?;
                }
                Ok(())
            }};
        }
        match (self.srq.as_ref().filter(|_| !S::IS_BASIC), qp) {
            (None, AnyQp::Rc(qp)) if offsets.size_hint().1 == Some(1) => each!(qp),
            (None, AnyQp::Rc(qp)) => each!(qp.batch()),
            _ if S::IS_BASIC => unreachable!("a basic run is on RC"),
            (Some(srq), _) => each!(srq),
            (None, AnyQp::Uc(qp)) => each!(qp.batch()),
            (None, AnyQp::Ud(qp, ..)) => each!(qp.batch()),
        }
    }
}

/// The index of a receive's QP and its offset in the exposed area, from its identifier.
#[inline(always)]
pub fn decode_receive_id(id: u64) -> (usize, usize) {
    (((id & !RECEIVE) >> 32) as usize, id as u32 as usize)
}
