//! Queue pairs, receive queues and completion queues, as data.

use std::collections::VecDeque;
use std::time::Instant;

use slab::Slab;
use smallvec::SmallVec;
use univerbs_device::{
    ContextId, Cookie, CqEntry, CqId, Data, Errno, Event, EventKind, GuestId, PdId, PostRefusal,
    Posted, Progress, QpAttr, QpId, QpInit, QpState, ReceiveList, RequestSummary, SendFlags,
    SendRequest, Setbacks, Sge, Subject, WcOpcode, WcStatus, WorkCompletion,
};

use crate::round_robin::RoundRobin;
use crate::route::Route;

pub struct Qp {
    pub number: u32,
    pub guest: GuestId,
    pub context: ContextId,
    pub pd: PdId,
    pub init: QpInit,
    /// Its `sq_psn` and `rq_psn` move on with the traffic.
    pub attr: QpAttr,
    /// The guest that `attr.address` leads to.
    pub peer_guest: Option<GuestId>,
    /// Where the last destination was found. It is checked before use.
    pub peer_hint: QpId,
    /// That of its last message on RC or UC, until either end changes.
    pub route: Option<Route>,
    pub sends: VecDeque<QueuedSend>,
    pub head: HeadOfQueue,
    /// It is in its guest's run queue.
    pub scheduled: bool,
    pub receives: ReceiveQueue,
    /// The receive that a message in progress is filling.
    pub claimed: Option<Receive>,
    /// Its peer waits for a receive.
    pub peer_awaits_receive: bool,
    pub established: bool,
    pub errors: u64,
    pub setbacks: Setbacks,
}

/// How far the oldest send has come.
#[derive(Clone, Copy, Default)]
pub struct HeadOfQueue {
    pub copied: usize,
    pub timeouts: u8,
    pub rnr_naks: u8,
    pub wait: Option<Wait>,
}

#[derive(Clone, Copy)]
pub struct Wait {
    pub until: Instant,
    /// What the send ends with if the wait runs out.
    pub failure: Option<WcStatus>,
}

pub struct QueuedSend {
    pub request: SendRequest,
    sges: SmallVec<[Sge; 1]>,
    inline: Box<[u8]>,
}

impl QueuedSend {
    pub fn new(request: SendRequest, data: Data<'_>) -> Self {
        match data {
            Data::Registered(sges) => {
                Self { request, sges: SmallVec::from_slice(sges), inline: Box::default() }
            }
            Data::Inline(bytes) => Self { request, sges: SmallVec::new(), inline: bytes.into() },
        }
    }

    pub fn data(&self) -> Data<'_> {
        if self.request.flags.contains(SendFlags::INLINE) {
            Data::Inline(&self.inline)
        } else {
            Data::Registered(&self.sges)
        }
    }
}

pub struct Receive {
    pub id: u64,
    pub sges: SmallVec<[Sge; 1]>,
    /// That of the queue it was posted on.
    pub pd: PdId,
}

impl Receive {
    pub fn summary(&self) -> RequestSummary {
        RequestSummary::of_receive(self.id, &self.sges)
    }
}

pub struct ReceiveQueue {
    pub posted: VecDeque<Receive>,
    pub depth: u32,
    pd: PdId,
}

impl ReceiveQueue {
    pub fn new(pd: PdId, depth: u32) -> Self {
        Self { posted: VecDeque::new(), depth, pd }
    }

    #[inline(always)]
    pub fn extend(&mut self, list: &ReceiveList) -> Posted {
        let room = (self.depth as usize).saturating_sub(self.posted.len());
        self.posted.extend(list[..room.min(list.len())].iter().map(|&(id, sges)| {
            let sges = match *sges {
                [sge] => SmallVec::from_buf([sge]),
                _ => SmallVec::from_slice(sges),
            };
            Receive { id, sges, pd: self.pd }
        }));
        if list.len() > room {
            Err(PostRefusal { index: room, errno: Errno::ENOMEM })
        } else {
            Ok(())
        }
    }
}

pub struct Srq {
    pub context: ContextId,
    pub cookie: Cookie,
    pub receives: ReceiveQueue,
    pub max_sge: u32,
    pub limit: u32,
    /// Its QPs whose peers wait for a receive.
    pub awaiting_receives: RoundRobin,
}

