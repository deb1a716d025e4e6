//! Futures under the `futures` crate's combinators, our executor, and another one.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::sync::Arc;
use alloc::task::Wake;
use alloc::vec::Vec;
use core::cell::Cell;
use core::future::{pending, poll_fn};
use core::pin::pin;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::task::{self, Poll};
use core::time::Duration;

use futures_util::future::{Either, join, join4, select, try_join, try_join_all, try_join3};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use hermit_app::{println, thread};
use kernel_verbs::raw::cm::{EventChannel, Id, PortSpace};
use kernel_verbs::time::{Deadline, Instant, timer};
use kernel_verbs::*;

use crate::loopback::{Loopback, MOMENT, TIMEOUT, near_srq_limit};

pub fn check_all(context: &Context) -> Result<()> {
    for check in [
        a_timer_never_ends_early,
        only_the_future_of_the_queue_that_completed_is_polled,
        a_future_that_loses_a_select_loses_nothing,
        a_future_follows_its_latest_waker,
        an_asynchronous_event_wakes_its_future,
        tasks_spawn_tasks_and_end_with_their_executor,
        a_busy_task_starves_neither_completions_nor_the_deadline,
        another_executor_calls_wake_tasks_when_idle,
        a_thread_calls_wake_tasks_for_another_executor,
        each_thread_hears_of_a_woken_task,
        a_waker_may_drop_an_identifier_of_a_channel,
    ] {
        check(context)?;
        println!("passed");
    }
    Ok(())
}

fn a_timer_never_ends_early(context: &Context) -> Result<()> {
    let start = Instant::now();
    let timers = [3, 1, 2, 1, 0].map(|moments| async move {
        let due = start + moments * MOMENT;
        timer(due).await.map(|()| Instant::now() >= due)
    });
    let ended = timers.into_iter().collect::<FuturesUnordered<_>>().try_collect::<Vec<_>>();
    assert_eq!(context.block_on(TIMEOUT, ended)??, [true; 5]);
    assert_eq!(context.block_on(MOMENT, timer(TIMEOUT)), Err(Error::TimedOut));
    Ok(())
}

/// `FuturesUnordered` polls a future only after its own waker has been called.
fn only_the_future_of_the_queue_that_completed_is_polled(context: &Context) -> Result<()> {
    const QUEUES: usize = 40;
    let queues = (0..QUEUES).map(|_| Loopback::new(context, None)).collect::<Result<Vec<_>>>()?;
    let polls = &Cell::new(0);
    let counted = queues.iter().map(|queue| {
        let mut next = Box::pin(queue.cq.next());
        poll_fn(move |task| {
            polls.set(polls.get() + 1);
            next.poll_unpin(task)
        })
    });
    let mut waiting: FuturesUnordered<_> = counted.collect();
    assert!(context.block_on(MOMENT, waiting.next()).is_err());
    for index in (0..QUEUES).map(|step| step * 7 % QUEUES) {
        queues[index].complete(index as u64)?;
        let completion = context.block_on(TIMEOUT, waiting.next())?.expect("one is left")?;
        assert_eq!(completion.check()?.id, index as u64);
    }
    // Each is polled to begin and to end, and a change that it has just seen may wake it once more.
    assert!(polls.get() <= 3 * QUEUES, "{} polls", polls.get());
    Ok(())
}

fn a_future_that_loses_a_select_loses_nothing(context: &Context) -> Result<()> {
    let queue = Loopback::new(context, None)?;
    let race = async |timeout| match select(pin!(queue.cq.next()), pin!(timer(timeout))).await {
        Either::Left((completion, _)) => completion.map(|completion| Some(completion.id)),
        Either::Right((ended, _)) => ended.map(|()| None),
    };
    context.block_on(TIMEOUT, async {
        assert_eq!(race(MOMENT).await?, None);
        queue.complete(7)?;
        queue.cq.ready().await?;
        assert_eq!([race(TIMEOUT).await?, race(MOMENT).await?], [Some(7), None]);
        Ok(())
    })?
}

fn a_future_follows_its_latest_waker(context: &Context) -> Result<()> {
    let queue = Loopback::new(context, None)?;
    let mut both = pin!(try_join(queue.cq.next(), timer(5 * MOMENT)));
    assert!(both.as_mut().now_or_never().is_none());
    let later = async { timer(MOMENT).await.and_then(|()| queue.complete(1)) };
    let ((completion, ()), ()) = context.block_on(TIMEOUT, try_join(both, later))??;
    assert_eq!(completion.id, 1);
    Ok(())
}

/// The future belongs to another context than the one that blocks.
fn an_asynchronous_event_wakes_its_future(context: &Context) -> Result<()> {
    let other = Context::open()?;
    let queue = near_srq_limit(&other)?;
    let cause = async {
        timer(MOMENT).await?;
        Ok(queue.qp.post(Request::send(()))?)
    };
    let (event, ()) = context.block_on(TIMEOUT, try_join(other.next_event_async(), cause))??;
    assert_eq!(event.kind, EventKind::SRQ_LIMIT_REACHED);
    Ok(())
}

fn tasks_spawn_tasks_and_end_with_their_executor(_: &Context) -> Result<()> {
    let (executor, held) = (Executor::new(), Rc::new(()));
    let (spawner, in_task, clone) = (executor.spawner(), executor.spawner(), held.clone());
    drop(
        executor.spawn(join(pending::<()>(), async move { pending::<()>().map(|()| clone).await })),
    );
    let sum = executor.spawn(async move {
        let child = |n| in_task.spawn(timer(MOMENT).map(move |ended| ended.map(|()| n)));
        let children = (1..=100).map(|n| child(n).expect("the executor is running"));
        try_join_all(children).await.map(|numbers| numbers.into_iter().sum::<u32>())
    });
    assert_eq!((executor.block_on(TIMEOUT, sum)??, Rc::strong_count(&held)), (5050, 2));
    drop(executor);
    assert!(Rc::strong_count(&held) == 1 && spawner.spawn(async {}).is_none());
    Ok(())
}

