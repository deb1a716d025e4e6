//! What an HCA and its kernel driver do: soft0 behind a lock, a thread that keeps it going while
//! nobody calls, and the descriptors that announce events.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Barrier, Condvar, LazyLock, Mutex};
use std::thread;
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use univerbs_device::*;
use univerbs_soft_hca::SoftHca;

use crate::ffi::cm::rdma_cm_id;
use crate::ffi::verbs::*;
use crate::habits::{HABITS, is_signalled};
use crate::scatter::Scatter;

/// How often an idle device looks whether it has been removed.
const IDLE_PERIOD: Duration = Duration::from_millis(20);

/// A record of libibverbs, followed by what only the provider knows.
#[repr(C)]
pub struct Object<Public, Private> {
    pub public: Public,
    pub private: Private,
}

pub fn create<Public, Private>(public: Public, private: Private) -> *mut Public {
    Box::into_raw(Box::new(Object { public, private })).cast()
}

/// A record of libibverbs or librdmacm that [`create`] makes, always with the same private part.
pub trait Record: Sized {
    type Private;

    /// # Safety
    /// `this` came from [`create`] and has not been freed, and the hardware is locked.
    unsafe fn private<'a>(this: *mut Self) -> &'a mut Self::Private {
        // SAFETY: the caller's promise.
        unsafe { &mut (*this.cast::<Object<Self, Self::Private>>()).private }
    }

    /// # Safety
    /// As for `private`, and nothing uses `this` afterwards.
    unsafe fn free(this: *mut Self) {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(this.cast::<Object<Self, Self::Private>>()) });
    }
}

macro_rules! records {
    ($($public:ty => $private:ty,)*) => {$(impl Record for $public { type Private = $private; })*};
}

records! {
    ibv_context => Context,
    ibv_comp_channel => Events<*mut ibv_cq>,
    ibv_pd => PdId,
    ibv_mr => Region,
    ibv_mw => MwId,
    ibv_cq => Cq,
    ibv_qp => Qp,
    ibv_srq => Srq,
}

pub struct Context {
    pub id: ContextId,
    pub events: Events<ibv_async_event>,
    pub channel: *mut ibv_comp_channel,
}

pub struct Region {
    pub id: MrId,
    pub pd: PdId,
    pub iova: u64,
    pub memory: Mapping,
    pub access: Access,
}

pub struct Cq {
    pub id: CqId,
    pub cookie: Cookie,
    pub armed: bool,
    /// Completions of the habit `instant`.
    pub instant: VecDeque<WorkCompletion>,
}

pub struct Qp {
    pub id: QpId,
    pub pd: PdId,
    pub init: QpInit,
    pub send_cq: *mut ibv_cq,
    pub signals_all: bool,
}

pub struct Srq {
    pub id: SrqId,
    pub pd: PdId,
    pub cookie: Cookie,
}

/// Events, and a descriptor that is readable while there are any.
pub struct Events<T> {
    queue: VecDeque<T>,
    counter: OwnedFd,
}

impl<T> Events<T> {
    pub fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE;
        let counter = eventfd(0, flags)
            .map_err(|error| Error::new(Errno(error.raw_os_error() as u32), ""))?;
        Ok(Self { queue: VecDeque::new(), counter })
    }

    pub fn fd(&self) -> RawFd {
        self.counter.as_raw_fd()
    }

    fn count_up(&self) {
        rustix::io::write(&self.counter, &1_u64.to_ne_bytes()).expect("an eventfd counts");
    }

    pub fn push(&mut self, event: T) {
        self.queue.push_back(event);
        self.count_up();
    }

    pub fn pop(&mut self) -> Option<T> {
        let event = self.queue.pop_front()?;
        rustix::io::read(&self.counter, &mut [0; 8]).expect("each event was counted");
        Some(event)
    }

    /// Linux drops the unread events of an object that is destroyed.
    pub fn discard(&mut self, mut unwanted: impl FnMut(&T) -> bool) {
        for _ in 0..self.queue.len() {
            if let Some(event) = self.pop().filter(|event| !unwanted(event)) {
                self.push(event);
            }
        }
    }
}

#[derive(Default)]
pub struct Hardware {
    pub soft: SoftHca,
    pub contexts: HashMap<ContextId, *mut ibv_context>,
    /// CQs, QPs and SRQs.
    pub queues: HashMap<Cookie, *mut c_void>,
    pub regions: HashMap<u32, *mut ibv_mr>,
    pub cm_ids: HashMap<CmId, *mut rdma_cm_id>,
    /// Moves the connection manager's new events to their channels.
    pub on_cm_event: Option<fn(&mut Self)>,
    pub scatter: Scatter,
    pub removed: bool,
    /// Whether the thread knows that a retry is due.
    timer: bool,
    last_cookie: u32,
}

