//! Identifiers, their events, and the channels that collect those.

use alloc::sync::Arc;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::fmt;
use core::net::{IpAddr, SocketAddr};
use core::time::Duration;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::addressing::*;
use kernel_verbs_abi::command::ObjectKind;
use kernel_verbs_abi::mailbox::ready_bit;
use kernel_verbs_abi::verbs::{AddressAttr, Errno, Gid, QpAttr, QpAttrMask, QpState};

use super::members::Members;
use crate::clock::Deadline;
use crate::mutex::Mutex;
use crate::object::Object;
use crate::pollable::{Pollable, Probe};
use crate::raw::QueuePair;
use crate::readiness::Readiness;
use crate::sleepers::Dispatch;
use crate::{Context, Error, Result};

/// The address of `host`: a name or an address that `--cm-listen` granted if `passive`, and otherwise
/// one that `--cm-connect` did. The launcher has looked the names up before the boot.
#[doc(alias = "rdma_getaddrinfo")]
pub fn get_addr_info(context: &Context, host: &str, passive: bool) -> Result<IpAddr> {
    let found = context.call_with(&CmGetAddrInfo { passive: passive.into() }, host.as_bytes())?;
    let malformed = || Error::verb("rdma_getaddrinfo", Errno::EPROTO, "the reply has no address");
    found.get().map(|address| address.ip()).ok_or_else(malformed)
}

/// Something that has happened to an identifier. It needs no acknowledgement.
#[doc(alias = "rdma_cm_event")]
#[derive(Debug)]
#[non_exhaustive]
pub struct Event {
    /// The [`handle`](Id::handle) of the identifier, which for a request is the listener.
    pub id: u32,
    /// What happened.
    pub kind: CmEventKind,
    /// A [`RejectReason`], a [`SidrStatus`], a negative errno, or zero.
    pub status: i32,
    /// For a request: its new identifier, on the listener's channel. Dropping that rejects it.
    pub request: Option<Id>,
    /// The peer's address, or the multicast group's.
    pub peer: Option<SocketAddr>,
    /// The peer's private data, padded with zeros.
    pub private_data: Vec<u8>,
    /// The peer's queue pair.
    pub qp_number: u32,
    /// In the TCP port space: what the peer asks for. The two READ depths are swapped, so that they
    /// are the values for our own queue pair.
    pub param: ConnParam,
    /// In the TCP port space: whether the peer has a shared receive queue.
    pub has_srq: bool,
    /// In the UDP port space: the way to the peer's queue pair, or to the group.
    pub address: AddressAttr,
    /// In the UDP port space: the Q_Key to send with.
    pub qkey: u32,
}

/// Asks the proxy for the oldest event of `id`, and fails with `EAGAIN` if there is none.
fn fetch_event(context: &Context, id: Handle) -> Result<Event> {
    let mut private_data = vec![0; ACCEPTANCE_DATA_BYTES];
    let ask = CmGetEvent { id };
    let (record, length) =
        context.link().call_with(context.handle(), &ask, &[], &mut private_data)?;
    private_data.truncate(length);
    let CmEventRecord { kind, status, request, qp_number, param, address, qkey, .. } = record;
    Ok(Event {
        id: id.bits,
        kind,
        status,
        request: (request != Handle::NONE).then(|| Id::adopt(context, request)),
        peer: record.peer.get(),
        private_data,
        qp_number,
        param,
        has_srq: record.has_srq != 0,
        address,
        qkey,
    })
}

/// Collects the events of any number of identifiers of one context. Those of one identifier keep
/// their order, and identifiers take turns. Clones are the same channel.
#[doc(alias = "rdma_event_channel")]
#[derive(Clone)]
pub struct EventChannel {
    context: Context,
    members: Arc<Members>,
}

impl EventChannel {
    /// Creates a channel.
    #[doc(alias = "rdma_create_event_channel")]
    pub fn create(context: &Context) -> Result<Self> {
        Ok(Self { context: context.clone(), members: Arc::new(Members::new(context.link())) })
    }

    /// The next event. With a deadline of zero it only looks, and an idle channel makes no hypercall.
    #[doc(alias = "rdma_get_cm_event")]
    pub fn get_event(&self, deadline: impl Into<Deadline>) -> Result<Event> {
        self.context.link().dispatch();
        self.members.readiness.wait(deadline.into(), || self.fetch_event())
    }

