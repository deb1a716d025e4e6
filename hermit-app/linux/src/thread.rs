//! The program's threads, as other threads see them.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::cell::OnceCell;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use hermit_app::kernel::{self, Execution};
use hermit_app::sync::Mutex;

use crate::program::PID;

static THREADS: Mutex<BTreeMap<u32, Arc<Thread>>> = Mutex::new(BTreeMap::new());
/// How long the threads that have ended were in user mode.
static ENDED_TICKS: AtomicU64 = AtomicU64::new(0);

hermit_app::thread_local!(static CURRENT: OnceCell<Arc<Thread>> = OnceCell::new());

pub struct Thread {
    pub id: u32,
    /// What `prctl` calls it, padded with zeros.
    pub name: Mutex<[u8; 16]>,
    pub execution: Execution,
    /// Set when a signal may be due, or the program is ending.
    pub needs_attention: AtomicBool,
    /// Rises whenever it is woken from a wait of its own.
    pub wakeups: AtomicU32,
}

impl Thread {
    /// Adds a thread to the program. The first gets the identifier of the process.
    pub fn add(name: [u8; 16]) -> Arc<Self> {
        static NEXT_ID: AtomicU32 = AtomicU32::new(PID);

        let thread = Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            name: Mutex::new(name),
            execution: Execution::default(),
            needs_attention: AtomicBool::new(false),
            wakeups: AtomicU32::new(0),
        });
        THREADS.lock().insert(thread.id, thread.clone());
        thread
    }

    /// Takes it out of the program, and says whether it was the last.
    pub fn remove(&self) -> bool {
        let mut threads = THREADS.lock();
        threads.remove(&self.id);
        ENDED_TICKS.fetch_add(self.execution.ticks(), Relaxed);
        threads.is_empty()
    }

    /// Makes this what [`current`] gives on the calling thread.
    pub fn make_current(self: &Arc<Self>) {
        CURRENT.with(|current| _ = current.set(self.clone()));
    }

    /// Makes it look again, if it is in `wait::alone`.
    pub fn wake(&self) {
        self.wakeups.fetch_add(1, SeqCst);
        kernel::futex_wake(&self.wakeups, 1);
    }

    /// Makes it look at its signals, whether it is running or waiting.
    pub fn alert(&self) {
        self.needs_attention.store(true, SeqCst);
        // The calling thread looks before it returns to the program.
        if CURRENT.with(|current| current.get().is_none_or(|current| current.id != self.id)) {
            self.execution.interrupt();
            self.wake();
            wake_shared_waits();
        }
    }
}

/// Makes every thread that is in `wait::until` look again.
pub fn wake_shared_waits() {
    kernel::WAKEUPS.fetch_add(1, SeqCst);
    kernel::futex_wake(&kernel::WAKEUPS, u32::MAX);
}

/// The thread whose system call is being served.
pub fn current() -> Arc<Thread> {
    CURRENT.with(|current| current.get().cloned()).expect("one of the program's threads calls")
}

pub fn find(id: u32) -> Option<Arc<Thread>> {
    THREADS.lock().get(&id).cloned()
}

pub fn all() -> Vec<Arc<Thread>> {
    THREADS.lock().values().cloned().collect()
}

/// How long all threads together have been in user mode.
pub fn total_ticks() -> u64 {
    let threads = THREADS.lock();
    ENDED_TICKS.load(Relaxed) + threads.values().map(|one| one.execution.ticks()).sum::<u64>()
}

/// A name as Linux keeps it: at most 15 bytes, up to the first zero.
pub fn short_name(name: &[u8]) -> [u8; 16] {
    let mut short = [0; 16];
    let bytes = name.iter().take(15).take_while(|&&byte| byte != 0);
    short.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
    short
}
