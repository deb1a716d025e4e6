//! Identifiers, their channels, and the way that an event takes from one to the other.
//!
//! Each identifier has a task on the event thread, which fetches an event from the proxy and queues
//! it at the identifier's channel. It fetches the next one only after the program has taken that.
//! So requests wait at their listener, where the backlog limits them.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use core::cell::UnsafeCell;
use core::ffi::c_void;
use core::future::poll_fn;
use core::net::IpAddr;
use core::ptr;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::task::{Poll, Waker};
use core::time::Duration;

use kernel_verbs::internal::{Mutex, futex_wait, futex_wake};
use kernel_verbs::raw::cm::{self, ConnParam, PortSpace};
use kernel_verbs::{AddressAttr, Error};

use super::device::Device;
use super::sockaddr;
use super::sys::*;
use crate::event_queue::EventQueue;
use crate::event_thread::{self, Task};
use crate::failure::{INVALID, Result, or_null};
use crate::sys::ibv_qp_init_attr;
use crate::system::Process;

/// `rdma_event_channel`. The program holds one count of its `Arc`, and each identifier another.
#[repr(C)]
pub(super) struct Channel {
    c: rdma_event_channel,
    process: Process,
    pub queue: EventQueue<Queued>,
}

/// An event, or the failure to fetch one, that the program has not taken.
pub(super) struct Queued {
    pub id: Arc<Id>,
    pub event: kernel_verbs::Result<cm::Event>,
}

impl Channel {
    pub fn new() -> Result<Arc<Self>> {
        let queue = EventQueue::new()?;
        let c = rdma_event_channel { fd: queue.fd() };
        Ok(Arc::new(Self { c, process: Process::current(), queue }))
    }

    /// # Safety
    /// `channel` is null, or came from this library and outlives `'a`.
    pub unsafe fn from_c<'a>(channel: *mut rdma_event_channel) -> Result<&'a Self> {
        // SAFETY: the caller promises that it is the first field of a live `Channel`.
        let channel = unsafe { channel.cast::<Self>().as_ref() };
        channel.filter(|channel| channel.process.is_current()).ok_or(INVALID)
    }

