//! Drives a host's RDMA device through libibverbs, which is loaded at run time.
//!
//! | to follow | read |
//! |---|---|
//! | the control verbs | `verbs`, with `convert` for their attributes |
//! | a post | `post` |
//! | a completion, and when a queue is polled or armed | `completions` |
//! | connecting by address | `connections` |
//! | what is declared of libibverbs and librdmacm | `ffi` |
#![allow(unsafe_code, reason = "nearly every function here calls C")]

mod completions;
mod connections;
mod convert;
mod ffi;
mod post;
#[cfg(test)]
mod tests;
mod verbs;

use std::collections::VecDeque;
use std::ffi::CStr;
use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use rustix::event::epoll;
use univerbs_device::{Cookie, CqId, DeviceAttr, Errno, Error, Event, Mapping, Result, Slab};

use crate::completions::Cq;
use crate::connections::Connections;
use crate::ffi::verbs::*;
use crate::post::Scratch;

/// An acknowledgement takes a lock, so completion events are acknowledged this many at a time.
const EVENTS_PER_ACK: u32 = 100_000;

/// One device of the host.
pub struct HostHca {
    api: &'static Verbs,
    device: *mut ibv_device,
    attr: DeviceAttr,
    contexts: Slab<Context>,
    pds: Slab<*mut ibv_pd>,
    mrs: Slab<(*mut ibv_mr, Mapping)>,
    mws: Slab<Window>,
    cqs: Slab<Cq>,
    qps: Slab<Qp>,
    srqs: Slab<*mut ibv_srq>,
    ahs: Slab<*mut ibv_ah>,
    connections: Connections,
    /// The CQs that are polled on every turn. All others are armed.
    watched: VecDeque<CqId>,
    ready: Vec<Cookie>,
    events: Vec<Event>,
    events_per_ack: u32,
    /// An epoll set of every context's two event descriptors, and the connection manager's.
    event_source: OwnedFd,
    scratch: Scratch,
    _list: DeviceList,
}

// SAFETY: libibverbs ties no object to a thread, and `&mut self` keeps calls apart.
unsafe impl Send for HostHca {}

#[derive(Clone, Copy)]
struct Context {
    verbs: *mut ibv_context,
    channel: *mut ibv_comp_channel,
}

#[derive(Clone, Copy)]
struct Qp {
    verbs: *mut ibv_qp,
    send_cq: CqId,
    recv_cq: CqId,
}

#[derive(Clone, Copy)]
struct Window {
    /// Null once it has had to go with its queue pair.
    verbs: *mut ibv_mw,
    /// The queue pair of its last bind. The number alone may since have gone to another guest.
    bound_through: Option<(*mut ibv_context, u32)>,
}

struct DeviceList {
    api: &'static Verbs,
    start: NonNull<*mut ibv_device>,
    length: usize,
}

impl DeviceList {
    fn get() -> Result<Self> {
        let api = Verbs::load().map_err(|cause| {
            Error::new(Errno::ENODEV, format!("{cause}: install libibverbs1 and ibverbs-providers"))
        })?;
        let mut length = 0;
        // SAFETY: the call writes only `length`.
        let start =
            created("listing the devices", unsafe { (api.ibv_get_device_list)(&mut length) })?;
        Ok(Self {
            api,
            start: NonNull::new(start).expect("it was checked"),
            length: length as usize,
        })
    }

    fn iter(&self) -> impl Iterator<Item = (String, *mut ibv_device)> {
        // SAFETY: the list has this many devices, each with a name, until it is freed.
        (0..self.length).map(|index| unsafe {
            let device = self.start.add(index).read();
            (
                CStr::from_ptr((self.api.ibv_get_device_name)(device)).to_string_lossy().into(),
                device,
            )
        })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list came from `ibv_get_device_list`.
        unsafe { (self.api.ibv_free_device_list)(self.start.as_ptr()) };
    }
}

/// Whether the kernel has an RDMA device, whatever libibverbs can make of it.
pub fn kernel_has_devices() -> bool {
    // libibverbs looks for sysfs in the same way.
    let sysfs = std::path::PathBuf::from(std::env::var_os("SYSFS_PATH").unwrap_or("/sys".into()));
    let devices = std::fs::read_dir(sysfs.join("class/infiniband"));
    devices.is_ok_and(|mut entries| entries.next().is_some())
}

/// Checks that libibverbs loads, and has all that is called.
pub fn check_library() -> std::result::Result<(), String> {
    Verbs::load().map(drop)
}

/// The names of the host's devices. Where the kernel has none, libibverbs is not even loaded.
pub fn device_names() -> Result<Vec<String>> {
    if !kernel_has_devices() {
        return Ok(Vec::new());
    }
    let mut names: Vec<_> = DeviceList::get()?.iter().map(|(name, _)| name).collect();
    names.sort();
    Ok(names)
}

impl HostHca {
    /// The device called `name`.
    pub fn open(name: &str) -> Result<Self> {
        let list = DeviceList::get()?;
        let found = list.iter().find(|(other, _)| other == name);
        let (_, device) =
            found.ok_or_else(|| Error::new(Errno::ENODEV, format!("there is no device {name}")))?;
        let mut hca = Self {
            api: list.api,
            device,
            attr: DeviceAttr::default(),
            contexts: Slab::default(),
            pds: Slab::default(),
            mrs: Slab::default(),
            mws: Slab::default(),
            cqs: Slab::default(),
            qps: Slab::default(),
            srqs: Slab::default(),
            ahs: Slab::default(),
            connections: Connections::default(),
            watched: VecDeque::new(),
            ready: Vec::new(),
            events: Vec::new(),
            events_per_ack: EVENTS_PER_ACK,
            event_source: epoll::create(epoll::CreateFlags::CLOEXEC)
                .map_err(|error| failed("epoll", error.into()))?,
            scratch: Scratch::default(),
            _list: list,
        };
        hca.attr = hca.query_device(name)?;
        Ok(hca)
    }
}

/// The proxy names only live objects.
#[inline(always)]
fn live<T: Copy>(objects: &Slab<T>, index: u32) -> T {
    *objects.get(index).expect("the object exists")
}

fn failed(what: &str, error: io::Error) -> Error {
    let errno =
        error.raw_os_error().filter(|&code| code > 0).map_or(Errno::EIO, |code| Errno(code as u32));
    let verdict = if errno == Errno::EOPNOTSUPP { "is unsupported" } else { "failed" };
    Error::new(errno, format!("{what} {verdict} on the host: {error}"))
}

/// The result of a call that returns null on failure.
fn created<T>(what: &str, object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(failed(what, io::Error::last_os_error())) } else { Ok(object) }
}

/// The result of a call that returns an errno, or -1 with `errno` set.
fn done(what: &str, code: i32) -> Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(failed(what, io::Error::last_os_error())),
        code => Err(failed(what, io::Error::from_raw_os_error(code.abs()))),
    }
}
