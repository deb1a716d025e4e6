//! The wakers that wait for a ready bit or a timer, and calling them.
//!
//! Wakers run, and are dropped, only while the table is unlocked, because they may run any code.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::{Range, RangeBounds};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use core::task::Waker;

use kernel_verbs_abi::mailbox::READY_BITS;
use kernel_verbs_abi::ready::ReadyBits;
use spin::Once;

use crate::clock::Instant;
use crate::sync::{AtomicU32, AtomicU64, MailboxLines, Mutex};

/// Stands for Ctrl-C. The bits beyond the mailbox's exist only in the guest.
pub(crate) const STOP_BIT: u32 = READY_BITS;
/// Notified after the waker of any task has been called.
pub(crate) const TASK_WOKEN_BIT: u32 = READY_BITS + 1;
/// For sources that exist only in the guest. Two that share a bit cost each other a needless look.
pub(crate) const LOCAL_BITS: Range<u32> = READY_BITS + 2..READY_BITS + 64;

/// What a waker waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Trigger {
    Bit(u32),
    Time(Instant),
}

/// Whose waker it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Waiter {
    /// A thread in a blocking call.
    Thread,
    /// A future.
    Task,
}

/// A trigger, and a number that tells apart those who wait for it.
type Key = (Trigger, u64);
type Woken = Vec<(Waker, Waiter)>;

const FIRST_TIMER: Key = (Trigger::Time(Instant::from_ticks(0)), 0);

#[derive(Default)]
struct Table {
    wakers: BTreeMap<Key, (Waker, Waiter)>,
    last_number: u64,
}

impl Table {
    fn take(&mut self, keys: impl RangeBounds<Key>, is_due: impl Fn(Trigger) -> bool) -> Woken {
        self.wakers.extract_if(keys, |key, _| is_due(key.0)).map(|(_, waker)| waker).collect()
    }

    fn take_bit(&mut self, bit: u32) -> Woken {
        self.take((Trigger::Bit(bit), 0)..(Trigger::Bit(bit + 1), 0), |_| true)
    }
}

pub(crate) struct Reactor {
    bits: ReadyBits<MailboxLines>,
    /// For each bit, how often it has been cleared or notified. They come in groups of 64 on first
    /// use, since most guests use few.
    generations: Box<[Once<Box<[AtomicU32; 64]>>]>,
    /// The ticks of the table's earliest timer, so that a look at it needs no lock.
    next_timer: AtomicU64,
    table: Mutex<Table>,
}

impl Reactor {
    pub fn new(lines: MailboxLines) -> Self {
        Self {
            bits: ReadyBits(lines),
            generations: (0..LOCAL_BITS.end.div_ceil(64)).map(|_| Once::new()).collect(),
            next_timer: AtomicU64::new(Instant::NEVER.ticks()),
            table: Mutex::new(Table::default()),
        }
    }

    /// Whether a source of `bit` may have changed since [`arm`](Self::arm) gave `generation`.
    pub fn has_changed(&self, bit: u32, generation: u32) -> bool {
        self.is_set(bit) || self.generation(bit).load(Acquire) != generation
    }

    /// Asks the proxy to report the next change of `bit`. Look at the source afterwards.
    pub fn arm(&self, bit: u32) -> u32 {
        if self.is_set(bit) {
            let woken = self.clear(&mut self.table.lock(), bit);
            self.wake(woken);
        }
        self.generation(bit).load(Acquire)
    }

    /// Reports a change that the guest itself has made to a source of `bit`.
    pub fn notify(&self, bit: u32) {
        self.generation(bit).fetch_add(1, AcqRel);
        let woken = self.table.lock().take_bit(bit);
        self.wake(woken);
    }

    /// Calls the wakers of the bits that the proxy has set, and of the timers that are due.
    #[inline]
    pub fn dispatch(&self) {
        if self.bits.has_changes() {
            self.dispatch_bits();
        }
        let next_timer = self.next_timer();
        if next_timer != Instant::NEVER && next_timer <= Instant::now() {
            self.dispatch_timers();
        }
    }

    #[inline]
    pub fn next_timer(&self) -> Instant {
        Instant::from_ticks(self.next_timer.load(Relaxed))
    }

