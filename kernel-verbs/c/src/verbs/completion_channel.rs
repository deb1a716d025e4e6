//! Completion channels, and the notifications of their queues.
//!
//! Programs count on the exact rule: an arming gives one event, for the first completion that comes
//! after it, even if the program polls that completion before it asks for the event. So an arming
//! notes how many completions the queue has had. Both the event thread and every poll look for a
//! later one, and whichever finds it first queues the event.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::cell::UnsafeCell;
use core::ffi::{c_int, c_void};
use core::future::poll_fn;
use core::ptr;
use core::task::{Poll, Waker};

use kernel_verbs::internal::Mutex;
use kernel_verbs::{Notify, WcFlags, WcStatus, WorkCompletion, raw};

use super::context::Context;
use super::object::{Dependency, Dependents};
use crate::event_queue::EventQueue;
use crate::failure::{INVALID, Result, or_errno, or_minus_one, or_null, write};
use crate::sys::{ibv_comp_channel, ibv_context, ibv_cq};
use crate::system::Process;
use crate::unacknowledged::Unacknowledged;

#[repr(C)]
pub(super) struct Channel {
    c: UnsafeCell<ibv_comp_channel>,
    process: Process,
    events: Arc<EventQueue<Event>>,
    dependents: Dependents,
}

#[derive(Clone)]
struct Event {
    /// The address of the queue's C struct.
    cq: usize,
    unacknowledged: Arc<Unacknowledged>,
}

/// A queue's tie to its channel.
pub(super) struct Notifier {
    cq: raw::CompletionQueue,
    events: Arc<EventQueue<Event>>,
    /// Polls and resizes hold it, so the queue's counts change only by new completions.
    state: Mutex<State>,
    _channel: Dependency,
}

#[derive(Default)]
struct State {
    arming: Option<Arming>,
    /// The task that waits for an arming.
    task: Option<Waker>,
}

struct Arming {
    notify: Notify,
    /// How many completions had come before it.
    produced: u64,
    event: Event,
}

impl Channel {
    /// # Safety
    /// `channel` is null, or came from `ibv_create_comp_channel` and is not destroyed during `'a`.
    pub unsafe fn from_c<'a>(channel: *mut ibv_comp_channel) -> Result<&'a Self> {
        // SAFETY: such a pointer is that of a `Channel`, which begins with its C struct.
        let channel = unsafe { channel.cast::<Self>().as_ref() };
        channel.filter(|channel| channel.process.is_current()).ok_or(INVALID)
    }

    pub fn notifier(&self, cq: &raw::CompletionQueue) -> Arc<Notifier> {
        let (events, _channel) = (self.events.clone(), self.dependents.add());
        Arc::new(Notifier { cq: cq.clone(), events, state: Mutex::default(), _channel })
    }
}

impl Notifier {
    /// Asks for one event, which names `c`.
    pub fn arm(&self, notify: Notify, c: *mut ibv_cq, unacknowledged: &Arc<Unacknowledged>) {
        let mut state = self.state.lock();
        // An earlier arming may be due, and then this one is for a further event.
        self.notify_if_due(&mut state);
        if state.arming.as_ref().is_none_or(|arming| arming.notify != Notify::Any) {
            let event = Event { cq: c.expose_provenance(), unacknowledged: unacknowledged.clone() };
            state.arming = Some(Arming { notify, produced: self.cq.produced(), event });
        }
        let task = state.task.take();
        drop(state);
        task.into_iter().for_each(Waker::wake);
    }

    /// Polls the queue, and notifies if that takes the completion which an arming waits for.
    #[inline(never)]
    pub fn poll(
        &self,
        most: usize,
        mut take: impl FnMut(usize, WorkCompletion),
    ) -> kernel_verbs::Result<usize> {
        let (mut state, mut last_solicited) = (self.state.lock(), None);
        let count = self.cq.poll_each(most, |index, wc| {
            if wc.status != WcStatus::SUCCESS || wc.flags.contains(WcFlags::SOLICITED) {
                last_solicited = Some(index);
            }
            take(index, wc);
        })?;
        if let Some(arming) = state.arming.as_ref().filter(|_| count > 0) {
            let last = if arming.notify == Notify::Any { Some(count - 1) } else { last_solicited };
            let position = |index| self.cq.consumed() - (count - index) as u64;
            if last.is_some_and(|index| position(index) >= arming.produced) {
                self.notify(&mut state);
            }
        }
        Ok(count)
    }

    pub fn resize(&self, depth: u32) -> kernel_verbs::Result<()> {
        let (mut state, before) = (self.state.lock(), self.cq.consumed());
        let outcome = self.cq.resize(depth);
        // A new ring counts from the first unread completion.
        if let Some(arming) = &mut state.arming {
            arming.produced = arming.produced.saturating_sub(before - self.cq.consumed());
        }
        outcome
    }

    /// The event thread's task. It sleeps through the completions of a queue that is not armed.
    pub async fn watch(self: Arc<Self>) {
        loop {
            poll_fn(|task| {
                let mut state = self.state.lock();
                state.task = state.arming.is_none().then(|| task.waker().clone());
                if state.arming.is_some() { Poll::Ready(()) } else { Poll::Pending }
            })
            .await;
            let is_disarmed = || {
                let mut state = self.state.lock();
                self.notify_if_due(&mut state);
                state.arming.is_none().then_some(())
            };
            // The event leads the program to a poll, which tells it that the device is lost.
            if self.cq.when(is_disarmed).await.is_err() {
                self.notify(&mut self.state.lock());
            }
        }
    }

    fn notify_if_due(&self, state: &mut State) {
        let is_due = |arming: &Arming| self.cq.has_completion_from(arming.produced, arming.notify);
        if state.arming.as_ref().is_some_and(is_due) {
            self.notify(state);
        }
    }

    fn notify(&self, state: &mut State) {
        if let Some(arming) = state.arming.take() {
            self.events.push(arming.event);
        }
    }

    /// Disarms the queue, and discards the events that name `c` and that the program has not got.
    pub fn forget(&self, c: *mut ibv_cq) {
        self.state.lock().arming = None;
        self.events.edit(|events| events.retain(|event| event.cq != c.addr()));
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_comp_channel(
    context: *mut ibv_context,
) -> *mut ibv_comp_channel {
    or_null(|| {
        // SAFETY: the C contract.
        let process = unsafe { Context::from_c(context) }?.process;
        let events = Arc::new(EventQueue::new()?);
        let c = ibv_comp_channel { context, fd: events.fd(), refcnt: 0 }.into();
        let channel = Channel { c, process, events, dependents: Dependents::default() };
        Ok(Box::into_raw(Box::new(channel)).cast())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    let channel = channel.cast::<Channel>();
    // SAFETY: by the C contract it is null or the box that `ibv_create_comp_channel` made, and the
    // program is done with it.
    or_errno(|| unsafe {
        if channel.as_ref().ok_or(INVALID)?.process.is_current() {
            (*channel).dependents.check_none()?;
            drop(Box::from_raw(channel));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    // SAFETY: the C contract. The event's queue is not destroyed until it is acknowledged.
    or_minus_one(|| unsafe {
        let found = Channel::from_c(channel)?.events.pop(|event| {
            event.unacknowledged.add();
            ptr::with_exposed_provenance_mut::<ibv_cq>(event.cq)
        })?;
        write(cq, found)?;
        write(cq_context, (*found).cq_context)
    })
}
