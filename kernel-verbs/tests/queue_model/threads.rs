//! Stands in for `src/threads.rs`. The two halves of the asymmetric fence are full fences here,
//! which is what the kernel promises.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;

use loom::sync::atomic::fence;

use crate::fault::Fault;

loom::thread_local! {
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro has no const form")]
    static NUMBER: Cell<usize> = Cell::new(1);
}

/// Starts the thread `number`. The model's main thread is 1.
pub fn spawn<T: 'static>(
    number: usize,
    work: impl FnOnce() -> T + 'static,
) -> loom::thread::JoinHandle<T> {
    loom::thread::spawn(move || {
        NUMBER.with(|own| own.set(number));
        work()
    })
}

pub fn current() -> Option<usize> {
    Some(NUMBER.with(Cell::get))
}

pub unsafe fn current_unchecked() -> usize {
    NUMBER.with(Cell::get)
}

pub fn has_heavy_fence() -> bool {
    true
}

pub fn light_fence() {
    heavy_fence();
}

pub fn heavy_fence() {
    if !Fault::NoFence.is_injected() {
        fence(SeqCst);
    }
}

pub fn wait_briefly(is_done: impl Fn() -> bool) {
    while !Fault::NoWaitForOwner.is_injected() && !is_done() {
        loom::thread::yield_now();
    }
}
