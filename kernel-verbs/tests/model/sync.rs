//! Stands in for `src/sync.rs`, with loom's types.

use std::sync::atomic::Ordering;

use kernel_verbs_abi::ready::BitWord;
use kernel_verbs_abi::shared::{LINE_WORDS, Lines, Word};
pub use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crate::platform::Fault;

#[derive(Default)]
pub struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

/// A word of the mailbox.
#[derive(Debug, Default)]
pub struct SharedWord(AtomicU64);

fn unless_faulty(order: Ordering) -> Ordering {
    if Fault::UnorderedMailbox.is_injected() { Ordering::Relaxed } else { order }
}

impl Word for SharedWord {
    fn load(&self, order: Ordering) -> u64 {
        self.0.load(unless_faulty(order))
    }

    fn store(&self, value: u64, order: Ordering) {
        self.0.store(value, unless_faulty(order));
    }

    fn full_fence() {
        if !Fault::UnorderedMailbox.is_injected() {
            loom::sync::atomic::fence(Ordering::SeqCst);
        }
    }
}

impl BitWord for SharedWord {
    fn fetch_or(&self, bits: u64, order: Ordering) -> u64 {
        self.0.fetch_or(bits, unless_faulty(order))
    }

    fn fetch_and(&self, bits: u64, order: Ordering) -> u64 {
        self.0.fetch_and(bits, unless_faulty(order))
    }
}

/// The part of a mailbox that the sleeping code reads.
#[derive(Debug, Default)]
pub struct MailboxMemory {
    summary: [SharedWord; LINE_WORDS],
    /// The first 512 ready bits.
    ready: [SharedWord; LINE_WORDS],
    guest_sleep: SharedWord,
    stop_requested: AtomicU64,
    is_lost: AtomicBool,
}

#[derive(Clone, Copy, Debug)]
pub struct MailboxLines(pub &'static MailboxMemory);

impl Lines for MailboxLines {
    type Word = SharedWord;
    type Control = Self;

    fn order(&self) -> u32 {
        6
    }

    fn line(&self, index: u64) -> &[SharedWord; LINE_WORDS] {
        match index {
            12 => &self.0.summary,
            32 => &self.0.ready,
            _ => panic!("line {index} is not modelled"),
        }
    }
}

pub struct Mailbox(&'static MailboxMemory);

impl Mailbox {
    pub fn new(lines: MailboxLines) -> Self {
        Self(lines.0)
    }

    pub fn guest_sleep(&self) -> &SharedWord {
        &self.0.guest_sleep
    }

    pub fn stop_requested(&self) -> &AtomicU64 {
        &self.0.stop_requested
    }

    /// Always zero, because the clock stands still while a thread spins.
    pub fn spin_nanoseconds(&self) -> &std::sync::atomic::AtomicU64 {
        static NO_SPIN: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        &NO_SPIN
    }

    pub fn declare_lost(&self) {
        self.0.is_lost.store(true, Ordering::Release);
    }

    pub fn is_lost(&self) -> bool {
        self.0.is_lost.load(Ordering::Relaxed)
    }

    pub fn lost_reason<'a>(&self, _: &'a mut [u8]) -> Option<&'a [u8]> {
        Some(b"modelled")
    }
}

impl SharedWord {
    /// The files from `src` load without importing [`Word`].
    pub fn load(&self, order: Ordering) -> u64 {
        Word::load(self, order)
    }
}
