//! Events that the program has yet to acknowledge.

use core::sync::atomic::AtomicI64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::time::Duration;

/// How many events about one object the program has got and not acknowledged. An event holds a
/// pointer to its object, so destroying the object waits until there are none.
#[derive(Default)]
pub(crate) struct Unacknowledged(AtomicI64);

impl Unacknowledged {
    pub fn add(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn acknowledge(&self, events: u32) {
        self.0.fetch_sub(events.into(), Release);
    }

    /// It naps and is not woken, so that an acknowledgement never touches a freed object.
    pub fn wait(&self) {
        while self.0.load(Acquire) > 0 {
            kernel_verbs::time::sleep_until(Duration::from_millis(1));
        }
    }
}
