//! Completion queues and events. A queue in use is watched; an idle one is armed and left alone.

use std::mem::MaybeUninit;
use std::ptr;

use rustix::event::{Timespec, epoll};
use univerbs_device::{
    ContextId, Cookie, CqId, Event, EventKind, Overrun, Progress, Subject, WorkCompletion,
};

use crate::ffi::verbs::{ibv_async_event, ibv_cq, ibv_qp, ibv_srq, ibv_wc};
use crate::{Context, HostHca, connections, convert, live};

const QUEUES_PER_TURN: usize = 16;
/// About a millisecond of turns.
const EMPTY_LOOKS_BEFORE_ARMING: u32 = 1 << 15;
const EVENTS_PER_COLLECTION: usize = 64;
const POLL_BATCH: usize = 16;

pub struct Cq {
    pub verbs: *mut ibv_cq,
    pub cookie: Cookie,
    pub unacknowledged: u32,
    /// Verbs cannot peek, so the completion that showed the queue not to be empty waits here.
    first: Option<WorkCompletion>,
    empty_looks: u32,
    watched: bool,
    armed: bool,
    overrun: bool,
}

impl Cq {
    pub fn new(verbs: *mut ibv_cq, cookie: Cookie) -> Self {
        Self {
            verbs,
            cookie,
            unacknowledged: 0,
            first: None,
            empty_looks: 0,
            watched: false,
            armed: false,
            overrun: false,
        }
    }

    /// `into` has at most `POLL_BATCH` places.
    #[inline(always)]
    fn poll(&mut self, into: &mut [WorkCompletion]) -> usize {
        let mut entries = [MaybeUninit::<ibv_wc>::uninit(); POLL_BATCH];
        let entries = &mut entries[..into.len()];
        // Providers write only the fields that apply.
        entries.fill(MaybeUninit::new(ibv_wc::default()));
        // SAFETY: the queue is alive, and there is room for as many entries as are asked for.
        let count = unsafe {
            (*(*self.verbs).context).poll_cq.map_or(-1, |poll| {
                poll(self.verbs, entries.len() as i32, entries.as_mut_ptr().cast())
            })
        };
        self.overrun |= count < 0;
        let count = count.max(0) as usize;
        for (place, entry) in into.iter_mut().zip(&entries[..count]) {
            // SAFETY: every entry was initialised above.
            *place = convert::completion(unsafe { entry.assume_init_ref() });
        }
        count
    }

    /// Whether there is news that the proxy has not been told.
    #[inline(always)]
    fn look(&mut self) -> bool {
        if self.first.is_some() || self.overrun {
            return false;
        }
        let mut found = [WorkCompletion::default()];
        self.first = (self.poll(&mut found) == 1).then_some(found[0]);
        self.first.is_some() || self.overrun
    }

    /// A completion that came before the arming gives no event, so it looks once more.
    fn arm_and_look(&mut self) -> bool {
        self.watched = false;
        if !std::mem::replace(&mut self.armed, true) {
            // SAFETY: the queue is alive.
            let code =
                unsafe { (*(*self.verbs).context).req_notify_cq.map(|arm| arm(self.verbs, 0)) };
            if code != Some(0) {
                return !std::mem::replace(&mut self.overrun, true);
            }
        }
        self.look()
    }
}

impl HostHca {
    #[inline(always)]
    pub(crate) fn cq(&mut self, id: CqId) -> &mut Cq {
        self.cqs.get_mut(id.0).expect("the queue exists")
    }

    #[inline(always)]
    pub(crate) fn watch(&mut self, id: CqId) {
        let cq = self.cq(id);
        cq.empty_looks = 0;
        if !std::mem::replace(&mut cq.watched, true) {
            self.watched.push_back(id);
        }
    }

    pub(crate) fn unwatch(&mut self, id: CqId) {
        if std::mem::take(&mut self.cq(id).watched) {
            self.watched.retain(|&other| other != id);
        }
    }

    pub(crate) fn poll(&mut self, id: CqId, into: &mut [WorkCompletion]) -> Result<usize, Overrun> {
        self.watch(id);
        let cq = self.cq(id);
        let mut count = 0;
        if let Some((place, first)) =
            into.first_mut().and_then(|place| Some((place, cq.first.take()?)))
        {
            (*place, count) = (first, 1);
        }
        // Most polls find one completion, and clearing a whole batch of entries would delay it.
        let batch = if count == 1 { 2 } else { POLL_BATCH };
        let mut end = into.len().min(batch);
        while count < end {
            count += cq.poll(&mut into[count..end]);
            if count == end {
                end = into.len().min(count + POLL_BATCH);
            } else {
                break;
            }
        }
        if cq.overrun { Err(Overrun) } else { Ok(count) }
    }

