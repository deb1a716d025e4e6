//! Hypercalls that work by address: the connection manager and the path cache. Everything that
//! [`ConnectionManager`] is promised is checked here.

mod grants;

use std::net::{Ipv4Addr, SocketAddr};

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::addressing::*;
use kernel_verbs_abi::command::{Destroy, ObjectKind};
use univerbs_device::{
    AddressAttr, CmId, ConnectionManager, Errno, Error, QpAttrMask, QpState, QpType, Result,
    StepParam,
};

use self::grants::Grants;
use super::hypercall::Hypercall;
use crate::context::Body;
use crate::quota::Usage;

const MAX_NAME_BYTES: usize = 255;
/// What a request that waits at a listener costs the host.
const REQUEST_BYTES: u64 = 1 << 10;
/// As on Linux.
const DEFAULT_BACKLOG: u32 = 1024;
/// For the hypercalls that name no timeout.
const DEFAULT_TIMEOUT_MS: u32 = 5000;
const MAX_TIMEOUT_MS: u32 = 60_000;
/// A resolution that fails can be tried again, and each try queues an event.
const MAX_UNTAKEN_EVENTS: usize = 4;

fn name_in(tail: &[u8]) -> Result<&str> {
    let name = str::from_utf8(tail).ok().filter(|name| name.len() <= MAX_NAME_BYTES);
    name.ok_or_else(|| Error::invalid(format!("a name is UTF-8 of at most {MAX_NAME_BYTES} bytes")))
}

fn decode(address: SocketAddress) -> Result<SocketAddr> {
    let malformed = || Error::invalid(format!("this is no IPv{} address", address.version));
    address.get().ok_or_else(malformed)
}

fn check_backlog(backlog: u32) -> Result<u32> {
    if !(1..=MAX_BACKLOG).contains(&backlog) {
        return Err(Error::invalid(format!("the backlog is {backlog}, not 1 to {MAX_BACKLOG}")));
    }
    Ok(backlog)
}

