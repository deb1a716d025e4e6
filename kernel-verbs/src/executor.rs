//! Waking the tasks that wait for completions.

use alloc::sync::Arc;
use alloc::task::Wake as WakeTask;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::pin::pin;
use core::sync::atomic::{AtomicBool, Ordering};
use core::task::{self, Poll, Waker};

use crate::time::{Deadline, Instant};
use crate::{Context, Error, Result, Wake, raw};

/// The pending futures of a context: each one's ticket, queue and task.
#[derive(Default)]
pub(crate) struct Waiters(RefCell<Vec<(usize, raw::CompletionQueue, Waker)>>);

impl Waiters {
    pub fn insert(&self, ticket: usize, cq: &raw::CompletionQueue, waker: &Waker) {
        self.remove(ticket);
        let waiter = (ticket, cq.clone(), waker.clone());
        self.0.borrow_mut().push(waiter);
    }

    pub fn remove(&self, ticket: usize) {
        drop(self.take(|waiting, _| waiting == ticket));
    }

    /// The waker is used after the borrow has ended, because it may run any code.
    fn take(&self, wanted: impl Fn(usize, &raw::CompletionQueue) -> bool) -> Option<Waker> {
        let mut waiters = self.0.borrow_mut();
        let index = waiters.iter().position(|(ticket, cq, _)| wanted(*ticket, cq))?;
        Some(waiters.swap_remove(index).2)
    }

    fn wake_ready(&self) -> bool {
        let mut any = false;
        while let Some(waker) = self.take(|_, cq| cq.has_news()) {
            waker.wake();
            any = true;
        }
        any
    }
}

struct Woken(AtomicBool);

impl WakeTask for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Release);
    }
}

impl Context {
    /// Sleeps until a task that awaits one of this context's queues can go on, and wakes it.
    /// An executor calls this when it has nothing to run.
    pub fn wake_tasks(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.wait_until(Wake::COMPLETION, deadline, || self.0.waiters.wake_ready().then_some(()))
    }

    /// Runs `future` to its end, and sleeps whenever it waits for this context's completions.
    pub fn block_on<F: Future>(
        &self,
        deadline: impl Into<Deadline>,
        future: F,
    ) -> Result<F::Output> {
        let end = deadline.into().instant();
        let woken = Arc::new(Woken(AtomicBool::new(false)));
        let waker = Waker::from(woken.clone());
        let mut future = pin!(future);
        loop {
            if let Poll::Ready(output) =
                future.as_mut().poll(&mut task::Context::from_waker(&waker))
            {
                return Ok(output);
            }
            if Instant::now() >= end {
                return Err(Error::TimedOut);
            }
            self.wait_until(Wake::COMPLETION, end, || {
                self.0.waiters.wake_ready();
                woken.0.swap(false, Ordering::Acquire).then_some(())
            })?;
        }
    }
}
