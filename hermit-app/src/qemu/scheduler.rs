//! The loop that each processor runs between threads. It carries out their requests, and does what
//! the run queue decides.

use alloc::boxed::Box;
use core::ptr;
use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicUsize};

use kernel_verbs::time::{Instant, ticks_per_second};
use spin::Mutex;
use x86_64::instructions::interrupts;

use super::apic::{self, PROXY_INTERRUPTED, WAKEUPS};
use super::context::{self, Call, HAS_READY_THREAD, HAS_SCHEDULER, Request, call_scheduler};
use super::cpu::{self, Cpu};
use super::run_queue::{Decision, RUN_QUEUE, RunQueue, Task};
use super::smp;
use crate::layout;
use crate::types::NewThread;

/// A time slice is 2 ms: long beside a timer interrupt under TCG, and short beside RDMA's timeouts.
const SLICES_PER_SECOND: u64 = 500;
/// The size of a scheduler's stack, and of the main thread's interrupt stack.
const STACK_BYTES: usize = 32 << 10;

/// The threads that exist, the main one included.
static THREADS: AtomicUsize = AtomicUsize::new(1);
static STARTED_CPUS: AtomicUsize = AtomicUsize::new(1);
/// The value of `WAKEUPS` when a scheduler last woke its waiters. The run queue's lock guards it.
static SERVED_WAKEUPS: AtomicU32 = AtomicU32::new(0);

/// The top of a new stack that is never freed.
fn leak_stack() -> usize {
    Box::leak(Box::<[u128]>::new_uninit_slice(STACK_BYTES / 16)).as_mut_ptr_range().end as usize
}

/// Gives the first processor a scheduler, and makes the caller its first thread.
///
/// # Safety
/// Called once, on the main thread.
pub(crate) unsafe fn enable_threads() {
    RUN_QUEUE.call_once(|| Mutex::new(RunQueue::new(ticks_per_second() / SLICES_PER_SECOND)));
    // SAFETY: interrupts have been off so far, and both stacks are new.
    unsafe {
        let cpu = cpu::this();
        cpu.scheduler.set(context::prepare(leak_stack(), schedule, 0));
        cpu.take_interrupts(leak_stack(), context::preempt);
    }
    HAS_SCHEDULER.store(true, SeqCst);
    interrupts::enable();
}

/// # Safety
/// As for `machine::spawn`, and after `enable_threads`.
pub(crate) unsafe fn spawn(thread: NewThread) {
    // The new thread finds its description on top of its stack.
    let top = thread.stack_top - size_of::<NewThread>().next_multiple_of(16);
    let task = Task {
        // SAFETY: the stack is unused, and `top` keeps its alignment to 16 bytes.
        stack_pointer: unsafe { context::prepare(top, run_thread, top) },
        interrupt_stack: thread.handler_stack.end,
        thread_pointer: thread.thread_pointer,
    };
    // SAFETY: this part of the stack lies above the context.
    unsafe { (top as *mut NewThread).write(thread) };

    // A processor is started only when there is a thread for it.
    let wanted = layout::cpus().min(THREADS.fetch_add(1, Relaxed) + 1);
    let next = |started| (started < wanted).then_some(started + 1);
    let starting = STARTED_CPUS.fetch_update(Relaxed, Relaxed, next).ok();
    // SAFETY: `STARTED_CPUS` hands out each index once, and the stack is new.
    let prepare = |index| unsafe { smp::prepare(index, leak_stack(), schedule_from_idle) };
    starting.into_iter().for_each(prepare);
    // SAFETY: the caller is a thread, and has enabled the scheduler.
    unsafe { call_scheduler(Request::Spawn { task, starting }) };
}

unsafe extern "C" fn run_thread(thread: usize, _: *const Call<'_>) -> ! {
    interrupts::enable();
    // SAFETY: `spawn` left the description there, and its caller has promised that the entry takes
    // this argument. This is a thread, so it may call the scheduler.
    unsafe {
        let thread = &*(thread as *const NewThread);
        (thread.entry)(thread.argument);
        THREADS.fetch_sub(1, Relaxed);
        call_scheduler(Request::Exit { cleared: thread.cleared_at_exit });
    }
    unreachable!("a thread ran after its exit")
}