fn a_busy_task_starves_neither_completions_nor_the_deadline(context: &Context) -> Result<()> {
    let queue = Loopback::new(context, None)?;
    let executor = Executor::new();
    drop(executor.spawn(poll_fn(|task| {
        task.waker().wake_by_ref();
        Poll::<()>::Pending
    })));
    let mut waiting = executor.spawn(queue.cq.next());
    assert!(matches!(executor.block_on(MOMENT, &mut waiting), Err(Error::TimedOut)));
    queue.complete(3)?;
    assert_eq!(executor.block_on(TIMEOUT, waiting)??.id, 3);
    Ok(())
}

/// Waits for a timer, a completion and an asynchronous event.
async fn three_waits(context: Context) -> Result<EventKind> {
    let queue = near_srq_limit(&context)?;
    let cause = async {
        timer(MOMENT).await?;
        Ok(queue.qp.post(Request::send(()))?)
    };
    let (_, event, ()) = try_join3(queue.cq.next(), context.next_event_async(), cause).await?;
    Ok(event.kind)
}

/// The tasks of `async-task`, which smol's executors are made of, with a queue.
fn another_executor_calls_wake_tasks_when_idle(context: &Context) -> Result<()> {
    let (sender, queue) = async_channel::unbounded();
    let schedule = move |runnable| sender.try_send(runnable).expect("the queue is open");
    let (runnable, task) = async_task::spawn(three_waits(context.clone()), schedule);
    runnable.schedule();
    while !task.is_finished() {
        match queue.try_recv() {
            Ok(runnable) => _ = runnable.run(),
            Err(_) => context.wake_tasks(TIMEOUT)?,
        }
    }
    assert_eq!(task.now_or_never().expect("it has finished")?, EventKind::SRQ_LIMIT_REACHED);
    Ok(())
}

/// This executor knows nothing of the library, and parks its thread.
fn a_thread_calls_wake_tasks_for_another_executor(context: &Context) -> Result<()> {
    let (executor, is_done) = (thread::current(), AtomicBool::new(false));
    let (sender, queue) = async_channel::unbounded();
    let schedule = move |runnable| {
        sender.try_send(runnable).expect("the queue is open");
        executor.unpark();
    };
    let (runnable, task) = async_task::spawn(three_waits(context.clone()), schedule);
    runnable.schedule();
    thread::scope(|scope| {
        let waking = scope.spawn(|| {
            while !is_done.load(Acquire) {
                context.wake_tasks(TIMEOUT)?;
            }
            Ok(())
        });
        while !task.is_finished() {
            match queue.try_recv() {
                Ok(runnable) => _ = runnable.run(),
                Err(_) => thread::park_timeout(TIMEOUT),
            }
        }
        assert_eq!(task.now_or_never().expect("it has finished")?, EventKind::SRQ_LIMIT_REACHED);
        // One more wake lets the other thread see the flag.
        is_done.store(true, Release);
        while !waking.is_finished() {
            let mut last = pin!(timer(MOMENT));
            _ = last.as_mut().now_or_never();
            thread::sleep(2 * MOMENT);
        }
        waking.join()
    })
}

fn each_thread_hears_of_a_woken_task(context: &Context) -> Result<()> {
    _ = context.wake_tasks(Duration::ZERO);
    let run_timer = || context.block_on(TIMEOUT, timer(10 * MOMENT))?;
    thread::scope(|scope| scope.spawn(run_timer).join())?;
    context.wake_tasks(Duration::ZERO)
}

/// A task whose last reference is its waker.
struct Orphan {
    _id: Id,
}

impl Wake for Orphan {
    fn wake(self: Arc<Self>) {
        drop(self);
    }
}

fn a_waker_may_drop_an_identifier_of_a_channel(context: &Context) -> Result<()> {
    let channel = EventChannel::create(context)?;
    let orphan = Arc::new(Orphan { _id: Id::create(context, Some(&channel), PortSpace::TCP)? });
    let (is_alive, mut due) = (Arc::downgrade(&orphan), pin!(timer(10 * MOMENT)));
    _ = due.as_mut().poll(&mut task::Context::from_waker(&orphan.into()));
    thread::sleep(11 * MOMENT);
    // The channel's future is the first to notice the timer.
    assert!(channel.get_event_async().now_or_never().is_none() && is_alive.upgrade().is_none());
    Ok(())
}

/// Waits for things that never happen, until the proxy goes.
pub fn wait_until_lost(context: &Context) -> Result<()> {
    let (queue, mut set) = (Loopback::new(context, None)?, WaitSet::new()?);
    set.insert(0, &queue.cq)?;
    let mut all = pin!(join4(
        queue.cq.next().map(Result::err),
        context.next_event_async().map(Result::err),
        timer(Deadline::NEVER).map(Result::err),
        poll_fn(|task| set.poll_next(task)).map(Result::err),
    ));
    assert!(all.as_mut().now_or_never().is_none());
    println!("ready");
    let errors: [_; 4] = context.block_on(Deadline::NEVER, all)?.into();
    println!(
        "{} lost",
        errors.iter().filter(|error| matches!(error, Some(Error::Lost(_)))).count()
    );
    Ok(())
}
