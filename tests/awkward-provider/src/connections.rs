//! The exported functions of librdmacm, over soft0's connection manager.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::{ptr, slice};

use rustix::net::SocketAddrAny;
use univerbs_device::*;

use crate::ffi::cm::*;
use crate::ffi::verbs::{ibv_context, ibv_qp_attr};
use crate::habits::HABITS;
use crate::hardware::{Events, Hardware, Record, create};
use crate::{Status, convert};

pub struct Channel {
    events: Events<*mut rdma_cm_event>,
    /// librdmacm opens a context of its own.
    context: *mut ibv_context,
}

pub struct Id {
    id: CmId,
    /// The groups that it has joined, each with the token that its events bring.
    tokens: Vec<(SocketAddr, usize)>,
}

impl Record for rdma_event_channel {
    type Private = Channel;
}

impl Record for rdma_cm_id {
    type Private = Id;
}

impl Record for rdma_cm_event {
    /// The private data.
    type Private = Vec<u8>;
}

/// # Safety
/// `address` points to a whole IPv4 or IPv6 socket address.
unsafe fn read_address(address: *const c_void) -> Result<SocketAddr> {
    // SAFETY: the caller's promise. The family comes first, and says how long the rest is.
    let address = unsafe {
        let length = match address.cast::<libc::sa_family_t>().read().into() {
            libc::AF_INET => size_of::<libc::sockaddr_in>(),
            _ => size_of::<libc::sockaddr_in6>(),
        };
        SocketAddrAny::read(address.cast(), length as _)
    };
    address.try_into().map_err(|_| Error::invalid(""))
}

fn is_multicast(kind: CmEventKind) -> bool {
    matches!(kind, CmEventKind::MULTICAST_JOIN | CmEventKind::MULTICAST_ERROR)
}

fn write_address(storage: &mut libc::sockaddr_storage, address: Option<SocketAddr>) {
    if let Some(address) = address.map(SocketAddrAny::from) {
        let (from, to) = (address.as_ptr().cast::<u8>(), ptr::from_mut(storage).cast());
        // SAFETY: a `sockaddr_storage` has room for any address.
        unsafe { ptr::copy_nonoverlapping(from, to, address.addr_len() as usize) };
    }
}

/// # Safety
/// Every identifier and channel that is passed to these methods is alive.
impl Hardware {
    unsafe fn adopt(
        &mut self,
        id: CmId,
        channel: *mut rdma_event_channel,
        context: usize,
    ) -> *mut rdma_cm_id {
        let public = rdma_cm_id { channel, context, ..Default::default() };
        let cm = create(public, Id { id, tokens: Vec::new() });
        self.cm_ids.insert(id, cm);
        // SAFETY: it was just made.
        unsafe { self.refresh(cm) };
        cm
    }

    /// Brings an identifier's public fields up to date.
    unsafe fn refresh(&mut self, cm: *mut rdma_cm_id) {
        // SAFETY: the caller's promise.
        let (id, context, cm) =
            unsafe { (Record::private(cm).id, Record::private((*cm).channel).context, &mut *cm) };
        let attr = self.soft.query_id(id);
        write_address(&mut cm.source, attr.local.get());
        write_address(&mut cm.destination, attr.peer.get());
        (cm.sgid, cm.dgid, cm.pkey) = (attr.sgid.0, attr.dgid.0, attr.pkey.to_be());
        (cm.ps, cm.port_num) = (attr.port_space.0, attr.port);
        cm.verbs = if attr.port == 0 { ptr::null_mut() } else { context };
    }

    /// Makes a call about an identifier.
    unsafe fn call(
        &mut self,
        cm: *mut rdma_cm_id,
        call: impl FnOnce(&mut dyn ConnectionManager, CmId) -> Result<()>,
    ) -> Result<Status> {
        // SAFETY: the caller's promise.
        unsafe {
            call(self.kernel()?, Record::private(cm).id)?;
            self.refresh(cm);
        }
        Ok(Status(0))
    }