unsafe fn schedule_from_idle() -> ! {
    // SAFETY: `smp` calls this once on each processor that it starts, with interrupts off.
    unsafe { schedule(0, ptr::null()) }
}

/// A processor's scheduler. `call` is the first request, or null on a processor that has just
/// started.
unsafe extern "C" fn schedule(_: usize, mut call: *const Call<'_>) -> ! {
    // SAFETY: a scheduler has interrupts off, and never leaves its processor.
    let cpu = unsafe { cpu::this() };
    loop {
        // SAFETY: the thread that made the call stays suspended until `serve` has queued it.
        let decision = serve(cpu, (!call.is_null()).then(|| unsafe { call.read() }));

        // These are slow, since each leaves the guest, so they come after the lock is released.
        let mut others = decision.interrupt;
        while others != 0 {
            apic::reschedule(others.trailing_zeros() as usize);
            others &= others - 1;
        }
        apic::interrupt_by(cpu, decision.deadline);

        if let Some(task) = decision.task {
            // SAFETY: the run queue gives a task to one processor, once for each suspension. A
            // task that is suspended on its interrupt stack leaves it before interrupts are on.
            unsafe {
                cpu.set_thread_pointer(task.thread_pointer);
                cpu.take_interrupts(task.interrupt_stack, context::preempt);
                call = context::switch(cpu.scheduler.as_ptr(), task.stack_pointer, ptr::null());
            }
        } else {
            cpu.take_interrupts_as_idle();
            cpu::wait_for_interrupt();
            call = ptr::null();
        }
    }
}

/// Carries out the request of the thread that ran on `cpu`, if one did.
fn serve(cpu: &Cpu, call: Option<Call<'_>>) -> Decision {
    let key = |word: &AtomicU32| word.as_ptr() as usize;
    let request = call.as_ref().map_or(Request::Interrupted, |call| call.request);
    let mut running = call.map(|call| Task {
        stack_pointer: call.stack_pointer,
        interrupt_stack: cpu.interrupt_stack(),
        thread_pointer: cpu.thread_pointer(),
    });

    let mut queue = RUN_QUEUE.wait().lock();
    match request {
        // A waker changes the word before it takes the lock. So either this sees the change, or
        // the waker finds the thread in the queue.
        Request::Wait { word, expected, deadline } => {
            if let Some(task) = running.take_if(|_| word.load(SeqCst) == expected) {
                queue.block(task, key(word), deadline, cpu.index);
            }
        }
        Request::Wake { word, count } => queue.wake(key(word), count),
        Request::Spawn { task, starting } => {
            queue.make_ready(task);
            starting.into_iter().for_each(|index| queue.expect(index));
        }
        Request::Yield => running.take().into_iter().for_each(|task| queue.make_ready(task)),
        Request::Fence => running.take().into_iter().for_each(|task| queue.fence(task)),
        Request::Interrupted => {
            if PROXY_INTERRUPTED.load(SeqCst) != 0 {
                queue.wake(key(&PROXY_INTERRUPTED), u32::MAX);
            }
            let wakeups = WAKEUPS.load(SeqCst);
            if SERVED_WAKEUPS.load(Relaxed) != wakeups {
                SERVED_WAKEUPS.store(wakeups, Relaxed);
                queue.wake(key(&WAKEUPS), u32::MAX);
            }
        }
        Request::Exit { cleared } => {
            running = None;
            cleared.store(0, Release);
        }
    }
    let decision = queue.decide(cpu.index, running, Instant::now().ticks());
    HAS_READY_THREAD.store(queue.has_ready(), Relaxed);
    drop(queue);

    // The run queue must expect a processor before it can arrive.
    if let Request::Spawn { starting: Some(index), .. } = request {
        // SAFETY: interrupts are off, and `spawn` has prepared this processor and names it once.
        unsafe { smp::start(index) };
    }
    decision
}
