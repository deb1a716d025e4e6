//! Threads, shaped like `std::thread`.
//!
//! They run on the processors that `univerbs run --cpus N` gives, and take turns if there are more
//! threads than processors. A panic on any thread ends the guest, so [`JoinHandle::join`] gives the
//! thread's result itself. The guest also ends when `main` returns.
//!
//! ```ignore
//! let total = Mutex::new(0);
//! thread::scope(|scope| {
//!     for _ in 0..thread::available_parallelism().get() {
//!         scope.spawn(|| *total.lock() += 1);
//!     }
//! });
//! ```

mod current;
mod error;
mod handle;
mod local;
mod spawn;
mod stack;

use core::num::NonZero;
use core::time::Duration;

use kernel_verbs::time::Instant;

pub use self::current::current;
pub use self::error::SpawnError;
pub use self::handle::{Thread, ThreadId};
pub use self::local::LocalKey;
pub use self::spawn::{Builder, JoinHandle, Scope, ScopedJoinHandle, scope, spawn};
use crate::{layout, machine};

/// The number of processors, as `--cpus` gave it.
pub fn available_parallelism() -> NonZero<usize> {
    NonZero::new(layout::cpus()).unwrap_or(NonZero::<usize>::MIN)
}

/// Lets a thread that is waiting for a processor run.
pub fn yield_now() {
    machine::yield_now();
}

/// Blocks this thread for at least `duration`.
pub fn sleep(duration: Duration) {
    let end = Instant::now() + duration;
    while Instant::now() < end {
        machine::nap(end - Instant::now());
    }
}

/// Blocks this thread until another calls [`Thread::unpark`]. It returns at once if that has
/// happened since the last `park`.
pub fn park() {
    park_timeout(Duration::MAX);
}

/// Like [`park`], but blocks at most for `timeout`.
pub fn park_timeout(timeout: Duration) {
    current::with_state(|state| state.thread.park(timeout));
}
