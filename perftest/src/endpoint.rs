//! One end of a benchmark: its own domain, queues and memory, and connecting them.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;
use core::net::Ipv6Addr;

use kernel_verbs::cm::{Channel, UDP_QKEY};
use kernel_verbs::state::Init;
use kernel_verbs::time::Instant;
use kernel_verbs::*;

use crate::failure::{Result, check_stop, fail};
use crate::pattern::{Pattern, SHIFTS};
use crate::{Key, MAX_INLINE, Settings, Transport, Verb};

const QKEY: u32 = 0x1111_1111;

/// Room for the longest inline message, at any offset of the `--verify` pattern.
pub type InlineBytes = [u8; MAX_INLINE as usize + SHIFTS];

/// One end, connected and ready for traffic.
pub struct Endpoint {
    /// Whether it is the client of the traffic, which `--reversed` makes the server.
    pub is_client: bool,
    /// Takes all its completions.
    pub cq: CompletionQueue,
    pub(crate) srq: Option<SharedReceiveQueue>,
    /// Its QPs.
    pub qps: Vec<BenchQp>,
    /// What inline messages are taken from, in place of a QP's local area.
    pub inline: InlineBytes,
    /// The path MTU in effect.
    pub mtu: Mtu,
    /// The service level in effect.
    pub sl: u8,
    /// With `-R`, the connections. Dropping one would disconnect its QP.
    channels: Vec<Channel>,
}

/// One QP with its memory.
pub struct BenchQp {
    pub(crate) qp: AnyQp,
    /// What it sends and writes, and where its READs and atomics land.
    pub local: Area,
    /// What the peer reads and writes, and where receives land.
    pub exposed: Area,
    /// The key that the peer got for this QP.
    pub ours: Key,
    pub(crate) theirs: Key,
}

pub(crate) enum AnyQp {
    Rc(QueuePair<RC>),
    Uc(QueuePair<UC>),
    Ud(QueuePair<UD>, Destination),
}

/// Where a QP's datagrams go.
pub(crate) struct Destination {
    pub ah: AddressHandle,
    pub qpn: u32,
    pub qkey: u32,
}

/// One QP's part of a memory region.
#[derive(Clone)]
pub struct Area {
    /// The region, which the QPs share unless `--mr_per_qp` is given.
    pub region: Rc<Region>,
    /// Where the part starts in the region.
    pub start: usize,
}

/// An end whose peer is not yet known.
pub(crate) struct EndpointBuilder {
    end: Endpoint,
    pd: ProtectionDomain,
    port: Port,
    access: Access,
    capacity: QpCapacity,
    /// The inline bytes that the QPs so far take, up to the number in `capacity`.
    inline_room: Cell<u32>,
    /// Each QP's local area, and the one that it exposes.
    areas: Vec<(Area, Area)>,
    pending: Vec<(NewQp, Key)>,
}

enum NewQp {
    Rc(QueuePair<RC, Init>),
    Uc(QueuePair<UC, Init>),
    /// With the way to its peer, if the connection manager has found that.
    Ud(QueuePair<UD>, Option<AddressAttr>),
    /// The connection manager has connected it.
    Ready(QueuePair<RC>),
}

/// The multicast group on which an end receives: its GID and LID. The ends need different groups,
/// because a member gets its own datagrams too.
fn group(settings: &Settings, is_client: bool) -> (Gid, u16) {
    let usual = Ipv6Addr::new(0xff12, 0x7562, 0xffff, 0, 0, 0, 0, 1).into();
    let mut gid = if settings.mgid == Gid::default() { usual } else { settings.mgid };
    gid.0[15] = gid.0[15].wrapping_add(is_client.into());
    (gid, 0xc001 + u16::from(is_client))
}

