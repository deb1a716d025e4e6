//! What the library needs from its operating system, beside a [`Platform`](kernel_verbs::Platform).

use alloc::vec::Vec;
use core::ffi::c_int;
use core::fmt;
use core::net::IpAddr;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use kernel_verbs::Errno;
use spin::Once;

/// The operating system of a C program. Any thread may call any method at any time.
pub trait System: Sync {
    /// Calls [`kernel_verbs::attach`], unless this process has attached already. If there is no
    /// device it tells the user why, and the program then finds an empty device list.
    fn attach(&self) -> Result<(), Errno>;

    /// Sets the calling thread's `errno`.
    fn set_errno(&self, errno: Errno);

    /// Shows the user a line about a failure that an `errno` cannot explain.
    fn warn(&self, message: fmt::Arguments<'_>);

    /// Takes a line about any other failure. Programs provoke many on purpose, so show it only to a
    /// user who has asked for it.
    fn debug(&self, message: fmt::Arguments<'_>) {
        let _ = message;
    }

    /// The addresses of the host `name`, if the system has a resolver. The names that the command
    /// line has granted are known without one.
    fn resolve_host(&self, name: &str) -> Vec<IpAddr> {
        let _ = name;
        Vec::new()
    }

    /// Opens a descriptor that behaves as Linux's `eventfd(0, EFD_CLOEXEC)`. The program may wait
    /// for it with `poll`, and may make it non-blocking.
    fn open_eventfd(&self) -> Result<c_int, Errno>;

    /// Makes the descriptor readable. It must not be a point at which threads are cancelled.
    fn signal_eventfd(&self, fd: c_int);

    /// Takes the signal from a descriptor that is readable. It must not be a point at which threads
    /// are cancelled.
    fn clear_eventfd(&self, fd: c_int);

    /// Takes the signal as `read` does: it waits, or fails with `EAGAIN` or `EINTR`. The thread may
    /// be cancelled here, since no caller has anything to drop.
    fn wait_eventfd(&self, fd: c_int) -> Result<(), Errno>;

    /// Closes the descriptor.
    fn close_eventfd(&self, fd: c_int);

    /// Runs `main` on a new thread, which takes no signals and does not keep the program alive.
    fn spawn_thread(&self, main: fn()) -> Result<(), Errno>;

    /// Lets other threads run. It is called while a program polls an empty completion queue.
    fn yield_now(&self);
}

static SYSTEM: Once<&'static dyn System> = Once::new();
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Makes `system` the library's operating system. Only the first call counts.
pub fn install(system: &'static dyn System) {
    SYSTEM.call_once(|| system);
}

/// Tells the library that it now runs in the child of a `fork`. The objects that the child has
/// inherited stay the parent's: destroying one does nothing, and other control verbs fail on them.
pub fn after_fork_in_child() {
    FORKS.fetch_add(1, Relaxed);
}

pub(crate) fn system() -> &'static dyn System {
    *SYSTEM.get().expect("kernel_verbs_c::install is called before the program starts")
}

/// Tells a process from its ancestors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        Self(FORKS.load(Relaxed))
    }

    pub fn is_current(self) -> bool {
        self == Self::current()
    }
}
