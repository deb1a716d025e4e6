//! What passes between the two kinds of guest and the rest of the runtime.

use core::fmt;
use core::ops::Range;
use core::sync::atomic::AtomicU32;

use hermit_app_abi::Frame;

/// The most threads that can exist at once, beside the main one.
pub(crate) const MAX_THREADS: usize = 4096;
/// The size of [`NewThread::handler_stack`]. A Linux signal frame alone can take 11 KiB.
pub(crate) const HANDLER_STACK_BYTES: usize = 48 << 10;

/// A CPU exception.
pub(crate) struct Fault<'a> {
    pub name: &'a dyn fmt::Display,
    pub frame: Frame,
    /// The memory that the instruction could not reach, if that is the cause.
    pub address: Option<u64>,
}

/// What a machine calls when a thread cannot go on.
#[derive(Clone, Copy)]
pub(crate) struct Handlers {
    /// Reports a fault and ends the guest.
    pub on_fault: fn(Fault<'_>) -> !,
    /// Reports where a thread is, when the launcher has asked.
    pub on_frame: fn(Frame),
}

/// A thread that is about to start.
pub(crate) struct NewThread {
    /// What the thread runs. It gets `argument`, and the thread ends when it returns.
    pub entry: unsafe extern "C" fn(usize),
    pub argument: usize,
    /// The base of its FS segment.
    pub thread_pointer: usize,
    /// The end of the stack, aligned to 16 bytes.
    pub stack_top: usize,
    /// A second stack, for interrupts or signals. They cannot use the first, because it may have
    /// overflowed, and because compiled code keeps data below the stack pointer (the red zone).
    pub handler_stack: Range<usize>,
    /// Set to zero once the thread has ended and no longer touches its stacks or its storage.
    pub cleared_at_exit: &'static AtomicU32,
}
