//! A process guest's threads and futexes, which are Linux's own.

use core::arch::asm;
use core::sync::atomic::AtomicU32;
use core::time::Duration;

use spin::Once;

use super::linux::{self, syscall};
use super::signals;
use crate::types::NewThread;

const FUTEX_WAIT: usize = 0;
const FUTEX_WAIT_PRIVATE: usize = 128;
const FUTEX_WAKE_PRIVATE: usize = 129;
const ARCH_SET_FS: usize = 0x1002;
/// `CLONE_VM`, `FS`, `FILES`, `SIGHAND`, `THREAD`, `SYSVSEM`, `SETTLS` and `CHILD_CLEARTID`.
const CLONE_FLAGS: usize = 0x002d_0f00;
const MEMBARRIER_PRIVATE_EXPEDITED: usize = 8;
const MEMBARRIER_REGISTER_PRIVATE_EXPEDITED: usize = 16;

/// # Safety
/// `pointer` comes from `tls::init`, and no other thread has it.
pub(super) unsafe fn set_thread_pointer(pointer: usize) {
    // SAFETY: the caller gives a control block, which is what compiled code expects at FS.
    // The call fails only for an address outside the process.
    let _ = unsafe { syscall(linux::ARCH_PRCTL, [ARCH_SET_FS, pointer]) };
}

/// # Safety
/// As for `machine::spawn`.
pub(crate) unsafe fn spawn(thread: NewThread) -> Result<(), i32> {
    let (cleared_at_exit, thread_pointer) =
        (thread.cleared_at_exit.as_ptr(), thread.thread_pointer);
    // The new thread finds its description on top of its stack.
    let top = (thread.stack_top - size_of::<NewThread>().next_multiple_of(16)) as *mut NewThread;
    let result: isize;
    // SAFETY: the stack is unused. The new thread gets a zero from the call and goes on to `run`,
    // which never returns, so only the calling thread leaves this block.
    unsafe {
        top.write(thread);
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "xor ebp, ebp",
            "mov rdi, rsp",
            "call {run}",
            "2:",
            run = sym run,
            inlateout("rax") linux::CLONE => result,
            in("rdi") CLONE_FLAGS,
            in("rsi") top,
            in("rdx") 0,
            in("r10") cleared_at_exit,
            in("r8") thread_pointer,
            lateout("rcx") _,
            lateout("r11") _,
        );
    }
    if result < 0 { Err(-result as i32) } else { Ok(()) }
}

unsafe extern "C" fn run(thread: &NewThread) -> ! {
    // SAFETY: the caller of `spawn` has promised that the handler stack is this thread's, and that
    // the entry takes this argument. `exit` takes no pointer.
    unsafe {
        signals::use_stack(thread.handler_stack.clone());
        (thread.entry)(thread.argument);
        loop {
            let _ = syscall(linux::EXIT, [0]);
        }
    }
}

pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    wait(FUTEX_WAIT_PRIVATE, word, expected, timeout);
}

/// For a word on which the launcher wakes the guest.
pub(crate) fn shared_futex_wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    wait(FUTEX_WAIT, word, expected, timeout);
}

fn wait(operation: usize, word: &AtomicU32, expected: u32, timeout: Duration) {
    let timespec = linux::timespec(timeout);
    let arguments =
        [word.as_ptr() as usize, operation, expected as usize, timespec.as_ptr() as usize];
    // SAFETY: the kernel only reads the word and the timeout. Every error is an early return.
    let _ = unsafe { syscall(linux::FUTEX, arguments) };
}

pub(crate) fn futex_wake(word: &AtomicU32, count: u32) {
    let count = count.min(i32::MAX as u32) as usize;
    // SAFETY: the kernel uses only the word's address.
    let _ = unsafe { syscall(linux::FUTEX, [word.as_ptr() as usize, FUTEX_WAKE_PRIVATE, count]) };
}

pub(crate) fn yield_now() {
    // SAFETY: the call takes no argument.
    let _ = unsafe { syscall(linux::SCHED_YIELD, []) };
}

pub(crate) fn fence_other_threads() -> bool {
    static IS_REGISTERED: Once<bool> = Once::new();

    // SAFETY: the call takes no pointer.
    let membarrier = |command| unsafe { syscall(linux::MEMBARRIER, [command]) };
    let register = || membarrier(MEMBARRIER_REGISTER_PRIVATE_EXPEDITED).is_ok();
    let is_registered = *IS_REGISTERED.call_once(register);
    if is_registered {
        membarrier(MEMBARRIER_PRIVATE_EXPEDITED).expect("a registered process can fence");
    }
    is_registered
}