// SAFETY: the objects behind its pointers are used only while it is locked.
unsafe impl Send for Hardware {}

static STARTED: Barrier = Barrier::new(2);
static WORK: Condvar = Condvar::new();
static HARDWARE: LazyLock<Mutex<Hardware>> = LazyLock::new(|| {
    thread::Builder::new().name("awkward0".into()).spawn(run).expect("a thread can be started");
    // A thread needs system calls for its start that the caller's seccomp filter will forbid.
    STARTED.wait();
    Mutex::new(Hardware { removed: is_removed(), ..Hardware::default() })
});

fn is_removed() -> bool {
    HABITS.removal && is_signalled("removed")
}

/// Makes one call into the device, and lets the hardware react to it.
pub fn with<T>(call: impl FnOnce(&mut Hardware) -> T) -> T {
    let mut hardware = HARDWARE.lock().expect("a panic aborts");
    let result = call(&mut hardware);
    let errno = std::io::Error::last_os_error().raw_os_error().unwrap_or(0);
    let had_timer = hardware.timer;
    if hardware.step() || hardware.soft.next_timer().is_some() && !had_timer {
        hardware.timer = true;
        WORK.notify_one();
    }
    // SAFETY: the C library gives each thread an `errno` of its own.
    unsafe { *libc::__errno_location() = errno };
    result
}

fn run() {
    // Signals are for the program's own threads.
    // SAFETY: the set is filled before it is used.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
    }
    STARTED.wait();
    loop {
        let mut hardware = HARDWARE.lock().expect("a panic aborts");
        if !hardware.removed && is_removed() {
            hardware.remove();
        }
        if hardware.step() {
            drop(hardware);
            thread::yield_now();
        } else {
            let timer = hardware.soft.next_timer().filter(|_| !hardware.removed);
            hardware.timer = timer.is_some();
            drop(WORK.wait_timeout(hardware, timer.unwrap_or(IDLE_PERIOD).min(IDLE_PERIOD)));
        }
    }
}

impl Hardware {
    /// The device, for a verb that enters the kernel.
    pub fn kernel(&mut self) -> Result<&mut SoftHca> {
        if self.removed { Err(Error::new(Errno::EIO, "")) } else { Ok(&mut self.soft) }
    }

    /// What reading an event descriptor gives when it has no event.
    pub fn no_event(&self) -> Error {
        Error::new(if self.removed { Errno::EIO } else { Errno::EAGAIN }, "")
    }

    pub fn new_cookie(&mut self) -> Cookie {
        self.last_cookie += 1;
        Cookie(self.last_cookie)
    }

    /// Returns whether there is more to do at once.
    fn step(&mut self) -> bool {
        if self.removed {
            return false;
        }
        let progress = self.soft.progress();
        progress.touched_guests.clear();
        for cookie in progress.ready_cqs.drain(..) {
            // SAFETY: `queues` holds live objects, and soft0 reports only a CQ's cookie here.
            self.queues.get(&cookie).inspect(|cq| unsafe { notify(cq.cast()) });
        }
        let (events, busy) =
            (std::mem::take(&mut progress.events), std::mem::take(&mut progress.busy));
        events.into_iter().for_each(|event| self.raise(event));
        busy
    }

    fn raise(&mut self, Event { context, kind, subject }: Event) {
        let element = match subject {
            Subject::Cq(cookie) | Subject::Qp(cookie) | Subject::Srq(cookie) => {
                self.queues.get(&cookie).copied()
            }
            Subject::Connection(_) => return self.on_cm_event.map_or((), |forward| forward(self)),
            _ => Some(std::ptr::null_mut()),
        };
        if let (Some(element), Some(&context)) = (element, self.contexts.get(&context)) {
            // SAFETY: `contexts` holds open contexts.
            let events = unsafe { &mut Record::private(context).events };
            events.push(ibv_async_event { element, event_type: kind.0 });
        }
    }

    fn remove(&mut self) {
        self.removed = true;
        for (context, verbs) in self.contexts.clone() {
            self.raise(Event { context, kind: EventKind::DEVICE_FATAL, subject: Subject::Device });
            // A count without an event keeps a descriptor ready for ever.
            // SAFETY: `contexts` holds open contexts, whose channel is null or alive.
            unsafe {
                let Context { events, channel, .. } = Record::private(verbs);
                events.count_up();
                if !channel.is_null() {
                    Record::private(*channel).count_up();
                }
            }
        }
    }
}

/// Gives an armed queue its completion event.
///
/// # Safety
/// The queue is alive, and the hardware is locked.
pub unsafe fn notify(cq: *mut ibv_cq) {
    // SAFETY: the caller's promise. A channel outlives its queues.
    unsafe {
        if std::mem::take(&mut Record::private(cq).armed) {
            Record::private((*cq).channel).push(cq);
        }
    }
}
