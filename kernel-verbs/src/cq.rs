//! Completion queues that hand buffers back.

use core::ops::Deref;

use kernel_verbs_abi::verbs::{WcStatus, WorkCompletion};

use crate::clock::Deadline;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Buffers};
use crate::pollable::{Pollable, Probe};
use crate::raw::{self, cq::Notify};

/// A finished request. It derefs to the fields of `ibv_wc`.
#[derive(Debug)]
#[doc(alias = "ibv_wc")]
pub struct Completion {
    wc: WorkCompletion,
    buffers: Buffers,
}

impl Deref for Completion {
    type Target = WorkCompletion;

    #[inline(always)]
    fn deref(&self) -> &WorkCompletion {
        &self.wc
    }
}

impl Completion {
    pub(crate) fn new(wc: WorkCompletion, buffers: Buffers) -> Self {
        Self { wc, buffers }
    }

    /// Turns a failure into an [`Error`], and drops its buffers.
    #[inline(always)]
    pub fn check(self) -> Result<Self> {
        if self.wc.status == WcStatus::SUCCESS {
            return Ok(self);
        }
        core::hint::cold_path();
        Err(Error::completion(self.wc))
    }

    /// The buffers of the unsignalled sends before this request, then its own, in order.
    #[inline(always)]
    pub fn take_buffers(&mut self) -> Buffers {
        core::mem::take(&mut self.buffers)
    }

    /// The first of [`take_buffers`](Self::take_buffers).
    #[inline(always)]
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        self.buffers.pop()
    }
}

/// A completion queue. Clones share it. Any number of threads may poll it or wait on it, and each
/// completion goes to one of them.
#[derive(Clone)]
#[doc(alias("ibv_cq", "ibv_destroy_cq"))]
pub struct CompletionQueue(pub(crate) raw::CompletionQueue);

impl Context {
    /// Creates a completion queue that holds at least `depth` completions.
    #[doc(alias = "ibv_create_cq")]
    pub fn create_cq(&self, depth: u32) -> Result<CompletionQueue> {
        raw::CompletionQueue::create(self, depth).map(CompletionQueue)
    }
}

impl CompletionQueue {
    /// The next completion, if one has come. An overrun or a lost device is reported after the last.
    #[inline(always)]
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll(&self) -> Result<Option<Completion>> {
        self.0.begin_poll();
        let mut buffers = Buffers::new();
        Ok(self
            .0
            .take(&mut buffers.0, true)?
            .map(|entry| Completion { wc: entry.unpack(), buffers }))
    }

    /// Passes up to `most` completions to `handle` in one poll, and returns how many.
    #[inline(always)]
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll_each<E: From<Error>>(
        &self,
        most: usize,
        mut handle: impl FnMut(Completion) -> Result<(), E>,
    ) -> Result<usize, E> {
        self.0.begin_poll();
        let mut count = 0;
        while count < most {
            let mut buffers = Buffers::new();
            let Some(entry) = self.0.take(&mut buffers.0, count == 0)? else { break };
            handle(Completion { wc: entry.unpack(), buffers })?;
            count += 1;
        }
        Ok(count)
    }

    /// The next completion. It spins briefly, then sleeps.
    #[inline(always)]
    pub fn wait(&self, deadline: impl Into<Deadline>) -> Result<Completion> {
        self.0.readiness().wait(
            deadline.into(),
            #[inline(always)]
            || self.poll().transpose(),
        )?
    }

    /// The next completion, as a future. Dropping the future loses nothing.
    pub async fn next(&self) -> Result<Completion> {
        self.0.readiness().when(|| self.poll().transpose()).await?
    }

    /// Asks for one event.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&self, notify: Notify) {
        self.0.arm(notify);
    }

    /// Sleeps until the queue holds a completion of the kind that it was armed for, and disarms it.
    /// One that came before the arming counts too.
    #[doc(alias("ibv_get_cq_event", "ibv_ack_cq_events"))]
    pub fn wait_event(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.0.wait_event(deadline)
    }

    /// As [`wait_event`](Self::wait_event), on several queues that share a completion channel.
    /// Returns the index of the one that had the event.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn wait_any_event(queues: &[&Self], deadline: impl Into<Deadline>) -> Result<usize> {
        raw::CompletionQueue::wait_among(queues.iter().map(|cq| &cq.0), deadline.into())
    }

    /// Changes its depth, and keeps the completions that it holds.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&self, depth: u32) -> Result<()> {
        self.0.resize(depth)
    }

    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        self.0.context()
    }

    /// The depth that was asked for.
    #[doc(alias = "cqe")]
    pub fn depth(&self) -> u32 {
        self.0.depth()
    }

    /// Names it in asynchronous events.
    pub fn handle(&self) -> u32 {
        self.0.handle()
    }
}

impl Pollable for CompletionQueue {
    fn probe(&self) -> Result<Probe> {
        self.0.probe()
    }
}
