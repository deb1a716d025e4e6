//! Futexes. There is one address space, so an address names one, shared or private.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use hermit_app::sync::Mutex;
use kernel_verbs::time::Instant;

use crate::errno::{Errno, Result, ensure};
use crate::thread::{self, Thread};
use crate::{user, wait};

/// A set of bits that has some in common with every other.
pub const ANY: u32 = u32::MAX;

/// Oldest first. A waiter compares the word while it holds the lock, and a waker changes the word
/// before it takes the lock, so no wake-up is lost.
static WAITERS: Mutex<Vec<Waiter>> = Mutex::new(Vec::new());

struct Waiter {
    address: usize,
    bits: u32,
    thread: Arc<Thread>,
    is_woken: Arc<AtomicBool>,
}

/// Blocks while the word at `address` holds `expected`, until a wake with one of `bits`.
pub fn wait(address: usize, expected: u32, bits: u32, deadline: Option<Instant>) -> Result<()> {
    let is_woken = Arc::new(AtomicBool::new(false));
    let mut waiters = WAITERS.lock();
    ensure(user::load_atomic(address)? == expected, Errno::EAGAIN)?;
    waiters.push(Waiter { address, bits, thread: thread::current(), is_woken: is_woken.clone() });
    drop(waiters);

    wait::alone(deadline, || is_woken.load(SeqCst).then_some(())).or_else(|error| {
        WAITERS.lock().retain(|waiter| !Arc::ptr_eq(&waiter.is_woken, &is_woken));
        // A waker may have counted this thread meanwhile.
        ensure(is_woken.load(SeqCst), error)
    })
}

/// Wakes at most `count` of the threads that wait at `address` for one of `bits`.
pub fn wake(address: usize, count: usize, bits: u32) -> usize {
    let woken = take(&mut WAITERS.lock(), address, count, bits);
    woken.iter().for_each(|thread| thread.wake());
    woken.len()
}

/// Wakes `count` threads at `address`, and makes `more` wait at `other`. Gives the number of both.
pub fn requeue(
    address: usize,
    expected: Option<u32>,
    count: usize,
    other: usize,
    more: usize,
) -> Result {
    let mut waiters = WAITERS.lock();
    if let Some(expected) = expected {
        ensure(user::load_atomic(address)? == expected, Errno::EAGAIN)?;
    }
    let woken = take(&mut waiters, address, count, ANY);
    let mut total = woken.len();
    for waiter in waiters.iter_mut().filter(|waiter| waiter.address == address).take(more) {
        waiter.address = other;
        total += 1;
    }
    drop(waiters);
    woken.iter().for_each(|thread| thread.wake());
    Ok(total)
}

fn take(waiters: &mut Vec<Waiter>, address: usize, count: usize, bits: u32) -> Vec<Arc<Thread>> {
    let chosen = waiters.extract_if(.., |one| one.address == address && one.bits & bits != 0);
    let mark = |waiter: Waiter| {
        waiter.is_woken.store(true, SeqCst);
        waiter.thread
    };
    chosen.take(count).map(mark).collect()
}
