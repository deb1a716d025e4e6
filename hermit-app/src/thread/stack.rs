//! The stacks of spawned threads.
//!
//! A stack is taken from the heap and mapped above an unmapped guard, together with the thread's
//! handler stack and its own storage. When the thread has ended all three stay mapped, and serve
//! the next thread that wants a stack of that size.
#![allow(unsafe_code)]

use alloc::alloc::{Layout, alloc, dealloc};
use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::error::SpawnError;
use crate::layout::PAGE_BYTES;
use crate::sync::Mutex;
use crate::types::{HANDLER_STACK_BYTES, MAX_THREADS};
use crate::{alias, heap, machine, tls};

const SMALLEST_BYTES: usize = 16 << 10;
/// Rust touches each page of a large frame, but C need not, so one page would be too little.
const GUARD_BYTES: usize = 1 << 20;

// The values of `Stack::state`.
const FREE: u32 = 0;
const IN_USE: u32 = 1;
/// The thread's work is done, and the stack will be free in a moment.
const ENDING: u32 = 2;

static STACKS: Mutex<Vec<&'static Stack>> = Mutex::new(Vec::new());

pub(super) struct Stack {
    pub addresses: Range<usize>,
    /// The machine makes it `FREE` when the thread has left the stack.
    pub state: AtomicU32,
}

impl Stack {
    /// A stack of at least `bytes`, which is the caller's until its state is cleared.
    pub fn take(bytes: usize) -> Result<&'static Self, SpawnError> {
        // With few different sizes, a free stack is likely to fit.
        let rounded = bytes.max(SMALLEST_BYTES).checked_next_power_of_two();
        let bytes = rounded.ok_or(SpawnError::OutOfMemory(bytes))?;

        let mut stacks = STACKS.lock();
        // A thread that has been joined must count neither for the limit nor for memory.
        while stacks.iter().any(|stack| stack.state.load(Relaxed) == ENDING) {
            machine::yield_now();
        }
        let is_free = |stack: &Self| stack.state.load(Acquire) == FREE;
        if stacks.iter().filter(|stack| !is_free(stack)).count() >= MAX_THREADS {
            return Err(SpawnError::TooManyThreads);
        }
        let stack = match stacks.iter().find(|one| one.addresses.len() == bytes && is_free(one)) {
            Some(&stack) => stack,
            None => {
                let stack = &*Box::leak(Box::new(Self::allocate(bytes)?));
                stacks.push(stack);
                stack
            }
        };
        stack.state.store(IN_USE, Relaxed);
        Ok(stack)
    }

    fn allocate(bytes: usize) -> Result<Self, SpawnError> {
        let layout =
            Layout::from_size_align(bytes + HANDLER_STACK_BYTES + tls::bytes(), PAGE_BYTES)
                .map_err(|_| SpawnError::OutOfMemory(bytes))?
                .pad_to_align();
        // SAFETY: the size is not zero.
        let memory = unsafe { alloc(layout) };
        if memory.is_null() {
            heap::forget_failure();
            return Err(SpawnError::OutOfMemory(bytes));
        }
        let pages = memory as usize..memory as usize + layout.size();
        // SAFETY: the pages were just allocated, and are freed only if they were not mapped.
        match unsafe { alias::THREAD_STACKS.map(GUARD_BYTES, [pages]) } {
            Ok(start) => Ok(Self { addresses: start..start + bytes, state: FREE.into() }),
            Err(errno) => {
                // SAFETY: it was allocated above with this layout, and nothing refers to it.
                unsafe { dealloc(memory, layout) };
                Err(SpawnError::Refused(errno))
            }
        }
    }

    /// The thread's stack for interrupts or signals, which lies above its own.
    pub fn handler_stack(&self) -> Range<usize> {
        self.addresses.end..self.addresses.end + HANDLER_STACK_BYTES
    }

    /// Room for the thread's own storage, above both stacks.
    pub fn tls(&self) -> *mut u8 {
        self.handler_stack().end as *mut u8
    }

    /// Says that the thread will run no more of the program's code.
    pub fn mark_ending(&self) {
        self.state.store(ENDING, Relaxed);
    }

    /// Gives back a stack on which no thread was started.
    pub fn release_unused(&self) {
        self.state.store(FREE, Release);
    }
}
