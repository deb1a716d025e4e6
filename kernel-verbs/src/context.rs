//! An open device.

use alloc::sync::Arc;
use core::{fmt, mem};

use hashbrown::HashMap;
use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{
    Command, Destroy, ObjectKind, QueryDevice, QueryGid, QueryPkey, QueryPort,
};
use kernel_verbs_abi::sleep::Activity;
use kernel_verbs_abi::verbs::{DeviceAttr, DeviceFeatures, GidEntry, PortAttr};

use crate::clock::Deadline;
use crate::error::Result;
use crate::in_use::InUse;
use crate::link::Link;
use crate::mutex::Mutex;
use crate::readiness::ContextEvents;
use crate::request_id::SharedQueueIds;
use crate::submit::Rings;
use crate::wait::{Wait, Wake};

/// An open device. Clones share it, on any thread, and it closes after the last of its objects.
#[derive(Clone)]
#[doc(alias("ibv_context", "ibv_close_device"))]
pub struct Context(pub(crate) Arc<State>);

pub(crate) struct State {
    link: &'static Link,
    device: DeviceAttr,
    pub events: ContextEvents,
    rings: Arc<Rings>,
    srq_ids: Mutex<SharedQueueIds>,
    /// Events name a QP by its handle, and users by its number.
    qp_numbers: Mutex<HashMap<Handle, u32>>,
}

impl Context {
    /// Opens the device that the command line chose.
    #[doc(alias("ibv_open_device", "ibv_get_device_list"))]
    pub fn open() -> Result<Self> {
        let link = Link::get()?;
        let rings = Arc::new(Rings::open(link)?);
        let mut state = State {
            link,
            device: DeviceAttr::default(),
            events: ContextEvents::new(link, rings.context),
            rings,
            srq_ids: Mutex::default(),
            qp_numbers: Mutex::default(),
        };
        state.device = link.call(state.rings.context, &QueryDevice {})?;
        Ok(Self(Arc::new(state)))
    }

    /// The device's identity and limits, lowered to this guest's quotas.
    #[doc(alias = "ibv_query_device")]
    pub fn device(&self) -> &DeviceAttr {
        &self.0.device
    }

    /// The present state of a port. Ports are numbered from 1.
    #[doc(alias = "ibv_query_port")]
    pub fn query_port(&self, port: u8) -> Result<PortAttr> {
        self.call(&QueryPort { port: port.into() })
    }

    /// An entry of a port's GID table. An unused one is all zeros.
    #[doc(alias("ibv_query_gid", "ibv_query_gid_ex"))]
    pub fn query_gid(&self, port: u8, index: u32) -> Result<GidEntry> {
        self.call(&QueryGid { port: port.into(), index })
    }

    /// An entry of a port's P_Key table.
    #[doc(alias = "ibv_query_pkey")]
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
        self.0.link
    }

    pub(crate) fn handle(&self) -> Handle {
        self.0.rings.context
    }

    #[inline(always)]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn rings(&self) -> &Arc<Rings> {
        &self.0.rings
    }

    pub(crate) fn in_use(&self) -> &InUse {
        &self.link().in_use
    }

    pub(crate) fn srq_ids(&self) -> &Mutex<SharedQueueIds> {
        &self.0.srq_ids
    }

    pub(crate) fn add_qp(&self, qp: Handle, number: u32) {
        self.0.qp_numbers.lock().insert(qp, number);
    }

    pub(crate) fn remove_qp(&self, qp: Handle) {
        self.0.qp_numbers.lock().remove(&qp);
    }

    /// The number of a queue pair, unless it has been destroyed.
    pub(crate) fn qp_number(&self, qp: Handle) -> Option<u32> {
        self.0.qp_numbers.lock().get(&qp).copied()
    }

    /// The queue pair that has this number.
    pub(crate) fn qp_handle(&self, number: u32) -> Option<Handle> {
        self.0.qp_numbers.lock().iter().find_map(|(&qp, &known)| (known == number).then_some(qp))
    }

    pub(crate) fn call<C: Command>(&self, command: &C) -> Result<C::Reply> {
        self.call_with(command, &[])
    }

    /// Makes a control verb, after destroying the dropped objects that requests no longer name.
    pub(crate) fn call_with<C: Command>(&self, command: &C, tail: &[u8]) -> Result<C::Reply> {
        self.in_use().destroy_unused();
        let (reply, _) = self.link().call_with(self.handle(), command, tail, &mut [])?;
        Ok(reply)
    }
}

impl Drop for State {
    fn drop(&mut self) {
        let context = self.rings.context;
        let destroy = Destroy { kind: ObjectKind::CONTEXT, object: context };
        if self.link.call(context, &destroy).is_err() {
            // The proxy may still read and write them.
            mem::forget(self.rings.clone());
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.device().name()).finish()
    }
}
