//! A context's end of the data path: the submission ring, and waking the proxy.

use core::hint::cold_path;
use core::time::Duration;

use kernel_verbs_abi::command::Drain;
use kernel_verbs_abi::mailbox::{DataPath, Mailbox};
use kernel_verbs_abi::shared::SharedLines;
use kernel_verbs_abi::sleep::{Activity, Waker};
use kernel_verbs_abi::submission::{self, Producer};
use kernel_verbs_abi::{Handle, RingMemory};

use crate::PostError;
use crate::link::Link;
use crate::wait::Wait;

pub(crate) const RING_SLOTS: u32 = 1024;
/// The proxy never stalls the ring, so room is only a matter of its getting a turn.
const ROOM_TIMEOUT: Duration = Duration::from_secs(10);

type Slots = SharedLines<{ RING_SLOTS as usize }>;
pub(crate) type Payload = submission::Payload<Slots>;

pub(crate) struct Submitter {
    pub ring: Producer<Slots>,
    pub link: &'static Link,
    pub context: Handle,
    mailbox: &'static Mailbox,
    waker: Waker,
    by_hypercall: bool,
}

impl Submitter {
    pub fn new(link: &'static Link, context: Handle, memory: RingMemory<Slots>) -> Self {
        Self {
            ring: Producer::new(memory),
            link,
            context,
            mailbox: &link.mailbox,
            waker: Waker::default(),
            by_hypercall: link.data_path == DataPath::HYPERCALL,
        }
    }

    #[inline(always)]
    pub fn reserve(&self, slots: u64) -> Result<(), PostError> {
        if self.ring.has_room(slots) { Ok(()) } else { self.wait_for_room(slots) }
    }

    #[cold]
    fn wait_for_room(&self, slots: u64) -> Result<(), PostError> {
        self.publish();
        Wait::new(self.link, Activity::ROOM, ROOM_TIMEOUT.into())
            .until(|| self.ring.has_room(slots).then_some(()))
            .map_err(|_| PostError::RingFull)
    }

    #[inline(always)]
    pub fn publish(&self) {
        if self.ring.publish() {
            self.announce();
        }
    }

    /// Makes sure that the proxy takes what has been published.
    #[inline(always)]
    pub fn announce(&self) {
        if self.by_hypercall { self.drain() } else { self.wake_proxy() }
    }

    #[inline(always)]
    pub fn wake_proxy(&self) {
        if self.waker.must_wake(self.mailbox.proxy_sleep(), Activity::CALL) {
            cold_path();
            self.link.ring_doorbell();
        }
    }

    /// On the hypercall path a poll is a hypercall, except for the last look before a sleep.
    #[inline(always)]
    pub fn begin_poll(&self) {
        if self.by_hypercall && !self.link.sleep_is_announced() {
            self.drain();
        }
    }

    #[inline(never)]
    fn drain(&self) {
        // It fails only if the device is lost, which the next empty poll reports.
        let _ = self.link.call(self.context, &Drain {});
    }
}