    unsafe fn handshake(
        &mut self,
        cm: *mut rdma_cm_id,
        step: Step,
        param: rdma_conn_param,
    ) -> Result<Status> {
        let rdma_conn_param { responder_resources, initiator_depth, retry_count, .. } = param;
        let conn = ConnParam {
            responder_resources,
            initiator_depth,
            retry_count,
            rnr_retry: param.rnr_retry_count,
        };
        // SAFETY: the caller's promise, and librdmacm's caller gives as much data as it says.
        unsafe {
            let private_data = match param.private_data_len {
                0 => &[],
                length => slice::from_raw_parts(param.private_data, length.into()),
            };
            let param =
                StepParam { qp_number: param.qp_num, has_srq: param.srq != 0, conn, private_data };
            self.call(cm, |soft, id| soft.step(id, step, &param))
        }
    }

    unsafe fn announce(&mut self, owner: *mut rdma_cm_id, event: QueuedCmEvent) {
        let QueuedCmEvent { record, private_data, request } = event;
        // SAFETY: the caller's promise. The event keeps its private data, and `rdma_ud_param` is the
        // larger member of the union.
        unsafe {
            let (id, listen_id) = match request {
                Some(request) => {
                    self.soft.state(request).cookie = Some(Cookie(0));
                    (self.adopt(request, (*owner).channel, (*owner).context), owner)
                }
                None => (owner, ptr::null_mut()),
            };
            self.refresh(id);
            let mut ud = rdma_ud_param {
                private_data: private_data.as_ptr(),
                private_data_len: private_data.len() as u8,
                ah_attr: convert::address_to_c(&record.address),
                qp_num: record.qp_number,
                qkey: record.qkey,
            };
            ud.ah_attr.is_global |= u8::from(HABITS.grh);
            if is_multicast(record.kind) {
                let group = record.peer.get().map(|peer| peer.ip());
                let joined =
                    Record::private(id).tokens.iter().find(|(other, _)| Some(other.ip()) == group);
                ud.private_data = ptr::without_provenance(joined.map_or(0, |joined| joined.1));
            }
            let public =
                rdma_cm_event { id, listen_id, event: record.kind.0, status: record.status, ud };
            let event = create(public, private_data);
            if (*id).ps == PortSpace::TCP.0 {
                let ConnParam { responder_resources, initiator_depth, retry_count, rnr_retry } =
                    record.param;
                (&raw mut (*event).ud).cast::<rdma_conn_param>().write(rdma_conn_param {
                    private_data: ud.private_data,
                    private_data_len: ud.private_data_len,
                    responder_resources,
                    initiator_depth,
                    flow_control: 1,
                    retry_count,
                    rnr_retry_count: rnr_retry,
                    srq: record.has_srq,
                    qp_num: record.qp_number,
                });
            }
            Record::private((*owner).channel).events.push(event);
        }
    }

    fn forward_cm_events(&mut self) {
        let mut ids: Vec<_> = self.cm_ids.keys().copied().collect();
        while let Some(id) = ids.pop() {
            while let Some(event) = self.soft.state(id).events.pop_front() {
                ids.extend(event.request);
                // SAFETY: `cm_ids` holds live identifiers.
                unsafe { self.announce(self.cm_ids[&id], event) };
            }
        }
    }

    /// Unread events go with their identifier, and unread requests with their listener.
    unsafe fn destroy_cm_id(&mut self, cm: *mut rdma_cm_id) {
        let mut requests = Vec::new();
        // SAFETY: the caller's promise. A queued event is alive, and nobody else knows of it.
        unsafe {
            Record::private((*cm).channel).events.discard(|&event| {
                let rdma_cm_event { id, listen_id, .. } = *event;
                requests.extend((listen_id == cm).then_some(id));
                [id, listen_id].contains(&cm).then(|| Record::free(event)).is_some()
            });
            requests.into_iter().for_each(|request| self.destroy_cm_id(request));
            self.cm_ids.remove(&Record::private(cm).id);
            self.soft.destroy_id(Record::private(cm).id);
            Record::free(cm);
        }
    }
}

