//! Giving events to the program. As in rdma-core, the thread that takes an event also does what it
//! calls for: it changes the queue pair's state, or wraps a new request.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_int};
use core::mem::replace;
use core::ptr::{null, null_mut};

use kernel_verbs::raw::cm::{self, CmEventKind as Kind, PortSpace};
use kernel_verbs::{Errno, Error, QpState};

use super::id::{Channel, Id, Queued, Unacknowledged};
use super::sys::*;
use crate::failure::{Failure, INVALID, Result, or_minus_one, write};
use crate::system::Process;
use crate::verbs;

/// `rdma_cm_event`, in a box that `rdma_ack_cm_event` frees.
#[repr(C)]
struct Event {
    c: rdma_cm_event,
    process: Process,
    private_data: Vec<u8>,
    /// A request counts against its listener.
    _unacknowledged: Unacknowledged,
}

/// The next event of `channel`, which the caller must acknowledge.
pub(super) fn take(channel: &Channel) -> Result<*mut rdma_cm_event> {
    loop {
        let count = |queued: Queued| (queued.id.delay_destruction(), queued);
        let (unacknowledged, Queued { id, event }) = channel.queue.pop(count)?;
        let mut c = rdma_cm_event { id: id.as_c(), ..Default::default() };
        let private_data = match event {
            Ok(event) => Ok(id.process(event, &mut c)),
            Err(error @ Error::Lost(_)) => {
                _ = Failure::from(error);
                c.event = Kind::DEVICE_REMOVAL.0;
                Ok(Some(Vec::new()))
            }
            Err(error) => Err(Failure::from(error)),
        };
        id.fetch_next_event();
        if let Some(private_data) = private_data? {
            let process = Process::current();
            let event = Event { c, process, private_data, _unacknowledged: unacknowledged };
            return Ok(Box::into_raw(Box::new(event)).cast());
        }
    }
}

impl Id {
    /// Acts on `event`, and describes it in `c`. Returns the private data that `c` points to, or
    /// `None` if the program is not to see the event.
    fn process(&self, mut event: cm::Event, c: &mut rdma_cm_event) -> Option<Vec<u8>> {
        (c.event, c.status) = (event.kind.0, event.status);
        c.param = self.param_of(&event);
        let (has_qp, has_failed) = self.edit(|c, state| (!c.qp.is_null(), state.has_failed));
        let (outcome, kind_of_failure) = match event.kind {
            Kind::ADDRESS_RESOLVED => (self.query_addresses(), Kind::ADDRESS_ERROR),
            Kind::ROUTE_RESOLVED => (self.query_route(), Kind::ROUTE_ERROR),
            Kind::CONNECT_REQUEST => {
                c.listen_id = replace(&mut c.id, self.wrap_request(&mut event).ok()?);
                return Some(event.private_data);
            }
            Kind::CONNECT_RESPONSE if has_qp => {
                c.event = Kind::ESTABLISHED.0;
                (self.finish_handshake(), Kind::CONNECT_ERROR)
            }
            Kind::REJECTED | Kind::DISCONNECTED if has_failed => return None,
            Kind::REJECTED => {
                self.flush_qp();
                return Some(event.private_data);
            }
            Kind::MULTICAST_JOIN | Kind::MULTICAST_ERROR => {
                let ip = event.peer?.ip();
                let group = self.edit(|_, state| state.groups.get(&ip).copied())?;
                c.param.ud.private_data = group.context;
                if event.kind == Kind::MULTICAST_ERROR || !has_qp || group.is_send_only {
                    return Some(event.private_data);
                }
                (self.attach(ip, event.address), Kind::MULTICAST_ERROR)
            }
            _ => return Some(event.private_data),
        };
        if let Err(Failure(errno)) = outcome {
            (c.event, c.status) = (kind_of_failure.0, -errno.0.cast_signed());
        }
        Some(event.private_data)
    }

    fn param_of(&self, event: &cm::Event) -> event_param {
        let cm::Event { qp_number: qp_num, qkey, param, private_data: data, .. } = event;
        let private_data = if data.is_empty() { null() } else { data.as_ptr().cast() };
        let private_data_len = data.len() as u8;
        let mut both = rdma_cm_event::default().param;
        if self.is_datagram() {
            let (ah_attr, qp_num, qkey) = (event.address.into(), *qp_num, *qkey);
            both.ud = rdma_ud_param { private_data, private_data_len, ah_attr, qp_num, qkey };
        } else {
            both.conn = rdma_conn_param {
                private_data,
                private_data_len,
                responder_resources: param.responder_resources,
                initiator_depth: param.initiator_depth,
                flow_control: 0,
                retry_count: param.retry_count,
                rnr_retry_count: param.rnr_retry,
                srq: event.has_srq.into(),
                qp_num: *qp_num,
            };
        }
        both
    }

    /// Makes the identifier of a request at this listener. A failure rejects the request.
    fn wrap_request(&self, event: &mut cm::Event) -> Result<*mut rdma_cm_id> {
        let (raw, listener) = (event.request.take().ok_or(INVALID)?, self.c());
        let id = Id::create(raw, PortSpace(listener.ps), self.shared_channel(), listener.context)?;
        // SAFETY: it was created just now, and the program has yet to learn of it.
        unsafe {
            let request = Id::from_c(id)?;
            request.edit(|_, state| state.requested = event.param);
            request.query_route().inspect_err(|_| Id::destroy(id)).map(|()| id)
        }
    }

