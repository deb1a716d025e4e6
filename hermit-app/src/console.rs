//! Standard output and standard error. Text travels in shared RAM, so a line costs one exit from
//! the guest and not one for each byte.
#![allow(unsafe_code)]

use core::fmt;
use core::sync::atomic::{AtomicU8, Ordering};
use core::time::Duration;

use hermit_app_abi::ConsoleSlot;

use crate::machine::machine;
use crate::memory::ram;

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

    #[doc(hidden)]
    pub fn print(mut self, text: fmt::Arguments<'_>) {
        fmt::write(&mut self, text).expect("a formatting trait returned an error");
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

    let number = NEXT_SLOT.fetch_add(1, Ordering::Relaxed);
    let slot = ram(ConsoleSlot::offset(number)).cast::<ConsoleSlot>();
    // SAFETY: the slot is in mapped RAM, and the launcher writes only this byte of it.
    let state = unsafe { AtomicU8::from_ptr(&raw mut (*slot).kind) };
    while state.load(Ordering::Acquire) != ConsoleSlot::FREE {
        machine().sleep(Duration::from_millis(1));
    }
    // SAFETY: a free slot is the guest's, and no other call holds this number.
    unsafe {
        (&mut (*slot).bytes)[..bytes.len()].copy_from_slice(bytes);
        (*slot).length = bytes.len() as u8;
    }
    state.store(kind, Ordering::Release);
    machine().announce_slot(number);
}
