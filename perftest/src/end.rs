//! One end of a benchmark: its own domain, queues and memory, and connecting them.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::net::Ipv6Addr;

use kernel_verbs::state::Init;
use kernel_verbs::time::Instant;
use kernel_verbs::*;

use crate::failure::Result;
use crate::pattern::{Pattern, SHIFTS};
use crate::{Key, MAX_INLINE, Settings, Transport, Verb};

pub(crate) const QKEY: u32 = 0x1111_1111;

pub(crate) type InlineBytes = [u8; MAX_INLINE as usize + SHIFTS];

pub(crate) struct End {
    pub is_client: bool,
    pub cq: CompletionQueue,
    pub srq: Option<SharedReceiveQueue>,
    pub lanes: Vec<Lane>,
    /// What inline messages are taken from, in place of a lane's local area.
    pub inline: InlineBytes,
}

/// One QP with its memory.
pub(crate) struct Lane {
    pub qp: Qp,
    /// What it sends and writes, and where its READs and atomics land.
    pub local: Area,
    /// What the peer reads and writes, and where receives land.
    pub exposed: Area,
    pub ours: Key,
    pub theirs: Key,
}

pub(crate) enum Qp {
    Rc(QueuePair<RC>),
    Uc(QueuePair<UC>),
    Ud(QueuePair<UD>, AddressHandle, u32),
}

#[derive(Clone)]
pub(crate) struct Area {
    pub region: Rc<Region>,
    pub start: usize,
}

/// An end whose peer is not yet known.
pub(crate) struct Unconnected {
    end: End,
    pd: ProtectionDomain,
    lanes: Vec<(NewQp, Area, Area, Key)>,
}

pub(crate) enum NewQp {
    Rc(QueuePair<RC, Init>),
    Uc(QueuePair<UC, Init>),
    Ud(QueuePair<UD>),
}

/// The group on which an end receives: its GID and LID.
fn group(is_client: bool) -> (Gid, u16) {
    let number = 1 + u16::from(is_client);
    (Ipv6Addr::new(0xff12, 0x7562, 0xffff, 0, 0, 0, 0, number).into(), 0xc000 + number)
}

fn areas(pd: &ProtectionDomain, settings: &Settings, access: Access) -> Result<Vec<Area>> {
    let (bytes, qps) = (settings.area_bytes(), settings.qps as usize);
    let per_region = if settings.mr_per_qp { 1 } else { qps };
    let mut areas = Vec::new();
    while areas.len() < qps {
        let region = Rc::new(pd.region(per_region * bytes, access)?);
        areas.extend(
            (0..per_region).map(|index| Area { region: region.clone(), start: index * bytes }),
        );
    }
    Ok(areas)
}

