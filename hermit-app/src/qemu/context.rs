//! Switching between a thread and its processor's scheduler.
//!
//! Each processor runs its scheduler on a stack of its own, with interrupts off. A thread that
//! needs it saves its registers on its stack and switches there with a [`Request`]. So the
//! scheduler can hand the thread to another processor at once: nobody is on its stack any more.

use core::arch::naked_asm;
use core::sync::atomic::{AtomicBool, AtomicU32};

use hermit_app_abi::Frame;
use x86_64::instructions::interrupts::without_interrupts;

use super::cpu;
use super::run_queue::Task;

/// Whether the processors have schedulers. Only the main thread can see it false.
pub(super) static HAS_SCHEDULER: AtomicBool = AtomicBool::new(false);
/// Whether a thread was ready when a scheduler last looked. It spares a yield the shared lock.
pub(super) static HAS_READY_THREAD: AtomicBool = AtomicBool::new(false);

/// The control words with which a thread starts: SSE's in the low half, x87's in the high.
const DEFAULT_CONTROL_WORDS: usize = 0x037f_0000_1f80;

/// Why a thread has entered the scheduler.
#[derive(Clone, Copy)]
pub(super) enum Request<'a> {
    Wait {
        word: &'a AtomicU32,
        expected: u32,
        deadline: u64,
    },
    Wake {
        word: &'a AtomicU32,
        count: u32,
    },
    /// `starting` is a processor that is prepared, and is to be started for the new thread.
    Spawn {
        task: Task,
        starting: Option<usize>,
    },
    Yield,
    /// Waits until every processor that is running a thread has entered its scheduler.
    Fence,
    Interrupted,
    Exit {
        cleared: &'a AtomicU32,
    },
}

/// What a thread hands to the scheduler. It lies on the thread's stack.
pub(super) struct Call<'a> {
    pub request: Request<'a>,
    pub stack_pointer: usize,
}

/// Enters the scheduler, and returns when this thread runs again, perhaps on another processor.
///
/// # Safety
/// `HAS_SCHEDULER` is set, and the caller is a thread, not a scheduler or an exception handler.
pub(super) unsafe fn call_scheduler(request: Request<'_>) {
    let mut call = Call { request, stack_pointer: 0 };
    let call = &raw mut call;
    // SAFETY: interrupts are off, so the processor is this thread's up to the switch. Its
    // scheduler saved that context when it resumed this thread.
    without_interrupts(|| unsafe {
        switch(&raw mut (*call).stack_pointer, cpu::this().scheduler.get(), call);
    });
}

/// Saves this context and its stack pointer at `save`, and resumes the one at `stack_pointer`.
/// There, `switch` returns `call`.
///
/// # Safety
/// Interrupts are off. The context comes from `switch` or `prepare`, and is resumed only once.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn switch<'a>(
    save: *mut usize,
    stack_pointer: usize,
    call: *const Call<'_>,
) -> *const Call<'a> {
    // These are what the C calling convention has a callee preserve.
    naked_asm!(
        ".irp register, rbp, rbx, r12, r13, r14, r15",
        "push \\register",
        ".endr",
        "push rax",
        "stmxcsr [rsp]",
        "fnstcw [rsp + 4]",
        "mov [rdi], rsp",
        "mov rsp, rsi",
        "ldmxcsr [rsp]",
        "fldcw [rsp + 4]",
        "pop rax",
        ".irp register, r15, r14, r13, r12, rbx, rbp",
        "pop \\register",
        ".endr",
        "mov rax, rdx",
        "ret",
    )
}

/// Where the thread that was saved at `stack_pointer` will go on.
///
/// # Safety
/// The context comes from `switch` or `prepare`, and is suspended.
pub(super) unsafe fn frame_of(stack_pointer: usize) -> Frame {
    // SAFETY: both leave eight words there.
    let saved @ [.., frame_pointer, instruction] = unsafe { *(stack_pointer as *const [u64; 8]) };
    let stack_pointer = (stack_pointer + size_of_val(&saved)) as u64;
    Frame { instruction, stack_pointer, frame_pointer, page_table: 0 }
}

/// The first function of a context. It gets the argument of `prepare` and the call of `switch`.
pub(super) type Entry = unsafe extern "C" fn(usize, *const Call<'_>) -> !;

/// Makes a context that calls `entry` when it is resumed, and gives its stack pointer.
///
/// # Safety
/// `stack_top` is the end of an unused stack, and is aligned to 16 bytes.
pub(super) unsafe fn prepare(stack_top: usize, entry: Entry, argument: usize) -> usize {
    // In the order in which `switch` pops them; `begin` finds the two in r15 and r14.
    let (entry, begin) = (entry as usize, begin as *const () as usize);
    let frame = [DEFAULT_CONTROL_WORDS, entry, argument, 0, 0, 0, 0, begin];
    let stack_pointer = stack_top - size_of_val(&frame);
    // SAFETY: the frame fills the top 64 bytes of an unused, aligned stack.
    unsafe { (stack_pointer as *mut [usize; 8]).write(frame) };
    stack_pointer
}

#[unsafe(naked)]
unsafe extern "C" fn begin() {
    naked_asm!("mov rdi, r14", "mov rsi, rax", "call r15", "ud2")
}

/// The end of every interrupt that comes while a thread runs. It is on that thread's own interrupt
/// stack, so the thread can be left suspended here.
///
/// It saves what `switch` does not. `fxsave` covers all vector registers, because the boot code
/// leaves AVX switched off.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn preempt() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_signal_frame",
        // With the five words that the processor pushed, these nine keep the stack aligned.
        ".irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11",
        "push \\register",
        ".endr",
        "sub rsp, 512",
        // For backtraces: the processor's words start after these, and hold the thread's `rsp`.
        ".cfi_def_cfa_offset 512 + 9 * 8 + 8",
        ".cfi_offset rsp, 16",
        "fxsave64 [rsp]",
        // Compiled code expects an empty x87 stack, and string instructions that count upwards.
        "fninit",
        "cld",
        "call {interrupted}",
        "fxrstor64 [rsp]",
        "add rsp, 512",
        ".irp register, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax",
        "pop \\register",
        ".endr",
        "iretq",
        ".cfi_endproc",
        interrupted = sym interrupted,
    )
}

unsafe extern "C" fn interrupted() {
    // SAFETY: only a scheduler sends interrupts here, and only while it runs a thread.
    unsafe { call_scheduler(Request::Interrupted) };
}
