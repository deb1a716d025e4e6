//! The connection manager.

use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::net::{Ipv4Addr, Ipv6Addr};

use kernel_verbs::cm::*;
use kernel_verbs::*;

use crate::rig::*;

struct Server<'a> {
    rig: &'a Rig,
    host: String,
    port: u16,
    listener: Option<Listener>,
}

type Side = (QueuePair<RC>, Channel);

impl<'a> Server<'a> {
    /// Listens on a port that no other guest or program has.
    fn new(rig: &'a Rig, backlog: u32) -> Result<Self> {
        let host = Ipv6Addr::from(rig.port.gid)
            .to_ipv4_mapped()
            .unwrap_or(Ipv4Addr::LOCALHOST)
            .to_string();
        loop {
            let port = 10_000 + (time::Instant::now().ticks() % 19_997) as u16;
            match rig.context.listen(&host, port, backlog) {
                Err(error) if error.errno() == Some(Errno::EADDRINUSE) => {}
                listener => return Ok(Self { rig, host, port, listener: Some(listener?) }),
            }
        }
    }

    fn call(&self, terms: &Terms<'_>) -> Result<Handshake> {
        let route = self.rig.context.resolve(&self.host, self.port, PATIENCE)?;
        route.connect(self.rig.new_qp(&config(&self.rig.a))?, terms)
    }

    fn request(&self) -> Result<ConnectRequest> {
        self.listener.as_ref().expect("it listens").next_request(PATIENCE)
    }

    fn accept(&self, request: ConnectRequest, terms: &Terms<'_>) -> Result<Handshake> {
        request.accept(self.rig.new_qp(&config(&self.rig.b))?, terms)
    }

    fn connect(&self, [client, server]: [Terms<'_>; 2]) -> Result<[Side; 2]> {
        let calling = self.call(&client)?;
        let answering = self.accept(self.request()?, &server)?;
        Ok([calling.finish(PATIENCE)?, answering.finish(PATIENCE)?])
    }
}

fn padded(data: &[u8], length: usize) -> Vec<u8> {
    data.iter().copied().chain(core::iter::repeat(0)).take(length).collect()
}

#[track_caller]
fn failure(handshake: Result<Handshake>) -> ConnectError {
    match handshake.and_then(|handshake| handshake.finish(PATIENCE)).map(drop) {
        Err(Error::Connect(cause)) => cause,
        other => panic!("{other:?}"),
    }
}

tests! {
    fn a_connection_by_address_carries_private_data_and_traffic(rig) {
        let (asked, answered) = (pattern(1, 56), pattern(2, 100));
        let mut terms = [Terms::with_data(&asked), Terms::with_data(&answered)];
        terms.iter_mut().for_each(|terms| terms.timeout = Some(18));
        let server = Server::new(rig, 1)?;
        let [(a, to_b), (b, to_a)] = server.connect(terms)?;
        assert_eq!((to_a.private_data(), to_b.private_data()), (&*asked, &*padded(&answered, 196)));
        assert_eq!(to_b.peer().port(), server.port);

        let region = rig.pd.region(5, Access::REMOTE)?;
        a.post(Request::write(Inline(b"there"), region.remote(0)))?;
        succeeds(&rig.a, 0, WcOpcode::WRITE);
        b.post(Request::read(rig.pd.buffer(5)?, region.remote(0)))?;
        assert_eq!(&*returns(&rig.b, 0, WcOpcode::READ), b"there");

        assert_eq!((to_a.check(), to_a.wait_for_end(MOMENT)), (Ok(()), Err(Error::TimedOut)));
        to_b.disconnect()?;
        to_a.wait_for_end(PATIENCE)?;
        assert_eq!(to_a.check(), Err(ConnectError::Disconnected.into()));
    }

    fn read_depths_are_lowered_to_what_the_peer_takes(rig) {
        let mut terms = [Terms::default(); 2];
        (terms[0].initiator_depth, terms[0].responder_resources, terms[0].retry_count) = (8, 1, 3);
        terms[1].responder_resources = 2;
        let [a, b] = Server::new(rig, 1)?.connect(terms)?.map(|(qp, _)| qp.query());
        let [a, b] = [a?, b?].map(|attr| [attr.max_rd_atomic, attr.max_dest_rd_atomic, attr.retry_count]);
        assert_eq!([a, b], [[2, 1, 3], [1, 2, 3]]);
    }

    fn a_rejection_brings_its_private_data(rig) {
        let server = Server::new(rig, 1)?;
        let calling = server.call(&Terms::with_data(b"may I?"));
        let request = server.request()?;
        assert_eq!(request.private_data(), padded(b"may I?", 56));
        request.reject(b"no")?;
        assert_eq!(failure(calling), ConnectError::Rejected(padded(b"no", 148)));
    }

    fn a_dropped_request_is_rejected(rig) {
        let server = Server::new(rig, 1)?;
        let calling = server.call(&Terms::default());
        drop(server.request()?);
        assert!(matches!(failure(calling), ConnectError::Rejected(_)));
    }

    fn a_port_without_a_listener_says_so(rig) {
        let mut server = Server::new(rig, 1)?;
        server.listener = None;
        assert_eq!(failure(server.call(&Terms::default())), ConnectError::NoListener);
    }

    fn a_caller_that_times_out_abandons_its_request(rig) {
        let server = Server::new(rig, 1)?;
        let calling = server.call(&Terms::default())?;
        let request = server.request()?;
        assert_eq!(calling.finish(MOMENT).err(), Some(Error::TimedOut));
        assert_eq!(failure(server.accept(request, &Terms::default())), ConnectError::Abandoned);
        assert_eq!(server.listener.map(|listener| listener.next_request(MOMENT).err()), Some(Some(Error::TimedOut)));
    }

    fn a_full_backlog_rejects_and_so_does_a_listener_that_closes(rig) {
        let mut server = Server::new(rig, 1)?;
        let waiting = server.call(&Terms::default());
        // Its rejection shows that the first request has arrived.
        assert!(matches!(failure(server.call(&Terms::default())), ConnectError::Rejected(_)));
        server.listener = None;
        assert!(matches!(failure(waiting), ConnectError::Rejected(_)));
    }

    fn a_peer_that_vanishes_ends_the_connection(rig) {
        let server = Server::new(rig, 1)?;
        for victim in 0..2 {
            let mut sides = Vec::from(server.connect([Terms::default(); 2])?);
            sides.remove(victim);
            sides[0].1.wait_for_end(PATIENCE)?;
        }
    }

    fn only_granted_addresses_and_fitting_data_are_taken(rig) {
        let server = Server::new(rig, 1)?;
        assert!(refused(rig.context.resolve("127.0.0.2", 7, PATIENCE), Errno::EACCES).contains("--cm-connect"));
        assert!(refused(rig.context.listen("0.0.0.0", 7, 1), Errno::EACCES).contains("--cm-listen"));
        refused(rig.context.listen(&server.host, server.port, 1), Errno::EADDRINUSE);
        assert!(refused(server.call(&Terms::with_data(&[0; 57])), Errno::EINVAL).contains("57 bytes"));
    }
}
