//! One end of a benchmark: its own domain, queues and memory, and connecting them.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::net::Ipv6Addr;

use kernel_verbs::cm::Channel;
use kernel_verbs::state::Init;
use kernel_verbs::time::Instant;
use kernel_verbs::*;

use crate::failure::{Result, fail};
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
    /// The MTU and the service level in effect.
    pub path: (Mtu, u8),
    /// With `-R`, what keeps the lanes connected.
    channels: Vec<Channel>,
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
    port: Port,
    access: Access,
    capacity: QpCapacity,
    /// Each lane's local area, and the one that it exposes.
    areas: Vec<(Area, Area)>,
    qps: Vec<(NewQp, Key)>,
}

enum NewQp {
    Rc(QueuePair<RC, Init>),
    Uc(QueuePair<UC, Init>),
    Ud(QueuePair<UD>),
    /// The connection manager has connected it.
    Ready(QueuePair<RC>),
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

        let capacity = QpCapacity {
            max_send_wr: tx_depth,
            max_recv_wr: rx_depth.max(1),
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: settings.inline_size,
        };
        let (lanes, channels, path, qps) = Default::default();
        let end = End { is_client, cq, srq, lanes, inline, path, channels };
        Ok(Self {
            end,
            pd,
            port: *port,
            access,
            capacity,
            areas: local.into_iter().zip(exposed).collect(),
            qps,
        })
    }

    fn create_qp<T: transport::Transport>(
        &self,
    ) -> kernel_verbs::Result<QueuePair<T, state::Reset>> {
        let mut config = QpConfig::new(&self.end.cq);
        (config.srq, config.capacity) = (self.end.srq.as_ref(), self.capacity);
        self.pd.create_qp(&config)
    }

    pub fn new_qp<T: transport::Connected>(&self) -> kernel_verbs::Result<QueuePair<T, Init>> {
        self.create_qp()?.init(&self.port, self.access)
    }

    /// Gives the next lane a queue pair, which is to be connected by its key.
    pub fn add_lane(&mut self, settings: &Settings) -> Result<()> {
        let (qpn, qp) = match settings.transport {
            Transport::Rc => self.new_qp().map(|qp| (qp.number(), NewQp::Rc(qp))),
            Transport::Uc => self.new_qp().map(|qp| (qp.number(), NewQp::Uc(qp))),
            Transport::Ud => {
                self.create_qp()?.activate(&self.port, QKEY).map(|qp| (qp.number(), NewQp::Ud(qp)))
            }
        }?;
        let psn = (Instant::now().ticks().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u32;
        self.qps.push((qp, self.next_key(settings, qpn, psn)));
        Ok(())
    }

    /// Gives the next lane a queue pair that the connection manager has connected.
    pub fn add_connected_lane(
        &mut self,
        settings: &Settings,
        (qp, channel): (QueuePair<RC>, Channel),
    ) -> Result<()> {
        let attr = qp.query()?;
        self.end.path = (attr.path_mtu, attr.address.sl);
        self.end.channels.push(channel);
        let key = self.next_key(settings, qp.number(), attr.sq_psn);
        self.qps.push((NewQp::Ready(qp), key));
        Ok(())
    }

    fn next_key(&self, settings: &Settings, qpn: u32, psn: u32) -> Key {
        let (exposed, outstanding_reads) =
            (&self.areas[self.qps.len()].1, settings.outstanding_reads.into());
        let Remote { address, rkey } = exposed.region.remote(exposed.start);
        Key {
            address,
            gid: self.port.gid,
            rkey,
            qpn,
            psn,
            lid: self.port.attr.lid,
            outstanding_reads,
        }
    }

    pub fn keys(&self) -> Vec<Key> {
        self.qps.iter().map(|qp| qp.1).collect()
    }

    pub fn connect(self, settings: &Settings, peers: &[Key]) -> Result<End> {
        let Self { mut end, pd, ref port, areas, qps, .. } = self;
        let most_reads = pd.context().device().max_qp_init_rd_atom.min(u8::MAX.into());
        for (((qp, ours), (local, exposed)), &theirs) in qps.into_iter().zip(areas).zip(peers) {
            let (gid, lid) =
                if settings.multicast { group(!end.is_client) } else { (theirs.gid, theirs.lid) };
            let mut address = port.address_of(lid, gid);
            address.is_global |= u8::from(settings.has_gid_index);
            address.traffic_class = settings.traffic_class;
            if settings.has_sl {
                address.sl = settings.sl;
            }
            if settings.static_rate != 0 {
                address.static_rate = settings.static_rate;
            }

            let mut connection = Connection::new(port, address, theirs.qpn);
            let agreed = Mtu::from_bytes(settings.mtu).unwrap_or(connection.mtu);
            connection.mtu = if settings.has_mtu { agreed } else { agreed.min(connection.mtu) };
            if !settings.rdma_cm {
                end.path = (connection.mtu, address.sl);
            }
            (connection.sq_psn, connection.rq_psn) = (ours.psn, theirs.psn);
            (connection.timeout, connection.retry_count) =
                (settings.qp_timeout, settings.retry_count);
            connection.max_rd_atomic =
                most_reads.min(theirs.outstanding_reads.min(ours.outstanding_reads).into()) as u8;
            connection.max_dest_rd_atomic = settings.outstanding_reads;
            let qp = match qp {
                NewQp::Ud(_) if settings.size > connection.mtu.bytes() => {
                    fail!(
                        "a UD message of {} bytes is over the route data's MTU: give -m {}",
                        settings.size,
                        connection.mtu
                    )
                }
                NewQp::Ready(qp) => Qp::Rc(qp),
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
