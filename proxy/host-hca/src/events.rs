//! Completion events, asynchronous events, and the removal of the device.

use std::mem::MaybeUninit;
use std::{io, ptr};

use rustix::event::{Timespec, epoll};
use univerbs_device::{ContextId, Cookie, CqId, Event, EventKind, Subject};

use crate::ffi::verbs::{ibv_async_event, ibv_cq, ibv_qp, ibv_srq};
use crate::{HostHca, connections};

const EVENTS_PER_COLLECTION: usize = 64;

impl HostHca {
    pub(crate) fn collect(&mut self) {
        let mut sources = [MaybeUninit::uninit(); EVENTS_PER_COLLECTION];
        let Ok((sources, _)) =
            epoll::wait(&self.event_source, &mut sources, Some(&Timespec::default()))
        else {
            return;
        };
        for token in sources.iter().map(|source| source.data.u64()) {
            let context = ContextId((token >> 1) as u32);
            let mut take = || match token {
                connections::EVENT_SOURCE => self.take_cm_event(),
                _ if token & 1 == 1 => self.take_async_event(context),
                _ => self.take_cq_event(context),
            };
            (0..EVENTS_PER_COLLECTION).take_while(|_| take()).for_each(drop);
        }
    }

    /// Follows a read of an event that has failed. Once a device is gone, Linux keeps its
    /// descriptors ready for ever, and answers each read with `EIO`.
    fn note_read_failure(&self) {
        if io::Error::last_os_error().raw_os_error() == Some(libc::EIO) {
            self.removed.set(true);
        }
    }

    fn take_cq_event(&mut self, context: ContextId) -> bool {
        let (channel, mut verbs, mut index) =
            (self.contexts[context.index()].channel, ptr::null_mut(), 0);
        // SAFETY: the context is in its table, and the call writes only `verbs` and `index`.
        if unsafe { (self.api.ibv_get_cq_event)(channel, &mut verbs, &mut index) } != 0 {
            self.note_read_failure();
            return false;
        }
        // The channel serves many queues, so the event counts against the one that it names.
        self.watch(CqId(index as u32));
        let cq = &mut self.cqs[index];
        (cq.armed, cq.unacknowledged) = (false, cq.unacknowledged + 1);
        if cq.unacknowledged >= self.events_per_ack {
            // SAFETY: the queue is in its table, and has had this many events since the last time.
            unsafe { (self.api.ibv_ack_cq_events)(verbs, std::mem::take(&mut cq.unacknowledged)) };
        }
        // With many queues watched, the next turn may not come round to this one.
        if cq.look() {
            self.progress.ready_cqs.push(cq.cookie);
        }
        true
    }

    fn take_async_event(&mut self, id: ContextId) -> bool {
        let (context, mut event) = (self.contexts[id.index()].verbs, ibv_async_event::default());
        // SAFETY: the context is in its table, and the call writes only `event`.
        if unsafe { (self.api.ibv_get_async_event)(context, &mut event) } != 0 {
            self.note_read_failure();
            return false;
        }
        let kind = EventKind(event.event_type);
        // No context of the device works after this, whether or not Linux removes it.
        if kind == EventKind::DEVICE_FATAL {
            self.removed.set(true);
        }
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
        self.progress.events.extend(subject.map(|subject| Event { context: id, kind, subject }));
        true
    }

    /// rxe reports every lost completion, and the guest hears of the first.
    fn note_overrun(&mut self, id: CqId) -> Option<Subject> {
        let cq = self.cqs.get_mut(id.index()).filter(|cq| !cq.overrun_announced)?;
        (cq.overrun, cq.overrun_announced) = (true, true);
        self.progress.ready_cqs.push(cq.cookie);
        Some(Subject::Cq(cq.cookie))
    }
}
