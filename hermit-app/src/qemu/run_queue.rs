//! The scheduler's policy: which thread runs where, and for how long.
//!
//! All processors share one queue of ready threads, served in order. A thread keeps its processor,
//! and sees no timer, while no other thread lacks one. Otherwise they take turns in time slices.
//!
//! Nothing here allocates after `new`, because the heap's lock may belong to a preempted thread.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use hermit_app_abi::MAX_CPUS;
use spin::{Mutex, Once};

use super::cpu::NEVER;
use crate::types::MAX_THREADS;

/// The threads that wait for a fence wait on this address, which no futex has.
const FENCE: usize = 0;

/// The lock is taken only with interrupts off, so its holder is never preempted.
pub(super) static RUN_QUEUE: Once<Mutex<RunQueue>> = Once::new();

/// A thread that is not running.
#[derive(Clone, Copy)]
pub(super) struct Task {
    /// Its registers are saved there.
    pub stack_pointer: usize,
    pub interrupt_stack: usize,
    pub thread_pointer: usize,
}

struct Waiter {
    task: Task,
    /// The address of the futex.
    word: usize,
    deadline: u64,
    /// The processor whose timer serves the deadline.
    cpu: usize,
}

/// What a processor does next.
pub(super) struct Decision {
    /// The thread to run. Without one the processor halts.
    pub task: Option<Task>,
    /// When it must ask again, at the latest.
    pub deadline: u64,
    /// The other processors that must ask again now, one bit for each.
    pub interrupt: u64,
}

#[derive(Clone, Copy)]
struct Timers {
    /// No waiter of this processor has an earlier deadline.
    timeout: u64,
    slice_end: u64,
}

pub(super) struct RunQueue {
    ready: VecDeque<Task>,
    /// Oldest first.
    waiting: Vec<Waiter>,
    timers: [Timers; MAX_CPUS as usize],
    slice_ticks: u64,
    // Sets of processors, one bit for each.
    /// Halted, and not yet interrupted.
    idle: u64,
    /// On their way to take a ready thread.
    waking: u64,
    /// Running a thread that has no time slice.
    unlimited: u64,
    /// Running a thread.
    busy: u64,
    /// Busy ever since a thread asked for a fence.
    unfenced: u64,
    /// Unfenced, and not yet interrupted.
    to_fence: u64,
}

impl RunQueue {
    pub fn new(slice_ticks: u64) -> Self {
        Self {
            ready: VecDeque::with_capacity(MAX_THREADS + 1),
            waiting: Vec::with_capacity(MAX_THREADS + 1),
            timers: [Timers { timeout: NEVER, slice_end: NEVER }; _],
            slice_ticks,
            idle: 0,
            waking: 0,
            unlimited: 0,
            // The main thread is running on the first.
            busy: 1,
            unfenced: 0,
            to_fence: 0,
        }
    }

    pub fn make_ready(&mut self, task: Task) {
        self.ready.push_back(task);
    }

    /// Removes every thread, so that none of them runs again.
    pub fn drain(&mut self) -> impl Iterator<Item = Task> {
        self.ready.drain(..).chain(self.waiting.drain(..).map(|waiter| waiter.task))
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Notes that `cpu` is starting, and will take a ready thread.
    pub fn expect(&mut self, cpu: usize) {
        self.waking |= 1 << cpu;
    }

    /// Blocks `task`, which ran on `cpu`, until `word` is woken or `deadline` has come.
    pub fn block(&mut self, task: Task, word: usize, deadline: u64, cpu: usize) {
        self.waiting.push(Waiter { task, word, deadline, cpu });
        self.timers[cpu].timeout = self.timers[cpu].timeout.min(deadline);
    }

    /// Blocks `task` until every processor that is busy now has asked for a decision.
    pub fn fence(&mut self, task: Task) {
        self.waiting.push(Waiter { task, word: FENCE, deadline: NEVER, cpu: 0 });
        self.to_fence = self.busy & !self.unfenced;
        self.unfenced |= self.busy;
    }

    /// Makes ready the `count` threads that have waited longest on `word`.
    pub fn wake(&mut self, word: usize, count: u32) {
        let woken = self.waiting.extract_if(.., |waiter| waiter.word == word);
        self.ready.extend(woken.take(count as usize).map(|waiter| waiter.task));
    }

    /// Chooses what `cpu` does next. `running` is its thread, if that can go on.
    pub fn decide(&mut self, cpu: usize, mut running: Option<Task>, now: u64) -> Decision {
        let this = 1 << cpu;
        self.idle &= !this;
        self.waking &= !this;
        self.unlimited &= !this;
        self.busy &= !this;
        if self.unfenced == this {
            self.wake(FENCE, u32::MAX);
        }
        self.unfenced &= !this;
        if now >= self.timers[cpu].timeout {
            self.time_out(cpu, now);
        }

        let slice_is_over = now >= self.timers[cpu].slice_end;
        if slice_is_over && self.unserved() > self.idle.count_ones() as usize {
            self.ready.extend(running.take());
        }
        if slice_is_over || running.is_none() {
            self.timers[cpu].slice_end = NEVER;
        }
        let task = running.or_else(|| self.ready.pop_front());
        if task.is_some() {
            self.busy |= this;
        }

        let mut interrupt = core::mem::take(&mut self.to_fence) & !this;
        while self.unserved() > 0 && self.idle != 0 {
            let first_idle = 1 << self.idle.trailing_zeros();
            self.idle &= !first_idle;
            self.waking |= first_idle;
            interrupt |= first_idle;
        }
        let is_crowded = self.unserved() > 0;
        let timers = &mut self.timers[cpu];
        if is_crowded {
            // Every processor takes turns, so that all threads get the same share.
            interrupt |= core::mem::take(&mut self.unlimited);
            timers.slice_end = timers.slice_end.min(now + self.slice_ticks);
        } else if task.is_none() {
            self.idle |= this;
        } else if timers.slice_end == NEVER {
            self.unlimited |= this;
        }
        Decision { task, deadline: timers.timeout.min(timers.slice_end), interrupt }
    }

    /// How many ready threads no processor is coming for.
    fn unserved(&self) -> usize {
        self.ready.len().saturating_sub(self.waking.count_ones() as usize)
    }

    fn time_out(&mut self, cpu: usize, now: u64) {
        let late = self.waiting.extract_if(.., |waiter| waiter.deadline <= now);
        self.ready.extend(late.map(|waiter| waiter.task));
        let own = self.waiting.iter().filter(|waiter| waiter.cpu == cpu);
        self.timers[cpu].timeout = own.map(|waiter| waiter.deadline).min().unwrap_or(NEVER);
    }
}