fn qkey(settings: &Settings) -> u32 {
    if settings.rdma_cm { UDP_QKEY } else { QKEY }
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

impl EndpointBuilder {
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
            if is_target && settings.is_two_sided() { rx_depth } else { 0 },
        );
        let pd = context.alloc_pd()?;
        let srq =
            (settings.use_srq && rx_depth > 0).then(|| pd.create_srq(rx_depth, 1)).transpose()?;
        // The CQ must hold the signalled requests. If the device allows, it holds all, because
        // all complete when a QP fails.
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
        // An end that only initiates, or is only a target, needs one area for each QP.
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
            inline.iter_mut().zip(pattern).for_each(|(to, byte)| *to = *byte);
        }

        let capacity = QpCapacity {
            max_send_wr: tx_depth,
            max_recv_wr: rx_depth.max(1),
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: settings.inline_size,
        };
        let (qps, channels, mtu, sl, pending) = Default::default();
        let end = Endpoint { is_client, cq, srq, qps, inline, mtu, sl, channels };
        Ok(Self {
            end,
            pd,
            port: *port,
            access,
            capacity,
            inline_room: settings.inline_size.into(),
            areas: local.into_iter().zip(exposed).collect(),
            pending,
        })
    }

    /// Verbs have no query for the most inline bytes. So if the device refuses the QP, this searches
    /// for the largest number that it takes.
    fn create_qp<T: transport::Transport>(
        &self,
    ) -> kernel_verbs::Result<QueuePair<T, state::Reset>> {
        let create = |max_inline_data| {
            let mut config = QpConfig::new(&self.end.cq);
            config.srq = self.end.srq.as_ref();
            config.capacity = QpCapacity { max_inline_data, ..self.capacity };
            self.pd.create_qp(&config)
        };
        let wanted = self.inline_room.get();
        let qp = match create(wanted) {
            Err(error) if wanted > 0 && error.errno() == Some(Errno::EINVAL) => {
                let sizes: Vec<_> = (0..wanted).collect();
                let taken = sizes.partition_point(|&size| create(size).is_ok());
                let &most = sizes[..taken].last().ok_or(error)?;
                self.inline_room.set(most);
                create(most)?
            }
            outcome => outcome?,
        };
        self.inline_room.update(|room| room.min(qp.capacity().max_inline_data));
        Ok(qp)
    }

    pub fn inline_room(&self) -> u32 {
        self.inline_room.get()
    }

    pub fn new_qp<T: transport::Connected>(&self) -> kernel_verbs::Result<QueuePair<T, Init>> {
        self.create_qp()?.init(&self.port, self.access)
    }

    pub fn new_datagram_qp(&self, settings: &Settings) -> kernel_verbs::Result<QueuePair<UD>> {
        self.create_qp()?.activate(&self.port, qkey(settings))
    }

    /// The queue of the completions of its QPs.
    pub fn cq(&self) -> &CompletionQueue {
        &self.end.cq
    }

    pub fn pd(&self) -> &ProtectionDomain {
        &self.pd
    }

    /// Adds a queue pair that is to be connected by its key.
    pub fn add_qp(&mut self, settings: &Settings) -> Result<()> {
        let (qpn, qp) = match settings.transport {
            Transport::Rc => self.new_qp().map(|qp| (qp.number(), NewQp::Rc(qp))),
            Transport::Uc => self.new_qp().map(|qp| (qp.number(), NewQp::Uc(qp))),
            Transport::Ud => {
                self.new_datagram_qp(settings).map(|qp| (qp.number(), NewQp::Ud(qp, None)))
            }
        }?;
        let psn = (Instant::now().ticks().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u32;
        self.pending.push((qp, self.next_key(settings, qpn, psn)));
        Ok(())
    }

    /// Adds a UD queue pair. Without an `address`, the peer's key gives one.
    pub fn add_datagram_qp(
        &mut self,
        settings: &Settings,
        qp: QueuePair<UD>,
        address: Option<AddressAttr>,
    ) {
        let key = self.next_key(settings, qp.number(), 0);
        self.pending.push((NewQp::Ud(qp, address), key));
    }

    /// Adds a queue pair that the connection manager has connected.
    pub fn add_connected_qp(
        &mut self,
        settings: &Settings,
        (qp, channel): (QueuePair<RC>, Channel),
    ) -> Result<()> {
        let attr = qp.query()?;
        (self.end.mtu, self.end.sl) = (attr.path_mtu, attr.address.sl);
        self.end.channels.push(channel);
        let key = self.next_key(settings, qp.number(), attr.sq_psn);
        self.pending.push((NewQp::Ready(qp), key));
        Ok(())
    }

    fn next_key(&self, settings: &Settings, qpn: u32, psn: u32) -> Key {
        let (exposed, outstanding_reads) =
            (&self.areas[self.pending.len()].1, settings.outstanding_reads.into());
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
        self.pending.iter().map(|qp| qp.1).collect()
    }

    pub fn connect(self, settings: &Settings, peers: &[Key], uses_gid: bool) -> Result<Endpoint> {
        let Self { mut end, pd, ref port, areas, pending, .. } = self;
        let most_reads = pd.context().device().max_qp_init_rd_atom.min(u8::MAX.into());
        let mut flow_labels =
            settings.flow_labels[..settings.flow_label_count.into()].iter().cycle();
        for (((qp, ours), (local, exposed)), &theirs) in pending.into_iter().zip(areas).zip(peers) {
            check_stop()?;
            let (gid, lid) = match settings.dlid {
                _ if settings.multicast => group(settings, !end.is_client),
                0 => (theirs.gid, theirs.lid),
                dlid => (theirs.gid, dlid),
            };
            let mut address = port.address_of(lid, gid);
            address.is_global |= u8::from(uses_gid);
            address.traffic_class = settings.traffic_class;
            address.flow_label = flow_labels.next().map_or(address.flow_label, |&label| label);
            if settings.has_sl {
                address.sl = settings.sl;
            }
            if settings.static_rate != 0 {
                address.static_rate = settings.static_rate;
            }
            if let NewQp::Ud(_, Some(resolved)) = qp {
                address = resolved;
            }

            let mut connection = Connection::new(port, address, theirs.qpn);
            let agreed = Mtu::from_bytes(settings.mtu).unwrap_or(connection.mtu);
            connection.mtu = if settings.has_mtu { agreed } else { agreed.min(connection.mtu) };
            if !matches!(qp, NewQp::Ready(_)) {
                (end.mtu, end.sl) = (connection.mtu, address.sl);
            }
            (connection.sq_psn, connection.rq_psn) = (ours.psn, theirs.psn);
            (connection.timeout, connection.retry_count) =
                (settings.qp_timeout, settings.retry_count);
            connection.max_rd_atomic =
                most_reads.min(theirs.outstanding_reads.min(ours.outstanding_reads).into()) as u8;
            connection.max_dest_rd_atomic = settings.outstanding_reads;
            let qp = match qp {
                NewQp::Ud(..) if settings.size > connection.mtu.bytes() => {
                    fail!(
                        "a UD message of {} bytes is over the route data's MTU: give -m {}",
                        settings.size,
                        connection.mtu
                    )
                }
                NewQp::Ready(qp) => AnyQp::Rc(qp),
                NewQp::Rc(qp) => AnyQp::Rc(qp.connect(&connection)?),
                NewQp::Uc(qp) => AnyQp::Uc(qp.connect(&connection)?),
                NewQp::Ud(qp, _) => {
                    if settings.multicast {
                        let (gid, lid) = group(settings, end.is_client);
                        qp.attach_multicast(gid, lid)?;
                    }
                    let qpn = if settings.multicast { MULTICAST_QPN } else { theirs.qpn };
                    AnyQp::Ud(
                        qp,
                        Destination { ah: pd.create_ah(&address)?, qpn, qkey: qkey(settings) },
                    )
                }
            };
            end.qps.push(BenchQp { qp, local, exposed, ours, theirs });
        }
        Ok(end)
    }
}
