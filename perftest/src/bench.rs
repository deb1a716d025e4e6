//! From settings to connected endpoints. With a remote peer, the exchanges come in the number and
//! order that stock perftest expects, even where they repeat what is known.

use alloc::vec::Vec;
use core::net::Ipv6Addr;
use core::time::Duration;

use kernel_verbs::cm::ConnectionParams;
use kernel_verbs::time::{Instant, sleep_until, ticks_per_second};
use kernel_verbs::{
    Context, DeviceFeatures, EventKind, GidKind, LinkLayer, Port, PortState, Subject,
    stop_requested,
};

use crate::control::ControlChannel;
use crate::endpoint::{Endpoint, EndpointBuilder};
use crate::failure::{Result, check_stop, fail, unless_stopped};
use crate::pattern::Pattern;
use crate::peer::Peer;
use crate::rdma_cm::RdmaCm;
use crate::report::{Connected, Record, Window};
use crate::timeouts::{PEER_EXIT_GRACE, SLICE};
use crate::{
    Failure, ISOLATED_DEVICE, Key, Kind, LAST_STOCK_SIZE, Role, Settings, Transport, Verb,
};

/// How long `--verify` waits for the rest of a WRITE, on a device that may place its bytes out of
/// order or after its completion.
const PLACEMENT_TIMEOUT: Duration = Duration::from_secs(2);

/// The time that the host gets to read the port's counters after a row.
const COUNTER_PAUSE: Duration = Duration::from_millis(100);

type Output<'a> = &'a mut dyn FnMut(&[u8]);

/// What the ends of one guest share.
pub struct Bench<'a> {
    /// The settings, with the MTU and the size that the peer allows.
    pub settings: Settings,
    /// The open device.
    pub context: Context,
    /// Absent if both ends are here.
    pub peer: Option<Peer>,
    /// Present with `--verify`.
    pub pattern: Option<Pattern>,
    out: core::cell::RefCell<Output<'a>>,
}