impl Hypercall<'_> {
    pub(super) fn cm_get_addr_info(&mut self, ask: CmGetAddrInfo) -> Result<SocketAddress> {
        let ip = self.grants().look_up(name_in(self.tail)?, ask.passive != 0)?;
        Ok(SocketAddr::new(ip, 0).into())
    }

    pub(super) fn cm_create_id(&mut self, CmCreateId { port_space }: CmCreateId) -> Result<Handle> {
        if !matches!(port_space, PortSpace::TCP | PortSpace::UDP) {
            let hint = format!("port space {:#x} is unsupported: use TCP or UDP", port_space.0);
            return Err(Error::new(Errno::EOPNOTSUPP, hint));
        }
        let (context, cookie) = (self.context()?.id, self.next_cookie()?);
        self.afford(Usage::OBJECT)?;
        let id = self.manager().create_id(context, port_space, cookie)?;
        self.insert(Body::Cm(id), &[], Usage::OBJECT)
    }

    pub(super) fn cm_query_id(&mut self, CmQueryId { id }: CmQueryId) -> Result<CmIdAttr> {
        let id = self.context()?.cm(id)?;
        Ok(self.manager().query_id(id))
    }

    pub(super) fn cm_set_option(&mut self, command: CmSetOption) -> Result<()> {
        let CmSetOption { id, option, value } = command;
        let id = self.context()?.cm(id)?;
        let most = match (option, self.port_space(id)) {
            (CmOption::TYPE_OF_SERVICE, _) => u8::MAX,
            (CmOption::REUSE_ADDRESS | CmOption::AF_ONLY, _) => 1,
            (CmOption::ACK_TIMEOUT, PortSpace::TCP) => 31,
            (CmOption::ACK_TIMEOUT, _) => return Err(Error::invalid("UD has no ACK timeout")),
            _ => {
                return Err(Error::new(
                    Errno::EOPNOTSUPP,
                    format!("there is no option {}", option.0),
                ));
            }
        };
        match u8::try_from(value) {
            Ok(value) if value <= most => self.manager().set_option(id, option, value),
            _ => Err(Error::invalid(format!("\"{option}\" is {value}, and at most {most}"))),
        }
    }

    pub(super) fn cm_bind_addr(&mut self, CmBindAddr { id, address }: CmBindAddr) -> Result<()> {
        let (id, address) = (self.context()?.cm(id)?, decode(address)?);
        self.grants().check_bind(address)?;
        self.manager().bind_addr(id, address)
    }

    pub(super) fn cm_listen_on(&mut self, command: CmListenOn) -> Result<()> {
        let CmListenOn { id: handle, backlog } = command;
        let id = self.context()?.cm(handle)?;
        let backlog = check_backlog(if backlog == 0 { DEFAULT_BACKLOG } else { backlog })?;
        let usage = Usage { queue_bytes: u64::from(backlog) * REQUEST_BYTES, ..Usage::default() };
        self.afford(usage)?;
        // A bind to port 0 takes less of a grant than listening does, so this checks again.
        let bound = self.manager().query_id(id).local.get();
        let address = bound.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into());
        self.grants().check_listen(address)?;
        if bound.is_none() {
            self.manager().bind_addr(id, address)?;
        }
        self.manager().listen(id, backlog)?;
        self.manager().state(id).is_listening = true;
        self.charge_to(handle, usage)
    }

    pub(super) fn cm_resolve_addr(&mut self, command: CmResolveAddr) -> Result<()> {
        let (id, peer) = (self.id_to_resolve(command.id)?, decode(command.address)?);
        self.grants().check_destination(peer)?;
        self.manager().resolve_addr(id, peer, command.timeout_ms.clamp(1, MAX_TIMEOUT_MS))
    }

    pub(super) fn cm_resolve_route(&mut self, command: CmResolveRoute) -> Result<()> {
        let id = self.id_to_resolve(command.id)?;
        self.manager().resolve_route(id, command.timeout_ms.clamp(1, MAX_TIMEOUT_MS))
    }

    pub(super) fn cm_qp_attr(&mut self, CmQpAttr { id, state }: CmQpAttr) -> Result<QpChange> {
        let id = self.context()?.cm(id)?;
        let states = [QpState::INIT, QpState::RTR, QpState::RTS];
        let known = states.into_iter().find(|known| u32::from(known.0) == state);
        let state =
            known.ok_or_else(|| Error::invalid(format!("no connection needs state {state}")))?;
        let mut change = self.manager().init_qp_attr(id, state)?;
        if change.mask.contains(QpAttrMask::ADDRESS)
            && let Some(path) = self.apply_cached_path(&mut change.attr.address)
        {
            change.attr.path_mtu = change.attr.path_mtu.min(path.mtu);
        }
        Ok(change)
    }

    pub(super) fn cm_step(&mut self, CmStep { id, step, qp, param }: CmStep) -> Result<()> {
        let id = self.context()?.cm(id)?;
        let space = self.port_space(id);
        let transport = match (space, step) {
            (PortSpace::TCP, Step::CONNECT | Step::ACCEPT) => Some(QpType::RC),
            (PortSpace::UDP, Step::ACCEPT) => Some(QpType::UD),
            (PortSpace::TCP, Step::REJECT | Step::ESTABLISH | Step::DISCONNECT)
            | (PortSpace::UDP, Step::CONNECT | Step::REJECT) => None,
            _ => return Err(Error::invalid(format!("the {space} port space has no step {step}"))),
        };
        let (length, most) = (self.tail.len(), step.data_bytes(space));
        if length > most {
            let article = if matches!(step, Step::ACCEPT | Step::ESTABLISH) { "an" } else { "a" };
            let hint =
                format!("{length} bytes of private data, and {article} {step} carries {most}");
            return Err(Error::invalid(hint));
        }
        let mut param = StepParam { conn: param, private_data: self.tail, ..StepParam::default() };
        if let Some(transport) = transport {
            // The number is the proxy's, so that no guest can offer another's queue pair.
            let qp = self.context()?.qp(qp)?;
            if qp.transport != transport {
                let found = qp.transport;
                let hint = format!("connecting a {found} QP is unsupported: use {transport}");
                return Err(Error::new(Errno::EOPNOTSUPP, hint));
            }
            (param.qp_number, param.has_srq) = (qp.number, qp.has_srq);
        }
        self.manager().step(id, step, &param)
    }

    pub(super) fn cm_join_multicast(&mut self, command: CmJoinMulticast) -> Result<()> {
        let (id, group) = (self.context()?.cm(command.id)?, decode(command.group)?.ip());
        if self.port_space(id) != PortSpace::UDP || !group.is_multicast() {
            let hint = format!("joining {group} takes a multicast address and the UDP port space");
            return Err(Error::invalid(hint));
        }
        self.grants().check_destination((group, 0).into())?;
        self.afford(Usage::OBJECT)?;
        self.manager().join_multicast(id, group, command.send_only != 0)?;
        self.charge_to(command.id, Usage::OBJECT)
    }

    pub(super) fn cm_leave_multicast(&mut self, command: CmLeaveMulticast) -> Result<()> {
        let (id, group) = (self.context()?.cm(command.id)?, decode(command.group)?.ip());
        self.manager().leave_multicast(id, group)?;
        if let Some(object) = self.context()?.objects.get_mut(command.id) {
            object.usage.subtract(Usage::OBJECT);
        }
        self.refund(Usage::OBJECT);
        Ok(())
    }

    pub(super) fn cm_get_event(&mut self, CmGetEvent { id }: CmGetEvent) -> Result<CmEventRecord> {
        let id = self.context()?.cm(id)?;
        // A request that the guest cannot afford stays at its listener.
        if self.manager().state(id).events.front().is_some_and(|event| event.request.is_some()) {
            self.afford(Usage::OBJECT)?;
        }
        let event = self.manager().state(id).events.pop_front();
        let event = event.ok_or_else(|| Error::new(Errno::EAGAIN, ""))?;
        let mut record = event.record;
        if let Some(request) = event.request {
            let cookie = self.next_cookie()?;
            self.manager().state(request).cookie = Some(cookie);
            record.request = self.insert(Body::Cm(request), &[], Usage::OBJECT)?;
        }
        self.apply_cached_path(&mut record.address);
        self.reply_tail = event.private_data;
        Ok(record)
    }

    pub(super) fn resolve_path(&mut self, ResolvePath { port }: ResolvePath) -> Result<PathRecord> {
        self.guest.paths.resolve(port.try_into().unwrap_or(0), name_in(self.tail)?)
    }

    fn manager(&mut self) -> &mut dyn ConnectionManager {
        self.host.device.connections()
    }

    fn grants(&self) -> Grants<'_> {
        Grants { list: &self.guest.grants, any_address: self.guest.any_address }
    }

    fn port_space(&mut self, id: CmId) -> PortSpace {
        self.manager().state(id).port_space
    }

    fn id_to_resolve(&mut self, handle: Handle) -> Result<CmId> {
        let id = self.context()?.cm(handle)?;
        let untaken = self.manager().state(id).events.len();
        if untaken >= MAX_UNTAKEN_EVENTS {
            let hint = format!("the identifier has {untaken} events: take those first");
            return Err(Error::new(Errno::EBUSY, hint));
        }
        Ok(id)
    }

    /// Charges `usage` until the identifier is destroyed.
    fn charge_to(&mut self, id: Handle, usage: Usage) -> Result<()> {
        if let Some(object) = self.context()?.objects.get_mut(id) {
            object.usage.add(usage);
        }
        self.charge(usage);
        Ok(())
    }

    /// Gives `address` the service level and rate of the preloaded path, if there is one.
    fn apply_cached_path(&self, address: &mut AddressAttr) -> Option<PathRecord> {
        let path = self.guest.paths.by_lid(address.port, address.dlid).ok()?;
        (address.sl, address.static_rate) = (path.address.sl, path.address.static_rate);
        Some(path)
    }
}