impl Unconnected {
    pub fn new(
        context: &Context,
        port: &Port,
        settings: &Settings,
        is_client: bool,
        pattern: Option<&Pattern>,
    ) -> Result<Self> {
        let Settings { qps, tx_depth, rx_depth, verb, .. } = *settings;
        let (initiates, is_target) =
            (settings.initiates(is_client), settings.initiates(!is_client));
        let (tx_depth, rx_depth) = (
            if initiates { tx_depth } else { 1 },
            if is_target && verb == Verb::Send { rx_depth } else { 0 },
        );
        let pd = context.alloc_pd()?;
        let srq =
            (settings.use_srq && rx_depth > 0).then(|| pd.create_srq(rx_depth, 1)).transpose()?;
        // Room for every request to be flushed, if the device allows; for the signalled ones at least.
        let receives = if srq.is_some() { rx_depth } else { qps * rx_depth };
        let least = qps * tx_depth.div_ceil(settings.cq_moderation) + receives;
        let cq = context
            .create_cq((qps * tx_depth + receives).min(context.device().max_cqe).max(least))?;

        let access = match verb {
            _ if !is_target => Access::empty(),
            Verb::Send => Access::empty(),
            Verb::Write => Access::REMOTE_WRITE,
            Verb::Read => Access::REMOTE_READ,
            Verb::Atomic => Access::REMOTE_ATOMIC,
        };
        // An end that lacks one of the two roles has one set of areas.
        let exposed = areas(&pd, settings, access)?;
        let local = if initiates && is_target {
            areas(&pd, settings, Access::empty())?
        } else {
            exposed.clone()
        };
        let mut inline = [0; _];
        if let Some(pattern) = pattern.map(Pattern::bytes) {
            let sources = match verb {
                Verb::Read if is_target => &exposed[..],
                Verb::Send | Verb::Write if initiates => &local[..],
                _ => &[],
            };
            sources.iter().for_each(|area| area.region.write(area.start, pattern));
            inline.iter_mut().zip(pattern).for_each(|(place, byte)| *place = *byte);
        }

        let mut config = QpConfig::new(&cq);
        config.srq = srq.as_ref();
        config.capacity = QpCapacity {
            max_send_wr: tx_depth,
            max_recv_wr: rx_depth.max(1),
            max_inline_data: settings.inline_size,
            ..config.capacity
        };
        let mut lanes = Vec::new();
        for (local, exposed) in local.into_iter().zip(exposed) {
            let qp = match settings.transport {
                Transport::Rc => NewQp::Rc(pd.create_qp::<RC>(&config)?.init(port, access)?),
                Transport::Uc => NewQp::Uc(pd.create_qp::<UC>(&config)?.init(port, access)?),
                Transport::Ud => NewQp::Ud(pd.create_qp::<UD>(&config)?.activate(port, QKEY)?),
            };
            let qpn = match &qp {
                NewQp::Rc(qp) => qp.number(),
                NewQp::Uc(qp) => qp.number(),
                NewQp::Ud(qp) => qp.number(),
            };
            let Remote { address, rkey } = exposed.region.remote(exposed.start);
            let psn = (Instant::now().ticks().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u32;
            let outstanding_reads = settings.outstanding_reads.into();
            lanes.push((
                qp,
                local,
                exposed,
                Key {
                    address,
                    gid: port.gid,
                    rkey,
                    qpn,
                    psn,
                    lid: port.attr.lid,
                    outstanding_reads,
                },
            ));
        }
        Ok(Self { end: End { is_client, cq, srq, lanes: Vec::new(), inline }, pd, lanes })
    }

    pub fn keys(&self) -> Vec<Key> {
        self.lanes.iter().map(|lane| lane.3).collect()
    }

    pub fn connect(self, port: &Port, settings: &Settings, peers: &[Key]) -> Result<End> {
        let Self { mut end, pd, lanes } = self;
        let most_reads = pd.context().device().max_qp_init_rd_atom.min(u8::MAX.into());
        for ((qp, local, exposed, ours), &theirs) in lanes.into_iter().zip(peers) {
            let (gid, lid) =
                if settings.multicast { group(!end.is_client) } else { (theirs.gid, theirs.lid) };
            let mut address = port.address_of(lid, gid);
            address.is_global |= u8::from(settings.has_gid_index);
            (address.sl, address.traffic_class, address.static_rate) =
                (settings.sl, settings.traffic_class, settings.static_rate);

            let mut connection = Connection::new(port, address, theirs.qpn);
            connection.mtu = Mtu::from_bytes(settings.mtu).unwrap_or(connection.mtu);
            (connection.sq_psn, connection.rq_psn) = (ours.psn, theirs.psn);
            (connection.timeout, connection.retry_count) =
                (settings.qp_timeout, settings.retry_count);
            connection.max_rd_atomic =
                most_reads.min(theirs.outstanding_reads.min(ours.outstanding_reads).into()) as u8;
            connection.max_dest_rd_atomic = settings.outstanding_reads;
            let qp = match qp {
                NewQp::Rc(qp) => Qp::Rc(qp.connect(&connection)?),
                NewQp::Uc(qp) => Qp::Uc(qp.connect(&connection)?),
                NewQp::Ud(qp) if settings.multicast => {
                    let (gid, lid) = group(end.is_client);
                    qp.attach_multicast(gid, lid)?;
                    Qp::Ud(qp, pd.create_ah(&address)?, MULTICAST_QPN)
                }
                NewQp::Ud(qp) => Qp::Ud(qp, pd.create_ah(&address)?, theirs.qpn),
            };
            end.lanes.push(Lane { qp, local, exposed, ours, theirs });
        }
        Ok(end)
    }
}
