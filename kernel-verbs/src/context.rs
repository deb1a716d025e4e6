//! An open device.

use alloc::rc::Rc;
use core::cell::RefCell;
use core::{fmt, mem};

use hashbrown::HashMap;
use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{
    Command, Destroy, ObjectKind, Open, QueryDevice, QueryGid, QueryPkey, QueryPort,
};
use kernel_verbs_abi::sleep::Activity;
use kernel_verbs_abi::verbs::{DeviceAttr, DeviceFeatures, GidEntry, PortAttr};
use zerocopy::IntoBytes;

use crate::link::Link;
use crate::pages::{NewRing, Pages};
use crate::raw::work_queue::QueueTable;
use crate::readiness::ContextEvents;
use crate::submit::{RING_SLOTS, Submitter};
use crate::time::Deadline;
use crate::wait::Wait;
use crate::{Result, Wake};

/// An open device (`ibv_context`). Clones share it, and it closes after the last of its objects.
#[derive(Clone)]
pub struct Context(pub(crate) Rc<State>);

pub(crate) struct State {
    pub submitter: Submitter,
    pub queues: QueueTable,
    /// Events name a QP by its handle, and users by its number.
    pub qp_numbers: RefCell<HashMap<Handle, u32>>,
    pub events: ContextEvents,
    device: DeviceAttr,
    ring: Option<Pages>,
}

impl Context {
    /// Opens the device that the command line chose.
    pub fn open() -> Result<Self> {
        let link = Link::get()?;
        let ring = NewRing::new(link, "open_device", RING_SLOTS, 1)?;
        let open = Open { ring: ring.place };
        let opened = link.call_with(Handle::NONE, &open, ring.runs.as_bytes(), &mut []);
        let (pages, (handle, _)) = ring.pages.offered(opened)?;
        let mut state = State {
            submitter: Submitter::new(link, handle, ring.memory),
            queues: QueueTable::default(),
            qp_numbers: RefCell::default(),
            events: ContextEvents::new(link, handle),
            device: DeviceAttr::default(),
            ring: Some(pages),
        };
        state.device = link.call(handle, &QueryDevice {})?;
        Ok(Self(Rc::new(state)))
    }

    /// The device's identity and limits, lowered to this guest's quotas.
    pub fn device(&self) -> &DeviceAttr {
        &self.0.device
    }

    /// The present state of a port. Ports are numbered from 1.
    pub fn query_port(&self, port: u8) -> Result<PortAttr> {
        self.call(&QueryPort { port: port.into() })
    }

    /// An entry of a port's GID table. An unused one is all zeros.
    pub fn query_gid(&self, port: u8, index: u32) -> Result<GidEntry> {
        self.call(&QueryGid { port: port.into(), index })
    }

    /// An entry of a port's P_Key table.
    pub fn query_pkey(&self, port: u8, index: u32) -> Result<u16> {
        self.call(&QueryPkey { port: port.into(), index })
    }

    /// Calls `look` until it finds something: in a tight loop at first, then after each cause to
    /// `wake`. Use it to watch memory, or several queues at once.
    #[inline(always)]
    pub fn wait_until<T>(
        &self,
        wake: Wake,
        deadline: impl Into<Deadline>,
        look: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        let unreported = wake.contains(Wake::MEMORY)
            && !self.0.device.features.contains(DeviceFeatures::WAKES_MEMORY_WATCHERS);
        Wait::new(self.link(), Activity::from_bits_retain(wake.bits()), deadline.into())
            .napping(unreported)
            .until(look)
    }

    #[inline(always)]
    pub(crate) fn link(&self) -> &'static Link {
        self.0.submitter.link
    }

    #[inline(always)]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn call<C: Command>(&self, command: &C) -> Result<C::Reply> {
        self.call_with(command, &[])
    }

    pub(crate) fn call_with<C: Command>(&self, command: &C, tail: &[u8]) -> Result<C::Reply> {
        // An open batch may name the object that this call destroys.
        self.0.submitter.publish();
        let (reply, _) = self.link().call_with(self.0.submitter.context, command, tail, &mut [])?;
        Ok(reply)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        let Submitter { link, context, .. } = self.submitter;
        if link.call(context, &Destroy { kind: ObjectKind::CONTEXT, object: context }).is_err() {
            mem::forget(self.ring.take());
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.device().name()).finish()
    }
}
