//! A server may tell its client to connect, and only then listen. qperf 0.4.11 has bound its port by
//! then. perftest with `-R` has not, but its client has an earlier connection to that port.

use std::net::SocketAddr;

use univerbs_device::*;
use univerbs_soft_hca::SoftHca;

const PORT: u16 = 18515;

/// A server, and a client that is connected to it at `PORT`, where it no longer listens.
struct Peers {
    device: SoftHca,
    server: ContextId,
    client: ContextId,
    /// The client's end and the server's.
    connection: [CmId; 2],
}

fn address(port: u16) -> SocketAddr {
    ([192, 0, 2, 1], port).into()
}

fn param(private_data: &[u8]) -> StepParam<'_> {
    StepParam { qp_number: 7, has_srq: false, conn: ConnParam::default(), private_data }
}

impl Peers {
    fn new() -> Result<Self> {
        let mut device = SoftHca::default();
        let (server, client) = (device.open(GuestId(0))?, device.open(GuestId(1))?);
        let mut peers = Self { device, server, client, connection: [CmId(0); 2] };
        let listener = peers.listen(PortSpace::TCP)?;
        let calling = peers.connect(client, PortSpace::TCP, PORT, &[])?;
        let answering = peers.events(listener)[0].request.expect("it is a request");
        peers.device.step(answering, Step::ACCEPT, &param(&[]))?;
        peers.device.step(calling, Step::ESTABLISH, &param(&[]))?;
        peers.device.destroy_id(listener);
        peers.device.progress().events.clear();
        Ok(Self { connection: [calling, answering], ..peers })
    }

    fn listen(&mut self, space: PortSpace) -> Result<CmId> {
        let id = self.device.create_id(self.server, space, Cookie(0))?;
        self.device.bind_addr(id, ([0; 4], PORT).into())?;
        self.device.listen(id, 8).map(|()| id)
    }

    fn connect(&mut self, from: ContextId, space: PortSpace, to: u16, data: &[u8]) -> Result<CmId> {
        let id = self.device.create_id(from, space, Cookie(1))?;
        self.device.resolve_addr(id, address(to), 0)?;
        self.device.resolve_route(id, 0)?;
        self.events(id);
        self.device.step(id, Step::CONNECT, &param(data)).map(|()| id)
    }

    fn events(&mut self, id: CmId) -> Vec<QueuedCmEvent> {
        self.device.state(id).events.drain(..).collect()
    }

    fn is_told_of_no_listener(&mut self, id: CmId) -> bool {
        let rejection = (CmEventKind::REJECTED, RejectReason::NO_LISTENER.0);
        self.events(id).iter().map(|event| (event.record.kind, event.record.status)).eq([rejection])
    }
}

#[test]
fn requests_of_a_connected_client_reach_the_next_listener_in_order() -> Result<()> {
    for space in [PortSpace::TCP, PortSpace::UDP] {
        let mut peers = Peers::new()?;
        for number in 1..=3 {
            let id = peers.connect(peers.client, space, PORT, &[number])?;
            assert!(peers.events(id).is_empty());
            if number == 2 {
                peers.device.destroy_id(id);
            }
        }
        peers.device.progress().events.clear();
        let listener = peers.listen(space)?;
        let requests = peers.events(listener);
        assert_eq!(Vec::from_iter(requests.iter().map(|event| event.private_data[0])), [1, 3]);
        assert!(!peers.device.progress().events.is_empty(), "the server is woken");
        assert_eq!(peers.device.next_timer(), None);
    }
    Ok(())
}

#[test]
fn a_request_for_a_bound_address_reaches_it_once_it_listens() -> Result<()> {
    let mut peers = Peers::new()?;
    let bound = peers.device.create_id(peers.server, PortSpace::TCP, Cookie(0))?;
    peers.device.bind_addr(bound, ([0; 4], PORT + 1).into())?;
    let id = peers.connect(peers.client, PortSpace::TCP, PORT + 1, &[])?;
    assert!(peers.events(id).is_empty() && peers.events(bound).is_empty());
    peers.device.listen(bound, 1)?;
    assert_eq!(peers.events(bound)[0].record.kind, CmEventKind::CONNECT_REQUEST);
    Ok(())
}

#[test]
fn a_request_is_rejected_if_no_listener_comes() -> Result<()> {
    let mut peers = Peers::new()?;
    let id = peers.connect(peers.client, PortSpace::TCP, PORT, &[])?;
    peers.device.progress().events.clear();
    std::thread::sleep(peers.device.next_timer().expect("the wait has an end"));
    assert_eq!(peers.device.progress().events.len(), 1, "the client is woken");
    assert!(peers.is_told_of_no_listener(id));
    assert_eq!(peers.device.next_timer(), None);
    Ok(())
}

#[test]
fn every_other_request_is_rejected_at_once() -> Result<()> {
    let mut peers = Peers::new()?;
    let stranger = peers.device.open(GuestId(2))?;
    let elsewhere = peers.device.create_id(peers.server, PortSpace::TCP, Cookie(0))?;
    peers.device.bind_addr(elsewhere, ([192, 0, 2, 2], PORT + 1).into())?;
    for (from, port) in [(stranger, PORT), (peers.client, PORT + 1)] {
        let id = peers.connect(from, PortSpace::TCP, port, &[])?;
        assert!(peers.is_told_of_no_listener(id));
    }
    for leaver in 0..2 {
        let mut peers = Peers::new()?;
        peers.device.destroy_id(peers.connection[leaver]);
        let id = peers.connect(peers.client, PortSpace::TCP, PORT, &[])?;
        assert!(peers.is_told_of_no_listener(id));
    }
    Ok(())
}