    /// As [`get_event`](Self::get_event), as a future. Dropping it loses no event.
    pub async fn get_event_async(&self) -> Result<Event> {
        self.members.readiness.next(|| self.fetch_event()).await
    }

    fn fetch_event(&self) -> Result<Event> {
        while let Some((id, readiness)) = self.members.next_pending()? {
            match readiness.try_take(|| fetch_event(&self.context, id)) {
                Ok(Some(event)) => return event.on_channel(Some(self)),
                // `ENOENT` means that another thread has just dropped the identifier.
                Err(error) if error.errno() != Some(Errno::ENOENT) => return Err(error),
                _ => {}
            }
        }
        Err(Error::verb("rdma_get_cm_event", Errno::EAGAIN, ""))
    }
}

impl Event {
    fn on_channel(self, channel: Option<&EventChannel>) -> Result<Self> {
        self.request.iter().try_for_each(|request| request.migrate(channel)).map(|()| self)
    }
}

/// What is known of an identifier's two ends.
#[doc(alias = "rdma_addr")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Addresses {
    /// Its own address, once it is bound or resolved.
    #[doc(alias("rdma_get_local_addr", "rdma_get_src_port"))]
    pub local: Option<SocketAddr>,
    /// The peer's.
    #[doc(alias("rdma_get_peer_addr", "rdma_get_dst_port"))]
    pub peer: Option<SocketAddr>,
    /// The device's port that it is on. A wildcard address has none.
    pub port: Option<u8>,
    /// The GID that it uses on that port.
    pub sgid: Gid,
    /// The peer's GID, or zeros while that is unknown.
    pub dgid: Gid,
    /// The partition's key.
    pub pkey: u16,
}

/// A listener, one end of a connection, or a member of multicast groups. Dropping it tells the peer.
///
/// Every address needs a grant, and the call fails with `EACCES` without one: `--cm-listen` for an
/// address to bind, and `--cm-connect` for a destination or a group.
#[doc(alias("rdma_cm_id", "rdma_destroy_id"))]
pub struct Id {
    object: Object,
    pub(crate) readiness: Readiness,
    channel: Mutex<Option<EventChannel>>,
}

impl Id {
    /// Creates an identifier. Without a channel its events come only from
    /// [`get_event`](Self::get_event).
    #[doc(alias = "rdma_create_id")]
    pub fn create(
        context: &Context,
        channel: Option<&EventChannel>,
        port_space: PortSpace,
    ) -> Result<Self> {
        let id = Self::adopt(context, context.call(&CmCreateId { port_space })?);
        id.migrate(channel).map(|()| id)
    }

    /// The number by which events name it. No other identifier of its context has it.
    pub fn handle(&self) -> u32 {
        self.object.handle().bits
    }

    /// Its context.
    pub fn context(&self) -> &Context {
        &self.object.context
    }

    /// Moves it to another channel, or to none, along with the events that have not been taken.
    #[doc(alias = "rdma_migrate_id")]
    pub fn migrate(&self, channel: Option<&EventChannel>) -> Result<()> {
        if channel.is_some_and(|channel| !channel.context.is(self.context())) {
            let hint = "the channel belongs to another context";
            return Err(Error::verb("rdma_migrate_id", Errno::EINVAL, hint));
        }
        let (id, mut current) = (self.object.handle(), self.channel.lock());
        if let Some(old) = core::mem::replace(&mut *current, channel.cloned()) {
            old.members.remove(id);
        }
        let waker = channel.map(|channel| channel.members.insert(id, &self.readiness));
        drop(current);
        if let Some(waker) = waker {
            waker.wake();
        }
        Ok(())
    }

    /// Its own next event, whether or not it has a channel. With a deadline of zero it only looks.
    pub fn get_event(&self, deadline: impl Into<Deadline>) -> Result<Event> {
        self.readiness.wait(deadline.into(), || self.fetch_event())
    }

    /// As [`get_event`](Self::get_event), as a future. Dropping it loses no event.
    pub async fn get_event_async(&self) -> Result<Event> {
        self.readiness.next(|| self.fetch_event()).await
    }

    /// Its addresses.
    pub fn addresses(&self) -> Result<Addresses> {
        let CmIdAttr { local, peer, sgid, dgid, pkey, port, .. } =
            self.context().call(&CmQueryId { id: self.object.handle() })?;
        let port = (port != 0).then_some(port);
        Ok(Addresses { local: local.get(), peer: peer.get(), port, sgid, dgid, pkey })
    }

