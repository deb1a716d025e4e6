//! The connection manager, on librdmacm. The library is loaded when a guest first needs it.
//!
//! No identifier has a queue pair of librdmacm's, so the library moves none. "Live" in the `SAFETY`
//! notes means what it does in `verbs`.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::{io, ptr, slice};

use rustix::event::epoll;
use rustix::net::SocketAddrAny;
use univerbs_device::*;

use crate::ffi::cm::*;
use crate::ffi::verbs::ibv_qp_attr;
use crate::{HostHca, convert, created, done, failed};

/// Stands for the channel in the device's epoll set.
pub const EVENT_SOURCE: u64 = u64::MAX;
const RESOLVE_MILLISECONDS: i32 = 5000;

#[derive(Default)]
pub struct Connections {
    channel: Option<Channel>,
    pub ids: Slab<Id>,
}

struct Channel {
    api: &'static Cm,
    events: *mut rdma_event_channel,
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: live, and no identifier is used after it.
        unsafe { (self.api.rdma_destroy_event_channel)(self.events) };
    }
}

pub struct Id {
    cm: *mut rdma_cm_id,
    context: ContextId,
    backlog: usize,
    news: VecDeque<QueuedCmEvent>,
    /// The peer of a request that has not been accepted. Until then Linux drops its events.
    caller: Option<SocketAddr>,
}

impl Id {
    /// Makes up for the event that Linux has dropped.
    fn note_callers_leaving(&mut self) {
        let event = |peer| CmEvent::new(CmEventKind::REJECTED, RejectReason::GAVE_UP.0, peer);
        let news = |event| QueuedCmEvent { event, private_data: Vec::new(), request: None };
        self.news.extend(self.caller.take().map(event).map(news));
    }
}

fn api() -> Result<&'static Cm> {
    Cm::load()
        .map_err(|cause| Error::new(Errno::EOPNOTSUPP, format!("{cause}: install librdmacm1")))
}

impl HostHca {
    fn id(&mut self, id: CmId) -> &mut Id {
        self.connections.ids.get_mut(id.0).expect("the identifier exists")
    }

    fn channel(&mut self) -> Result<*mut rdma_event_channel> {
        if let Some(channel) = &self.connections.channel {
            return Ok(channel.events);
        }
        let api = api()?;
        // SAFETY: the call takes nothing.
        let events = unsafe { (api.rdma_create_event_channel)() };
        let channel = Channel { api, events: created("opening /dev/infiniband/rdma_cm", events)? };
        // SAFETY: the descriptor is open while the channel is.
        let fd = unsafe { BorrowedFd::borrow_raw((*events).fd) };
        let token = epoll::EventData::new_u64(EVENT_SOURCE);
        rustix::io::ioctl_fionbio(fd, true)
            .and_then(|()| epoll::add(&self.event_source, fd, token, epoll::EventFlags::IN))
            .map_err(|error| failed("epoll", error.into()))?;
        Ok(self.connections.channel.insert(channel).events)
    }

    /// Creates an identifier, and keeps it if `start` succeeds.
    fn create_id(
        &mut self,
        context: ContextId,
        backlog: usize,
        start: impl FnOnce(&Self, &Cm, *mut rdma_cm_id) -> Result<()>,
    ) -> Result<CmId> {
        let (api, channel, mut cm) = (api()?, self.channel()?, ptr::null_mut());
        // SAFETY: live.
        done("rdma_create_id", unsafe { (api.rdma_create_id)(channel, &mut cm, 0, RDMA_PS_TCP) })?;
        let id = self.adopt(cm, context, backlog);
        start(self, api, cm).inspect_err(|_| self.destroy_id(id)).map(|()| id)
    }

    fn adopt(&mut self, cm: *mut rdma_cm_id, context: ContextId, backlog: usize) -> CmId {
        let index = self.connections.ids.insert(Id {
            cm,
            context,
            backlog,
            news: VecDeque::new(),
            caller: None,
        });
        // SAFETY: live, and the field is the application's.
        unsafe { (*cm).context = index as usize };
        CmId(index)
    }