impl Qp {
    pub fn event(&self, kind: EventKind) -> Event {
        Event { context: self.context, kind, subject: Subject::Qp(self.init.cookie) }
    }

    #[inline(always)]
    pub fn is_receiving(&self) -> bool {
        (QpState::RTR..QpState::ERROR).contains(&self.attr.state)
    }

    /// Whether a new send would be the first in its queue, and may run.
    #[inline(always)]
    pub fn can_send_at_once(&self) -> bool {
        self.attr.state == QpState::RTS
            && self.sends.is_empty()
            && self.init.capacity.max_send_wr > 0
    }

    /// What [`take_receive`](Self::take_receive) would give, unless a message is in progress.
    #[inline(always)]
    pub fn next_receive<'a>(&'a self, srqs: &'a Slab<Srq>) -> Option<&'a Receive> {
        let queue = match self.init.srq {
            _ if self.claimed.is_some() => return None,
            Some(srq) => &srqs.get(srq.index())?.receives,
            None => &self.receives,
        };
        queue.posted.front()
    }

    /// The receive of the message in progress, or else the next one.
    #[inline(always)]
    pub fn take_receive(
        &mut self,
        srqs: &mut Slab<Srq>,
        events: &mut Vec<Event>,
    ) -> Option<Receive> {
        if self.claimed.is_some() {
            return self.claimed.take();
        }
        let Some(srq) = self.init.srq else { return self.receives.posted.pop_front() };
        let srq = srqs.get_mut(srq.index())?;
        let receive = srq.receives.posted.pop_front()?;
        if srq.receives.posted.len() < srq.limit as usize {
            srq.limit = 0;
            events.push(Event {
                context: srq.context,
                kind: EventKind::SRQ_LIMIT_REACHED,
                subject: Subject::Srq(srq.cookie),
            });
        }
        Some(receive)
    }

    /// The start of the completion of a receive that has succeeded.
    #[inline(always)]
    pub fn received(&self, id: u64) -> WorkCompletion {
        WorkCompletion {
            id,
            opcode: WcOpcode::RECEIVE,
            qp_number: self.number,
            ..Default::default()
        }
    }

    /// Counts the failure of a request, and gives its completion.
    #[cold]
    pub fn failure(&mut self, request: RequestSummary, status: WcStatus) -> WorkCompletion {
        self.errors += u64::from(status != WcStatus::FLUSHED);
        request.failure(self.number, status)
    }
}

pub struct Cq {
    pub context: ContextId,
    pub cookie: Cookie,
    pub depth: u32,
    pub entries: VecDeque<CqEntry>,
    pub overrun: bool,
}

/// The completion queues, and all that is still to be reported to the proxy.
#[derive(Default)]
pub struct Completions {
    pub cqs: Slab<Cq>,
    pub progress: Progress,
    /// The numbers of QPs that must fail at the next turn, mostly because their CQ has overrun.
    pub qps_to_fail: Vec<u32>,
}

impl Completions {
    #[inline(always)]
    pub fn push(&mut self, cq: CqId, wc: WorkCompletion) {
        let Some(queue) = self.cqs.get_mut(cq.index()) else { return };
        if queue.overrun || queue.entries.len() >= queue.depth as usize {
            return self.overrun(cq, wc.qp_number);
        }
        // The proxy polls until a queue is empty, so it knows about one that is not.
        if queue.entries.is_empty() {
            self.progress.ready_cqs.push(queue.cookie);
        }
        queue.entries.push_back(CqEntry::new(&wc));
    }

    #[cold]
    fn overrun(&mut self, cq: CqId, qp_number: u32) {
        let Cq { context, cookie, ref mut overrun, .. } = self.cqs[cq.index()];
        if !std::mem::replace(overrun, true) {
            self.progress.ready_cqs.push(cookie);
            self.progress.events.push(Event {
                context,
                kind: EventKind::CQ_ERROR,
                subject: Subject::Cq(cookie),
            });
        }
        self.qps_to_fail.push(qp_number);
    }
}
