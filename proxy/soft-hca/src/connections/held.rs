//! Requests that wait for their server to listen.
//!
//! A server may tell its client to connect, and only then listen. On a fabric the request is
//! usually slow enough for that. Here it would often come first.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use univerbs_device::{CmId, GuestId, PortSpace};

/// Enough for a server on a busy host, and less than Linux waits for the answer to a request.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

type Port = (PortSpace, u16);
type OldestFirst = BTreeSet<(Instant, CmId)>;

/// Each request goes by its client's identifier.
#[derive(Default)]
pub struct HeldRequests {
    /// The client's end of each established connection, with its guest and its server's address.
    connections: BTreeSet<(GuestId, SocketAddr, CmId)>,
    by_id: HashMap<CmId, (Port, Instant)>,
    by_port: HashMap<Port, OldestFirst>,
    by_deadline: OldestFirst,
}

impl HeldRequests {
    pub fn add_connection(&mut self, client: GuestId, server: SocketAddr, id: CmId) {
        self.connections.insert((client, server, id));
    }

    pub fn remove_connection(&mut self, client: GuestId, server: SocketAddr, id: CmId) {
        self.connections.remove(&(client, server, id));
    }

    pub fn is_connected(&self, client: GuestId, server: SocketAddr) -> bool {
        let any_id = (client, server, CmId(0))..=(client, server, CmId(u32::MAX));
        self.connections.range(any_id).next().is_some()
    }

    pub fn hold(&mut self, id: CmId, port: Port) {
        let deadline = Instant::now() + LONGEST_WAIT;
        self.by_id.insert(id, (port, deadline));
        self.by_port.entry(port).or_default().insert((deadline, id));
        self.by_deadline.insert((deadline, id));
    }

    /// Forgets the request of `id`, if it is held.
    pub fn release(&mut self, id: CmId) {
        let Some((port, deadline)) = self.by_id.remove(&id) else { return };
        self.by_deadline.remove(&(deadline, id));
        let at_port = self.by_port.entry(port).or_default();
        at_port.remove(&(deadline, id));
        if at_port.is_empty() {
            self.by_port.remove(&port);
        }
    }

    pub fn oldest_at(&self, port: Port) -> Option<CmId> {
        self.by_port.get(&port)?.first().map(|&(_, id)| id)
    }

    pub fn first_overdue(&self) -> Option<CmId> {
        self.by_deadline.first().filter(|held| held.0 <= Instant::now()).map(|&(_, id)| id)
    }

    pub fn next_timer(&self) -> Option<Duration> {
        self.by_deadline.first().map(|held| held.0.saturating_duration_since(Instant::now()))
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.by_deadline.is_empty()
    }
}
