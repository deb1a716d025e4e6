//! Completion queues.

use alloc::sync::Arc;
use core::cell::UnsafeCell;
use core::ffi::{c_int, c_void};
use core::ptr;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use kernel_verbs::internal::Mutex;
use kernel_verbs::{Notify, WorkCompletion, raw};

use super::async_events::Queue;
use super::completion_channel::{Channel, Notifier};
use super::context::{Context, Kind};
use super::object::{Dependents, Object};
use crate::event_thread::{self, Task};
use crate::failure::{Failure, INVALID, Result, or_errno, or_null};
use crate::sys::*;
use crate::system::system;
use crate::unacknowledged::Unacknowledged;

/// A program that polls in a loop may hold the core that the proxy or its peer needs. So this many
/// empty polls in a row give the core up. They take several times as long as a round trip.
const EMPTY_POLLS_PER_YIELD: u32 = 1024;

#[repr(C)]
pub(super) struct Cq {
    pub c: UnsafeCell<ibv_cq_ex>,
    pub raw: raw::CompletionQueue,
    /// Threads that share the queue may lose each other's counts, which does no harm.
    empty_polls: AtomicU32,
    notifier: Option<(Arc<Notifier>, Task)>,
    /// The completion that `ibv_wc_read_*` reads. It is locked from `ibv_start_poll` to the end.
    pub current: Mutex<ibv_wc>,
    /// Both its completion events and its asynchronous ones.
    pub unacknowledged: Arc<Unacknowledged>,
    pub dependents: Dependents,
}

// SAFETY: it is `repr(C)` and begins with an `ibv_cq_ex`. That begins with an `ibv_cq`, which
// begins with the context.
unsafe impl Object for Cq {
    type C = ibv_cq;
    const KIND: Kind = Kind::Cq;
}

impl Cq {
    /// Creates the queue that `c.cq` describes.
    ///
    /// # Safety
    /// Its context and channel are null or live.
    pub unsafe fn create(mut c: ibv_cq_ex, comp_vector: u32) -> Result<*mut ibv_cq> {
        // SAFETY: the caller promises it.
        let (context, channel) = unsafe {
            let channel = (!c.cq.channel.is_null()).then(|| Channel::from_c(c.cq.channel));
            (Context::from_c(c.cq.context)?, channel.transpose()?)
        };
        if comp_vector != 0 {
            return Err(INVALID);
        }
        let raw = raw::CompletionQueue::create(&context.raw, c.cq.cqe.cast_unsigned())?;
        let notifier = channel.map(|channel| channel.notifier(&raw)).map(|notifier| {
            event_thread::spawn(notifier.clone().watch()).map(|task| (notifier, task))
        });
        c.cq.handle = raw.handle();
        let unacknowledged = Arc::<Unacknowledged>::default();
        let cq = Self {
            c: c.into(),
            raw,
            empty_polls: AtomicU32::new(0),
            notifier: notifier.transpose()?,
            current: Mutex::default(),
            unacknowledged: unacknowledged.clone(),
            dependents: Dependents::default(),
        };
        let cq = cq.into_c(context);
        context.events.watch(Queue::Cq(c.cq.handle), cq, unacknowledged);
        Ok(cq)
    }

    /// Passes at most `most` completions to `take`, each with its index, and returns how many.
    #[inline(always)]
    pub fn poll(&self, most: usize, take: impl FnMut(usize, WorkCompletion)) -> Result<usize> {
        // The yield comes first, so that a program never acts on an answer from before it.
        let mut empty_polls = self.empty_polls.load(Relaxed);
        if empty_polls >= EMPTY_POLLS_PER_YIELD {
            yield_now();
            empty_polls = 0;
        }
        let count = match &self.notifier {
            None => self.raw.poll_each(most, take)?,
            Some((notifier, _)) => notifier.poll(most, take)?,
        };
        self.empty_polls.store(if count == 0 { empty_polls + 1 } else { 0 }, Relaxed);
        Ok(count)
    }

    fn forget_events(&self) {
        self.context().events.forget(Queue::Cq(self.raw.handle()));
        if let Some((notifier, _)) = &self.notifier {
            notifier.forget(ptr::from_ref(self).cast_mut().cast());
        }
    }
}

#[cold]
#[inline(never)]
fn yield_now() {
    system().yield_now();
}

impl Drop for Cq {
    fn drop(&mut self) {
        self.forget_events();
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    comp_vector: c_int,
) -> *mut ibv_cq {
    let cq = ibv_cq { context, channel, cq_context, cqe, ..ibv_cq::default() };
    let c = ibv_cq_ex { cq, ..ibv_cq_ex::default() };
    // SAFETY: the C contract.
    or_null(|| unsafe { Cq::create(c, comp_vector.cast_unsigned()) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_resize_cq(c: *mut ibv_cq, cqe: c_int) -> c_int {
    or_errno(|| {
        // SAFETY: the C contract.
        let cq = unsafe { Cq::from_c(c) }?;
        match &cq.notifier {
            Some((notifier, _)) => notifier.resize(cqe.cast_unsigned())?,
            None => cq.raw.resize(cqe.cast_unsigned())?,
        }
        // SAFETY: it is the queue's struct, and this verb is the member's only writer.
        unsafe { (*c).cqe = cqe };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    let prepare = |cq: &Cq| {
        cq.dependents.check_none()?;
        cq.forget_events();
        cq.unacknowledged.wait();
        Ok(())
    };
    // SAFETY: the C contract.
    unsafe { Cq::destroy(cq, prepare) }
}

pub(super) unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, most: c_int, wc: *mut ibv_wc) -> c_int {
    // SAFETY: by the C contract `cq` is live, and `wc` has room for `most` completions. The index
    // stays below that.
    let polled = unsafe {
        Cq::from_c_unchecked(cq).poll(
            most.max(0) as usize,
            #[inline(always)]
            move |index, completion| wc.add(index).write(completion.into()),
        )
    };
    polled.map_or_else(|failure: Failure| -failure.report(), |count| count as c_int)
}

pub(super) unsafe extern "C" fn req_notify_cq(c: *mut ibv_cq, solicited_only: c_int) -> c_int {
    or_errno(|| {
        // SAFETY: the C contract.
        let cq = unsafe { Cq::from_c(c) }?;
        if let Some((notifier, _)) = &cq.notifier {
            let notify = if solicited_only == 0 { Notify::Any } else { Notify::Solicited };
            notifier.arm(notify, c, &cq.unacknowledged);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, events: u32) {
    // SAFETY: the C contract.
    if let Some(cq) = unsafe { cq.cast::<Cq>().as_ref() } {
        cq.unacknowledged.acknowledge(events);
    }
}
