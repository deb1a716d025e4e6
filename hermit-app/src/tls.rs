//! Each thread's own storage, laid out as the x86-64 ELF ABI asks.
//!
//! The base of the FS segment is the *thread pointer*. It leads to a [`ControlBlock`], and the
//! `_Thread_local` variables of linked C objects lie just below it.
#![allow(unsafe_code)]

use core::arch::{asm, global_asm};
use core::mem::offset_of;

// The linker script puts this first among the thread-local variables.
global_asm!(
    ".pushsection .tdata.hermit_app_first, \"awT\", @progbits",
    ".global hermit_app_first_variable",
    ".balign 64",
    "hermit_app_first_variable: .quad 0",
    ".popsection",
);

// The linker script sets these. The variables' initial values lie between them.
unsafe extern "C" {
    static hermit_app_data: u8;
    static hermit_app_tdata_end: u8;
}

#[repr(C)]
struct ControlBlock {
    /// The block's own address. Compiled code reads it to find the thread's variables.
    address: usize,
    /// What [`state`] gives.
    state: usize,
    /// C compilers expect their stack canary among these.
    reserved: [usize; 6],
}

/// How far below the thread pointer the variables begin.
fn variables_bytes() -> usize {
    let offset: isize;
    // SAFETY: the instruction only loads a constant, which the linker fills in.
    unsafe {
        asm!(
            "movq $hermit_app_first_variable@tpoff, {}",
            out(reg) offset,
            options(att_syntax, pure, nomem, nostack),
        );
    }
    offset.unsigned_abs()
}

/// The size of one thread's storage.
pub(crate) fn bytes() -> usize {
    variables_bytes() + size_of::<ControlBlock>()
}

/// Fills in a new thread's storage, and gives its thread pointer.
///
/// # Safety
/// `start` is aligned to a page, and begins [`bytes`] of memory that nothing else uses.
pub(crate) unsafe fn init(start: *mut u8) -> usize {
    let template = &raw const hermit_app_data;
    let initialised = (&raw const hermit_app_tdata_end).addr() - template.addr();
    // SAFETY: the template is never written, and is no longer than the variables. The caller gives
    // room for them and the block, and their size is a multiple of 64, so the block is aligned.
    unsafe {
        start.copy_from_nonoverlapping(template, initialised);
        start.add(initialised).write_bytes(0, variables_bytes() - initialised);
        let block = start.add(variables_bytes()).cast::<ControlBlock>();
        block.write(ControlBlock { address: block as usize, state: 0, reserved: [0; _] });
        block as usize
    }
}

/// Reads a word of this thread's control block.
#[inline]
fn read<const OFFSET: usize>() -> usize {
    let word;
    // SAFETY: both entry points set FS before anything else can run, and every new thread starts
    // with it set. This is one instruction, so a move to another processor cannot split it.
    unsafe { asm!("mov {}, fs:[{}]", out(reg) word, const OFFSET, options(nostack, readonly)) };
    word
}

/// A number that no other running thread has. It is not zero.
#[inline]
pub(crate) fn thread_pointer() -> usize {
    read::<{ offset_of!(ControlBlock, address) }>()
}

/// What this thread last gave to [`set_state`], or zero.
#[inline]
pub(crate) fn state() -> usize {
    read::<{ offset_of!(ControlBlock, state) }>()
}

pub(crate) fn set_state(state: usize) {
    // SAFETY: the thread pointer leads to this thread's block, which no other thread touches.
    unsafe { (*(thread_pointer() as *mut ControlBlock)).state = state };
}