/// Connects the ends that the encoded `settings` describe, and has `measure` run their traffic.
/// The report's records go to `out`.
pub fn run(
    kind: Kind,
    settings: &str,
    out: &mut dyn FnMut(&[u8]),
    measure: impl FnOnce(&Bench<'_>, &[Endpoint]) -> Result<()>,
) -> Result<()> {
    let Some(settings) = Settings::decode(settings).filter(|settings| settings.kind == kind) else {
        fail!("boot this image with `univerbs {kind}`");
    };
    let context = Context::open()?;
    let port = choose_port(&context, &settings)?;
    let pattern = settings.verify.then(|| Pattern::new(settings.size as usize));
    let mut bench = Bench { settings, context, peer: None, pattern, out: out.into() };
    let outcome = bench.connect(&port).and_then(|ends| {
        let outcome = measure(&bench, &ends).or_else(|failure| bench.find_cause(failure));
        // The proxy frees everything at once when the guest ends.
        core::mem::forget(ends);
        outcome
    });
    if outcome.is_ok() {
        pause(Duration::from_secs(settings.wait_destroy.into()), || false);
    }
    unless_stopped(outcome)
}

fn choose_port(context: &Context, settings: &Settings) -> Result<Port> {
    let mut port = match settings.has_gid_index {
        true => context.port_with_gid(settings.port, settings.gid_index),
        false => context.port(settings.port),
    }?;
    if settings.prefers_ipv6_gid && port.attr.link_layer == LinkLayer::ETHERNET {
        let rank = |index: u8| {
            let entry = context.query_gid(port.number, index.into()).ok()?;
            let ip = Ipv6Addr::from(entry.gid);
            let is_ipv6 = !ip.is_unspecified() && ip.to_ipv4_mapped().is_none();
            is_ipv6.then_some((entry.kind == GidKind::ROCE_V2, !ip.is_unicast_link_local(), index))
        };
        if let Some((.., index)) =
            (0..=u8::MAX).take(port.attr.gid_table_len as usize).filter_map(rank).max()
        {
            port = context.port_with_gid(port.number, index)?;
        }
    }
    port.pkey_index = settings.pkey_index;
    Ok(port)
}

/// Sleeps for `time`, or until Ctrl-C or `is_over`.
fn pause(time: Duration, is_over: impl Fn() -> bool) {
    let end = Instant::now() + time;
    while Instant::now() < end && !stop_requested() && !is_over() {
        sleep_until(end.min(Instant::now() + SLICE));
    }
}

impl Bench<'_> {
    /// Sends `records` to the host.
    pub fn report(&self, records: impl IntoIterator<Item = Record>) {
        let mut bytes = Vec::new();
        for record in records {
            record.encode(&mut bytes);
            if bytes.len() > 4096 {
                self.out.borrow_mut()(&core::mem::take(&mut bytes));
            }
        }
        self.out.borrow_mut()(&bytes);
    }

    /// Sends the last record of a size to the host.
    pub fn report_row(&self, row: Record) {
        self.report([row]);
        if self.settings.pauses_after_rows {
            pause(COUNTER_PAUSE, || false);
        }
    }

    /// Fails if the figures of `window` would mislead. Those after Ctrl-C are given as they are.
    pub fn check_window(&self, window: &Window) -> Result<()> {
        if stop_requested() {
            return Ok(());
        }
        self.check_port()?;
        if window.iterations == 0 && !self.settings.endless {
            fail!("no message completed in the measured time: raise -D, or lower -s or -Q");
        }
        Ok(())
    }

    /// Fails if the port is down, or has been since the last call.
    fn check_port(&self) -> Result<()> {
        self.check_port_events()?;
        match self.context.query_port(self.settings.port) {
            Ok(port) if port.state != PortState::ACTIVE => Err(self.port_went_down()),
            _ => Ok(()),
        }
    }

    /// As [`check_port`](Self::check_port), with no hypercall while nothing happens.
    pub(crate) fn check_port_events(&self) -> Result<()> {
        while let Ok(event) = self.context.next_event(Duration::ZERO) {
            if (event.kind, event.subject)
                == (EventKind::PORT_ERROR, Subject::Port(self.settings.port))
            {
                return Err(self.port_went_down());
            }
        }
        Ok(())
    }

    fn port_went_down(&self) -> Failure {
        let (port, device) = (self.settings.port, self.context.device().name());
        Failure::new(format_args!("port {port} of {device} went down during the run"))
    }

    /// Looks for what lies behind a `failure` of the traffic. An endless run has no other end than
    /// that its client leaves, so that is no failure of the server.
    fn find_cause(&self, failure: Failure) -> Result<()> {
        self.check_port()?;
        if let Some(peer) = &self.peer
            && self.settings.endless
            && self.settings.role == Role::Server
        {
            pause(PEER_EXIT_GRACE, || peer.has_left());
            if peer.has_left() && !stop_requested() {
                self.report([Record::ClientLeft(())]);
                return Ok(());
            }
        }
        Err(failure)
    }

    fn connect(&mut self, port: &Port) -> Result<Vec<Endpoint>> {
        let rdma_cm = self
            .settings
            .has_cm_control()
            .then(|| RdmaCm::new(&self.context, port, &self.settings))
            .transpose()?;
        if self.settings.role != Role::Both {
            self.report(
                rdma_cm
                    .as_ref()
                    .filter(|rdma_cm| !rdma_cm.is_client())
                    .map(|_| Record::Listening(())),
            );
            let channel = rdma_cm
                .as_ref()
                .map_or_else(ControlChannel::over_tcp, ControlChannel::over_rdma_cm)?;
            self.peer = Some(Peer::handshake(channel, &mut self.settings, port)?);
            self.adapt_to_peer(port)?;
        }
        let uses_gid = match &self.peer {
            Some(peer) => peer.uses_gid,
            None => self.settings.has_gid_index || port.grh_required,
        };
        let settings = &self.settings;
        let new_end = |client| {
            EndpointBuilder::new(&self.context, port, settings, client, self.pattern.as_ref())
        };
        let mut ends =
            settings.clients().into_iter().map(new_end).collect::<Result<Vec<_>>>().map_err(
                |failure| {
                    if settings.all_sizes && settings.size == LAST_STOCK_SIZE {
                        Failure::new(format_args!(
                            "{failure}; with a stock peer, -a needs memory for messages of 8 MiB"
                        ))
                    } else {
                        failure
                    }
                },
            )?;
        match rdma_cm.as_ref().filter(|_| settings.rdma_cm) {
            Some(rdma_cm) => self.connect_by_address(rdma_cm, &mut ends)?,
            None => {
                for end in &mut ends {
                    (0..settings.qps)
                        .try_for_each(|_| check_stop().and_then(|()| end.add_qp(settings)))?;
                }
            }
        }
        self.fit_inline_size(&ends)?;

        let settings = &self.settings;
        let ours: Vec<_> = ends.iter().map(EndpointBuilder::keys).collect();

        let exchange_all = |peer: &Peer| {
            ours[0].iter().map(|key| peer.exchange_key(key)).collect::<Result<Vec<Key>>>()
        };
        let theirs = match &self.peer {
            None => ours.iter().rev().cloned().collect(),
            Some(peer) => {
                if settings.kind == Kind::Latency && settings.verb != Verb::Send {
                    peer.exchange_key(&ours[0][0])?;
                }
                alloc::vec![exchange_all(peer)?]
            }
        };
        if settings.is_isolated {
            fail!("{ISOLATED_DEVICE}");
        }
        let ends = ends
            .into_iter()
            .zip(&theirs)
            .map(|(end, theirs)| end.connect(settings, theirs, uses_gid));
        let ends = ends.collect::<Result<Vec<_>>>()?;
        if let Some(peer) = &self.peer {
            if settings.verb == Verb::Send {
                peer.exchange_key(&ours[0][0]).and_then(|_| exchange_all(peer))?;
            } else {
                exchange_all(peer).and_then(|_| peer.exchange_key(&ours[0][0]))?;
            }
        }

        let connected = Connected {
            ticks_per_second: ticks_per_second(),
            gid: port.gid,
            mtu: ends[0].mtu.bytes(),
            sl: ends[0].sl,
            reserved: [0; 7],
            link_layer: port.attr.link_layer,
            gid_index: port.gid_index,
            uses_gid: uses_gid.into(),
            stock_peer: self.has_stock_peer().into(),
        };
        let addresses = ends[0].qps.iter().map(|qp| Record::Addresses([qp.ours, qp.theirs]));
        self.report(addresses.chain([Record::Connected(connected)]));
        self.peer.iter_mut().for_each(|peer| peer.is_running = true);
        // The first look at the events is a hypercall, which should not fall into a window.
        self.check_port_events()?;
        Ok(ends)
    }

    fn connect_by_address(&self, rdma_cm: &RdmaCm, ends: &mut [EndpointBuilder]) -> Result<()> {
        let (settings, mut params) = (&self.settings, ConnectionParams::default());
        (params.responder_resources, params.initiator_depth) =
            (settings.outstanding_reads, settings.outstanding_reads);
        (params.retry_count, params.timeout) = (settings.retry_count, Some(settings.qp_timeout));
        let barrier =
            || self.peer.iter().try_for_each(|peer| peer.exchange_key(&Key::default()).map(drop));
        let check_peer = || match &self.peer {
            Some(peer) if peer.has_left() => Err(peer.explain(None)),
            _ => Ok(()),
        };
        barrier()?;
        for _ in 0..settings.qps {
            check_stop()?;
            if settings.transport == Transport::Ud {
                let greeting = self.has_stock_peer() && settings.initiates(false);
                rdma_cm.add_datagram_qps(settings, ends, greeting, &check_peer)?;
                continue;
            }
            let connections = match &*ends {
                [first, second] => {
                    rdma_cm.connect_pair(&params, [first.new_qp(), second.new_qp()])?.into()
                }
                _ => alloc::vec![
                    rdma_cm.further_connection(&params, &check_peer, || ends[0].new_qp())?
                ],
            };
            for (end, connection) in ends.iter_mut().zip(connections) {
                end.add_connected_qp(settings, connection)?;
            }
        }
        barrier()
    }

    /// Lowers a default inline size to what the QPs of `ends` got. One that the user gave must fit.
    fn fit_inline_size(&mut self, ends: &[EndpointBuilder]) -> Result<()> {
        let wanted = self.settings.inline_size;
        let room = ends.iter().map(EndpointBuilder::inline_room).fold(wanted, u32::min);
        if room < wanted {
            if self.settings.has_inline_size {
                let device = self.context.device().name();
                fail!("-I {wanted} is over the {room} inline bytes that {device} takes");
            }
            self.settings.inline_size = room;
            self.report([Record::InlineSize(room)]);
        }
        Ok(())
    }

    /// Settles the sizes, which depend on the peer.
    fn adapt_to_peer(&mut self, port: &Port) -> Result<()> {
        let Some(peer) = &self.peer else { return Ok(()) };
        let Settings { size, mtu, all_sizes, transport, .. } = self.settings;
        if peer.is_stock && (self.settings.verify || self.settings.multicast) {
            fail!("the peer is stock perftest, and --verify and -g need univerbs at both ends");
        }
        self.settings.size = match transport {
            Transport::Ud if size > mtu && !all_sizes => {
                fail!("a UD message of {size} bytes is over the peer's MTU of {mtu}")
            }
            Transport::Ud => size.min(mtu),
            _ if peer.is_stock && all_sizes => LAST_STOCK_SIZE,
            _ => size,
        };
        if self.settings.size > port.attr.max_message_size {
            fail!(
                "a stock peer's -a goes on to 2^23 bytes, which is more than the port takes: use -s"
            );
        }
        self.report((self.settings.size != size).then_some(Record::LastSize(self.settings.size)));
        self.report(peer.is_stock.then_some(Record::StockVersion(peer.version)));
        peer.negotiate(&self.settings)
    }

    /// Whether the other end is stock perftest.
    pub fn has_stock_peer(&self) -> bool {
        self.peer.as_ref().is_some_and(|peer| peer.is_stock)
    }

    /// Waits until the peer has come as far.
    pub fn barrier(&self, end: &Endpoint) -> Result<()> {
        self.peer.iter().try_for_each(|peer| peer.exchange_key(&end.qps[0].ours).map(drop))
    }

    /// A barrier that stock perftest does not have. It returns the smaller of both ends' values.
    pub fn exchange_min(&self, value: u64) -> Result<u64> {
        match &self.peer {
            Some(peer) if !peer.is_stock => {
                Ok(value.min(u64::from_be_bytes(peer.exchange(value.to_be_bytes())?)))
            }
            _ => Ok(value),
        }
    }

    /// Waits for the peer to finish too.
    pub fn close(&self, end: &Endpoint) -> Result<()> {
        self.barrier(end)?;
        self.peer.iter().for_each(Peer::close);
        Ok(())
    }

    /// How long the bytes of a WRITE may still be arriving after its last byte or its completion.
    pub fn placement_timeout(&self) -> Duration {
        let ordered = self.context.device().features.contains(DeviceFeatures::LAST_BYTE_LAST);
        if ordered { Duration::ZERO } else { PLACEMENT_TIMEOUT }
    }
}
