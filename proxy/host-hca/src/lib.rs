//! Drives a host's RDMA device through libibverbs, which is loaded at run time.
//!
//! A provider is the vendor's half of libibverbs. It trusts its caller, and runs in the proxy's
//! process, so whatever a guest names is checked here before a provider sees it.
//!
//! | to follow | read |
//! |---|---|
//! | finding a device, and what is known of its provider | `discovery`, `provider` |
//! | the control verbs | `verbs`, with `contexts`, `memory` and `queues` |
//! | the checks of attributes | `limits` |
//! | a post, and the check of its scatter/gather entries | `post`, `regions` |
//! | providers that copy to an entry's address | `regions`, `outstanding` |
//! | a completion, and when a queue is polled or armed | `completions`, `events` |
//! | connecting by address | `connections` |
//! | what is declared of libibverbs and librdmacm | `ffi`, `convert` |
#![allow(unsafe_code, reason = "nearly every function here calls C")]

mod bounce;
mod completions;
mod connections;
mod contexts;
mod convert;
mod discovery;
mod errors;
mod events;
mod ffi;
mod ledger;
mod limits;
mod memory;
mod objects;
mod outstanding;
mod post;
mod provider;
mod queues;
mod regions;
#[cfg(test)]
mod tests;
mod verbs;

use std::cell::Cell;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use rustc_hash::FxHashMap;
use rustix::event::epoll;
use slab::Slab;
use univerbs_device::{CqId, DeviceAttr, Errno, Error, Progress, QpId, Result};

use crate::connections::Connections;
use crate::discovery::DeviceList;
pub use crate::discovery::{check_library, device_names, kernel_has_devices};
use crate::errors::{created, done, failed};
use crate::ffi::verbs::*;
use crate::limits::Limits;
use crate::objects::{Context, Cq, Object, Qp, Srq, Window};
use crate::outstanding::Outstanding;
use crate::post::Scratch;
pub use crate::provider::{Provider, prepare_environment};
use crate::regions::Regions;

/// An acknowledgement takes a lock, so completion events are acknowledged this many at a time.
const EVENTS_PER_ACK: u32 = 100_000;

/// One device of the host.
///
/// An object leaves its table when libibverbs has destroyed it, or when its context is closed. So
/// each pointer in a table may be passed to libibverbs. The proxy names only what is in the tables.
pub struct HostHca {
    api: &'static Verbs,
    device: *mut ibv_device,
    provider: Provider,
    attr: DeviceAttr,
    limits: Limits,
    removed: Cell<bool>,
    contexts: Slab<Context>,
    pds: Slab<Object<ibv_pd>>,
    regions: Regions,
    mws: Slab<Window>,
    cqs: Slab<Cq>,
    qps: Slab<Qp>,
    qps_by_number: FxHashMap<u32, QpId>,
    srqs: Slab<Srq>,
    ahs: Slab<Object<ibv_ah>>,
    /// Kept only for a provider that takes host addresses.
    outstanding: Option<Outstanding>,
    connections: Connections,
    /// The CQs that are polled on every turn. All others are armed.
    watched: VecDeque<CqId>,
    progress: Progress,
    events_per_ack: u32,
    /// An epoll set of every context's two event descriptors, and the connection manager's.
    event_source: OwnedFd,
    scratch: Scratch,
    /// Keeps `device` valid.
    _list: DeviceList,
}

// SAFETY: libibverbs ties no object to a thread, and no pointer or `Rc` in here has a copy outside.
unsafe impl Send for HostHca {}

/// Why a device was not opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// It is of a kind that cannot be driven safely, for this reason.
    #[error("{0}")]
    Refused(&'static str),
    /// A call failed.
    #[error(transparent)]
    Failed(#[from] Error),
}

impl HostHca {
    /// The device called `name`.
    pub fn open(name: &str) -> std::result::Result<Self, OpenError> {
        let list = DeviceList::get()?;
        let found = list.iter().find(|(other, _)| other == name);
        let (_, device) =
            found.ok_or_else(|| Error::new(Errno::ENODEV, format!("there is no device {name}")))?;
        // SAFETY: `list` keeps its devices.
        provider::check_transport(unsafe { (*device).transport_type })
            .map_err(OpenError::Refused)?;
        let mut hca = Self {
            api: list.api,
            device,
            provider: Provider::default(),
            attr: DeviceAttr::default(),
            limits: Limits::default(),
            removed: Cell::new(false),
            contexts: Slab::new(),
            pds: Slab::new(),
            regions: Regions::default(),
            mws: Slab::new(),
            cqs: Slab::new(),
            qps: Slab::new(),
            qps_by_number: FxHashMap::default(),
            srqs: Slab::new(),
            ahs: Slab::new(),
            outstanding: None,
            connections: Connections::default(),
            watched: VecDeque::new(),
            progress: Progress::default(),
            events_per_ack: EVENTS_PER_ACK,
            event_source: epoll::create(epoll::CreateFlags::CLOEXEC)
                .map_err(|error| failed("epoll", error.into()))?,
            scratch: Scratch::default(),
            _list: list,
        };
        hca.examine(name)?;
        hca.provider.check().map_err(OpenError::Refused)?;
        hca.outstanding = hca.provider.takes_host_addresses().then(Outstanding::default);
        Ok(hca)
    }

    /// Its provider.
    pub fn provider(&self) -> &Provider {
        &self.provider
    }

    /// Finds out whether a verb has failed because the device is gone, and then says so instead.
    fn explain<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| {
            let is_suspect = matches!(error.errno, Errno::EIO | Errno::ENODEV | Errno::ENOENT);
            if is_suspect && DeviceList::get().is_ok_and(|list| !list.contains(self.device)) {
                self.removed.set(true);
            }
            match self.removed.get() {
                true => {
                    Error::new(Errno::ENODEV, format!("{} is gone from the host", self.attr.name()))
                }
                false => error,
            }
        })
    }
}
