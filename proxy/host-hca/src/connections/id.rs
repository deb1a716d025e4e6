//! librdmacm's event channel and identifiers, each behind a type that owns it. All calls into the
//! library are here.
//!
//! No identifier has a queue pair of librdmacm's, so the library moves none. Each event is
//! acknowledged as it is taken, so no destruction waits for one.

use std::ffi::{CStr, c_int};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::{ptr, slice};

use rustix::net::SocketAddrAny;
use univerbs_device::*;

use crate::ffi::cm::*;
use crate::ffi::verbs::{Verbs, ibv_qp_attr};
use crate::{convert, created, done};

/// An event channel. Its identifiers keep it open.
pub struct Channel {
    api: &'static Cm,
    pointer: *mut rdma_event_channel,
}

/// A copy of an event, with what the proxy needs in order to find its identifier.
pub struct HostEvent {
    /// The context word of its identifier, or for a request that of the listener.
    pub owner: CmId,
    /// For a request: its new identifier.
    pub request: Option<HostId>,
    /// For a multicast event: the token that the join was given.
    pub group_token: Option<usize>,
    pub event: QueuedCmEvent,
}

impl Channel {
    /// Loads librdmacm if need be, and opens a channel.
    pub fn open() -> Result<Self> {
        let missing = |cause| Error::new(Errno::EOPNOTSUPP, format!("{cause}: install librdmacm1"));
        let api = Cm::load().map_err(missing)?;
        // SAFETY: the call takes no argument.
        let pointer = unsafe { (api.rdma_create_event_channel)() };
        Ok(Self { api, pointer: created("opening /dev/infiniband/rdma_cm", pointer)? })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: `self` owns the channel, which keeps its descriptor open until `drop`.
        unsafe { BorrowedFd::borrow_raw((*self.pointer).fd) }
    }

    pub fn create_id(self: &Rc<Self>, space: PortSpace) -> Result<HostId> {
        let mut pointer = ptr::null_mut();
        // SAFETY: `self` owns the channel, and the call writes only `pointer`.
        let code = unsafe { (self.api.rdma_create_id)(self.pointer, &mut pointer, 0, space.0) };
        done("rdma_create_id", code).map(|()| HostId { channel: self.clone(), pointer })
    }

    /// The next event. The descriptor must have been made non-blocking.
    pub fn take_event(self: &Rc<Self>) -> Option<HostEvent> {
        let mut taken = ptr::null_mut();
        // SAFETY: `self` owns the channel, and the call writes only `taken`.
        if unsafe { (self.api.rdma_get_cm_event)(self.pointer, &mut taken) } != 0 {
            return None;
        }
        // SAFETY: librdmacm has just filled the event, and it is acknowledged only afterwards.
        let event = unsafe { self.copy_event(taken) };
        // SAFETY: this is the event's one acknowledgement, and nothing points into it any more.
        unsafe { (self.api.rdma_ack_cm_event)(taken) };
        Some(event)
    }

