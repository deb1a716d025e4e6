//! Standard output and standard error. Text travels in shared RAM, so a line costs one exit from
//! the guest and not one for each byte.
#![allow(unsafe_code)]

use core::fmt;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicUsize};
use core::time::Duration;

use hermit_app_abi::ConsoleSlot;

use crate::layout::ram;
use crate::sync::Mutex;
use crate::{machine, tls};

/// The kind of a slot that a thread is filling. The launcher never sees it.
const CLAIMED: u8 = u8::MAX;

/// A line-buffered writer to one of the launcher's output streams. Dropping it flushes it.
#[derive(Debug)]
pub struct Console {
    kind: u8,
    pending: heapless::Vec<u8, { ConsoleSlot::CAPACITY }>,
}

/// A writer to standard output.
pub fn stdout() -> Console {
    Console { kind: ConsoleSlot::STDOUT, pending: heapless::Vec::new() }
}

/// A writer to standard error.
pub fn stderr() -> Console {
    Console { kind: ConsoleSlot::STDERR, pending: heapless::Vec::new() }
}

impl Console {
    /// Writes bytes, which need not be text. Waits while the launcher's reader is behind.
    pub fn write_bytes(&mut self, bytes: &[u8]) {
        for piece in bytes.chunks(ConsoleSlot::CAPACITY) {
            while self.pending.extend_from_slice(piece).is_err() {
                self.flush();
            }
        }
        if bytes.contains(&b'\n') {
            self.flush();
        }
    }

    /// Sends an unfinished line.
    pub fn flush(&mut self) {
        if !self.pending.is_empty() {
            send(self.kind, &self.pending);
            self.pending.clear();
        }
    }

    /// Writes `text` with no other thread's `print!` in between.
    #[doc(hidden)]
    pub fn print(mut self, text: fmt::Arguments<'_>) {
        static PRINTING: Mutex<()> = Mutex::new(());
        static PRINTING_THREAD: AtomicUsize = AtomicUsize::new(0);

        // A formatting trait may print too, and then this thread has the lock already.
        let this_thread = tls::thread_pointer();
        let _lock = (PRINTING_THREAD.load(Relaxed) != this_thread).then(|| PRINTING.lock());
        let outer = PRINTING_THREAD.load(Relaxed);
        PRINTING_THREAD.store(this_thread, Relaxed);
        fmt::write(&mut self, text).expect("a formatting trait returned an error");
        self.flush();
        PRINTING_THREAD.store(outer, Relaxed);
    }
}

impl fmt::Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.write_bytes(text.as_bytes());
        Ok(())
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.flush();
    }
}

/// Hands one slot to the launcher. It takes no lock, so a fault may interrupt it and call it again.
pub(crate) fn send(kind: u8, bytes: &[u8]) {
    static NEXT_SLOT: AtomicU8 = AtomicU8::new(0);

    loop {
        let number = NEXT_SLOT.fetch_add(1, Relaxed);
        let slot = ram(ConsoleSlot::offset(number)).cast::<ConsoleSlot>();
        // SAFETY: the slot is in mapped RAM, and every thread reaches this byte atomically.
        let state = unsafe { AtomicU8::from_ptr(&raw mut (*slot).kind) };
        if state.compare_exchange(ConsoleSlot::FREE, CLAIMED, Acquire, Relaxed).is_ok() {
            // SAFETY: the rest of a slot belongs to the thread that claimed it.
            unsafe {
                (&mut (*slot).bytes)[..bytes.len()].copy_from_slice(bytes);
                (*slot).length = bytes.len() as u8;
            }
            state.store(kind, Release);
            return machine::announce_slot(number);
        }
        // The launcher is behind, or a preempted thread has this slot. Any other will do, since
        // the launcher reads them in the order in which they are announced.
        machine::nap(Duration::from_millis(1));
    }
}
