//! What the device's tables hold for each object of libibverbs.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use univerbs_device::{ContextId, Cookie, CqEntry, CqId, PdId, SrqId};

use crate::bounce::Bounce;
use crate::convert;
use crate::ffi::verbs::*;
use crate::ledger::Ledger;

/// The most completions that one call of the provider is asked for.
pub const POLL_BATCH: usize = 16;

/// A pointer to an object of libibverbs, with the context that owns it.
pub struct Object<T> {
    pointer: *mut T,
    pub context: ContextId,
}

impl<T> Clone for Object<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Object<T> {}

// SAFETY: every function of libibverbs may be called from any thread, also at the same time.
unsafe impl<T> Send for Object<T> {}

impl<T> Object<T> {
    pub fn new(pointer: *mut T, context: ContextId) -> Self {
        Self { pointer, context }
    }

    /// Another object of the same context.
    pub fn sibling<U>(self, pointer: *mut U) -> Object<U> {
        Object { pointer, context: self.context }
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut T {
        self.pointer
    }
}

pub struct Context {
    pub verbs: *mut ibv_context,
    pub channel: *mut ibv_comp_channel,
    /// A region in a domain that no QP is in, whose key is thus refused everywhere. It is made when
    /// a guest first names a bad key.
    pub decoy: Option<*mut ibv_mr>,
}

impl Context {
    /// That of completion events, then that of asynchronous ones.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: a `Context` is dropped when it is closed, and until then both are open.
        unsafe { [(*self.channel).fd, (*self.verbs).async_fd].map(|fd| BorrowedFd::borrow_raw(fd)) }
    }
}

pub struct Qp {
    pub verbs: Object<ibv_qp>,
    pub number: u32,
    pub pd: PdId,
    pub send_cq: CqId,
    pub recv_cq: CqId,
    pub srq: Option<SrqId>,
    pub sends: Ledger,
    pub receives: Ledger,
    pub errors: u64,
    /// For the inline data that the provider has no room for.
    pub bounce: Option<Bounce>,
}

pub struct Srq {
    pub verbs: Object<ibv_srq>,
    pub pd: PdId,
    pub max_wr: u32,
    pub receives: Ledger,
}

pub struct Window {
    /// Null once it has had to go with its queue pair.
    pub verbs: Object<ibv_mw>,
    /// The number of the queue pair of its last bind.
    pub bound_through: Option<u32>,
}

pub struct Cq {
    pub verbs: Object<ibv_cq>,
    pub cookie: Cookie,
    pub unacknowledged: u32,
    /// Verbs cannot peek, so the completion that showed the queue not to be empty waits here.
    pub first: Option<CqEntry>,
    pub empty_looks: u32,
    pub watched: bool,
    pub armed: bool,
    pub overrun: bool,
    /// Whether the guest has had the overrun's event, which may come after a poll has failed.
    pub overrun_announced: bool,
}

impl Cq {
    pub fn new(verbs: Object<ibv_cq>, cookie: Cookie) -> Self {
        Self {
            verbs,
            cookie,
            unacknowledged: 0,
            first: None,
            empty_looks: 0,
            watched: false,
            armed: false,
            overrun: false,
            overrun_announced: false,
        }
    }

    /// `into` has at most [`POLL_BATCH`] places.
    #[inline(always)]
    pub fn poll(&mut self, into: &mut [CqEntry]) -> usize {
        let mut entries = [MaybeUninit::<ibv_wc>::uninit(); POLL_BATCH];
        let (cq, entries) = (self.verbs.as_ptr(), &mut entries[..into.len()]);
        // Providers write only the fields that apply.
        entries.fill(MaybeUninit::new(ibv_wc::default()));
        // SAFETY: a `Cq` is dropped when its queue is destroyed. There is room for as many entries
        // as are asked for. If the provider copies to a request's address, `outstanding` has kept
        // that address mapped.
        let count = unsafe {
            (*(*cq).context)
                .poll_cq
                .map_or(-1, |poll| poll(cq, entries.len() as i32, entries.as_mut_ptr().cast()))
        };
        self.overrun |= count < 0;
        let count = count.max(0) as usize;
        for (place, entry) in into.iter_mut().zip(&entries[..count]) {
            // SAFETY: every entry was initialised above.
            *place = CqEntry::new(&convert::completion(unsafe { entry.assume_init_ref() }));
        }
        count
    }

    /// Whether it has a completion or an overrun that the proxy has not been told of.
    #[inline(always)]
    pub fn look(&mut self) -> bool {
        if self.first.is_some() || self.overrun {
            return false;
        }
        let mut found = [CqEntry::default()];
        self.first = (self.poll(&mut found) == 1).then_some(found[0]);
        self.first.is_some() || self.overrun
    }

    /// A completion that came before the arming gives no event, so it looks once more.
    pub fn arm_and_look(&mut self) -> bool {
        self.watched = false;
        if !std::mem::replace(&mut self.armed, true) {
            let cq = self.verbs.as_ptr();
            // SAFETY: a `Cq` is dropped when its queue is destroyed, or its context closed.
            if unsafe { (*(*cq).context).req_notify_cq.map(|arm| arm(cq, 0)) } != Some(0) {
                return !std::mem::replace(&mut self.overrun, true);
            }
        }
        self.look()
    }
}
