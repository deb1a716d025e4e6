//! The program's CPU exceptions. Most are page faults that only ask for a frame. The others become
//! signals.

use hermit_app::kernel::Context;
use linux_raw_sys::general as linux;
use x86_64::structures::idt::{ExceptionVector, PageFaultErrorCode};

use super::frame::{Exception, enter_handler};
use super::report::{Cause, Report};
use super::state::STATE;
use super::types::{Info, bit};
use crate::memory::{Fault, Protection, SPACE};
use crate::thread::Thread;

/// Lets the program go on after an exception, in a handler if need be, or fails if it must end.
pub fn on_exception(
    thread: &Thread,
    context: &mut Context,
    vector: u8,
    error_code: usize,
    address: usize,
) -> Result<(), Report> {
    let at_instruction = |signal, code| Info::from_fault(signal, code, context.registers.rip);
    let from_kernel = |signal| Info::from_fault(signal, linux::SI_KERNEL, 0);
    let (info, cause) = match ExceptionVector::try_from(vector) {
        Ok(ExceptionVector::Page) => {
            let access = access_of(error_code);
            let Err(fault) = SPACE.lock().physical_address(address, access) else { return Ok(()) };
            let (signal, code) = match fault {
                Fault::Unmapped => (linux::SIGSEGV, linux::SEGV_MAPERR),
                Fault::Protected => (linux::SIGSEGV, linux::SEGV_ACCERR),
                Fault::NotInFile => (linux::SIGBUS, linux::BUS_ADRERR),
                Fault::OutOfMemory => (linux::SIGKILL, linux::SI_KERNEL),
            };
            (Info::from_fault(signal, code, address), Cause::Memory { fault, access, address })
        }
        Ok(ExceptionVector::Division) => {
            (at_instruction(linux::SIGFPE, linux::FPE_INTDIV), Cause::Exception("a division error"))
        }
        Ok(ExceptionVector::X87FloatingPoint | ExceptionVector::SimdFloatingPoint) => (
            at_instruction(linux::SIGFPE, linux::FPE_FLTUNK),
            Cause::Exception("a floating-point exception"),
        ),
        Ok(ExceptionVector::InvalidOpcode) => (
            at_instruction(linux::SIGILL, linux::ILL_ILLOPN),
            Cause::Exception("an invalid instruction"),
        ),
        Ok(ExceptionVector::Debug | ExceptionVector::Breakpoint) => {
            (from_kernel(linux::SIGTRAP), Cause::Exception("a breakpoint"))
        }
        _ => (from_kernel(linux::SIGSEGV), Cause::Exception("a general protection fault")),
    };

    // The instruction would only fail again, so a signal that is blocked or ignored is fatal too.
    let mut state = STATE.lock();
    let is_blocked = state.receiver(thread.id).mask & bit(info.signal) != 0;
    if is_blocked || !state.action(info.signal).has_handler() {
        return Err(Report::new(info.signal, cause, context));
    }
    let exception = Exception { error_code, vector: vector.into(), address, unused_mask: 0 };
    enter_handler(&mut state, thread.id, context, info, exception)
}

fn access_of(error_code: usize) -> Protection {
    let code = PageFaultErrorCode::from_bits_truncate(error_code as u64);
    if code.contains(PageFaultErrorCode::INSTRUCTION_FETCH) {
        Protection::EXECUTE
    } else if code.contains(PageFaultErrorCode::CAUSED_BY_WRITE) {
        Protection::WRITE
    } else {
        Protection::READ
    }
}
