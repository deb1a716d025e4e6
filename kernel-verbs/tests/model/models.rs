//! The models. Each is run as it is, and again with each fault that must make it lose a wake-up.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{self, Poll, Wake, Waker};
use std::time::Duration;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::sleep::Activity;

use crate::clock::{Deadline, Instant};
use crate::link::{Link, Proxy};
use crate::platform::{CLOCK, FAULT, Fault};
use crate::pollable::{Pollable, Probe, StopRequest};
use crate::readiness::{CqReadiness, Readiness};
use crate::sleepers::Parker;
use crate::sync::{AtomicBool, AtomicU32};
use crate::wait::Wait;
use crate::wait_set::WaitSet;
use crate::{Error, Result};

/// The ready bit of every source, so that they all share it.
const BIT: u32 = 0;
const TIMER: Duration = Duration::from_secs(1);
/// The deadline of every wait. Only a lost wake-up reaches it.
const TOO_LATE: Duration = Duration::from_secs(10);

/// Returns whether it saw what it should have.
type Thread = Box<dyn FnOnce() -> bool>;

fn thread(body: impl FnOnce() -> bool + 'static) -> Thread {
    Box::new(body)
}

fn proxy(link: &'static Link, body: impl FnOnce(Proxy) + 'static) -> Thread {
    thread(move || {
        body(Proxy::new(link));
        true
    })
}