    /// # Safety
    /// `taken` is an event of this channel that has been neither copied nor acknowledged.
    unsafe fn copy_event(self: &Rc<Self>, taken: *const rdma_cm_event) -> HostEvent {
        // SAFETY: the caller promises a valid event. `ud` is the larger member of a C union whose
        // other member is `conn`, and librdmacm zeroes the whole event first. An event names only
        // identifiers that have not been destroyed.
        let (rdma_cm_event { id: pointer, listen_id, event, status, ud }, conn, id) = unsafe {
            (*taken, (&raw const (*taken).ud).cast::<rdma_conn_param>().read(), *(*taken).id)
        };
        let kind = CmEventKind(event);
        let mut event = QueuedCmEvent::new(kind, status, socket_address(&id.destination));
        let record = &mut event.record;
        if id.ps == PortSpace::UDP.0 {
            (record.qp_number, record.qkey) = (ud.qp_num, ud.qkey);
            record.address = convert::address(&ud.ah_attr);
        } else {
            (record.qp_number, record.has_srq) = (conn.qp_num, conn.srq);
            record.param = ConnParam {
                responder_resources: conn.responder_resources,
                initiator_depth: conn.initiator_depth,
                retry_count: conn.retry_count,
                rnr_retry: conn.rnr_retry_count,
            };
        }

        // A multicast event has the join's token where others point to their private data.
        let is_multicast =
            matches!(kind, CmEventKind::MULTICAST_JOIN | CmEventKind::MULTICAST_ERROR);
        if !is_multicast && !ud.private_data.is_null() {
            // SAFETY: both members of the union start with these two fields, and the data lies in
            // the event.
            event.private_data =
                unsafe { slice::from_raw_parts(ud.private_data, ud.private_data_len.into()) }
                    .to_vec();
        }
        let is_request = kind == CmEventKind::CONNECT_REQUEST;
        // SAFETY: a request names its listener, which a `HostId` still owns.
        let owner = if is_request { unsafe { (*listen_id).context } } else { id.context };
        HostEvent {
            owner: CmId(owner as u32),
            request: is_request.then(|| HostId { channel: self.clone(), pointer }),
            group_token: is_multicast.then(|| ud.private_data.addr()),
            event,
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: `self` owns the channel, and every identifier holds an `Rc`, so all have gone.
        unsafe { (self.api.rdma_destroy_event_channel)(self.pointer) };
    }
}

fn socket_address(storage: &libc::sockaddr_storage) -> Option<SocketAddr> {
    let length = size_of::<libc::sockaddr_in6>() as _;
    // SAFETY: librdmacm zeroes an identifier, so the whole storage is initialised.
    unsafe { SocketAddrAny::read(ptr::from_ref(storage).cast(), length) }.try_into().ok()
}

/// An `rdma_cm_id`, which lives until this is dropped. The kernel refuses a call that its state does
/// not allow.
pub struct HostId {
    channel: Rc<Channel>,
    pointer: *mut rdma_cm_id,
}

impl HostId {
    fn fields(&self) -> &rdma_cm_id {
        // SAFETY: `self` owns the identifier, and librdmacm changes it only inside our own calls.
        unsafe { &*self.pointer }
    }

    /// The pointer, for the calls in which librdmacm follows `verbs` without checking it.
    fn on_device(&self) -> Result<*mut rdma_cm_id> {
        if self.fields().verbs.is_null() {
            return Err(Error::invalid("the identifier is on no device: resolve an address first"));
        }
        Ok(self.pointer)
    }

    /// Makes its events name `id` as their owner.
    pub fn set_owner(&mut self, id: CmId) {
        // SAFETY: `self` owns the identifier, and this field is the application's.
        unsafe { (*self.pointer).context = id.0 as usize };
    }

    /// Whether its address belongs to a device other than the one called `name`.
    pub fn is_on_other_device(&self, verbs: &Verbs, name: &str) -> bool {
        // SAFETY: `verbs` is null or a context that librdmacm keeps open for this identifier, and
        // the device of an open context has a name.
        unsafe {
            self.fields().verbs.as_ref().is_some_and(|context| {
                CStr::from_ptr((verbs.ibv_get_device_name)(context.device)).to_bytes()
                    != name.as_bytes()
            })
        }
    }

    pub fn attr(&self) -> CmIdAttr {
        let id = self.fields();
        let address = |storage| socket_address(storage).map(Into::into).unwrap_or_default();
        CmIdAttr {
            port_space: PortSpace(id.ps),
            local: address(&id.source),
            peer: address(&id.destination),
            sgid: Gid(id.sgid),
            dgid: Gid(id.dgid),
            pkey: u16::from_be(id.pkey),
            port: id.port_num,
            reserved: 0,
        }
    }

    pub fn set_option(&mut self, option: CmOption, value: u8) -> Result<()> {
        // The kernel insists on an `int` for the two switches, and on a byte for the others.
        let is_switch = matches!(option, CmOption::REUSE_ADDRESS | CmOption::AF_ONLY);
        let bytes: &[u8] = if is_switch { &c_int::from(value).to_ne_bytes() } else { &[value] };
        let (set, name) = (self.channel.api.rdma_set_option, option.0 as c_int);
        // SAFETY: `self` owns the identifier, and the value has the length that is passed.
        let code =
            unsafe { set(self.pointer, RDMA_OPTION_ID, name, bytes.as_ptr().cast(), bytes.len()) };
        done("rdma_set_option", code)
    }

    pub fn bind_addr(&mut self, address: SocketAddr) -> Result<()> {
        let (what, address) = (format!("binding {address}"), SocketAddrAny::from(address));
        // SAFETY: `self` owns the identifier, and the address is whole for its family.
        done(&what, unsafe {
            (self.channel.api.rdma_bind_addr)(self.pointer, address.as_ptr().cast())
        })
    }

