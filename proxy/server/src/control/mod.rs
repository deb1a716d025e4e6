//! Hypercalls. The body is copied out of the mailbox once, and only the copy is used.

mod addressing;
mod hypercall;
mod memory;
mod queues;
mod teardown;

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use kernel_verbs_abi::command::*;
use kernel_verbs_abi::mailbox::{BODY_BYTES, Call};
use kernel_verbs_abi::{Handle, OLDEST_VERSION, VERSION};
use univerbs_device::{Errno, Error, PortAttr, Result};
use zerocopy::IntoBytes;

use self::hypercall::Hypercall;
pub(crate) use self::teardown::close_all;
use crate::guest::Guest;
use crate::host::Host;
use crate::streams::{JOB_STREAM, Stream};
use crate::violation::Violation;

/// A hypercall that keeps other guests waiting for longer is followed by as long a rest.
const CHEAP_CALL: Duration = Duration::from_micros(100);

/// Carries out `call`, and posts the reply. A call that is deferred comes here once more.
#[inline(never)]
pub(crate) fn serve(
    host: &mut Host,
    guest: &mut Guest,
    call: Call,
) -> std::result::Result<(), Violation> {
    if call.length > BODY_BYTES as u64 {
        return Err(format!("a hypercall of {} bytes", call.length));
    } else if !guest.greeted && call.verb != Verb::HELLO {
        return Err(format!("hypercall {} before the handshake", call.verb.0));
    }
    let (reply, cost) = match (call.verb, call.length) {
        _ if let Some(deferred) = guest.schedule.deferred.take() => {
            ((deferred.remainder)(host, guest), None)
        }
        // It is the hypercall data path's post and poll, so it is not timed, and must be cheap.
        (Verb::DRAIN, 0) => (Ok(Vec::new()), None),
        (Verb::DRAIN, length) => {
            (Err(Error::invalid(format!("DRAIN has no body, and got {length} bytes"))), None)
        }
        (verb, length) => {
            let (began, mut body) = (Instant::now(), vec![0; length as usize]);
            guest.mailbox.read_body(0, &mut body);
            if let Some(trace) = &mut guest.trace {
                trace.begin_call(verb, &body, guest.contexts.get(call.context));
            }
            let (context, reply_tail) = (call.context, Vec::new());
            let hypercall = Hypercall { host, guest, context, tail: &body, reply_tail };
            (hypercall.dispatch(verb), Some(began.elapsed()))
        }
    };
    if guest.schedule.deferred.is_some() {
        return Ok(());
    } else if let Some(trace) = &mut guest.trace {
        trace.end_call(call.verb, &reply);
    }
    match reply {
        Ok(reply) => guest.mailbox.post_reply(call.sequence, Errno(0), &reply),
        // Zero would pass for success.
        Err(Error { errno, hint }) => {
            guest.mailbox.post_reply(call.sequence, errno.max(Errno::EPERM), hint.as_bytes());
        }
    }
    guest.traffic.hypercalls += 1;
    guest.schedule.end_call(call, cost.filter(|&cost| host.guest_count > 1 && cost > CHEAP_CALL));
    Ok(())
}