    pub(crate) fn look_at_watched(&mut self, progress: &mut Progress) {
        let count = self.watched.len().min(QUEUES_PER_TURN);
        // A quiet queue must not wait longer for its arming because many others are watched.
        let weight = (self.watched.len() / QUEUES_PER_TURN) as u32 + 1;
        for _ in 0..count {
            let Some(id) = self.watched.pop_front() else { break };
            let cq = self.cqs.get_mut(id.0).expect("the queue exists");
            cq.empty_looks += weight;
            if if cq.empty_looks > EMPTY_LOOKS_BEFORE_ARMING {
                cq.arm_and_look()
            } else {
                cq.look()
            } {
                progress.ready_cqs.push(cq.cookie);
            }
            if cq.watched {
                self.watched.push_back(id);
            }
        }
        if !self.ready.is_empty() || !self.events.is_empty() {
            progress.ready_cqs.append(&mut self.ready);
            progress.events.append(&mut self.events);
        }
    }

    pub(crate) fn arm_watched(&mut self) {
        while let Some(id) = self.watched.pop_front() {
            let cq = self.cqs.get_mut(id.0).expect("the queue exists");
            if cq.arm_and_look() {
                self.ready.push(cq.cookie);
            }
        }
    }

    pub(crate) fn collect(&mut self) {
        let mut sources = [MaybeUninit::uninit(); EVENTS_PER_COLLECTION];
        let Ok((sources, _)) =
            epoll::wait(&self.event_source, &mut sources, Some(&Timespec::default()))
        else {
            return;
        };
        for source in sources {
            if source.data.u64() == connections::EVENT_SOURCE {
                (0..EVENTS_PER_COLLECTION).take_while(|_| self.take_cm_event()).for_each(drop);
                continue;
            }
            let (id, asynchronous) =
                (ContextId((source.data.u64() >> 1) as u32), source.data.u64() & 1 == 1);
            let context = live(&self.contexts, id.0);
            for _ in 0..EVENTS_PER_COLLECTION {
                if !(if asynchronous {
                    self.take_async_event(id, context)
                } else {
                    self.take_cq_event(context)
                }) {
                    break;
                }
            }
        }
    }

    fn take_cq_event(&mut self, context: Context) -> bool {
        let (mut verbs, mut index) = (ptr::null_mut(), 0);
        // SAFETY: the channel is alive, and does not block.
        if unsafe { (self.api.ibv_get_cq_event)(context.channel, &mut verbs, &mut index) } != 0 {
            return false;
        }
        // The channel serves many queues, so the event counts against the one that it names.
        let (api, batch, id) = (self.api, self.events_per_ack, CqId(index as u32));
        let cq = self.cq(id);
        (cq.armed, cq.unacknowledged) = (false, cq.unacknowledged + 1);
        if cq.unacknowledged >= batch {
            // SAFETY: the queue is alive, and has had this many events since the last time.
            unsafe { (api.ibv_ack_cq_events)(verbs, std::mem::take(&mut cq.unacknowledged)) };
        }
        self.watch(id);
        // With many queues watched, the next turn may not come round to this one.
        if self.cq(id).look() {
            let cookie = self.cq(id).cookie;
            self.ready.push(cookie);
        }
        true
    }

    fn take_async_event(&mut self, id: ContextId, context: Context) -> bool {
        let mut event = ibv_async_event::default();
        // SAFETY: the context is alive, and its descriptor does not block.
        if unsafe { (self.api.ibv_get_async_event)(context.verbs, &mut event) } != 0 {
            return false;
        }
        let kind = EventKind(event.event_type);
        // SAFETY: the kind says what the element is, and it lives until the event is acknowledged.
        let subject = unsafe {
            match kind {
                EventKind::CQ_ERROR => {
                    self.note_overrun(CqId((*event.element.cast::<ibv_cq>()).cq_context as u32))
                }
                EventKind::SRQ_ERROR | EventKind::SRQ_LIMIT_REACHED => Some(Subject::Srq(Cookie(
                    (*event.element.cast::<ibv_srq>()).srq_context as u32,
                ))),
                EventKind(1..=7) | EventKind::QP_LAST_WQE_REACHED => {
                    Some(Subject::Qp(Cookie((*event.element.cast::<ibv_qp>()).qp_context as u32)))
                }
                EventKind(9..=13 | 17 | 18) => Some(Subject::Port(event.element.addr() as u8)),
                _ => Some(Subject::Device),
            }
        };
        // SAFETY: each event is acknowledged once.
        unsafe { (self.api.ibv_ack_async_event)(&mut event) };
        self.events.extend(subject.map(|subject| Event { context: id, kind, subject }));
        true
    }

    /// rxe reports every lost completion, and the guest hears of the first.
    fn note_overrun(&mut self, id: CqId) -> Option<Subject> {
        let cq = self.cqs.get_mut(id.0).filter(|cq| !cq.overrun)?;
        cq.overrun = true;
        self.ready.push(cq.cookie);
        Some(Subject::Cq(cq.cookie))
    }
}