    /// A new count of `channel`, or `None` if it is null.
    ///
    /// # Safety
    /// As for [`from_c`](Self::from_c).
    pub unsafe fn share(channel: *mut rdma_event_channel) -> Result<Option<Arc<Self>>> {
        if channel.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller promises that it is live, and every `Channel` lies in an `Arc`.
        unsafe {
            Self::from_c(channel)?;
            Arc::increment_strong_count(channel.cast::<Self>());
            Ok(Some(Arc::from_raw(channel.cast())))
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    or_null(|| {
        Device::get()?;
        Ok(Arc::into_raw(Channel::new()?).cast_mut().cast())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    // SAFETY: by the C contract it came from `rdma_create_event_channel`, with the program's count.
    unsafe {
        if Channel::from_c(channel).is_ok() {
            Arc::decrement_strong_count(channel.cast::<Channel>());
        }
    }
}

/// `rdma_cm_id`. The program holds one count of its `Arc`, and its task and queued event others.
#[repr(C)]
pub(super) struct Id {
    c: UnsafeCell<rdma_cm_id>,
    process: Process,
    pub device: Device,
    pub raw: cm::Id,
    /// Also guards `c`.
    state: Mutex<State>,
    /// Held while its event enters a queue, or moves between two.
    channel: Mutex<Arc<Channel>>,
    task: Mutex<Option<Task>>,
}

// SAFETY: the library reaches `c` only while `state` is locked. The pointers in both lead to objects
// of libibverbs, which any thread may use, or are the program's and never followed.
unsafe impl Send for Id {}
// SAFETY: as for `Send`.
unsafe impl Sync for Id {}

#[derive(Default)]
pub(super) struct State {
    /// It has a channel to itself, and each call waits for its event.
    pub is_synchronous: bool,
    /// For a request: what the client has asked for.
    pub requested: ConnParam,
    /// The program has been told `CONNECT_ERROR`, and is to hear nothing more of the connection.
    pub has_failed: bool,
    /// For a listening endpoint: the queue pair that each request gets.
    pub qp_init_attr: Option<ibv_qp_init_attr>,
    pub groups: BTreeMap<IpAddr, Group>,
    path: Option<Box<ibv_sa_path_rec>>,
    /// The events that the program has taken from its present channel, and not yet acknowledged.
    unacknowledged: Arc<AtomicU32>,
    has_queued_event: bool,
    task_waker: Option<Waker>,
}

/// A multicast group that an identifier has asked to join.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub context: *mut c_void,
    pub is_send_only: bool,
    /// Where the identifier's queue pair is attached.
    pub attached_at: Option<AddressAttr>,
}

/// Keeps `rdma_destroy_id` and `rdma_migrate_id` waiting until it is dropped.
pub(super) struct Unacknowledged(Arc<AtomicU32>);

impl Drop for Unacknowledged {
    fn drop(&mut self) {
        if self.0.fetch_sub(1, Release) == 1 {
            futex_wake(&self.0);
        }
    }
}

fn wait_for_zero(unacknowledged: &AtomicU32) {
    while let count @ 1.. = unacknowledged.load(Acquire) {
        futex_wait(unacknowledged, count, Duration::MAX);
    }
}

impl Id {
    /// Wraps `raw` for the program, which must pass the result to [`destroy`](Self::destroy). With no
    /// channel it is synchronous.
    pub fn create(
        raw: cm::Id,
        space: PortSpace,
        channel: Option<Arc<Channel>>,
        context: *mut c_void,
    ) -> Result<*mut rdma_cm_id> {
        let state = State { is_synchronous: channel.is_none(), ..State::default() };
        let channel = channel.map_or_else(Channel::new, Ok)?;
        let c = rdma_cm_id {
            channel: Arc::as_ptr(&channel).cast_mut().cast(),
            context,
            ps: space.0,
            qp_type: if space == PortSpace::UDP { IBV_QPT_UD } else { IBV_QPT_RC },
            ..Default::default()
        };
        let id = Arc::new(Self {
            c: c.into(),
            process: Process::current(),
            device: Device::get()?,
            raw,
            state: Mutex::new(state),
            channel: Mutex::new(channel),
            task: Mutex::new(None),
        });
        *id.task.lock() = Some(event_thread::spawn(id.clone().forward_events())?);
        Ok(Arc::into_raw(id).cast_mut().cast())
    }

    /// # Safety
    /// `id` is null, or came from [`create`](Self::create) and outlives `'a`.
    pub unsafe fn from_c<'a>(id: *mut rdma_cm_id) -> Result<&'a Self> {
        // SAFETY: the caller promises that it is the first field of a live `Id`.
        let id = unsafe { id.cast::<Self>().as_ref() };
        id.filter(|id| id.process.is_current()).ok_or(INVALID)
    }

    /// Destroys an identifier, once its events have been acknowledged.
    ///
    /// # Safety
    /// [`from_c`](Self::from_c) accepts `id`, and the program gives it up.
    pub unsafe fn destroy(id: *mut rdma_cm_id) {
        // SAFETY: the caller passes on the count that `create` returned.
        let id = unsafe { Arc::from_raw(id.cast::<Self>()) };
        let task = id.task.lock().take();
        drop(task);
        id.discard_event(|_| true);
        wait_for_zero(&id.edit(|_, state| state.unacknowledged.clone()));
    }

    pub fn as_c(&self) -> *mut rdma_cm_id {
        ptr::from_ref(self).cast_mut().cast()
    }

    /// A copy of the fields that the program sees.
    pub fn c(&self) -> rdma_cm_id {
        self.edit(|c, _| *c)
    }

    /// Runs `change` with the identifier locked.
    pub fn edit<R>(&self, change: impl FnOnce(&mut rdma_cm_id, &mut State) -> R) -> R {
        let mut state = self.state.lock();
        // SAFETY: the lock keeps the library's other threads out. As with rdma-core, the program
        // does not use a field while a call changes it.
        change(unsafe { &mut *self.c.get() }, &mut state)
    }

    pub fn is_datagram(&self) -> bool {
        self.edit(|c, _| c.ps == RDMA_PS_UDP)
    }

    pub fn is_synchronous(&self) -> bool {
        self.edit(|_, state| state.is_synchronous)
    }

    /// Its channel, unless that is its own.
    pub fn shared_channel(&self) -> Option<Arc<Channel>> {
        (!self.is_synchronous()).then(|| self.channel.lock().clone())
    }

    /// Copies its addresses from the proxy, and gives it the device once it is on a port.
    pub fn query_addresses(&self) -> Result<()> {
        let cm::Addresses { local, peer, port, sgid, dgid, pkey, .. } = self.raw.addresses()?;
        self.edit(|c, _| {
            let addr = &mut c.route.addr;
            local.map(|local| sockaddr::encode(local, &mut addr.src_storage));
            peer.map(|peer| sockaddr::encode(peer, &mut addr.dst_storage));
            (addr.sgid, addr.dgid, addr.pkey) = (sgid.into(), dgid.into(), pkey.to_be());
            if let Some(port) = port
                && c.verbs.is_null()
            {
                (c.verbs, c.pd, c.port_num) = (self.device.verbs, self.device.pd, port);
            }
        });
        Ok(())
    }

    /// Also gives it a path record. The proxy tells no paths, so that has only what the addresses
    /// and the local port say.
    pub fn query_route(&self) -> Result<()> {
        /// The selector that says "exactly".
        const EXACTLY: u8 = 2;
        self.query_addresses()?;
        let port = self.device.context.query_port(self.c().port_num)?;
        self.edit(|c, state| {
            let rdma_addr { sgid, dgid, pkey, .. } = c.route.addr;
            let path = state.path.insert(Box::new(ibv_sa_path_rec {
                dgid,
                sgid,
                slid: port.lid.to_be(),
                reversible: 1,
                numb_path: 1,
                pkey,
                mtu_selector: EXACTLY,
                mtu: port.active_mtu.0,
                ..Default::default()
            }));
            (c.route.path_rec, c.route.num_paths) = (&raw mut **path, 1);
        });
        Ok(())
    }

    /// Moves it, with the event that waits for the program, to `channel` or to one of its own. It
    /// returns once the events that the old channel gave out have been acknowledged.
    pub fn migrate(&self, channel: Option<Arc<Channel>>) -> Result<()> {
        let is_synchronous = channel.is_none();
        let new = channel.map_or_else(Channel::new, Ok)?;
        let mut current = self.channel.lock();
        let queued = self.remove_event(&current, |_| true);
        let given_out = self.edit(|c, state| {
            c.channel = Arc::as_ptr(&new).cast_mut().cast();
            state.is_synchronous = is_synchronous;
            core::mem::take(&mut state.unacknowledged)
        });
        queued.into_iter().for_each(|queued| new.queue.push(queued));
        *current = new;
        drop(current);
        wait_for_zero(&given_out);
        Ok(())
    }

    /// Discards the event that waits for the program, if it is one that `matches`.
    pub fn discard_event(&self, matches: impl Fn(&Queued) -> bool) {
        let discarded = self.remove_event(&self.channel.lock(), matches);
        if discarded.is_some() {
            self.fetch_next_event();
        }
    }

    /// Counts an event that the program takes, or a call in progress. For an event, call it while the
    /// channel's queue is locked, so that `destroy` finds the event either there or counted.
    pub fn delay_destruction(&self) -> Unacknowledged {
        let count = self.edit(|_, state| state.unacknowledged.clone());
        count.fetch_add(1, Relaxed);
        Unacknowledged(count)
    }

    /// Lets the task go on, after its event has left the queue.
    pub fn fetch_next_event(&self) {
        let waker = self.edit(|_, state| {
            state.has_queued_event = false;
            state.task_waker.take()
        });
        waker.into_iter().for_each(Waker::wake);
    }

    fn remove_event(&self, from: &Channel, matches: impl Fn(&Queued) -> bool) -> Option<Queued> {
        let is_wanted = |queued: &Queued| ptr::eq(&*queued.id, self) && matches(queued);
        from.queue.edit(|events| events.remove(events.iter().position(is_wanted)?))
    }

    async fn forward_events(self: Arc<Self>) {
        loop {
            let event = self.raw.get_event_async().await;
            let is_last = matches!(event, Err(Error::Lost(_)));
            self.edit(|_, state| state.has_queued_event = true);
            self.channel.lock().queue.push(Queued { id: self.clone(), event });
            if is_last {
                return;
            }
            poll_fn(|task| {
                self.edit(|_, state| {
                    state.task_waker = Some(task.waker().clone());
                    if state.has_queued_event { Poll::Pending } else { Poll::Ready(()) }
                })
            })
            .await;
        }
    }
}
