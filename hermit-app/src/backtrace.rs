//! Telling the launcher where a thread is. It unwinds the stack and finds the names, so an image
//! carries no code for either.
#![allow(unsafe_code)]

use core::arch::asm;

use hermit_app_abi::{ConsoleSlot, Frame};
use zerocopy::IntoBytes;

use crate::{console, machine};

/// The caller's frame.
#[inline(always)]
pub(crate) fn here() -> Frame {
    let mut frame = Frame::default();
    // SAFETY: it only copies registers. They are named, so that none of the outputs is `rbp`.
    unsafe {
        asm!(
            "lea rax, [rip]",
            "mov rcx, rsp",
            "mov rdx, rbp",
            out("rax") frame.instruction,
            out("rcx") frame.stack_pointer,
            out("rdx") frame.frame_pointer,
            options(nomem, nostack, preserves_flags),
        );
    }
    frame
}

pub(crate) fn send(frame: Frame) {
    let frame = Frame { page_table: machine::page_table(), ..frame };
    console::send(ConsoleSlot::FRAME, frame.as_bytes());
}