    pub fn wake_all(&self) {
        let mut table = self.table.lock();
        let woken = table.take(.., |_| true);
        self.update_next_timer(&table);
        drop(table);
        self.wake(woken);
    }

    fn dispatch_bits(&self) {
        self.bits.take_changes(|first, bits| {
            let word = (Trigger::Bit(first), 0)..(Trigger::Bit(first + 64), 0);
            let is_set = |trigger| matches!(trigger, Trigger::Bit(n) if bits >> (n % 64) & 1 == 1);
            let woken = self.table.lock().take(word, is_set);
            self.wake(woken);
        });
    }

    fn dispatch_timers(&self) {
        let mut table = self.table.lock();
        let woken = table.take(FIRST_TIMER..=(Trigger::Time(Instant::now()), u64::MAX), |_| true);
        self.update_next_timer(&table);
        drop(table);
        self.wake(woken);
    }

    fn update_next_timer(&self, table: &Table) {
        let next = match table.wakers.range(FIRST_TIMER..).next() {
            Some(((Trigger::Time(due), _), _)) => *due,
            _ => Instant::NEVER,
        };
        self.next_timer.store(next.ticks(), Relaxed);
    }

    /// Whoever clears a bit hides it from the others that share it, and so must tell them.
    fn clear(&self, table: &mut Table, bit: u32) -> Woken {
        if !self.is_set(bit) {
            return Woken::new();
        }
        // The first rise keeps the source from looking idle while the bit is clear. The second is for
        // a thread that has read the generation in between.
        self.generation(bit).fetch_add(1, AcqRel);
        self.bits.clear(bit);
        self.generation(bit).fetch_add(1, AcqRel);
        table.take_bit(bit)
    }

    fn wake(&self, woken: Woken) {
        let any_task = woken.iter().any(|(_, waiter)| *waiter == Waiter::Task);
        woken.into_iter().for_each(|(waker, _)| waker.wake());
        if any_task {
            self.notify(TASK_WOKEN_BIT);
        }
    }

    fn is_set(&self, bit: u32) -> bool {
        bit < READY_BITS && self.bits.is_set(bit)
    }

    fn generation(&self, bit: u32) -> &AtomicU32 {
        let zeros = || Box::new(core::array::from_fn(|_| AtomicU32::new(0)));
        &self.generations[bit as usize / 64].call_once(zeros)[bit as usize % 64]
    }
}

/// One waker's entry in the table. Dropping it withdraws the waker.
pub(crate) struct Subscription<'a> {
    reactor: &'a Reactor,
    trigger: Trigger,
    number: Option<u64>,
}

impl<'a> Subscription<'a> {
    pub fn new(reactor: &'a Reactor, trigger: Trigger) -> Self {
        Self { reactor, trigger, number: None }
    }

    pub fn trigger(&self) -> Trigger {
        self.trigger
    }

    /// Has `waker` called once, at the next trigger. Look at the source afterwards.
    pub fn renew(&mut self, waker: Waker, waiter: Waiter) {
        let reactor = self.reactor;
        let mut table = reactor.table.lock();
        let number = *self.number.get_or_insert_with(|| {
            table.last_number += 1;
            table.last_number
        });
        let key = (self.trigger, number);
        let replaced = table.wakers.remove(&key);
        // The bit is cleared under the same lock. Otherwise a dispatch could come in between, and
        // leave the waker waiting for a bit that is set already.
        let woken = match self.trigger {
            Trigger::Bit(bit) => reactor.clear(&mut table, bit),
            Trigger::Time(_) => Woken::new(),
        };
        table.wakers.insert(key, (waker, waiter));
        if let Trigger::Time(_) = self.trigger {
            reactor.update_next_timer(&table);
        }
        drop(table);
        drop(replaced);
        reactor.wake(woken);
    }
}

impl Drop for Subscription<'_> {
    fn drop(&mut self) {
        let Some(number) = self.number else { return };
        let mut table = self.reactor.table.lock();
        let waker = table.wakers.remove(&(self.trigger, number));
        if let Trigger::Time(_) = self.trigger {
            self.reactor.update_next_timer(&table);
        }
        drop(table);
        drop(waker);
    }
}