    /// Sets an option.
    #[doc(alias = "rdma_set_option")]
    pub fn set_option(&self, option: CmOption, value: u32) -> Result<()> {
        self.context().call(&CmSetOption { id: self.object.handle(), option, value })
    }

    /// Gives it a local address. Port 0 asks for a free port.
    #[doc(alias = "rdma_bind_addr")]
    pub fn bind_addr(&self, address: SocketAddr) -> Result<()> {
        self.context().call(&CmBindAddr { id: self.object.handle(), address: address.into() })
    }

    /// Listens, at 0.0.0.0 and a free port unless it is bound. Up to `backlog` requests wait, where
    /// zero stands for 1,024, and further ones are rejected.
    #[doc(alias = "rdma_listen")]
    pub fn listen(&self, backlog: u32) -> Result<()> {
        self.context().call(&CmListenOn { id: self.object.handle(), backlog })
    }

    /// Starts to find the local port that leads to `destination`, and binds to `source` first unless
    /// it is bound. `ADDRESS_RESOLVED` or `ADDRESS_ERROR` follows. A timeout is cut to a minute.
    #[doc(alias = "rdma_resolve_addr")]
    pub fn resolve_addr(
        &self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        if let Some(source) = source
            && self.addresses()?.local.is_none()
        {
            self.bind_addr(source)?;
        }
        let (id, timeout_ms) = (self.object.handle(), milliseconds(timeout));
        self.context().call(&CmResolveAddr { id, timeout_ms, address: destination.into() })
    }