    pub fn listen(&mut self, backlog: u32) -> Result<()> {
        // SAFETY: `self` owns the identifier.
        done("rdma_listen", unsafe {
            (self.channel.api.rdma_listen)(self.pointer, backlog as c_int)
        })
    }

    pub fn resolve_addr(&mut self, peer: SocketAddr, timeout_ms: u32) -> Result<()> {
        let (what, peer) = (format!("resolving {peer}"), SocketAddrAny::from(peer));
        let (resolve, timeout) = (self.channel.api.rdma_resolve_addr, timeout_ms as c_int);
        // SAFETY: `self` owns the identifier, the source may be null, and the destination is whole
        // for its family.
        done(&what, unsafe { resolve(self.pointer, ptr::null(), peer.as_ptr().cast(), timeout) })
    }

    pub fn resolve_route(&mut self, timeout_ms: u32) -> Result<()> {
        let (resolve, id) = (self.channel.api.rdma_resolve_route, self.on_device()?);
        // SAFETY: `self` owns the identifier, and it is on a device.
        done("rdma_resolve_route", unsafe { resolve(id, timeout_ms as c_int) })
    }

    pub fn init_qp_attr(&mut self, state: QpState) -> Result<QpChange> {
        let mut attr = ibv_qp_attr { qp_state: state.0.into(), ..Default::default() };
        let (id, mut mask) = (self.on_device()?, 0);
        // SAFETY: `self` owns the identifier, and the call writes only `attr` and `mask`.
        let code = unsafe { (self.channel.api.rdma_init_qp_attr)(id, &mut attr, &mut mask) };
        done("rdma_init_qp_attr", code)?;
        Ok(QpChange { mask: QpAttrMask::from_bits_truncate(mask), attr: convert::qp(&attr) })
    }

    pub fn step(&mut self, step: Step, param: &StepParam<'_>) -> Result<()> {
        let (api, id) = (self.channel.api, self.on_device()?);
        let StepParam { qp_number, has_srq, conn, private_data } = *param;
        let param = rdma_conn_param {
            private_data: private_data.as_ptr(),
            private_data_len: private_data.len() as u8,
            responder_resources: conn.responder_resources,
            initiator_depth: conn.initiator_depth,
            flow_control: 1,
            retry_count: conn.retry_count,
            rnr_retry_count: conn.rnr_retry,
            srq: has_srq.into(),
            qp_num: qp_number,
        };
        // SAFETY: `self` owns the identifier, and it is on a device. The private data has at least
        // the length that is passed, and the proxy keeps it within what librdmacm's command holds.
        let code = unsafe {
            match step {
                Step::CONNECT => (api.rdma_connect)(id, &param),
                Step::ACCEPT => (api.rdma_accept)(id, &param),
                Step::REJECT => (api.rdma_reject)(id, param.private_data, param.private_data_len),
                Step::ESTABLISH => (api.rdma_establish)(id),
                Step::DISCONNECT => (api.rdma_disconnect)(id),
                _ => libc::EINVAL,
            }
        };
        done(&format!("rdma_{step}"), code)
    }

    /// The events about `group` will bring `token`.
    pub fn join_multicast(&mut self, group: IpAddr, send_only: bool, token: usize) -> Result<()> {
        let (id, address) = (self.on_device()?, SocketAddrAny::from(SocketAddr::new(group, 0)));
        let attr = rdma_cm_join_mc_attr_ex {
            comp_mask: RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
            join_flags: match send_only {
                true => RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER,
                false => RDMA_MC_JOIN_FLAG_FULLMEMBER,
            },
            addr: address.as_ptr().cast(),
        };
        // SAFETY: `self` owns the identifier, the address is whole for its family, and librdmacm
        // only hands the token back.
        let code = unsafe { (self.channel.api.rdma_join_multicast_ex)(id, &attr, token) };
        done(&format!("joining {group}"), code)
    }

    pub fn leave_multicast(&mut self, group: IpAddr) -> Result<()> {
        let address = SocketAddrAny::from(SocketAddr::new(group, 0));
        let leave = self.channel.api.rdma_leave_multicast;
        // SAFETY: `self` owns the identifier, and the address is whole for its family.
        done(&format!("leaving {group}"), unsafe { leave(self.pointer, address.as_ptr().cast()) })
    }
}

impl Drop for HostId {
    fn drop(&mut self) {
        // SAFETY: `self` owns the identifier, and its channel is still open.
        unsafe { (self.channel.api.rdma_destroy_id)(self.pointer) };
    }
}
