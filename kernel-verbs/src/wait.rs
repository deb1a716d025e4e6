//! Every wait: spin briefly, announce sleep, look once more, sleep.

use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use kernel_verbs_abi::sleep::{Activity, Sleeper};

use crate::link::Link;
use crate::mutex::MutexGuard;
use crate::time::{Deadline, Instant};
use crate::{Error, Result};

/// Reading the clock costs as much as several looks.
const LOOKS_PER_CLOCK_READING: u32 = 128;
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(10);

bitflags::bitflags! {
    /// What ends a sleep in [`Context::wait_until`](crate::Context::wait_until).
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Wake: u64 {
        /// A completion on any queue.
        const COMPLETION = Activity::COMPLETION.bits();
        /// A peer's WRITE or atomic. If the device cannot report these, the guest sleeps in naps.
        const MEMORY = Activity::MEMORY.bits();
        /// An asynchronous event, a stream that became ready, or Ctrl-C.
        const NOTICE = Activity::NOTICE.bits();
    }
}

/// The state of one wait.
pub(crate) struct Patience<'a> {
    link: &'a Link,
    interest: Activity,
    deadline: Deadline,
    spins: bool,
    naps: bool,
    began: Option<Instant>,
    announcement: Option<MutexGuard<'a, Sleeper>>,
}

impl<'a> Patience<'a> {
    #[inline(always)]
    pub fn new(link: &'a Link, interest: Activity, deadline: Deadline) -> Self {
        let spins = link.mailbox.spin_nanoseconds().load(Relaxed) != 0;
        Self { link, interest, deadline, spins, naps: false, began: None, announcement: None }
    }

    /// For waits that are expected to be long.
    pub fn without_spinning(mut self) -> Self {
        self.spins = false;
        self
    }

    /// For waits whose end brings no interrupt.
    #[inline(always)]
    pub fn napping(mut self, naps: bool) -> Self {
        self.naps = naps;
        self
    }

    /// Calls `look` until it finds something.
    #[inline(always)]
    pub fn until<T>(mut self, mut look: impl FnMut() -> Option<T>) -> Result<T> {
        let mut looks = if self.spins { LOOKS_PER_CLOCK_READING } else { 1 };
        loop {
            if let Some(found) = look() {
                return Ok(found);
            }
            looks -= 1;
            if looks == 0 {
                looks = self.pause()?;
            }
        }
    }

    /// Returns how often to look before the next pause.
    #[inline(never)]
    fn pause(&mut self) -> Result<u32> {
        let link = self.link;
        if link.is_lost() {
            return Err(link.lost());
        }
        let now = Instant::now();
        let waited = now - *self.began.get_or_insert(now);
        let end = self.deadline.instant();
        self.deadline = end.into();
        if now >= end {
            return Err(Error::TimedOut);
        }

        let spin = Duration::from_nanos(link.mailbox.spin_nanoseconds().load(Relaxed));
        if self.announcement.is_some() {
            let nap = (waited / 8).clamp(SHORTEST_NAP, LONGEST_NAP);
            link.platform.sleep(if self.naps { nap.min(end - now) } else { end - now });
            self.retract();
        } else if self.spins && waited < spin {
            return Ok(LOOKS_PER_CLOCK_READING);
        } else {
            // Other threads get their turn before this one halts the processor.
            link.platform.yield_now();
            self.announcement = link.sleeper.try_lock();
            if let Some(sleeper) = &mut self.announcement {
                sleeper.announce(link.mailbox.guest_sleep(), self.interest);
            }
        }
        Ok(1)
    }

    #[inline(always)]
    fn retract(&mut self) {
        if let Some(sleeper) = self.announcement.take() {
            sleeper.retract(self.link.mailbox.guest_sleep());
        }
    }
}

impl Drop for Patience<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.retract();
    }
}
