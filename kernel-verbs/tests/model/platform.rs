//! Stands in for `src/platform.rs`: a kernel with an interrupt, futexes and a clock.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use loom::sync::{Condvar, Mutex, MutexGuard};

use crate::clock::Instant;
use crate::sync::{AtomicU32, MailboxLines, MailboxMemory};

pub const LONGEST_FUTEX_WAIT: Duration = Duration::from_secs(3600);

// Loom runs all the threads of a model on one real thread, so these are shared by them.
thread_local! {
    pub static CLOCK: Cell<u64> = const { Cell::new(0) };
    pub static FAULT: Cell<Option<Fault>> = const { Cell::new(None) };
}

/// A broken promise of the machine, to show that a model notices a lost wake-up.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The mailbox has no fences and no orderings.
    UnorderedMailbox,
    /// An interrupt is forgotten unless a thread is asleep for it.
    ForgottenInterrupt,
    NoFutexWake,
    NoInterruptSleep,
}

impl Fault {
    pub fn is_injected(self) -> bool {
        FAULT.get() == Some(self)
    }
}

pub fn read_time_stamp() -> u64 {
    CLOCK.get()
}

pub fn mailbox_lines(platform: &'static dyn Platform) -> MailboxLines {
    MailboxLines(platform.mailbox())
}

pub trait Platform: Sync {
    fn mailbox(&self) -> &MailboxMemory;
    fn sleep(&self, timeout: Duration);
    fn yield_now(&self) {}
    fn futex_wait(&self, word: &AtomicU32, expected: u32, timeout: Duration);
    fn futex_wake(&self, word: &AtomicU32);
    fn interrupt_sleep(&self) -> bool;
}

#[derive(Clone, Copy, PartialEq)]
enum Reason {
    Interrupt,
    Futex(usize),
}

#[derive(Default)]
pub struct Kernel {
    mailbox: MailboxMemory,
    scheduler: Mutex<Scheduler>,
}

#[derive(Default)]
struct Scheduler {
    running: usize,
    blocked: Vec<(Reason, Instant, Arc<Condvar>)>,
    interrupt_is_pending: bool,
}

impl Scheduler {
    /// Returns whether `is_due` picked any thread.
    fn unblock(&mut self, is_due: impl Fn(Reason, Instant) -> bool) -> bool {
        let due = self.blocked.extract_if(.., |(reason, until, _)| is_due(*reason, *until));
        let count = due.map(|(.., condvar)| condvar.notify_one()).count();
        self.running += count;
        count > 0
    }

    /// When the last thread stops, the clock jumps to the earliest timeout.
    fn stop_running(&mut self) {
        self.running -= 1;
        let earliest = self.blocked.iter().map(|(_, until, _)| *until).min();
        if let Some(earliest) = earliest.filter(|_| self.running == 0) {
            CLOCK.set(earliest.ticks());
            self.unblock(|_, until| until == earliest);
        }
    }
}

fn block(mut scheduler: MutexGuard<'_, Scheduler>, reason: Reason, timeout: Duration) {
    let condvar = Arc::new(Condvar::new());
    scheduler.blocked.push((reason, Instant::now() + timeout, condvar.clone()));
    scheduler.stop_running();
    while scheduler.blocked.iter().any(|(.., other)| Arc::ptr_eq(other, &condvar)) {
        scheduler = condvar.wait(scheduler).unwrap();
    }
}

impl Kernel {
    fn scheduler(&self) -> MutexGuard<'_, Scheduler> {
        self.scheduler.lock().unwrap()
    }

    pub fn start_threads(&self, count: usize) {
        *self.scheduler() = Scheduler { running: count, ..Scheduler::default() };
    }

    pub fn end_thread(&self) {
        self.scheduler().stop_running();
    }

    pub fn interrupt(&self) {
        let mut scheduler = self.scheduler();
        let was_taken = scheduler.unblock(|reason, _| reason == Reason::Interrupt);
        scheduler.interrupt_is_pending = !was_taken && !Fault::ForgottenInterrupt.is_injected();
    }
}

fn futex(word: &AtomicU32) -> Reason {
    Reason::Futex(std::ptr::from_ref(word).addr())
}

impl Platform for Kernel {
    fn mailbox(&self) -> &MailboxMemory {
        &self.mailbox
    }

    fn sleep(&self, timeout: Duration) {
        let mut scheduler = self.scheduler();
        let has_sleeper = scheduler.blocked.iter().any(|(reason, ..)| *reason == Reason::Interrupt);
        assert!(!has_sleeper, "two threads are in Platform::sleep");
        if !std::mem::take(&mut scheduler.interrupt_is_pending) {
            block(scheduler, Reason::Interrupt, timeout);
        }
    }

    fn futex_wait(&self, word: &AtomicU32, expected: u32, timeout: Duration) {
        let scheduler = self.scheduler();
        if word.load(Relaxed) == expected {
            block(scheduler, futex(word), timeout);
        }
    }

    fn futex_wake(&self, word: &AtomicU32) {
        if !Fault::NoFutexWake.is_injected() {
            self.scheduler().unblock(|reason, _| reason == futex(word));
        }
    }

    fn interrupt_sleep(&self) -> bool {
        if !Fault::NoInterruptSleep.is_injected() {
            self.interrupt();
        }
        true
    }
}
