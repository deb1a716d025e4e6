//! Keeping a region, window or address handle alive while a request names it.
//!
//! A reference count would cost each post and poll an atomic instruction, on a cache line that all
//! threads share. And the poll that dropped the last reference would have to make a hypercall.
//! So a post only writes the object's serial number into its own queue, and a poll does nothing.
//! Whoever drops the object searches the queues. If a request still names it, its destruction is
//! put off until the first control verb after that request has been retired.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use kernel_verbs_abi::Handle;

use crate::sync::Mutex;

const NEVER_POSTED: u32 = Handle::NONE.bits;
const POSTED_TO_SEVERAL: u32 = u32::MAX;

/// The part of an object that a post records. It is public only so that a sealed trait can name it.
pub struct Usage {
    serial: u32,
    /// The handle of the one QP or SRQ that it has been posted to, so that the search is short.
    /// Queues of several contexts may have that handle, and the search covers them all.
    posted_to: AtomicU32,
}

impl Usage {
    pub(crate) fn new() -> Self {
        static NEXT_SERIAL: AtomicU32 = AtomicU32::new(1);
        // Queues use zero for no object.
        let serial = NEXT_SERIAL.fetch_add(1, Relaxed).max(1);
        Self { serial, posted_to: AtomicU32::new(NEVER_POSTED) }
    }

    #[inline(always)]
    pub(crate) fn serial(&self) -> u32 {
        self.serial
    }

    pub(crate) fn was_posted(&self) -> bool {
        self.posted_to.load(Relaxed) != NEVER_POSTED
    }

    /// Notes a post to the QP or SRQ `owner`. It writes at most twice in the object's life.
    #[inline(always)]
    pub(crate) fn note_post(&self, owner: Handle) {
        let known = self.posted_to.load(Relaxed);
        if known != owner.bits && known != POSTED_TO_SEVERAL {
            self.note_new_owner(owner);
        }
    }

    #[cold]
    fn note_new_owner(&self, owner: Handle) {
        let first = self.posted_to.compare_exchange(NEVER_POSTED, owner.bits, Relaxed, Relaxed);
        if first.is_err_and(|known| known != owner.bits) {
            self.posted_to.store(POSTED_TO_SEVERAL, Relaxed);
        }
    }
}

/// A queue of requests, which any thread can search while others post and poll.
pub(crate) trait Requests: Send + Sync {
    /// A number for some outstanding request that names the object `serial`.
    fn find_use(&self, serial: u32) -> Option<u64>;
    /// Whether the request that [`find_use`](Self::find_use) gave is still outstanding.
    fn is_outstanding(&self, request: u64, serial: u32) -> bool;
}

/// The guest's queues, and the dropped objects that wait for them. All contexts share it, because
/// safe code can post one context's memory to another's queue. That request fails, but only when the
/// device gets to it, and by then its key must not have passed to other memory.
#[derive(Default)]
pub(crate) struct InUse(Mutex<State>);

/// By the handle of their QP or SRQ, and then that of its context.
type Queues = BTreeMap<(u32, u32), Vec<Arc<dyn Requests>>>;

#[derive(Default)]
struct State {
    queues: Queues,
    dropped: Vec<Dropped>,
}

struct Dropped {
    usage: Usage,
    /// The request that the last search found.
    waits_for: Option<(Arc<dyn Requests>, u64)>,
    /// Dropping this destroys the object.
    _object: Box<dyn Send>,
}

impl Dropped {
    fn is_in_use(&mut self, queues: &Queues) -> bool {
        let serial = self.usage.serial;
        if let Some((queue, request)) = &self.waits_for
            && queue.is_outstanding(*request, serial)
        {
            return true;
        }
        let owners = match self.usage.posted_to.load(Relaxed) {
            POSTED_TO_SEVERAL => (0, 0)..=(u32::MAX, u32::MAX),
            owner => (owner, 0)..=(owner, u32::MAX),
        };
        self.waits_for = (queues.range(owners).flat_map(|(_, queues)| queues))
            .find_map(|queue| queue.find_use(serial).map(|request| (queue.clone(), request)));
        self.waits_for.is_some()
    }
}

impl InUse {
    pub fn add_queue(&self, context: Handle, owner: Handle, queue: Arc<dyn Requests>) {
        self.0.lock().queues.entry((owner.bits, context.bits)).or_default().push(queue);
    }

    /// Call it once the queues of `owner` have been emptied. An object that waits here keeps its
    /// context open, so this also destroys those that waited for them.
    pub fn remove_queues(&self, context: Handle, owner: Handle) {
        self.0.lock().queues.remove(&(owner.bits, context.bits));
        self.destroy_unused();
    }

    /// Keeps `object` until a later [`destroy_unused`](Self::destroy_unused) finds no request that
    /// names it. This makes no hypercall.
    pub fn defer(&self, usage: Usage, object: Box<dyn Send>) {
        self.0.lock().dropped.push(Dropped { usage, waits_for: None, _object: object });
    }

    pub fn destroy_unused(&self) {
        let mut state = self.0.lock();
        let State { queues, dropped } = &mut *state;
        let unused: Vec<_> = dropped.extract_if(.., |object| !object.is_in_use(queues)).collect();
        // The hypercalls come after the unlock, because a post of a bind may need the lock.
        drop(state);
        drop(unused);
    }
}
