//! The launcher sends every processor an NMI before it kills a guest that does not stop. Each then
//! reports where its thread is, and the first also the threads that are not running.

use core::sync::atomic::Ordering::SeqCst;

use hermit_app_abi::Frame;
use x86_64::instructions::hlt;

use super::context::{self, HAS_SCHEDULER};
use super::cpu;
use super::run_queue::RUN_QUEUE;

/// How often to try for the run queue's lock. A processor that the NMI has stopped may hold it.
const LOCK_ATTEMPTS: usize = 1 << 16;
/// With one for each processor, their frames fit the console without a wait.
const MAX_TASKS: usize = 64;

/// `running` is where the NMI has found this processor.
pub(super) fn report_threads(running: Frame, report: fn(Frame)) -> ! {
    // SAFETY: an exception handler has interrupts off, and this one never returns.
    let cpu = unsafe { cpu::this() };
    if !(HAS_SCHEDULER.load(SeqCst) && cpu.takes_interrupts_as_idle()) {
        report(running);
    }
    if let (0, Some(queue)) = (cpu.index, RUN_QUEUE.get())
        && let Some(queue) = (0..LOCK_ATTEMPTS).find_map(|_| queue.try_lock())
    {
        let tasks = queue.tasks().take(MAX_TASKS);
        // SAFETY: a task in the queue is suspended, and the lock keeps it so.
        tasks.for_each(|task| report(unsafe { context::frame_of(task.stack_pointer) }));
    }
    loop {
        hlt();
    }
}
