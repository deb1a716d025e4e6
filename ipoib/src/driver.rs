//! Routes outgoing packets, and handles incoming ARP packets and offers.

use alloc::collections::btree_map::{BTreeMap, Entry};
use core::net::Ipv4Addr;

use kernel_verbs::{AddressAttr, Buffer, Context, Port, Result};
use smoltcp::wire::Ipv4Packet;
use zerocopy::{FromBytes, IntoBytes};

use crate::config::{Config, Mode};
use crate::connected::Link;
use crate::neighbours::{Neighbours, Throttle};
use crate::queues::{Destination, Frame, Queues};
use crate::wire::{ARP, Arp, HEADER_BYTES, HardwareAddress, IPV4, NodeAddress, OFFER, Offer};

const MAX_GROUPS: usize = 256;

pub struct Driver {
    pub config: Config,
    pub own: NodeAddress,
    pub queues: Queues,
    /// Packets may be waiting for an address.
    pub is_resolving: bool,
    arp_retries: Throttle,
    pkey: u16,
    neighbours: Neighbours,
    /// The groups that have been sent to.
    groups: BTreeMap<Ipv4Addr, Destination>,
}

impl Driver {
    pub fn new(context: &Context, port: &Port, config: Config) -> Result<Self> {
        let queues = Queues::new(context, port, &config)?;
        let hardware = HardwareAddress::new(
            queues.datagrams.number(),
            port.gid,
            config.mode == Mode::Connected,
        );
        let (own, pkey) = (
            NodeAddress::new(hardware, config.address.address()),
            context.query_pkey(port.number, port.pkey_index.into())?,
        );
        Ok(Self {
            config,
            own,
            queues,
            is_resolving: false,
            arp_retries: Throttle::default(),
            pkey,
            neighbours: Neighbours::default(),
            groups: BTreeMap::new(),
        })
    }

    pub fn group(&self, group: Ipv4Addr) -> HardwareAddress {
        HardwareAddress::of_group(group, self.pkey)
    }