    /// Starts to find the path to the resolved address. `ROUTE_RESOLVED` or `ROUTE_ERROR` follows.
    #[doc(alias = "rdma_resolve_route")]
    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        let (id, timeout_ms) = (self.object.handle(), milliseconds(timeout));
        self.context().call(&CmResolveRoute { id, timeout_ms })
    }

    /// What its queue pair needs in order to enter `state`: INIT, RTR or RTS. In the UDP port space
    /// only INIT needs anything.
    #[doc(alias = "rdma_init_qp_attr")]
    pub fn init_qp_attr(&self, state: QpState) -> Result<(QpAttr, QpAttrMask)> {
        let ask = CmQpAttr { id: self.object.handle(), state: state.0.into() };
        self.context().call(&ask).map(|QpChange { mask, attr }| (attr, mask))
    }

    /// Sends a request along the resolved route.
    ///
    /// In the TCP port space it takes an RC queue pair and up to 56 bytes, and `CONNECT_RESPONSE` or
    /// `REJECTED` follows. In the UDP port space it takes no queue pair and up to 180 bytes, and
    /// `ESTABLISHED` with the way to the server's queue pair follows, or `UNREACHABLE`.
    #[doc(alias = "rdma_connect")]
    pub fn connect(
        &self,
        qp: Option<&QueuePair>,
        param: ConnParam,
        private_data: &[u8],
    ) -> Result<()> {
        self.step(Step::CONNECT, qp, param, private_data)
    }

    /// Accepts the request that this identifier came with.
    ///
    /// In the TCP port space it takes an RC queue pair that is ready to send and up to 196 bytes, and
    /// `ESTABLISHED` follows. In the UDP port space it takes a UD queue pair and up to 136 bytes, and
    /// nothing follows.
    #[doc(alias = "rdma_accept")]
    pub fn accept(&self, qp: &QueuePair, param: ConnParam, private_data: &[u8]) -> Result<()> {
        self.step(Step::ACCEPT, Some(qp), param, private_data)
    }

    /// As [`connect`](Self::connect) in the TCP port space, for a caller that knows its queue pair
    /// only by number. That must be a queue pair of the identifier's context.
    pub fn connect_qp_number(&self, qp: u32, param: ConnParam, private_data: &[u8]) -> Result<()> {
        self.step_by_number(Step::CONNECT, qp, param, private_data)
    }

    /// As [`accept`](Self::accept), for a caller that knows its queue pair only by number. That must
    /// be a queue pair of the identifier's context.
    pub fn accept_qp_number(&self, qp: u32, param: ConnParam, private_data: &[u8]) -> Result<()> {
        self.step_by_number(Step::ACCEPT, qp, param, private_data)
    }

    /// Rejects the request, with up to 148 bytes, or 136 in the UDP port space. A client may also
    /// reject a `CONNECT_RESPONSE`.
    #[doc(alias = "rdma_reject")]
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.step(Step::REJECT, None, ConnParam::default(), private_data)
    }

    /// Ends the handshake after `CONNECT_RESPONSE`, once the queue pair is ready to send.
    #[doc(alias = "rdma_establish")]
    pub fn establish(&self) -> Result<()> {
        self.step(Step::ESTABLISH, None, ConnParam::default(), &[])
    }

    /// Disconnects. Both ends should call it, and both get `DISCONNECTED`. Their queue pairs stay as
    /// they are. It does nothing during the handshake.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&self) -> Result<()> {
        self.step(Step::DISCONNECT, None, ConnParam::default(), &[])
    }

    /// Starts to join a multicast group. It takes an identifier of the UDP port space that is bound
    /// to an address of the device, or has resolved one. `MULTICAST_JOIN` follows with the GID and
    /// the LID at which to attach a queue pair, or `MULTICAST_ERROR`.
    #[doc(alias("rdma_join_multicast", "rdma_join_multicast_ex"))]
    pub fn join_multicast(&self, group: IpAddr, send_only: bool) -> Result<()> {
        let (id, group) = (self.object.handle(), SocketAddr::new(group, 0).into());
        self.context().call(&CmJoinMulticast { id, send_only: send_only.into(), group })
    }

    /// Leaves a group. The events about it that have not been taken are discarded.
    #[doc(alias = "rdma_leave_multicast")]
    pub fn leave_multicast(&self, group: IpAddr) -> Result<()> {
        let (id, group) = (self.object.handle(), SocketAddr::new(group, 0).into());
        self.context().call(&CmLeaveMulticast { id, group })
    }

    /// One hypercall, which fails with `EAGAIN` if there is no event.
    pub(crate) fn fetch_event(&self) -> Result<Event> {
        let event = fetch_event(self.context(), self.object.handle())?;
        let channel = self.channel.lock().clone();
        event.on_channel(channel.as_ref())
    }

    /// Fails unless `qp` is of its context. In another, the same handle may name another queue pair.
    pub(crate) fn check_context_of(&self, qp: &QueuePair) -> Result<()> {
        if !qp.context().is(self.context()) {
            return Err(Error::verb("rdma_cm", Errno::EINVAL, "the QP belongs to another context"));
        }
        Ok(())
    }

    fn adopt(context: &Context, handle: Handle) -> Self {
        Self {
            object: Object::new(context, ObjectKind::CM_ID, handle),
            readiness: Readiness::new(context.link(), ready_bit(context.handle(), handle)),
            channel: Mutex::new(None),
        }
    }

    fn step(
        &self,
        step: Step,
        qp: Option<&QueuePair>,
        param: ConnParam,
        data: &[u8],
    ) -> Result<()> {
        qp.map_or(Ok(()), |qp| self.check_context_of(qp))?;
        let qp = qp.map_or(Handle::NONE, QueuePair::handle);
        self.context().call_with(&CmStep { id: self.object.handle(), step, qp, param }, data)
    }

    fn step_by_number(&self, step: Step, number: u32, param: ConnParam, data: &[u8]) -> Result<()> {
        let qp = self.context().qp_handle(number).ok_or_else(|| {
            let hint = format!("the identifier's context has no QP {number:#x}: create it there");
            Error::verb("rdma_cm", Errno::EINVAL, hint)
        })?;
        self.context().call_with(&CmStep { id: self.object.handle(), step, qp, param }, data)
    }
}

fn milliseconds(timeout: Duration) -> u32 {
    timeout.as_millis().try_into().unwrap_or(u32::MAX)
}

impl Drop for Id {
    fn drop(&mut self) {
        if let Some(channel) = self.channel.get_mut() {
            channel.members.remove(self.object.handle());
        }
    }
}

impl Pollable for Id {
    fn probe(&self) -> Result<Probe> {
        Ok(self.readiness.probe())
    }
}

impl Pollable for EventChannel {
    fn probe(&self) -> Result<Probe> {
        Ok(self.members.readiness.probe())
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Id").field(&self.handle()).finish()
    }
}

impl fmt::Debug for EventChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventChannel").finish_non_exhaustive()
    }
}
