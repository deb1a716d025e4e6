//! Reports CPU faults, which reach a process as signals.

use core::ops::Range;

use spin::Once;

use super::linux::{SIGACTION, SIGALTSTACK, syscall};
use crate::types::{Fault, FaultHandler, HANDLER_STACK_BYTES};

const SIGILL: usize = 4;
const SIGTRAP: usize = 5;
const SIGBUS: usize = 7;
const SIGFPE: usize = 8;
const SIGSEGV: usize = 11;
const SA_SIGINFO: usize = 4;
const SA_RESTORER: usize = 0x0400_0000;
const SA_ONSTACK: usize = 0x0800_0000;
const SI_KERNEL: i32 = 0x80;

static ON_FAULT: Once<FaultHandler> = Once::new();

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
    _header_and_general_registers: [u64; 21],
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
pub(super) fn init(on_fault: FaultHandler) {
    static mut MAIN_HANDLER_STACK: [u8; HANDLER_STACK_BYTES] = [0; _];

    ON_FAULT.call_once(|| on_fault);
    let start = &raw mut MAIN_HANDLER_STACK as usize;
    // SAFETY: this is the only use of the static.
    unsafe { use_stack(start..start + HANDLER_STACK_BYTES) };

    // Linux insists on a restorer, though the handler never returns to it.
    let action = [report as *const () as usize, SA_SIGINFO | SA_ONSTACK | SA_RESTORER, 0, 0];
    for signal in [SIGILL, SIGTRAP, SIGBUS, SIGFPE, SIGSEGV] {
        let arguments = [signal, action.as_ptr() as usize, 0, size_of::<u64>()];
        // SAFETY: `action` is the kernel's `struct sigaction`.
        unsafe { syscall(SIGACTION, arguments) }.expect("sigaction");
    }
}

extern "C" fn report(signal: i32, info: &SignalInfo, context: &Context) -> ! {
    let (name, address) = match signal as usize {
        SIGILL => ("invalid instruction", None),
        SIGTRAP => ("breakpoint", None),
        SIGFPE => ("division error", None),
        _ if info.code == SI_KERNEL => ("general protection fault", None),
        _ => ("page fault", Some(info.address)),
    };
    ON_FAULT.wait()(Fault { name: &name, instruction: context.instruction, address })
}