    /// `None` if the device cannot address the group, which happens on RoCE.
    fn group_destination(&mut self, group: Ipv4Addr) -> Option<Destination> {
        if self.groups.len() > MAX_GROUPS {
            self.groups.clear();
        }
        let hardware = self.group(group);
        Some(match self.groups.entry(group) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(entry) => {
                let address =
                    self.queues.port.address_of(self.config.broadcast_lid, hardware.gid());
                entry.insert(self.queues.destination(hardware, address).ok()?).clone()
            }
        })
    }

    /// Sends the IP packet in `frame`.
    pub fn transmit(&mut self, frame: Buffer) {
        let (ip, network) =
            (Ipv4Packet::new_unchecked(&frame[HEADER_BYTES..]).dst_addr(), self.config.address);
        if ip.is_multicast() || ip.is_broadcast() || Some(ip) == network.broadcast() {
            return match self.group_destination(ip) {
                Some(group) => self.queues.send_datagram(&group, frame),
                None => self.queues.drop_frame([frame]),
            };
        }
        match network.contains_addr(&ip).then_some(ip).or(self.config.gateway) {
            Some(next_hop) => self.send_to_neighbour(next_hop, frame),
            None => self.queues.drop_frame([frame]),
        }
    }

    fn send_to_neighbour(&mut self, ip: Ipv4Addr, frame: Buffer) {
        self.resolve_if_due(ip);
        let (neighbour, packet) = (self.neighbours.entry(ip), &frame[HEADER_BYTES..]);
        let Some(destination) = &neighbour.destination else {
            self.is_resolving = true;
            self.queues.counters.dropped += u64::from(neighbour.hold(packet));
            return self.queues.release([frame]);
        };
        if let Some(qp) = neighbour.link.as_ref().and_then(|link| link.qp_for(packet.len())) {
            return self.queues.send_connected(qp, &destination.hardware, frame);
        }
        let both_connect =
            destination.hardware.has_connected_mode() && self.config.mode == Mode::Connected;
        self.queues.send_datagram(destination, frame);
        if both_connect
            && !neighbour.link.as_ref().is_some_and(Link::is_confirmed)
            && neighbour.offers.is_due()
        {
            self.negotiate(ip, None);
        }
    }

    fn resolve_if_due(&mut self, ip: Ipv4Addr) {
        if self.neighbours.entry(ip).arp_requests.is_due() {
            // On RoCE a broadcast may reach nobody.
            let destinations = [
                self.neighbours.entry(ip).destination.clone(),
                self.group_destination(Ipv4Addr::BROADCAST),
            ];
            destinations
                .iter()
                .flatten()
                .for_each(|destination| self.send_arp_request(ip, destination));
        }
    }

    pub fn send_arp_request(&mut self, ip: Ipv4Addr, destination: &Destination) {
        let request =
            Arp::new(Arp::REQUEST, self.own, NodeAddress::new(HardwareAddress::default(), ip));
        self.queues.send_parts(destination, ARP, [request.as_bytes(), &[]]);
    }

    /// Applies the neighbour's offer, if one has come, and sends ours unless both sides are done.
    /// If a verb fails, the neighbour stays on UD.
    fn negotiate(&mut self, ip: Ipv4Addr, received: Option<&Offer>) {
        if received
            .zip(self.neighbours.entry(ip).link.as_ref())
            .is_some_and(|(offer, link)| link.is_outdated_by(offer))
        {
            self.neighbours.disconnect(ip);
        }
        let (neighbour, queues) = (self.neighbours.entry(ip), &mut self.queues);
        let Some(destination) = &neighbour.destination else { return };
        let link =
            neighbour.link.take().map_or_else(|| queues.new_connection().map(Link::Offered), Ok);
        neighbour.link = match received {
            Some(offer) => {
                link.and_then(|link| link.apply_offer(offer, &queues.port, destination.address))
            }
            None => link,
        }
        .ok();
        let is_settled =
            |link: &Link| link.is_confirmed() && received.is_some_and(|offer| offer.confirmed != 0);
        if let Some(link) = neighbour.link.as_ref().filter(|link| !is_settled(link)) {
            queues.send_parts(destination, OFFER, [link.offer(self.own).as_bytes(), &[]]);
        }
    }

    /// Records the address of `node`, and sends the packets that have waited for it.
    fn learn(&mut self, node: NodeAddress, address: AddressAttr) -> Option<Destination> {
        let ip = node.ip();
        let is_same =
            |known: &Destination| (known.hardware, known.address) == (node.hardware, address);
        if !self.neighbours.entry(ip).destination.as_ref().is_some_and(is_same) {
            self.neighbours.disconnect(ip);
            self.neighbours.entry(ip).destination =
                Some(self.queues.destination(node.hardware, address).ok()?);
        }
        self.neighbours.entry(ip).mark_resolved();
        for packet in core::mem::take(&mut self.neighbours.entry(ip).waiting) {
            match self.queues.new_frame(packet.len()) {
                Some(mut frame) => {
                    frame[HEADER_BYTES..].copy_from_slice(&packet);
                    self.send_to_neighbour(ip, frame);
                }
                None => self.queues.drop_frame(None),
            }
        }
        self.neighbours.entry(ip).destination.clone()
    }

    /// Handles finished sends, and repeats unanswered ARP requests.
    pub fn reap(&mut self) -> Result<()> {
        while let Some(qpn) = self.queues.reap()? {
            self.neighbours.fail(qpn);
        }
        self.neighbours.destroy_retired(&mut self.queues);
        if self.is_resolving && self.arp_retries.is_due() {
            let unanswered = self.neighbours.unanswered(&mut self.queues.counters.dropped);
            self.is_resolving = !unanswered.is_empty();
            unanswered.into_iter().for_each(|ip| self.resolve_if_due(ip));
        }
        Ok(())
    }

    /// The next frame for the IP stack. ARP packets and offers before it are handled here.
    pub fn receive(&mut self) -> Result<Option<Frame>> {
        while let Some(frame) = self.queues.receive()? {
            if self.dispatch(frame.bytes(), frame.source_lid).is_some() {
                return Ok(Some(frame));
            }
            self.queues.recycle(frame)?;
        }
        Ok(None)
    }

    /// Handles an ARP packet or an offer. Returns `Some` only for a frame for the IP stack.
    fn dispatch(&mut self, frame: &[u8], source_lid: u16) -> Option<()> {
        let (&[high, low, ..], payload) = frame.split_first_chunk::<HEADER_BYTES>()?;
        let (ether_type, own) = (u16::from_be_bytes([high, low]), self.own);
        let source = match ether_type {
            IPV4 => Ipv4Packet::new_checked(payload).ok()?.src_addr(),
            ARP => Arp::parse(payload)?.sender.ip(),
            OFFER => Offer::read_from_prefix(payload).ok()?.0.sender.ip(),
            _ => return None,
        };
        // A group's members hear their own frames.
        if source == own.ip() {
            return None;
        }
        self.queues.call_tap(&own.hardware, frame);

        let port = self.queues.port;
        let mut learn =
            |node: NodeAddress| self.learn(node, port.address_of(source_lid, node.hardware.gid()));
        match ether_type {
            IPV4 => return Some(()),
            ARP => {
                let arp = Arp::parse(payload).filter(|arp| arp.target.ip() == own.ip())?;
                let requester = learn(arp.sender).filter(|_| arp.operation == Arp::REQUEST)?;
                let reply = Arp::new(Arp::REPLY, own, arp.sender);
                self.queues.send_parts(&requester, ARP, [reply.as_bytes(), &[]]);
            }
            _ if own.hardware.has_connected_mode() => {
                let (offer, _) = Offer::read_from_prefix(payload).ok()?;
                learn(offer.sender)?;
                self.negotiate(source, Some(&offer));
            }
            _ => {}
        }
        None
    }
}
