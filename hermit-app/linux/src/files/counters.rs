//! Descriptors that hold a count: eventfds and timerfds.

use alloc::sync::Arc;
use core::mem;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::SeqCst;

use hermit_app::sync::Mutex;

use super::object::{Object, Ready, Transfer};
use crate::errno::{Errno, Result, ensure};
use crate::time::Clock;
use crate::timers::{self, Timer};
use crate::wait;

const LARGEST_COUNT: u64 = u64::MAX - 1;

/// Stores the count that `take` gives, unless that is zero.
fn read_count(buffer: &mut [u8], take: impl FnOnce() -> u64) -> Result {
    let bytes = buffer.first_chunk_mut().ok_or(Errno::EINVAL)?;
    let count = take();
    *bytes = count.to_ne_bytes();
    ensure(count != 0, Errno::EAGAIN).map(|()| bytes.len())
}

pub struct EventFd {
    count: AtomicU64,
    is_semaphore: bool,
    reads: AtomicU64,
    writes: AtomicU64,
}

impl EventFd {
    pub fn new(count: u32, is_semaphore: bool) -> Self {
        Self { count: u64::from(count).into(), is_semaphore, reads: 0.into(), writes: 0.into() }
    }
}

impl Object for EventFd {
    fn read(&self, buffer: &mut [u8], _: Transfer) -> Result {
        let taken = |count: u64| if self.is_semaphore { count.min(1) } else { count };
        let take = || taken(self.count.update(SeqCst, SeqCst, |count| count - taken(count)));
        let length = read_count(buffer, take)?;
        self.reads.fetch_add(1, SeqCst);
        wait::notify_all();
        Ok(length)
    }

    fn write(&self, bytes: &[u8], _: Transfer) -> Result {
        let more = bytes.first_chunk().copied().map(u64::from_ne_bytes);
        let more = more.filter(|&more| more <= LARGEST_COUNT).ok_or(Errno::EINVAL)?;
        let add = |count: u64| count.checked_add(more).filter(|&sum| sum <= LARGEST_COUNT);
        self.count.try_update(SeqCst, SeqCst, add).map_err(|_| Errno::EAGAIN)?;
        self.writes.fetch_add(1, SeqCst);
        wait::notify_all();
        Ok(size_of_val(&more))
    }

    fn ready(&self) -> Ready {
        let count = self.count.load(SeqCst);
        Ready::IN.when(count > 0) | Ready::OUT.when(count < LARGEST_COUNT)
    }

    fn edges(&self, events: Ready) -> u64 {
        let count = |event, of: &AtomicU64| u64::from(events.intersects(event)) * of.load(SeqCst);
        count(Ready::IN, &self.writes) + count(Ready::OUT, &self.reads)
    }
}

pub struct TimerFd {
    pub timer: Arc<Mutex<Timer>>,
}

impl TimerFd {
    pub fn new(clock: Clock) -> Self {
        Self { timer: timers::for_descriptor(clock) }
    }
}

impl Object for TimerFd {
    fn read(&self, buffer: &mut [u8], _: Transfer) -> Result {
        read_count(buffer, || mem::take(&mut self.timer.lock().expiries))
    }

    fn ready(&self) -> Ready {
        Ready::IN.when(self.timer.lock().expiries > 0)
    }

    fn edges(&self, _: Ready) -> u64 {
        self.timer.lock().last_expiry
    }
}
