//! The library's one thread. A program that waits in `poll` makes no call, so something else must
//! fetch the proxy's events and make the descriptors readable. Each channel has a task for that.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::sync::{Arc, Weak};
use alloc::task::Wake;
use alloc::vec::Vec;
use core::future::poll_fn;
use core::pin::Pin;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;
use core::task::{Context, Poll, Waker};
use core::time::Duration;

use kernel_verbs::internal::{Mutex, futex_wait, futex_wake};
use kernel_verbs::time::Deadline;
use kernel_verbs::{Errno, Executor};

use crate::failure::Result;
use crate::per_process::PerProcess;
use crate::system::system;

static THREAD: PerProcess<Mutex<Thread>> = PerProcess::new();

#[derive(Default)]
struct Thread {
    is_started: bool,
    is_device_lost: bool,
    tasks: Vec<Weak<Slot>>,
    woken: VecDeque<Arc<Slot>>,
    waker: Option<Waker>,
}

struct Slot(Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>);

/// A future that runs on the event thread. Dropping this drops the future, and waits if it is being
/// polled. So hold no lock that the future takes, and do not let the future own its own task.
pub(crate) struct Task(Arc<Slot>);

/// Runs `future` on the event thread. It is polled once more if the device is lost.
pub(crate) fn spawn(future: impl Future<Output = ()> + Send + 'static) -> Result<Task> {
    let slot = Arc::new(Slot(Mutex::new(Some(Box::pin(future)))));
    let mut thread = THREAD.get().lock();
    if thread.is_device_lost {
        return Err(Errno::EIO.into());
    } else if !thread.is_started {
        system().spawn_thread(main)?;
        thread.is_started = true;
    }
    if thread.tasks.len() == thread.tasks.capacity() {
        thread.tasks.retain(|task| task.strong_count() > 0);
    }
    thread.tasks.push(Arc::downgrade(&slot));
    drop(thread);
    slot.wake_by_ref();
    Ok(Task(slot))
}

fn main() {
    let thread = THREAD.get();
    let mut run_woken = poll_fn(|task| {
        thread.lock().waker = Some(task.waker().clone());
        loop {
            let Some(slot) = thread.lock().woken.pop_front() else { return Poll::<()>::Pending };
            slot.poll();
        }
    });
    // Only the loss of the device ends this.
    let _ = Executor::new().block_on(Deadline::NEVER, &mut run_woken);
    thread.lock().is_device_lost = true;
    let tasks = core::mem::take(&mut thread.lock().tasks);
    tasks.iter().filter_map(Weak::upgrade).for_each(Slot::poll);

    // The program may yet begin to wait, and a task must then tell it of the loss.
    let flag = Arc::<Flag>::default();
    let waker = Waker::from(flag.clone());
    loop {
        flag.0.store(0, SeqCst);
        let _ = Pin::new(&mut run_woken).poll(&mut Context::from_waker(&waker));
        futex_wait(&flag.0, 0, Duration::MAX);
    }
}

/// A waker that needs no device.
#[derive(Default)]
struct Flag(AtomicU32);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(1, SeqCst);
        futex_wake(&self.0);
    }
}

impl Slot {
    fn poll(self: Arc<Self>) {
        let (waker, mut future) = (Waker::from(self.clone()), self.0.lock());
        let mut task = Context::from_waker(&waker);
        future.take_if(|future| future.as_mut().poll(&mut task).is_ready());
    }
}

impl Wake for Slot {
    fn wake(self: Arc<Self>) {
        let mut thread = THREAD.get().lock();
        thread.woken.push_back(self);
        let waker = thread.waker.take();
        drop(thread);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let future = self.0.0.lock().take();
        drop(future);
    }
}
