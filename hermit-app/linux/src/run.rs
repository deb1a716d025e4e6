//! The life of each of the program's threads: run it, serve its trap, deliver its signals.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::sync::atomic::Ordering::SeqCst;

use hermit_app::kernel::{Context, Trap};
use hermit_app::thread::Builder;
use linux_raw_sys::general as linux;

use crate::errno::{Errno, Result, ensure};
use crate::signals::{self, Report};
use crate::thread::{self, Thread};
use crate::{calls, exit, futex, program, trace, user};

/// The stack on which a thread's system calls run.
const KERNEL_STACK_BYTES: usize = 64 << 10;

/// The part of a thread that only the thread itself uses.
struct Task {
    thread: Arc<Thread>,
    context: Context,
    /// A futex that is cleared and woken when the thread ends, or null.
    cleared_at_exit: usize,
}

/// Runs the program's first thread on the calling one.
pub fn main_thread(context: Context) -> ! {
    let thread = Thread::add(thread::short_name(program::name().as_bytes()));
    signals::add_thread(thread.clone(), 0);
    Task { thread, context, cleared_at_exit: 0 }.run();
    exit::stand_still()
}

impl Task {
    /// Returns when this thread has ended and others go on.
    fn run(&mut self) {
        self.thread.make_current();
        let status = self.serve_traps().unwrap_or_else(|report| exit::by_signal(&report));
        signals::remove_thread(self.thread.id);
        if self.thread.remove() {
            exit::with_status(status);
        }
        if self.cleared_at_exit != 0 && user::write(self.cleared_at_exit, &0_u32).is_ok() {
            futex::wake(self.cleared_at_exit, 1, futex::ANY);
        }
    }

    /// Gives the status with which the thread exits.
    fn serve_traps(&mut self) -> core::result::Result<u8, Report> {
        let mut interrupted_call = None;
        loop {
            // Delivering changes the mask, which can make another signal due. A sender interrupts
            // no thread whose flag is set already, so the flag must be clear in user mode.
            while self.thread.needs_attention.load(SeqCst) {
                signals::deliver(&self.thread, &mut self.context, interrupted_call.take())?;
            }
            interrupted_call = None;
            exit::stop_if_ending();
            match self.context.run(&self.thread.execution) {
                Trap::Interrupt => {}
                Trap::Exception { vector, error_code, address } => {
                    signals::on_exception(
                        &self.thread,
                        &mut self.context,
                        vector,
                        error_code,
                        address,
                    )?;
                }
                Trap::SystemCall => {
                    let r = &self.context.registers;
                    let (number, arguments) =
                        (r.rax as u32, [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9]);
                    let outcome = match number {
                        linux::__NR_exit => return Ok(arguments[0] as u8),
                        linux::__NR_rt_sigreturn => {
                            signals::return_from_handler(&mut self.context)?;
                            continue;
                        }
                        _ => self.call(number, arguments),
                    };
                    trace::note(self.thread.id, number, arguments, outcome);
                    if outcome == Err(Errno::EINTR) && calls::can_restart(number, arguments) {
                        interrupted_call = Some(number as usize);
                    }
                    self.context.registers.rax =
                        outcome.unwrap_or_else(|errno| (errno.0 as usize).wrapping_neg());
                }
            }
        }
    }

    fn call(&mut self, number: u32, arguments: [usize; 6]) -> Result {
        match number {
            linux::__NR_clone if arguments[0] as u32 & linux::CLONE_THREAD != 0 => {
                self.spawn(arguments)
            }
            linux::__NR_set_tid_address => {
                self.cleared_at_exit = arguments[0];
                Ok(self.thread.id as usize)
            }
            _ => calls::dispatch(&mut self.context, number, arguments),
        }
    }

    /// `clone`, for a thread.
    fn spawn(
        &self,
        [flags, stack, parent_word, child_word, thread_pointer, _]: [usize; 6],
    ) -> Result {
        const SHARED: u32 =
            linux::CLONE_VM | linux::CLONE_SIGHAND | linux::CLONE_FS | linux::CLONE_FILES;
        let has = |flag: u32| flags as u32 & flag == flag;
        ensure(has(SHARED), Errno::EINVAL)?;

        let mut context = self.context.clone();
        context.registers.rax = 0;
        if stack != 0 {
            context.registers.rsp = stack;
        }
        if has(linux::CLONE_SETTLS) {
            context.thread_pointer = thread_pointer;
        }
        let thread = Thread::add(*self.thread.name.lock());
        for (flag, word) in
            [(linux::CLONE_PARENT_SETTID, parent_word), (linux::CLONE_CHILD_SETTID, child_word)]
        {
            if has(flag) {
                // Linux ignores a bad address here too.
                let _ = user::write(word, &thread.id);
            }
        }
        signals::add_thread(thread.clone(), signals::change_mask(|mask| mask));

        let cleared_at_exit = if has(linux::CLONE_CHILD_CLEARTID) { child_word } else { 0 };
        let mut task = Box::new(Self { thread: thread.clone(), context, cleared_at_exit });
        if Builder::new().stack_size(KERNEL_STACK_BYTES).spawn(move || task.run()).is_err() {
            signals::remove_thread(thread.id);
            thread.remove();
            return Err(Errno::EAGAIN);
        }
        Ok(thread.id as usize)
    }
}