    /// Whether `cm` is bound to a device other than ours.
    fn is_elsewhere(&self, cm: *mut rdma_cm_id) -> bool {
        // SAFETY: live; a bound identifier has an open context, whose device has a name.
        unsafe {
            (*cm).verbs.as_ref().is_some_and(|verbs| {
                let name = CStr::from_ptr((self.api.ibv_get_device_name)(verbs.device));
                name.to_bytes() != self.attr.name().as_bytes()
            })
        }
    }

    /// Returns whether there was an event.
    pub(crate) fn take_cm_event(&mut self) -> bool {
        let Some(&Channel { api, events }) = self.connections.channel.as_ref() else {
            return false;
        };
        let mut taken = ptr::null_mut();
        // SAFETY: live, and the channel does not block.
        if unsafe { (api.rdma_get_cm_event)(events, &mut taken) } != 0 {
            return false;
        }
        // SAFETY: the event and its private data last until it is acknowledged, which is once, and
        // its identifiers until we destroy them.
        let (event, private_data, peer, owner) = unsafe {
            let event = *taken;
            let rdma_conn_param { private_data, private_data_len: length, .. } = event.conn;
            let data = (!private_data.is_null())
                .then(|| slice::from_raw_parts(private_data, length.into()).to_vec());
            (api.rdma_ack_cm_event)(taken);
            let address = &raw const (*event.id).destination;
            let peer = SocketAddrAny::read(address.cast(), size_of::<libc::sockaddr_in6>() as _);
            let is_request = event.event == CmEventKind::CONNECT_REQUEST.0;
            let owner = (*if is_request { event.listen_id } else { event.id }).context;
            (event, data.unwrap_or_default(), peer, CmId(owner as u32))
        };
        let peer = peer.try_into().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
        let told = CmEvent::new(CmEventKind(event.event), event.status, peer);
        if let Some(news) = self.sift(
            api,
            owner,
            event.id,
            QueuedCmEvent { event: told, private_data, request: None },
        ) {
            let owner = self.id(owner);
            owner.news.push_back(news);
            let event = Event::of_connection(owner.context);
            self.events.push(event);
        }
        true
    }

    /// What the guest is to hear of an event about `cm`.
    fn sift(
        &mut self,
        api: &Cm,
        owner: CmId,
        cm: *mut rdma_cm_id,
        mut news: QueuedCmEvent,
    ) -> Option<QueuedCmEvent> {
        let (event, elsewhere) = (&mut news.event, self.is_elsewhere(cm));
        match event.kind {
            CmEventKind(RDMA_CM_EVENT_ADDR_RESOLVED) if elsewhere => {
                (event.kind, event.status) = (CmEventKind::ADDRESS_ERROR, -libc::ENODEV);
            }
            CmEventKind(RDMA_CM_EVENT_ADDR_RESOLVED) => {
                // SAFETY: live.
                if unsafe { (api.rdma_resolve_route)(cm, RESOLVE_MILLISECONDS) } == 0 {
                    return None;
                }
                let errno = io::Error::last_os_error().raw_os_error().unwrap_or(0);
                (event.kind, event.status) = (CmEventKind::ROUTE_ERROR, -errno);
            }
            CmEventKind::CONNECT_REQUEST => {
                let Id { context, backlog, news: ref waiting, .. } = *self.id(owner);
                let is_full = waiting.len() >= backlog;
                let request = self.adopt(cm, context, 0);
                if is_full || elsewhere {
                    self.destroy_id(request);
                    return None;
                }
                (self.id(request).caller, news.request) = (Some(event.peer()), Some(request));
            }
            kind if kind > CmEventKind::DEVICE_REMOVAL => return None,
            _ => {}
        }
        Some(news)
    }
}