/// The short forms, each of which stands for several of the hypercalls above.
impl Hypercall<'_> {
    pub(super) fn cm_resolve(&mut self, CmResolve { port }: CmResolve) -> Result<Handle> {
        let address = self.named_address(port, false)?.into();
        self.with_new_id(|this, id| {
            this.cm_resolve_addr(CmResolveAddr { id, timeout_ms: DEFAULT_TIMEOUT_MS, address })
        })
    }

    pub(super) fn cm_listen(&mut self, CmListen { backlog, port, .. }: CmListen) -> Result<Handle> {
        let (address, backlog) = (self.named_address(port, true)?.into(), check_backlog(backlog)?);
        self.with_new_id(|this, id| {
            this.cm_bind_addr(CmBindAddr { id, address })?;
            this.cm_listen_on(CmListenOn { id, backlog })
        })
    }

    pub(super) fn cm_next_event(&mut self, CmNextEvent { id }: CmNextEvent) -> Result<CmEvent> {
        loop {
            let event = CmEvent::from(self.cm_get_event(CmGetEvent { id })?);
            if event.kind == CmEventKind::ADDRESS_RESOLVED {
                let route = CmResolveRoute { id, timeout_ms: DEFAULT_TIMEOUT_MS };
                if let Err(Error { errno, .. }) = self.cm_resolve_route(route) {
                    let status = -errno.0.cast_signed();
                    return Ok(CmEvent { kind: CmEventKind::ROUTE_ERROR, status, ..event });
                }
            } else if event.kind <= CmEventKind::DEVICE_REMOVAL {
                return Ok(event);
            }
        }
    }

    fn named_address(&self, port: u16, listens: bool) -> Result<SocketAddr> {
        let host = name_in(self.tail)?;
        if port == 0 {
            return Err(Error::invalid("the port is 0, and ports start at 1"));
        }
        Ok(SocketAddr::new(self.grants().look_up(host, listens)?, port))
    }

    /// Creates an identifier, and keeps it if `start` succeeds.
    fn with_new_id(
        &mut self,
        start: impl FnOnce(&mut Self, Handle) -> Result<()>,
    ) -> Result<Handle> {
        let id = self.cm_create_id(CmCreateId { port_space: PortSpace::TCP })?;
        let destroy = Destroy { kind: ObjectKind::CM_ID, object: id };
        start(self, id).inspect_err(|_| _ = self.destroy(destroy)).map(|()| id)
    }
}
