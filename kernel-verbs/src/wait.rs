//! Every blocking wait: spin briefly, announce the sleep, look once more, and sleep.

use alloc::sync::Arc;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use kernel_verbs_abi::sleep::Activity;

use crate::clock::{Deadline, Instant};
use crate::device::Device;
use crate::reactor::{Subscription, Trigger, Waiter};
use crate::sleepers::{Announcement, Dispatch, Interest, Parker};
use crate::{Error, Result};

/// Reading the clock costs as much as several looks.
const LOOKS_PER_CLOCK_READING: u32 = 128;
/// A longer spin lets other threads run, since it may be waiting for one of them.
const SPIN_BEFORE_YIELDING: Duration = Duration::from_micros(10);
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

/// Something that can end a wait more selectively than an activity does.
pub(crate) trait Source {
    /// What to sleep on, in a wait that has slept `sleeps` times. `None` means the activity.
    fn wakeup(&self, sleeps: u32) -> Option<Wakeup<'_>>;
}

pub(crate) enum Wakeup<'a> {
    /// A ready bit.
    Bit(u32),
    /// A waker that the caller has made from this parker.
    Parker(&'a Arc<Parker>),
}

impl Source for Arc<Parker> {
    fn wakeup(&self, _: u32) -> Option<Wakeup<'_>> {
        Some(Wakeup::Parker(self))
    }
}

/// One wait.
pub(crate) struct Wait<'a> {
    device: &'a Device,
    activity: Activity,
    deadline: Deadline,
    source: Option<&'a dyn Source>,
    spins: bool,
    naps: bool,
    /// Absent until the first pause, so that a short wait does not pay for it.
    progress: Option<Progress<'a>>,
}

struct Progress<'a> {
    began: Instant,
    end: Instant,
    sleeps: u32,
    announced: Option<(Announcement<'a>, Option<Subscription<'a>>)>,
}

impl<'a> Wait<'a> {
    /// A wait that looks again after each `activity` of the proxy.
    #[inline(always)]
    pub fn new(device: &'a Device, activity: Activity, deadline: Deadline) -> Self {
        let spins = device.mailbox.spin_nanoseconds().load(Relaxed) != 0;
        Self { device, activity, deadline, source: None, spins, naps: false, progress: None }
    }

    /// Sleeps on `source` in place of the activity.
    #[inline(always)]
    pub fn on(mut self, source: &'a dyn Source) -> Self {
        self.source = Some(source);
        self
    }

    /// For waits that are expected to be long.
    pub fn without_spinning(mut self) -> Self {
        self.spins = false;
        self
    }

    /// For waits whose end brings no interrupt. They sleep in naps, which grow with the wait.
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
        let device = self.device;
        if device.is_lost() {
            return Err(device.lost());
        }
        let now = Instant::now();
        let progress = self.progress.get_or_insert_with(|| Progress {
            began: now,
            end: self.deadline.counted_from(now),
            sleeps: 0,
            announced: None,
        });
        if now >= progress.end {
            return Err(Error::TimedOut);
        }

        let waited = now - progress.began;
        if let Some((announcement, _subscription)) = progress.announced.take() {
            let nap = (waited / 8).clamp(SHORTEST_NAP, LONGEST_NAP);
            let end = if self.naps { progress.end.min(now + nap) } else { progress.end };
            announcement.block(end, device);
            progress.sleeps = progress.sleeps.saturating_add(1);
            return Ok(1);
        }
        let spin = Duration::from_nanos(device.mailbox.spin_nanoseconds().load(Relaxed));
        if self.spins && waited < spin {
            if waited >= SPIN_BEFORE_YIELDING {
                device.platform.yield_now();
            }
            return Ok(LOOKS_PER_CLOCK_READING);
        }

        // Other threads get their turn before this one halts the processor.
        device.platform.yield_now();
        progress.announced =
            Some(match self.source.and_then(|source| source.wakeup(progress.sleeps)) {
                None => (device.sleepers.announce(None, Interest::Activity(self.activity)), None),
                Some(wakeup) => {
                    // Without naps, a wake from another thread might never end this one's sleep.
                    self.naps |= !device.can_interrupt_sleep;
                    announce_for_waker(device, wakeup)
                }
            });
        Ok(1)
    }
}

fn announce_for_waker<'a>(
    device: &'a Device,
    wakeup: Wakeup<'_>,
) -> (Announcement<'a>, Option<Subscription<'a>>) {
    let announced = match wakeup {
        Wakeup::Parker(parker) => (device.sleepers.announce(Some(parker), Interest::Waker), None),
        Wakeup::Bit(bit) => {
            let announcement = device.sleepers.announce(None, Interest::Waker);
            let mut subscription = Subscription::new(&device.reactor, Trigger::Bit(bit));
            subscription.renew(announcement.parker.clone().into(), Waiter::Thread);
            (announcement, Some(subscription))
        }
    };
    // No interrupt comes for the bits that were set before the announcement.
    device.dispatch();
    announced
}
