//! Futexes on top of `std`, which does not export the kernel's. Words that share a bucket wake each
//! other's threads early, which a futex may do.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

/// Their number is prime, so that words of any alignment spread over all of them.
static BUCKETS: [(Mutex<()>, Condvar); 61] = [const { (Mutex::new(()), Condvar::new()) }; _];

fn bucket(word: &AtomicU32) -> &'static (Mutex<()>, Condvar) {
    &BUCKETS[word.as_ptr().addr() % BUCKETS.len()]
}

pub fn wait(word: &AtomicU32, expected: u32, timeout: Duration) {
    let (lock, changed) = bucket(word);
    if let Ok(guard) = lock.lock()
        && word.load(Ordering::SeqCst) == expected
    {
        drop(changed.wait_timeout(guard, timeout));
    }
}

pub fn wake(word: &AtomicU32) {
    let (lock, changed) = bucket(word);
    // A waiter that has seen the old value holds the lock until it can be notified.
    drop(lock.lock());
    changed.notify_all();
}