fn check(model: fn(&'static Link) -> Vec<Thread>, preemptions: usize, fault: Option<Fault>) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = checker.preemption_bound.or(Some(preemptions));
    FAULT.set(fault);
    checker.check(move || {
        CLOCK.set(0);
        let (end, mut outcomes) = (Instant::now() + TOO_LATE, Vec::new());
        let run = |link| {
            let threads = model(link);
            link.kernel.start_threads(threads.len());
            let start =
                |body: Thread| loom::thread::spawn(move || (body(), link.kernel.end_thread()).0);
            let handles: Vec<_> = threads.into_iter().map(start).collect();
            outcomes.extend(handles.into_iter().map(|handle| handle.join().unwrap()));
        };
        #[allow(unsafe_code)]
        // SAFETY: only the threads hold the link, and all have been joined.
        unsafe {
            Link::with(run)
        };
        assert!(Instant::now() < end, "a wake-up was lost");
        assert!(!outcomes.contains(&false), "a thread saw the wrong thing: {outcomes:?}");
    });
}

/// A reply or a completion, which the proxy publishes in shared memory.
#[derive(Clone, Default)]
struct Flag(Arc<AtomicBool>);

impl Flag {
    fn set(&self) {
        self.0.store(true, Release);
    }

    fn look(&self) -> Option<()> {
        self.0.load(Acquire).then_some(())
    }

    fn waiter(&self, link: &'static Link, activity: Activity) -> Thread {
        let flag = self.clone();
        thread(move || Wait::new(link, activity, TOO_LATE.into()).until(|| flag.look()).is_ok())
    }
}

struct Cq(CqReadiness, Flag);

impl Cq {
    fn new(link: &'static Link) -> Arc<Self> {
        Arc::new(Self(CqReadiness::new(link, Handle::NONE, Handle::NONE), Flag::default()))
    }
}

impl Pollable for Cq {
    fn probe(&self) -> Result<Probe> {
        let completion = self.1.clone();
        self.0.probe(move || Some(completion.look().is_some()))
    }
}

/// The events that the proxy keeps for one source, and the hypercall that takes one.
#[derive(Clone, Default)]
struct Events(Arc<AtomicU32>);

impl Events {
    fn queue(&self, proxy: &Proxy) {
        self.0.fetch_add(1, Relaxed);
        proxy.signal_event(BIT);
    }

    fn take(&self) -> Result<()> {
        let taken = self.0.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
        taken.map(drop).map_err(|_| Error::NoEvent)
    }

    fn waiter(&self, link: &'static Link, count: usize) -> Thread {
        let (events, readiness) = (self.clone(), Readiness::new(link, BIT));
        thread(move || {
            (0..count).all(|_| readiness.wait(TOO_LATE.into(), || events.take()).is_ok())
        })
    }
}

fn block_on<F: Future>(link: &'static Link, future: F) -> Result<F::Output> {
    crate::block_on::block_on(link, &Parker::new(link.platform), TOO_LATE.into(), future)
}

/// Whichever thread leaves first, the other must take over the interrupt.
fn a_leader_that_leaves_is_replaced(link: &'static Link) -> Vec<Thread> {
    let [reply, completion] = [(); 2].map(|()| Flag::default());
    vec![
        reply.waiter(link, Activity::CALL),
        completion.waiter(link, Activity::COMPLETION),
        proxy(link, move |proxy| {
            reply.set();
            proxy.signal(Activity::CALL);
            completion.set();
            proxy.signal(Activity::COMPLETION);
        }),
    ]
}

/// The second event may find the bit still set, or just cleared.
fn a_source_gives_each_of_its_events(link: &'static Link) -> Vec<Thread> {
    let events = Events::default();
    vec![
        events.waiter(link, 2),
        proxy(link, move |proxy| (0..2).for_each(|_| events.queue(&proxy))),
    ]
}

/// A thread that clears the bit must not hide the other's event.
fn two_sources_share_a_ready_bit(link: &'static Link) -> Vec<Thread> {
    let (awaited, other) = (Events::default(), Readiness::new(link, BIT));
    vec![
        awaited.waiter(link, 1),
        thread(move || other.try_take(|| Err::<(), _>(Error::NoEvent)) == Ok(None)),
        proxy(link, move |proxy| awaited.queue(&proxy)),
    ]
}

fn a_wait_set_reports_a_completion_before_its_timer(link: &'static Link) -> Vec<Thread> {
    let (cq, mut set) = (Cq::new(link), WaitSet::new().unwrap());
    set.insert(1, &*cq).unwrap();
    set.insert(2, &(Instant::now() + TOO_LATE)).unwrap();
    vec![
        thread(move || set.wait(Deadline::NEVER) == Ok(1)),
        proxy(link, move |proxy| {
            cq.1.set();
            proxy.signal_completion(BIT);
        }),
    ]
}

/// One thread takes another's completion from the ring, and passes it on. No interrupt comes.
fn a_thread_wakes_the_future_of_another(link: &'static Link) -> Vec<Thread> {
    let cq = Cq::new(link);
    let awaited = cq.clone();
    vec![
        thread(move || block_on(link, awaited.0.when(|| awaited.1.look())) == Ok(Ok(()))),
        thread(move || {
            cq.1.set();
            cq.0.notify();
            true
        }),
    ]
}

/// A waker that notes the thread that calls it.
struct Spy(Waker, std::sync::Mutex<Option<loom::thread::ThreadId>>);

impl Wake for Spy {
    fn wake(self: Arc<Self>) {
        *self.1.lock().unwrap() = Some(loom::thread::current().id());
        self.0.wake_by_ref();
    }
}

/// A thread in a hypercall may take the interrupt or the timeout, but must leave the wakers to the
/// other thread. Its reply comes only after that thread has finished.
fn beside_a_hypercall(link: &'static Link, future: impl Future + 'static) -> Vec<Thread> {
    let reply = Flag::default();
    let caller = reply.waiter(link, Activity::CALL);
    let executor = thread(move || {
        let (mut future, mut spies) = (pin!(future), Vec::new());
        let spied = poll_fn(|task| {
            let spy = Arc::new(Spy(task.waker().clone(), None.into()));
            spies.push(spy.clone());
            future.as_mut().poll(&mut task::Context::from_waker(&spy.into()))
        });
        let has_ended = block_on(link, spied).is_ok();
        reply.set();
        Proxy::new(link).signal(Activity::CALL);
        let mut callers = spies.iter().filter_map(|spy| *spy.1.lock().unwrap());
        has_ended && callers.all(|id| id == loom::thread::current().id())
    });
    vec![caller, executor]
}

fn a_timer_fires_beside_a_hypercall(link: &'static Link) -> Vec<Thread> {
    beside_a_hypercall(link, (Instant::now() + TIMER).ready())
}

fn ctrl_c_arrives_beside_a_hypercall(link: &'static Link) -> Vec<Thread> {
    let mut threads = beside_a_hypercall(link, StopRequest.ready());
    threads.push(thread(move || {
        link.mailbox.stop_requested().store(1, Relaxed);
        link.kernel.interrupt();
        true
    }));
    threads
}

/// Another executor polls a timer while the thread that calls the wakers is asleep.
fn a_new_timer_shortens_the_sleep(link: &'static Link) -> Vec<Thread> {
    let (parker, due) = (Parker::new(link.platform), Instant::now() + TIMER);
    let waker = Waker::from(parker.clone());
    let has_passed =
        poll_fn(move |_| if Instant::now() >= due { Poll::Ready(()) } else { Poll::Pending });
    let timer = std::rc::Rc::new(std::cell::RefCell::new(Box::pin(due.ready())));
    let kept = timer.clone();
    vec![
        thread(move || {
            let outcome = crate::block_on::block_on(link, &parker, TOO_LATE.into(), has_passed);
            drop(kept);
            outcome.is_ok()
        }),
        thread(move || {
            timer.borrow_mut().as_mut().poll(&mut task::Context::from_waker(&waker)).is_pending()
        }),
    ]
}

/// The waiter that leads must pass the loss on.
fn a_lost_device_ends_every_wait(link: &'static Link) -> Vec<Thread> {
    let readiness = Readiness::new(link, BIT);
    let attempt = || Err::<(), _>(if link.is_lost() { link.lost() } else { Error::NoEvent });
    let is_lost = |outcome| matches!(outcome, Err(Error::Lost(_)));
    vec![
        thread(move || is_lost(readiness.wait(TOO_LATE.into(), attempt))),
        thread(move || is_lost(Wait::new(link, Activity::ROOM, TOO_LATE.into()).until(|| None))),
        thread(move || {
            link.mailbox.declare_lost();
            link.kernel.interrupt();
            true
        }),
    ]
}

macro_rules! models {
    ($($model:ident($preemptions:literal): $($control:ident)*;)*) => {$(
        mod $model {
            #[test]
            fn holds() {
                super::check(super::$model, $preemptions, None);
            }

            $(
                #[test]
                #[should_panic = "a wake-up was lost"]
                fn $control() {
                    super::check(super::$model, $preemptions, Some(models!($control)));
                }
            )*
        }
    )*};
    (fails_without_fences) => { super::Fault::UnorderedMailbox };
    (fails_if_interrupts_are_forgotten) => { super::Fault::ForgottenInterrupt };
    (fails_without_futex_wake) => { super::Fault::NoFutexWake };
    (fails_without_interrupt_sleep) => { super::Fault::NoInterruptSleep };
}

// The number bounds the preemptions in one run. `LOOM_MAX_PREEMPTIONS` overrides it.
models! {
    a_leader_that_leaves_is_replaced(2): fails_without_fences fails_without_futex_wake;
    a_source_gives_each_of_its_events(2): fails_without_fences fails_if_interrupts_are_forgotten;
    two_sources_share_a_ready_bit(2): fails_without_fences;
    a_wait_set_reports_a_completion_before_its_timer(2): fails_without_fences;
    a_thread_wakes_the_future_of_another(2): fails_without_interrupt_sleep;
    a_timer_fires_beside_a_hypercall(2): fails_without_futex_wake fails_without_interrupt_sleep;
    ctrl_c_arrives_beside_a_hypercall(1): fails_without_futex_wake;
    a_new_timer_shortens_the_sleep(2): fails_without_interrupt_sleep;
    a_lost_device_ends_every_wait(1): fails_if_interrupts_are_forgotten;
}
