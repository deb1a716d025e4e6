//! The neighbour table: the link address and the connection of each IP address on the link.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::net::Ipv4Addr;
use core::time::Duration;

use kernel_verbs::time::Instant;
use kernel_verbs::{QueuePair, RC};

use crate::connected::Link;
use crate::queues::{Destination, Queues};

const MAX_NEIGHBOURS: usize = 1024;
const MAX_WAITING_PACKETS: usize = 4;
/// A packet waits for this many retries of its ARP request.
const MAX_RETRIES: u8 = 5;
pub const RETRY: Duration = Duration::from_secs(1);
/// After this long an address is resolved again. The old one is used meanwhile.
const FRESH_FOR: Duration = Duration::from_secs(60);

/// Lets something happen at most once in each [`RETRY`] period.
#[derive(Default)]
pub struct Throttle(Option<Instant>);

impl Throttle {
    pub fn is_due(&mut self) -> bool {
        let now = Instant::now();
        let is_due = self.0.is_none_or(|next| now >= next);
        if is_due {
            self.0 = Some(now + RETRY);
        }
        is_due
    }
}

#[derive(Default)]
pub struct Neighbour {
    pub destination: Option<Destination>,
    pub link: Option<Link>,
    pub waiting: VecDeque<Vec<u8>>,
    retries: u8,
    pub arp_requests: Throttle,
    pub offers: Throttle,
}

impl Neighbour {
    pub fn mark_resolved(&mut self) {
        self.arp_requests = Throttle(Some(Instant::now() + FRESH_FOR));
    }

    /// Keeps `packet` until the address is known. Returns whether an older one had to go.
    pub fn hold(&mut self, packet: &[u8]) -> bool {
        self.retries = 0;
        self.waiting.push_back(packet.into());
        self.waiting.len() > MAX_WAITING_PACKETS && self.waiting.pop_front().is_some()
    }
}

#[derive(Default)]
pub struct Neighbours {
    pub table: BTreeMap<Ipv4Addr, Neighbour>,
    /// Queue pairs of ended connections, each with the time at which to destroy it. Doing so at
    /// once could lose the completions, and so the buffers, of its receives.
    retired: VecDeque<(Instant, QueuePair<RC>)>,
}

impl Neighbours {
    /// The entry for `ip`. In a full table it replaces the one that is next due for an ARP request.
    pub fn entry(&mut self, ip: Ipv4Addr) -> &mut Neighbour {
        if self.table.len() >= MAX_NEIGHBOURS
            && !self.table.contains_key(&ip)
            && let Some((&stalest, _)) =
                self.table.iter().min_by_key(|(_, neighbour)| neighbour.arp_requests.0)
        {
            self.disconnect(stalest);
            self.table.remove(&stalest);
        }
        self.table.entry(ip).or_default()
    }

    /// The addresses that packets still wait for. Those that have waited too long count as `dropped`.
    pub fn unanswered(&mut self, dropped: &mut u64) -> Vec<Ipv4Addr> {
        let waits = |(&ip, neighbour): (&Ipv4Addr, &mut Neighbour)| {
            neighbour.retries = neighbour.retries.saturating_add(1);
            if neighbour.retries > MAX_RETRIES {
                *dropped += core::mem::take(&mut neighbour.waiting).len() as u64;
            }
            (!neighbour.waiting.is_empty()).then_some(ip)
        };
        self.table.iter_mut().filter_map(waits).collect()
    }

    pub fn disconnect(&mut self, ip: Ipv4Addr) {
        let link = self.table.get_mut(&ip).and_then(|neighbour| neighbour.link.take());
        if let Some(Link::Connected { qp, .. }) = link {
            // It fails only if the device is lost, which the next poll reports.
            let _ = qp.flush();
            self.retired.push_back((Instant::now() + RETRY, qp));
        }
    }

    /// Drops the connection whose queue pair has failed. Its peer may have moved, so its address
    /// is resolved again.
    pub fn fail(&mut self, qpn: u32) {
        let owns =
            |neighbour: &Neighbour| neighbour.link.as_ref().is_some_and(|link| link.qpn() == qpn);
        if let Some((&ip, neighbour)) = self.table.iter_mut().find(|(_, neighbour)| owns(neighbour))
        {
            neighbour.arp_requests = Throttle::default();
            self.disconnect(ip);
        }
    }

    pub fn destroy_retired(&mut self, queues: &mut Queues) {
        while let Some((_, qp)) = self.retired.pop_front_if(|(end, _)| Instant::now() >= *end) {
            queues.release(qp.destroy().unwrap_or_default());
        }
    }
}