    fn finish_handshake(&self) -> Result<()> {
        let ready = self.advance_qp(&[QpState::INIT, QpState::RTR, QpState::RTS]);
        ready.and_then(|()| Ok(self.raw.establish()?)).inspect_err(|_| {
            self.flush_qp();
            self.edit(|_, state| state.has_failed = true);
            _ = self.raw.reject(&[]);
        })
    }

    fn attach(&self, ip: core::net::IpAddr, at: kernel_verbs::AddressAttr) -> Result<()> {
        // SAFETY: by the C contract, an identifier's queue pair lives while the identifier names it.
        let errno = unsafe { verbs::ibv_attach_mcast(self.c().qp, &at.dgid.into(), at.dlid) };
        if errno != 0 {
            return Err(Errno(errno.cast_unsigned()).into());
        }
        self.edit(|_, state| state.groups.get_mut(&ip).map(|group| group.attached_at = Some(at)));
        Ok(())
    }

    /// Makes a call that leads to an event. On a synchronous identifier it then waits for that, and
    /// fails if that tells of a failure.
    pub fn complete(&self, call: impl FnOnce() -> Result<()>) -> Result<()> {
        // Another thread may take the event, and destroy the identifier, before the call returns.
        let in_progress = self.delay_destruction();
        let is_synchronous = self.is_synchronous();
        call()?;
        drop(in_progress);
        if !is_synchronous {
            return Ok(());
        }
        let event = self.replace_kept_event()?;
        match (Kind(event.event), event.status) {
            (Kind::DEVICE_REMOVAL, _) => Err(Errno::ENODEV.into()),
            (_, 0) => Ok(()),
            // A positive status is one of InfiniBand's reasons for turning a request down.
            (_, 1..) => Err(Errno::ECONNREFUSED.into()),
            (_, status) => Err(Errno(status.unsigned_abs()).into()),
        }
    }

    /// Waits for the next event of a synchronous identifier, keeps it in `id->event`, and returns a
    /// copy.
    pub fn replace_kept_event(&self) -> Result<rdma_cm_event> {
        self.acknowledge_kept_event();
        // SAFETY: the identifier holds a count of its channel.
        let event = take(unsafe { Channel::from_c(self.c().channel) }?)?;
        self.edit(|c, _| c.event = event);
        // SAFETY: it has not been acknowledged.
        Ok(unsafe { *event })
    }

    pub fn acknowledge_kept_event(&self) {
        let event = self.edit(|c, _| replace(&mut c.event, null_mut()));
        if !event.is_null() {
            // SAFETY: it came from `take`, and the identifier no longer names it.
            unsafe { rdma_ack_cm_event(event) };
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    event: *mut *mut rdma_cm_event,
) -> c_int {
    or_minus_one(|| {
        if event.is_null() {
            return Err(INVALID);
        }
        // SAFETY: the C contract.
        unsafe { write(event, take(Channel::from_c(channel)?)?) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    // SAFETY: by the C contract it came from `take`, as a box that the program now gives up.
    or_minus_one(|| unsafe {
        let event = event.cast::<Event>();
        if event.as_ref().ok_or(INVALID)?.process.is_current() {
            drop(Box::from_raw(event));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_event_str(kind: u32) -> *const c_char {
    const NAMES: [&CStr; 16] = [
        c"RDMA_CM_EVENT_ADDR_RESOLVED",
        c"RDMA_CM_EVENT_ADDR_ERROR",
        c"RDMA_CM_EVENT_ROUTE_RESOLVED",
        c"RDMA_CM_EVENT_ROUTE_ERROR",
        c"RDMA_CM_EVENT_CONNECT_REQUEST",
        c"RDMA_CM_EVENT_CONNECT_RESPONSE",
        c"RDMA_CM_EVENT_CONNECT_ERROR",
        c"RDMA_CM_EVENT_UNREACHABLE",
        c"RDMA_CM_EVENT_REJECTED",
        c"RDMA_CM_EVENT_ESTABLISHED",
        c"RDMA_CM_EVENT_DISCONNECTED",
        c"RDMA_CM_EVENT_DEVICE_REMOVAL",
        c"RDMA_CM_EVENT_MULTICAST_JOIN",
        c"RDMA_CM_EVENT_MULTICAST_ERROR",
        c"RDMA_CM_EVENT_ADDR_CHANGE",
        c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
    ];
    NAMES.get(kind as usize).unwrap_or(&c"UNKNOWN EVENT").as_ptr()
}

#[test]
fn each_name_is_the_header_s_constant_for_its_number() {
    let mut check = crate::sys::check::Check::new("rdma/rdma_cma.h");
    for kind in 0..=Kind::TIMEWAIT_EXIT.0 {
        // SAFETY: it returns a static C string.
        check.equal(unsafe { CStr::from_ptr(rdma_event_str(kind)) }.to_str().unwrap(), kind);
    }
    check.compile();
}
