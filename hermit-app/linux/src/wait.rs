//! Blocking in a system call, until something happens, a deadline passes or a signal is due.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use hermit_app::kernel::{WAKEUPS, futex_wait};
use kernel_verbs::time::Instant;

use crate::errno::{Errno, Result};
pub use crate::thread::wake_shared_waits as notify_all;
use crate::{signals, thread};

/// Calls `look` until it finds something: now, after each [`notify_all`], and after each interrupt
/// from the host. Fails with `EINTR` or `ETIMEDOUT`.
pub fn until<T>(deadline: Option<Instant>, look: impl FnMut() -> Option<T>) -> Result<T> {
    wait_on(&WAKEUPS, deadline, signals::is_due, look)
}

/// As [`until`], but it looks again only after this thread's `Thread::wake`.
pub fn alone<T>(deadline: Option<Instant>, look: impl FnMut() -> Option<T>) -> Result<T> {
    wait_on(&thread::current().wakeups, deadline, signals::is_due, look)
}

/// As [`until`], but no signal ends it, and any of the runtime's threads may call it.
pub fn without_signals<T>(deadline: Option<Instant>, look: impl FnMut() -> Option<T>) -> Result<T> {
    wait_on(&WAKEUPS, deadline, || false, look)
}

/// `word` rises with each wake-up, so one that comes after a look is not lost.
fn wait_on<T>(
    word: &AtomicU32,
    deadline: Option<Instant>,
    is_interrupted: fn() -> bool,
    mut look: impl FnMut() -> Option<T>,
) -> Result<T> {
    loop {
        let seen = word.load(SeqCst);
        if let Some(found) = look() {
            return Ok(found);
        }
        if is_interrupted() {
            return Err(Errno::EINTR);
        }
        let now = Instant::now();
        match deadline {
            Some(deadline) if now >= deadline => return Err(Errno::ETIMEDOUT),
            Some(deadline) => futex_wait(word, seen, deadline - now),
            None => futex_wait(word, seen, Duration::MAX),
        }
    }
}
