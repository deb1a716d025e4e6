//! CPU faults and the launcher's request for a backtrace, which reach a process as signals.

use core::ops::Range;

use hermit_app_abi::{FRAME_SIGNAL, Frame};
use spin::Once;

use super::linux::{PPOLL, SIGACTION, SIGALTSTACK, syscall};
use crate::types::{Fault, HANDLER_STACK_BYTES, Handlers};

const SIGILL: usize = 4;
const SIGTRAP: usize = 5;
const SIGBUS: usize = 7;
const SIGFPE: usize = 8;
const SIGSEGV: usize = 11;
const SA_SIGINFO: usize = 4;
const SA_RESTORER: usize = 0x0400_0000;
const SA_ONSTACK: usize = 0x0800_0000;
const SI_KERNEL: i32 = 0x80;

static HANDLERS: Once<Handlers> = Once::new();

/// The start of Linux's `siginfo_t`.
#[repr(C)]
struct SignalInfo {
    _number_and_errno: [i32; 2],
    code: i32,
    address: u64,
}

/// The start of Linux's `ucontext_t`.
#[repr(C)]
struct Context {
    _header_and_r8_to_rsi: [u64; 15],
    frame_pointer: u64,
    _rbx_to_rcx: [u64; 4],
    stack_pointer: u64,
    instruction: u64,
}

/// Makes this thread's handlers run on `stack`, because its own may have overflowed.
///
/// # Safety
/// Nothing else uses that memory while the thread lives.
pub(super) unsafe fn use_stack(stack: Range<usize>) {
    let stack = [stack.start, 0, stack.len()];
    // SAFETY: `stack` is laid out as a `stack_t`, and the caller gives the memory that it names.
    unsafe { syscall(SIGALTSTACK, [stack.as_ptr() as usize, 0]) }.expect("sigaltstack");
}

/// Called once, on the main thread.
pub(super) fn init(handlers: Handlers) {
    static mut MAIN_HANDLER_STACK: [u8; HANDLER_STACK_BYTES] = [0; _];

    HANDLERS.call_once(|| handlers);
    let start = &raw mut MAIN_HANDLER_STACK as usize;
    // SAFETY: this is the only use of the static.
    unsafe { use_stack(start..start + HANDLER_STACK_BYTES) };

    // Linux insists on a restorer, though the handler never returns to it.
    let action = [report as *const () as usize, SA_SIGINFO | SA_ONSTACK | SA_RESTORER, 0, 0];
    for signal in [SIGILL, SIGTRAP, SIGBUS, SIGFPE, SIGSEGV, FRAME_SIGNAL as usize] {
        let arguments = [signal, action.as_ptr() as usize, 0, size_of::<u64>()];
        // SAFETY: `action` is the kernel's `struct sigaction`.
        unsafe { syscall(SIGACTION, arguments) }.expect("sigaction");
    }
}

extern "C" fn report(signal: i32, info: &SignalInfo, context: &Context) -> ! {
    let &Context { instruction, stack_pointer, frame_pointer, .. } = context;
    let frame = Frame { instruction, stack_pointer, frame_pointer, page_table: 0 };
    let Handlers { on_fault, on_frame } = HANDLERS.wait();
    if signal == FRAME_SIGNAL {
        on_frame(frame);
        stand_still();
    }
    let (name, address) = match signal as usize {
        SIGILL => ("invalid instruction", None),
        SIGTRAP => ("breakpoint", None),
        SIGFPE => ("division error", None),
        _ if info.code == SI_KERNEL => ("general protection fault", None),
        _ => ("page fault", Some(info.address)),
    };
    on_fault(Fault { name: &name, frame, address })
}

pub(crate) fn stand_still() -> ! {
    loop {
        // SAFETY: with no descriptors and no timeout, the call touches no memory.
        let _ = unsafe { syscall(PPOLL, [0, 0, 0, 0]) };
    }
}
