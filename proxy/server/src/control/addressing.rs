//! Hypercalls that work by address. A guest reaches only the addresses that it was granted.

use std::net::{IpAddr, SocketAddr};

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::addressing::*;

use super::Hypercall;
use crate::Grant;
use crate::context::Body;
use crate::quota::Usage;
use univerbs_device::{Errno, Error, QpAttrMask, QpState, QpType, Result, StepParam};

const MAX_NAME_BYTES: usize = 255;
/// What a request that waits at a listener costs the host.
const REQUEST_BYTES: u64 = 1 << 10;

fn name_in(tail: &[u8]) -> Result<&str> {
    let name = str::from_utf8(tail).ok().filter(|name| name.len() <= MAX_NAME_BYTES);
    name.ok_or_else(|| Error::invalid(format!("a name is UTF-8 of at most {MAX_NAME_BYTES} bytes")))
}

impl Hypercall<'_> {
    /// The address that the tail and `port` name, if the guest may use it in this way.
    fn granted_address(&self, port: u16, listens: bool) -> Result<SocketAddr> {
        let host = name_in(self.tail)?;
        let ip = host.parse::<IpAddr>().ok();
        let allows = |grant: &&Grant| {
            let is_named = Some(grant.ip) == ip || grant.name.eq_ignore_ascii_case(host);
            is_named && grant.listens == listens && grant.port.is_none_or(|only| only == port)
        };
        match self.guest.grants.iter().find(allows) {
            _ if port == 0 => Err(Error::invalid("the port is 0, and ports start at 1")),
            Some(grant) => Ok(SocketAddr::new(grant.ip, port)),
            None => {
                let flag = if listens { "--cm-listen" } else { "--cm-connect" };
                let hint =
                    format!("{host:?} port {port} was not granted to this guest: see {flag}");
                Err(Error::new(Errno::EACCES, hint))
            }
        }
    }

    pub(super) fn cm_resolve(&mut self, CmResolve { port }: CmResolve) -> Result<Handle> {
        let (context, peer) = (self.context()?.id, self.granted_address(port, false)?);
        self.afford(Usage::OBJECT)?;
        let id = self.host.device.connections().resolve(context, peer)?;
        self.insert(Body::Cm { id, listens: false }, &[], Usage::OBJECT)
    }

    pub(super) fn cm_listen(&mut self, CmListen { backlog, port, .. }: CmListen) -> Result<Handle> {
        let (context, address) = (self.context()?.id, self.granted_address(port, true)?);
        if !(1..=MAX_BACKLOG).contains(&backlog) {
            return Err(Error::invalid(format!(
                "the backlog is {backlog}, not 1 to {MAX_BACKLOG}"
            )));
        }
        let usage = Usage { queue_bytes: u64::from(backlog) * REQUEST_BYTES, ..Usage::OBJECT };
        self.afford(usage)?;
        let id = self.host.device.connections().listen(context, address, backlog)?;
        self.insert(Body::Cm { id, listens: true }, &[], usage)
    }

    pub(super) fn cm_qp_attr(&mut self, CmQpAttr { id, state }: CmQpAttr) -> Result<QpChange> {
        let (id, _) = self.context()?.cm(id)?;
        let states = [QpState::INIT, QpState::RTR, QpState::RTS];
        let known = states.into_iter().find(|known| u32::from(known.0) == state);
        let state =
            known.ok_or_else(|| Error::invalid(format!("no connection needs state {state}")))?;
        let mut change = self.host.device.connections().qp_change(id, state)?;
        let address = &mut change.attr.address;
        if change.mask.contains(QpAttrMask::ADDRESS)
            && let Ok(path) = self.guest.paths.by_lid(address.port, address.dlid)
        {
            (address.sl, address.static_rate) = (path.address.sl, path.address.static_rate);
            change.attr.path_mtu = change.attr.path_mtu.min(path.mtu);
        }
        Ok(change)
    }

    pub(super) fn cm_step(&mut self, CmStep { id, step, qp, param: terms }: CmStep) -> Result<()> {
        let (id, _) = self.context()?.cm(id)?;
        let mut offer = StepParam { terms, private_data: self.tail, ..StepParam::default() };
        let (length, most) = (self.tail.len(), step.data_bytes());
        if length > most {
            let hint = format!("{length} bytes of private data, and a {step} carries {most}");
            return Err(Error::invalid(hint));
        } else if matches!(step, Step::CONNECT | Step::ACCEPT) {
            // The number is the proxy's, so that no guest can offer another's queue pair.
            let qp = self.context()?.qp(qp)?;
            if qp.transport != QpType::RC {
                let hint = format!("connecting a {} QP is unsupported: use RC", qp.transport);
                return Err(Error::new(Errno::EOPNOTSUPP, hint));
            }
            (offer.qp_number, offer.has_srq) = (qp.number, qp.has_srq);
        }
        self.host.device.connections().step(id, step, &offer)
    }

    pub(super) fn cm_next_event(&mut self, CmNextEvent { id }: CmNextEvent) -> Result<CmEvent> {
        let (id, listens) = self.context()?.cm(id)?;
        if listens {
            self.afford(Usage::OBJECT)?;
        }
        let news = self.host.device.connections().get_event(id);
        let mut news = news.ok_or_else(|| Error::new(Errno::EAGAIN, ""))?;
        if let Some(id) = news.request {
            news.event.request =
                self.insert(Body::Cm { id, listens: false }, &[], Usage::OBJECT)?;
        }
        self.reply_tail = news.private_data;
        Ok(news.event)
    }

    pub(super) fn resolve_path(&mut self, ResolvePath { port }: ResolvePath) -> Result<PathRecord> {
        self.guest.paths.resolve(port.try_into().unwrap_or(0), name_in(self.tail)?)
    }
}
