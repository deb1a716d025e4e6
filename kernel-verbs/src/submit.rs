//! A context's submission rings, one for each thread that posts, and waking the proxy.

use alloc::boxed::Box;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64, compiler_fence};
use core::time::Duration;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{Drain, Open, OpenRing};
use kernel_verbs_abi::mailbox::DataPath;
use kernel_verbs_abi::shared::SharedLines;
use kernel_verbs_abi::sleep::{Activity, Waker};
use kernel_verbs_abi::submission::{self, Producer};
use spin::Once;
use zerocopy::IntoBytes;

use crate::biased_lock::{BiasedLock, Guard};
use crate::error::Result;
use crate::link::Link;
use crate::mutex::Mutex;
use crate::pages::{NewRing, Pages};
use crate::ring_choice::RingSet;
use crate::threads;
use crate::wait::Wait;

const RING_SLOTS: u32 = 1024;
/// Beside the first. The proxy looks at every ring in each turn, so further threads share these.
const MAX_FURTHER_RINGS: usize = 64;
/// The proxy never stalls a ring, so room is only a matter of its getting a turn.
const ROOM_TIMEOUT: Duration = Duration::from_secs(10);

type Slots = SharedLines<{ RING_SLOTS as usize }>;
pub(crate) type Payload = submission::Payload<Slots>;
pub(crate) type LockedRing<'a> = Guard<'a, Ring>;

/// The guest's end of one ring.
pub(crate) struct Ring {
    pub producer: Producer<Slots>,
    /// Nonzero while the proxy will find a request without being told.
    proxy_polls: &'static AtomicU64,
    waker: Waker,
    link: &'static Link,
    context: Handle,
    _pages: Pages,
}

struct ThreadRing {
    thread: Option<usize>,
    ring: BiasedLock<Ring>,
}

impl ThreadRing {
    fn new(link: &'static Link, context: Handle, producer: Producer<Slots>, pages: Pages) -> Self {
        static NEVER: AtomicU64 = AtomicU64::new(0);
        let by_hypercall = link.data_path == DataPath::HYPERCALL;
        let proxy_polls = if by_hypercall { &NEVER } else { link.mailbox.proxy_polls() };
        let producer = producer.with_labels(link.mailbox.is_traced().load(Relaxed) != 0);
        let ring =
            Ring { producer, proxy_polls, waker: Waker::default(), link, context, _pages: pages };
        // A thread with the bias of another's ring would never move its queues to its own.
        Self { thread: threads::current(), ring: BiasedLock::reserved(ring) }
    }
}

/// The rings stay until the context closes. A thread that has ended leaves its ring to the next
/// one that gets its thread pointer.
pub(crate) struct Rings {
    link: &'static Link,
    pub context: Handle,
    first: ThreadRing,
    /// They are filled from the start, by the holder of `opening`.
    further: [Once<Box<ThreadRing>>; MAX_FURTHER_RINGS],
    opening: Mutex<()>,
    /// An attempt to open a ring has failed, so no post pays for another.
    are_exhausted: AtomicBool,
}

impl Rings {
    /// Opens a context, with its first ring.
    pub fn open(link: &'static Link) -> Result<Self> {
        let NewRing { pages, memory, location, runs } =
            NewRing::new(link, "open_device", RING_SLOTS, 1)?;
        let opened =
            link.call_with(Handle::NONE, &Open { ring: location }, runs.as_bytes(), &mut []);
        let (pages, (context, _)) = pages.offered(opened)?;
        Ok(Self {
            link,
            context,
            first: ThreadRing::new(link, context, Producer::new(memory), pages),
            further: [const { Once::new() }; _],
            opening: Mutex::new(()),
            are_exhausted: AtomicBool::new(false),
        })
    }

    /// Opens a ring for this thread. A post must not wait behind another thread's hypercall, so it
    /// gives `None` if there is one, and a later post tries again.
    fn open_further(&self) -> Result<Option<&ThreadRing>> {
        let (link, opening) = (self.link, self.opening.try_lock());
        let unused = self.further.iter().find(|ring| !ring.is_completed());
        let Some(unused) = unused.filter(|_| opening.is_some() && !link.is_in_call()) else {
            return Ok(None);
        };
        let NewRing { pages, memory, location, runs } =
            NewRing::new(link, "open_ring", RING_SLOTS, 1)?;
        let command = OpenRing { ring: location };
        let Some(opened) = link.try_call_with(self.context, &command, runs.as_bytes(), &mut [])
        else {
            return Ok(None);
        };
        let ring =
            ThreadRing::new(link, self.context, Producer::new(memory), pages.offered(opened)?.0);
        Ok(Some(unused.call_once(|| Box::new(ring))))
    }
}

impl RingSet for Rings {
    type Ring = Ring;

    fn first(&self) -> &BiasedLock<Ring> {
        &self.first.ring
    }

    fn own(&self) -> Option<&BiasedLock<Ring>> {
        let thread = Some(threads::current()?);
        let further = self.further.iter().map_while(|ring| Some(&**ring.get()?));
        match [&self.first].into_iter().chain(further).find(|ring| ring.thread == thread) {
            Some(own) => Some(&own.ring),
            None if self.are_exhausted.load(Relaxed) => None,
            None => {
                let opened = self.open_further();
                Some(&opened.inspect_err(|_| self.are_exhausted.store(true, Relaxed)).ok()??.ring)
            }
        }
    }
}

/// Unlocks `ring`, and makes sure that the proxy takes what has been published there.
#[inline(always)]
pub(crate) fn announce(ring: LockedRing<'_>) {
    // The promise to poll must be read after the request has been stored.
    compiler_fence(SeqCst);
    if ring.proxy_polls.load(Relaxed) == 0 {
        wake_proxy(ring);
    }
}

#[cold]
#[inline(never)]
fn wake_proxy(ring: LockedRing<'_>) {
    let Ring { link, context, .. } = *ring;
    if link.data_path == DataPath::HYPERCALL {
        drop(ring);
        drain(link, context);
    } else if ring.waker.must_wake(link.mailbox.proxy_sleep(), Activity::CALL) {
        drop(ring);
        link.ring_doorbell();
    }
}

/// Publishes the requests that batches have left in `ring`, and unlocks it.
#[inline(always)]
pub(crate) fn publish(ring: LockedRing<'_>) {
    if ring.producer.publish() {
        announce(ring);
    }
}

/// Unlocks a full `ring`, and waits until it has room for `slots`. Returns false if it gave up.
#[cold]
#[inline(never)]
pub(crate) fn wait_for_room(ring: LockedRing<'_>, slots: u64) -> bool {
    let (lock, link) = (Guard::source(&ring), ring.link);
    drop(ring);
    let look = || {
        let ring = lock.lock();
        let has_room = ring.producer.has_room(slots);
        // An open batch, of this thread or another, may be what fills the ring.
        publish(ring);
        has_room.then_some(())
    };
    Wait::new(link, Activity::ROOM, link.deadline_for_proxy(ROOM_TIMEOUT)).until(look).is_ok()
}

/// The post and the poll of the hypercall data path.
#[inline(never)]
pub(crate) fn drain(link: &Link, context: Handle) {
    // It fails only if the device is lost, which the next empty poll reports.
    let _ = link.call(context, &Drain {});
}