impl Hypercall<'_> {
    fn dispatch(self, verb: Verb) -> Result<Vec<u8>> {
        match verb {
            Verb::HELLO => self.run(Self::hello),
            Verb::READ_CLOCK => {
                self.run(|this, ReadClock {}| Ok(this.host.epoch.elapsed().as_nanos() as u64))
            }
            Verb::OPEN => self.run(Self::open),
            Verb::OPEN_RING => self.run(Self::open_ring),
            Verb::DESTROY => self.run(Self::destroy),
            Verb::QUERY_DEVICE => {
                self.run(|this, QueryDevice {}| Ok(this.host.quotas.lower(&*this.host.device).0))
            }
            Verb::QUERY_PORT => self.run(|this, QueryPort { port }| {
                let (context, port) = this.port(port)?;
                let has_paths = this.guest.paths.has_paths_from(port).into();
                Ok(PortAttr { has_paths, ..this.host.device.query_port(context, port)? })
            }),
            Verb::QUERY_GID => self.run(|this, QueryGid { port, index }| {
                let (context, port) = this.port(port)?;
                this.host.device.query_gid(context, port, index)
            }),
            Verb::QUERY_PKEY => self.run(|this, QueryPkey { port, index }| {
                let (context, port) = this.port(port)?;
                this.host.device.query_pkey(context, port, index)
            }),
            Verb::ALLOC_PD => self.run(Self::alloc_pd),
            Verb::REGISTER_MEMORY => self.run(Self::register),
            Verb::SWAP_KEYS => self.run(Self::swap_keys),
            Verb::ALLOC_WINDOW => self.run(Self::alloc_window),
            Verb::ALLOC_TYPE_1_WINDOW => self.run(Self::alloc_type_1_window),
            Verb::CREATE_CQ => self.run(Self::create_cq),
            Verb::RESIZE_CQ => self.run(Self::resize_cq),
            Verb::WATCH_CQ => self.run(Self::watch_cq),
            Verb::CREATE_QP => self.run(Self::create_qp),
            Verb::MODIFY_QP => self.run(Self::modify_qp),
            Verb::QUERY_QP => self.run(|this, QueryQp { qp }| {
                let qp = this.context()?.qp(qp)?.id;
                this.host.device.query_qp(qp)
            }),
            Verb::CREATE_SRQ => self.run(Self::create_srq),
            Verb::SET_SRQ_LIMIT => self.run(|this, SetSrqLimit { srq, limit }| {
                let srq = this.context()?.srq(srq)?;
                this.host.device.set_srq_limit(srq, limit)
            }),
            Verb::QUERY_SRQ => self.run(|this, QuerySrq { srq }| {
                let srq = this.context()?.srq(srq)?;
                this.host.device.query_srq(srq)
            }),
            Verb::CREATE_AH => self.run(Self::create_ah),
            Verb::ATTACH_MULTICAST => self.run(Self::attach_multicast),
            Verb::DETACH_MULTICAST => self.run(Self::detach_multicast),
            Verb::NEXT_EVENT => self.run(Self::next_event),
            Verb::QUERY_JOB => self.run(|this, QueryJob {}| {
                let (rank, size) = this.guest.rank.map_or((0, 1), |rank| (rank.number, rank.size));
                Ok(JobAttr { rank, size, stream: JOB_STREAM.into() })
            }),
            Verb::OPEN_STREAM => self.run(|this, OpenStream { stream }| {
                if granted(this.guest, stream)?.open(&this.host.poller)? {
                    this.guest.mailbox.closed_streams().fetch_and(!(1 << stream), Relaxed);
                }
                Ok(())
            }),
            Verb::READ_STREAM => self.run(|this, ReadStream { stream, length }| {
                granted(this.guest, stream)?.read(length as usize, &mut this.reply_tail)
            }),
            Verb::WRITE_STREAM => self
                .run(|this, WriteStream { stream }| granted(this.guest, stream)?.write(this.tail)),
            Verb::CLOSE_STREAM => {
                self.run(|this, CloseStream { stream }| granted(this.guest, stream)?.shut_down())
            }
            Verb::CM_RESOLVE => self.run(Self::cm_resolve),
            Verb::CM_LISTEN => self.run(Self::cm_listen),
            Verb::CM_QP_ATTR => self.run(Self::cm_qp_attr),
            Verb::CM_STEP => self.run(Self::cm_step),
            Verb::CM_NEXT_EVENT => self.run(Self::cm_next_event),
            Verb::CM_GET_ADDR_INFO => self.run(Self::cm_get_addr_info),
            Verb::CM_CREATE_ID => self.run(Self::cm_create_id),
            Verb::CM_BIND_ADDR => self.run(Self::cm_bind_addr),
            Verb::CM_RESOLVE_ADDR => self.run(Self::cm_resolve_addr),
            Verb::CM_RESOLVE_ROUTE => self.run(Self::cm_resolve_route),
            Verb::CM_LISTEN_ON => self.run(Self::cm_listen_on),
            Verb::CM_QUERY_ID => self.run(Self::cm_query_id),
            Verb::CM_SET_OPTION => self.run(Self::cm_set_option),
            Verb::CM_JOIN_MULTICAST => self.run(Self::cm_join_multicast),
            Verb::CM_LEAVE_MULTICAST => self.run(Self::cm_leave_multicast),
            Verb::CM_GET_EVENT => self.run(Self::cm_get_event),
            Verb::RESOLVE_PATH => self.run(Self::resolve_path),
            Verb(number) => Err(Error::new(
                Errno::EOPNOTSUPP,
                format!("this proxy lacks hypercall {number}: upgrade it"),
            )),
        }
    }

    fn run<C: Command>(
        mut self,
        handler: impl FnOnce(&mut Self, C) -> Result<C::Reply>,
    ) -> Result<Vec<u8>> {
        let (command, _) = C::read_from_prefix(self.tail).map_err(|_| {
            Error::invalid(format!(
                "the command has {} of its {} bytes",
                self.tail.len(),
                size_of::<C>()
            ))
        })?;
        self.tail = self.tail.get(tail_offset::<C>()..).unwrap_or_default();
        let mut reply = handler(&mut self, command)?.as_bytes().to_vec();
        if !self.reply_tail.is_empty() {
            reply.resize(tail_offset::<C::Reply>(), 0);
            reply.append(&mut self.reply_tail);
        }
        Ok(reply)
    }

    fn hello(&mut self, Hello { version, probe_address, probe_value }: Hello) -> Result<()> {
        if !(OLDEST_VERSION.into()..=VERSION.into()).contains(&version) {
            let hint = format!(
                "the guest has ABI version {version} and the proxy serves {OLDEST_VERSION} to {VERSION}"
            );
            return Err(Error::new(Errno::EPROTO, hint));
        }
        if self.guest.ram.read_word(probe_address).ok() != Some(probe_value) {
            let hint = format!(
                "the guest and the proxy do not see the same memory at physical address {probe_address:#x}: \
                 both must map one RAM file, shared"
            );
            return Err(Error::new(Errno::EFAULT, hint));
        }
        self.guest.greeted = true;
        self.guest.forget_sleeps();
        Ok(())
    }

    fn next_event(&mut self, NextEvent {}: NextEvent) -> Result<Event> {
        let context = self.context()?;
        while let Some(event) = context.events.pop_front() {
            let general = matches!(event.subject, ObjectKind::CONTEXT | ObjectKind::PORT);
            if general || context.objects.get(Handle { bits: event.object }).is_some() {
                return Ok(event);
            }
        }
        Err(Error::new(Errno::EAGAIN, ""))
    }
}

fn granted(guest: &mut Guest, stream: u32) -> Result<&mut Stream> {
    let count = guest.streams.len().saturating_sub(guest.rank.iter().len());
    let is_of_job = guest.rank.is_some() && stream == u32::from(JOB_STREAM);
    let index =
        if is_of_job { Some(count) } else { Some(stream as usize).filter(|&it| it < count) };
    index.and_then(|index| guest.streams.get_mut(index)).ok_or_else(|| {
        let hint = format!(
            "stream {stream} is not among the {count} that were granted: see --listen and --connect"
        );
        Error::new(Errno::EACCES, hint)
    })
}