export! {
    hardware;

    fn rdma_create_event_channel() -> *mut rdma_event_channel {
        hardware.on_cm_event = Some(Hardware::forward_cm_events);
        let (events, context) = (Events::new()?, hardware.open()?);
        create(rdma_event_channel { fd: events.fd() }, Channel { events, context })
    }

    fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
        Record::free(channel);
    }

    fn rdma_get_cm_event(channel: *mut rdma_event_channel, event: *mut *mut rdma_cm_event) -> Status {
        *event = Record::private(channel).events.pop().ok_or_else(|| Error::new(Errno::EAGAIN, ""))?;
        Status(0)
    }

    fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> Status {
        Record::free(event);
        Status(0)
    }

    fn rdma_create_id(channel: *mut rdma_event_channel, cm: *mut *mut rdma_cm_id, context: usize, space: u32) -> Status {
        let owner = Record::private(Record::private(channel).context).id;
        let id = hardware.kernel()?.create_id(owner, PortSpace(space), Cookie(0))?;
        *cm = hardware.adopt(id, channel, context);
        Status(0)
    }

    fn rdma_destroy_id(cm: *mut rdma_cm_id) -> Status {
        hardware.destroy_cm_id(cm);
        Status(0)
    }

    /// The machine is little-endian, so the first byte is the value whatever its length.
    fn rdma_set_option(cm: *mut rdma_cm_id, _level: c_int, name: c_int, value: *const u8, _length: usize) -> Status {
        hardware.call(cm, |soft, id| soft.set_option(id, CmOption(name as _), *value))?
    }

    fn rdma_bind_addr(cm: *mut rdma_cm_id, address: *const c_void) -> Status {
        hardware.call(cm, |soft, id| soft.bind_addr(id, read_address(address)?))?
    }

    /// Linux holds a backlog only against unread events, and host-hca reads them at once.
    fn rdma_listen(cm: *mut rdma_cm_id, _backlog: c_int) -> Status {
        hardware.call(cm, |soft, id| soft.listen(id, u32::MAX))?
    }

    fn rdma_resolve_addr(cm: *mut rdma_cm_id, _source: *const c_void, peer: *const c_void, timeout: c_int) -> Status {
        hardware.call(cm, |soft, id| soft.resolve_addr(id, read_address(peer)?, timeout as u32))?
    }

    fn rdma_resolve_route(cm: *mut rdma_cm_id, timeout: c_int) -> Status {
        hardware.call(cm, |soft, id| soft.resolve_route(id, timeout as u32))?
    }

    fn rdma_init_qp_attr(cm: *mut rdma_cm_id, attr: *mut ibv_qp_attr, mask: *mut u32) -> Status {
        hardware.call(cm, |soft, id| {
            let mut change = soft.init_qp_attr(id, QpState((*attr).qp_state as u8))?;
            change.attr.address.is_global |= u8::from(HABITS.grh);
            (*attr, *mask) = (convert::qp_to_c(&change.attr), change.mask.bits());
            Ok(())
        })?
    }

    fn rdma_connect(cm: *mut rdma_cm_id, param: *const rdma_conn_param) -> Status {
        hardware.handshake(cm, Step::CONNECT, *param)?
    }

    fn rdma_accept(cm: *mut rdma_cm_id, param: *const rdma_conn_param) -> Status {
        hardware.handshake(cm, Step::ACCEPT, *param)?
    }

    fn rdma_reject(cm: *mut rdma_cm_id, private_data: *const u8, private_data_len: u8) -> Status {
        hardware.handshake(cm, Step::REJECT, rdma_conn_param { private_data, private_data_len, ..Default::default() })?
    }

    fn rdma_establish(cm: *mut rdma_cm_id) -> Status {
        hardware.handshake(cm, Step::ESTABLISH, Default::default())?
    }

    fn rdma_disconnect(cm: *mut rdma_cm_id) -> Status {
        hardware.handshake(cm, Step::DISCONNECT, Default::default())?
    }

    fn rdma_join_multicast_ex(cm: *mut rdma_cm_id, attr: *const rdma_cm_join_mc_attr_ex, token: usize) -> Status {
        let group = read_address((*attr).addr)?;
        let send_only = (*attr).join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER;
        let status = hardware.call(cm, |soft, id| soft.join_multicast(id, group.ip(), send_only))?;
        Record::private(cm).tokens.push((group, token));
        status
    }

    fn rdma_leave_multicast(cm: *mut rdma_cm_id, address: *const c_void) -> Status {
        let group = read_address(address)?;
        // Linux drops the unread events of the group.
        for (_, token) in Record::private(cm).tokens.extract_if(.., |(other, _)| *other == group) {
            Record::private((*cm).channel).events.discard(|&event| {
                let rdma_cm_event { id, event: kind, ud, .. } = *event;
                let is_of_group = id == cm && is_multicast(CmEventKind(kind)) && ud.private_data.addr() == token;
                is_of_group.then(|| Record::free(event)).is_some()
            });
        }
        hardware.call(cm, |soft, id| soft.leave_multicast(id, group.ip()))?
    }
}