impl ConnectionManager for HostHca {
    fn resolve(&mut self, context: ContextId, peer: SocketAddr) -> Result<CmId> {
        let (what, peer) = (format!("resolving {peer}"), SocketAddrAny::from(peer));
        self.create_id(context, 0, |_, api, cm| {
            // SAFETY: live.
            done(&what, unsafe {
                (api.rdma_resolve_addr)(cm, ptr::null(), peer.as_ptr().cast(), RESOLVE_MILLISECONDS)
            })
        })
    }

    fn listen(&mut self, context: ContextId, address: SocketAddr, backlog: u32) -> Result<CmId> {
        let what = format!("listening at {address}");
        self.create_id(context, backlog as usize, |hca, api, cm| {
            // SAFETY: live.
            done(&what, unsafe {
                (api.rdma_bind_addr)(cm, SocketAddrAny::from(address).as_ptr().cast())
            })?;
            if hca.is_elsewhere(cm) {
                let hint = format!("{address} is no address of {}", hca.attr.name());
                return Err(Error::new(Errno::EADDRNOTAVAIL, hint));
            }
            // SAFETY: live.
            done(&what, unsafe { (api.rdma_listen)(cm, backlog as i32) })
        })
    }

    fn qp_change(&mut self, id: CmId, state: QpState) -> Result<QpChange> {
        let (mut attr, mut mask) =
            (ibv_qp_attr { qp_state: state.0.into(), ..Default::default() }, 0);
        // SAFETY: live.
        let code = unsafe { (api()?.rdma_init_qp_attr)(self.id(id).cm, &mut attr, &mut mask) };
        done("rdma_init_qp_attr", code).inspect_err(|_| self.id(id).note_callers_leaving())?;
        Ok(QpChange { mask: QpAttrMask::from_bits_truncate(mask), attr: convert::qp(&attr) })
    }

    fn step(&mut self, id: CmId, step: Step, offer: &StepParam<'_>) -> Result<()> {
        let (api, cm, StepParam { terms, private_data, .. }) = (api()?, self.id(id).cm, *offer);
        let param = rdma_conn_param {
            private_data: private_data.as_ptr(),
            private_data_len: private_data.len() as u8,
            responder_resources: terms.responder_resources,
            initiator_depth: terms.initiator_depth,
            flow_control: 1,
            retry_count: terms.retry_count,
            rnr_retry_count: terms.rnr_retry,
            srq: offer.has_srq.into(),
            qp_num: offer.qp_number,
        };
        // SAFETY: live; the kernel refuses a move that the state does not allow.
        let code = unsafe {
            match step {
                // librdmacm follows this pointer unchecked, and a wildcard listener has none.
                _ if (*cm).verbs.is_null() => libc::EINVAL,
                Step::CONNECT => (api.rdma_connect)(cm, &param),
                Step::ACCEPT => (api.rdma_accept)(cm, &param),
                Step::REJECT => (api.rdma_reject)(cm, param.private_data, param.private_data_len),
                Step::ESTABLISH => (api.rdma_establish)(cm),
                Step::DISCONNECT => (api.rdma_disconnect)(cm),
                _ => libc::EINVAL,
            }
        };
        let outcome = done(&format!("rdma_{step}"), code);
        match outcome {
            Ok(()) => self.id(id).caller = None,
            // This fails too if the caller has left.
            Err(_) if self.id(id).caller.is_some() => _ = self.qp_change(id, QpState::RTR),
            Err(_) => {}
        }
        outcome
    }

    fn get_event(&mut self, id: CmId) -> Option<QueuedCmEvent> {
        self.id(id).news.pop_front()
    }

    fn destroy_id(&mut self, id: CmId) {
        let Some(Id { cm, news, .. }) = self.connections.ids.remove(id.0) else { return };
        news.into_iter()
            .filter_map(|news| news.request)
            .for_each(|request| self.destroy_id(request));
        if let Ok(api) = api() {
            // SAFETY: live. It waits for no event, since each is acknowledged as it is taken.
            unsafe { (api.rdma_destroy_id)(cm) };
        }
    }
}
