//! Entering a handler, with the interrupted state saved on the program's stack, and going back.

use core::mem::offset_of;
use core::sync::atomic::Ordering::SeqCst;

use hermit_app::kernel::{Context, Registers, VECTOR_BYTES};
use linux_raw_sys::general as linux;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::report::{Cause, Report};
use super::state::{STATE, State, change_mask};
use super::types::{AlternateStack, Info, Set, bit};
use crate::errno::Result;
use crate::thread::Thread;
use crate::user;

/// Code may keep data this far below its stack pointer.
const RED_ZONE_BYTES: usize = 128;
/// The trap and direction flags, which a handler starts without.
const CLEARED_FLAGS: usize = 1 << 8 | 1 << 10;
const SYSCALL_INSTRUCTION_BYTES: usize = 2;

/// What a handler finds at its stack pointer. From `flags` to `mask` it is a `ucontext_t`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Frame {
    return_address: usize,
    flags: u64,
    link: usize,
    alternate_stack: AlternateStack,
    registers: Registers,
    segments: u64,
    exception: Exception,
    /// The address of the vector registers, which lie above the frame.
    vectors: usize,
    reserved: [u64; 8],
    mask: Set,
    info: Info,
}

/// What a `sigcontext` tells about the exception that caused the signal.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Exception {
    pub error_code: usize,
    pub vector: usize,
    pub unused_mask: Set,
    pub address: usize,
}

/// Acts on every signal that is due for `thread`, and fails if one ends the program.
///
/// `interrupted_call` is the number of a system call that has just failed with `EINTR`, and that
/// is made again if the handler's action asks for it.
pub fn deliver(
    thread: &Thread,
    context: &mut Context,
    mut interrupted_call: Option<usize>,
) -> core::result::Result<(), Report> {
    let mut state = STATE.lock();
    thread.needs_attention.store(false, SeqCst);
    loop {
        let info = state.take_due(thread.id);
        let restarts = info.is_none_or(|info| state.action(info.signal).has(linux::SA_RESTART));
        if let Some(number) = interrupted_call.take().filter(|_| restarts) {
            context.registers.rax = number;
            context.registers.rip -= SYSCALL_INSTRUCTION_BYTES;
        }
        let Some(info) = info else { break };
        if !state.action(info.signal).has_handler() {
            return Err(Report::new(info.signal, Cause::Sent, context));
        }
        enter_handler(&mut state, thread.id, context, info, Exception::default())?;
    }
    if let Some(mask) = state.receiver(thread.id).usual_mask.take() {
        state.set_mask(thread.id, mask);
    }
    Ok(())
}

/// Makes `context` go on in the handler of `info`'s signal.
pub(super) fn enter_handler(
    state: &mut State,
    id: u32,
    context: &mut Context,
    info: Info,
    exception: Exception,
) -> core::result::Result<(), Report> {
    let action = *state.action(info.signal);
    let receiver = state.receiver(id);
    let (stack, interrupted) = (receiver.alternate_stack, context.registers);
    let changes_stack =
        action.has(linux::SA_ONSTACK) && stack.length != 0 && !stack.holds(interrupted.rsp);
    let top = match changes_stack {
        true => stack.start.wrapping_add(stack.length),
        false => interrupted.rsp.wrapping_sub(RED_ZONE_BYTES),
    };
    let vectors = top.wrapping_sub(VECTOR_BYTES) & !63;
    // As after a call, the stack pointer is 8 below a multiple of 16.
    let address = (vectors.wrapping_sub(size_of::<Frame>()) & !15).wrapping_sub(8);
    let frame = Frame {
        return_address: action.restorer,
        alternate_stack: stack.seen_from(interrupted.rsp),
        registers: interrupted,
        exception,
        vectors,
        mask: receiver.usual_mask.take().unwrap_or(receiver.mask),
        info,
        ..Frame::new_zeroed()
    };
    let overflows = (changes_stack || stack.holds(interrupted.rsp)) && !stack.holds(address);
    if overflows
        || user::write(vectors, context.vectors()).and(user::write(address, &frame)).is_err()
    {
        return Err(Report::new(linux::SIGSEGV, Cause::NoRoomForHandler(info.signal), context));
    }

    let own = if action.has(linux::SA_NODEFER) { 0 } else { bit(info.signal) };
    let mask = receiver.mask | action.mask | own;
    state.set_mask(id, mask);
    if action.has(linux::SA_RESETHAND) {
        state.action(info.signal).handler = 0;
    }
    context.set_vectors(Context::default().vectors());
    context.registers = Registers {
        rip: action.handler,
        rsp: address,
        rdi: info.signal as usize,
        rsi: address + offset_of!(Frame, info),
        rdx: address + offset_of!(Frame, flags),
        rax: 0,
        rflags: interrupted.rflags & !CLEARED_FLAGS,
        ..interrupted
    };
    Ok(())
}

/// `rt_sigreturn`: goes back to the state in the frame, which the handler may have changed.
pub fn return_from_handler(context: &mut Context) -> core::result::Result<(), Report> {
    restore(context).map_err(|_| Report::new(linux::SIGSEGV, Cause::BadReturn, context))
}

fn restore(context: &mut Context) -> Result<()> {
    // The handler's return has taken the first word.
    let frame: Frame = user::read(context.registers.rsp.wrapping_sub(8))?;
    if let Some(vectors) = user::read_optional(frame.vectors)? {
        context.set_vectors(&vectors);
    }
    context.registers = frame.registers;
    change_mask(|_| frame.mask);
    Ok(())
}
