//! The launcher sends every processor an NMI before it kills a guest that does not stop. Each then
//! reports where its thread is, and empties the run queue to report those threads too. So a thread
//! is reported once, even if another processor is still moving it.

use core::sync::atomic::Ordering::SeqCst;

use hermit_app_abi::Frame;
use spin::Mutex;
use x86_64::instructions::hlt;

use super::context::{self, HAS_SCHEDULER};
use super::cpu;
use super::run_queue::RUN_QUEUE;

/// With one for each processor, their frames fit the console without a wait.
const MAX_TASKS: usize = 64;

/// `running` is where the NMI has found this processor.
pub(super) fn report_threads(running: Frame, report: fn(Frame)) -> ! {
    // SAFETY: an exception handler has interrupts off, and this one never returns.
    let cpu = unsafe { cpu::this() };
    if !(HAS_SCHEDULER.load(SeqCst) && cpu.takes_interrupts_as_idle()) {
        report(running);
    }
    // A scheduler cannot get here, so none has been stopped with the lock.
    if let Some(mut queue) = RUN_QUEUE.get().map(Mutex::lock) {
        let tasks = queue.drain().take(MAX_TASKS);
        // SAFETY: a task from the queue is suspended, and nothing can resume it any more.
        tasks.for_each(|task| report(unsafe { context::frame_of(task.stack_pointer) }));
    }
    loop {
        hlt();
    }
}
