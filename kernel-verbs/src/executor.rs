//! Running futures: this library's executor, and the hook for any other.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::rc::{Rc, Weak};
use core::cell::{Cell, RefCell};
use core::future::poll_fn;
use core::pin::{Pin, pin};
use core::task::{self, Poll, Waker};

use kernel_verbs_abi::sleep::Activity;

use crate::block_on::block_on;
use crate::clock::Deadline;
use crate::link::Link;
use crate::run_queue::RunQueue;
use crate::sleepers::{Dispatch, Parker};
use crate::wait::Wait;
use crate::{Context, Result, threads};

impl Context {
    /// Sleeps until one of this library's futures can go on, and wakes its task. Another executor
    /// calls this when it has nothing to run, or has a thread call it in a loop.
    ///
    /// It also returns if any thread has woken such a task since this thread's last call on this
    /// context. If the kernel has no thread pointer, give each such thread a context of its own.
    pub fn wake_tasks(&self, deadline: impl Into<Deadline>) -> Result<()> {
        let (link, woken) = (self.link(), self.0.events.woken_tasks(threads::current()));
        Wait::new(link, Activity::READY, deadline.into()).on(woken.source()).until(|| {
            link.dispatch();
            woken.any().then_some(())
        })?;
        woken.forget();
        if link.is_lost() {
            link.dispatch();
            return Err(link.lost());
        }
        Ok(())
    }

    /// Runs `future` to its end, and sleeps whenever it is pending. It may wait for anything, in any
    /// context, and any thread may wake it.
    pub fn block_on<F: Future>(
        &self,
        deadline: impl Into<Deadline>,
        future: F,
    ) -> Result<F::Output> {
        let link = self.link();
        let outcome = block_on(link, &Parker::new(link.platform), deadline.into(), future);
        self.0.events.woken_tasks(threads::current()).forget();
        outcome
    }
}

/// Runs many tasks on one thread. They may borrow what lives for `'a`, and need not be `Send`.
/// Dropping the executor drops the tasks that have not ended.
///
/// ```no_run
/// use core::time::Duration;
/// use kernel_verbs::{Executor, Result, time};
///
/// fn sum_later() -> Result<u32> {
///     let executor = Executor::new();
///     let [a, b] = [1, 2].map(|n| {
///         executor.spawn(async move { time::timer(Duration::from_millis(5)).await.map(|()| n) })
///     });
///     executor.block_on(Duration::from_secs(1), async { Ok(a.await? + b.await?) })?
/// }
/// ```
pub struct Executor<'a>(Rc<Tasks<'a>>);

type Task<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

struct Tasks<'a> {
    /// A task is taken out while it runs, so that it can spawn others.
    waiting: RefCell<BTreeMap<u64, Task<'a>>>,
    last_key: Cell<u64>,
    queue: RunQueue,
}

impl<'a> Executor<'a> {
    /// An executor without tasks.
    pub fn new() -> Self {
        let (waiting, last_key) = Default::default();
        Self(Rc::new(Tasks { waiting, last_key, queue: RunQueue::new() }))
    }

    /// Adds a task, which runs during [`block_on`](Self::block_on).
    pub fn spawn<T: 'a>(&self, future: impl Future<Output = T> + 'a) -> JoinHandle<T> {
        let outcome = Rc::new(Outcome { value: Cell::new(None), waker: Cell::new(None) });
        let handle = JoinHandle(outcome.clone());
        let task = async move {
            outcome.value.set(Some(future.await));
            if let Some(waker) = outcome.waker.take() {
                waker.wake();
            }
        };
        let key = self.0.last_key.get() + 1;
        self.0.last_key.set(key);
        self.0.waiting.borrow_mut().insert(key, Box::pin(task));
        self.0.queue.add(key);
        handle
    }

    /// A handle with which a task can spawn others.
    pub fn spawner(&self) -> Spawner<'a> {
        Spawner(Rc::downgrade(&self.0))
    }

    /// Runs `future` to its end, and the tasks meanwhile. It sleeps whenever all are pending.
    pub fn block_on<F: Future>(
        &self,
        deadline: impl Into<Deadline>,
        future: F,
    ) -> Result<F::Output> {
        let (link, mut future) = (Link::get()?, pin!(future));
        let with_tasks = poll_fn(|task| {
            let output = future.as_mut().poll(task);
            if output.is_pending() {
                self.run_woken(task.waker());
            }
            output
        });
        block_on(link, &Parker::new(link.platform), deadline.into(), with_tasks)
    }

    /// Runs one round, so that tasks that keep waking each other starve neither the deadline nor
    /// those that wait for the proxy.
    fn run_woken(&self, owner: &Waker) {
        let Tasks { waiting, queue, .. } = &*self.0;
        for _ in 0..=queue.len() {
            let Some(entry) = queue.pop(owner) else { return };
            let key = entry.key;
            let Some(mut task) = waiting.borrow_mut().remove(&key) else { continue };
            if task.as_mut().poll(&mut task::Context::from_waker(&entry.into())).is_pending() {
                waiting.borrow_mut().insert(key, task);
            }
        }
        owner.wake_by_ref();
    }
}

impl Default for Executor<'_> {
    fn default() -> Self {
        Self::new()
    }
}

/// Spawns tasks on an [`Executor`], without keeping it alive.
#[derive(Clone)]
pub struct Spawner<'a>(Weak<Tasks<'a>>);

impl<'a> Spawner<'a> {
    /// As [`Executor::spawn`]. Gives `None` if the executor has been dropped.
    pub fn spawn<T: 'a>(&self, future: impl Future<Output = T> + 'a) -> Option<JoinHandle<T>> {
        Some(Executor(self.0.upgrade()?).spawn(future))
    }
}

/// The future of a task's output. If it is dropped, the task runs on. If the executor is dropped
/// before the task has ended, it stays pending.
pub struct JoinHandle<T>(Rc<Outcome<T>>);

struct Outcome<T> {
    value: Cell<Option<T>>,
    waker: Cell<Option<Waker>>,
}

impl<T> Future for JoinHandle<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<T> {
        self.0.waker.set(Some(task.waker().clone()));
        self.0.value.take().map_or(Poll::Pending, Poll::Ready)
    }
}
