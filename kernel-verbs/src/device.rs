//! The hypercall device as a waiting thread sees it: its status, its sleepers and its wakers.

use alloc::format;
use alloc::string::String;
use core::sync::atomic::Ordering::Relaxed;
use core::task::Waker;
use core::time::Duration;

use kernel_verbs_abi::mailbox::REASON_BYTES;

use crate::Error;
use crate::clock::Instant;
use crate::platform::{Platform, mailbox_lines};
use crate::reactor::{Reactor, STOP_BIT, Subscription, Trigger, Waiter};
use crate::sleepers::{Dispatch, Sleepers};
use crate::sync::{AtomicBool, Mailbox};

/// Pinning many gigabytes is the slowest thing that a healthy proxy does.
pub(crate) const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Device {
    pub platform: &'static dyn Platform,
    pub mailbox: Mailbox,
    /// Whether one thread can end another's `Platform::sleep`.
    pub can_interrupt_sleep: bool,
    pub sleepers: Sleepers,
    pub reactor: Reactor,
    gave_up: AtomicBool,
    stop_dispatched: AtomicBool,
}

impl Device {
    pub fn new(platform: &'static dyn Platform) -> Self {
        let lines = mailbox_lines(platform);
        Self {
            platform,
            mailbox: Mailbox::new(lines),
            can_interrupt_sleep: platform.interrupt_sleep(),
            sleepers: Sleepers::new(platform, Mailbox::new(lines)),
            reactor: Reactor::new(lines),
            gave_up: AtomicBool::new(false),
            stop_dispatched: AtomicBool::new(false),
        }
    }

    #[inline(always)]
    pub fn is_lost(&self) -> bool {
        self.mailbox.is_lost() || self.gave_up.load(Relaxed)
    }

    #[cold]
    pub fn lost(&self) -> Error {
        Error::Lost(match self.mailbox.lost_reason(&mut [0; REASON_BYTES]) {
            Some(reason) => String::from_utf8_lossy(reason).into(),
            None => format!("the proxy has not answered for {REPLY_TIMEOUT:?}"),
        })
    }

    /// Treats the device as lost from now on, and ends every wait.
    pub fn give_up(&self) {
        self.gave_up.store(true, Relaxed);
        self.sleepers.wake_all();
    }

    #[inline(always)]
    pub fn stop_requested(&self) -> bool {
        self.mailbox.stop_requested().load(Relaxed) != 0
    }

    /// Whether some thread is asleep, or at its last look before a sleep.
    #[inline]
    pub fn sleep_is_announced(&self) -> bool {
        self.mailbox.guest_sleep().load(Relaxed) != 0
    }

    /// Has a future's `waker` called at the next trigger. Look at the source afterwards.
    pub fn subscribe(&self, subscription: &mut Subscription<'_>, waker: &Waker) {
        subscription.renew(waker.clone(), Waiter::Task);
        if let Trigger::Time(due) = subscription.trigger() {
            self.sleepers.note_timer(due);
        }
    }
}

impl Dispatch for Device {
    #[inline]
    fn dispatch(&self) {
        self.reactor.dispatch();
        let stop_is_new = self.stop_requested() && !self.stop_dispatched.load(Relaxed);
        if stop_is_new {
            self.stop_dispatched.store(true, Relaxed);
            self.reactor.notify(STOP_BIT);
        }
        if self.is_lost() {
            self.reactor.wake_all();
        }
    }

    fn next_timer(&self) -> Instant {
        self.reactor.next_timer()
    }

    fn is_lost(&self) -> bool {
        Device::is_lost(self)
    }
}
