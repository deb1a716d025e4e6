//! The connection manager: RC connections through the safe API.

use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use core::time::Duration;

use kernel_verbs::cm::*;
use kernel_verbs::*;

use crate::quirks::Quirk;
use crate::rig::*;

/// The address at which this guest reaches itself.
pub(crate) fn own_ip(rig: &Rig) -> IpAddr {
    Ipv6Addr::from(rig.port.gid).to_ipv4_mapped().unwrap_or(Ipv4Addr::LOCALHOST).into()
}

struct Server<'a> {
    rig: &'a Rig,
    host: String,
    port: u16,
    listener: Option<Listener>,
}

type Side = (QueuePair<RC>, Channel);

impl<'a> Server<'a> {
    fn new(rig: &'a Rig, backlog: u32) -> Result<Self> {
        let host = own_ip(rig).to_string();
        let listener = rig.context.listen(&host, 0, backlog)?;
        Ok(Self { rig, host, port: listener.local_addr()?.port(), listener: Some(listener) })
    }

    fn call(&self, params: &ConnectionParams<'_>) -> Result<Handshake> {
        let route = self.rig.context.resolve(&self.host, self.port, TIMEOUT)?;
        route.connect(self.rig.new_qp(&config(&self.rig.a))?, params)
    }

    fn request(&self) -> Result<ConnectRequest> {
        self.listener().next_request(TIMEOUT)
    }

    fn listener(&self) -> &Listener {
        self.listener.as_ref().expect("it listens")
    }

    fn accept(&self, request: ConnectRequest, params: &ConnectionParams<'_>) -> Result<Handshake> {
        request.accept(self.rig.new_qp(&config(&self.rig.b))?, params)
    }

    fn connect(&self, [client, server]: [ConnectionParams<'_>; 2]) -> Result<[Side; 2]> {
        let calling = self.call(&client)?;
        let answering = self.accept(self.request()?, &server)?;
        Ok([calling.finish(TIMEOUT)?, answering.finish(TIMEOUT)?])
    }
}

pub(crate) fn padded(data: &[u8], length: usize) -> Vec<u8> {
    data.iter().copied().chain(core::iter::repeat(0)).take(length).collect()
}

#[track_caller]
fn failure(handshake: Result<Handshake>) -> ConnectError {
    match handshake.and_then(|handshake| handshake.finish(TIMEOUT)).map(drop) {
        Err(Error::Connect(cause)) => cause,
        other => panic!("{other:?}"),
    }
}

tests! {
    fn a_connection_by_address_carries_private_data_and_traffic(rig) {
        let (asked, answered) = (pattern(1, 56), pattern(2, 100));
        let mut params = [ConnectionParams::with_data(&asked), ConnectionParams::with_data(&answered)];
        params.iter_mut().for_each(|params| params.timeout = Some(18));
        let server = Server::new(rig, 1)?;
        let [(a, to_b), (b, to_a)] = server.connect(params)?;
        assert_eq!((to_a.private_data(), to_b.private_data()), (&*asked, &*padded(&answered, 196)));
        assert_eq!(to_b.peer().port(), server.port);

        let region = rig.pd.region(5, Access::REMOTE)?;
        a.post(Request::write(Inline(b"there"), region.remote(0)))?;
        succeeds(&rig.a, 0, WcOpcode::WRITE);
        b.post(Request::read(rig.pd.buffer(5)?, region.remote(0)))?;
        assert_eq!(&*returns(&rig.b, 0, WcOpcode::READ), b"there");

        assert_eq!((to_a.check(), to_a.wait_for_end(MOMENT)), (Ok(()), Err(Error::TimedOut)));
        to_b.disconnect()?;
        to_a.wait_for_end(TIMEOUT)?;
        assert_eq!(to_a.check(), Err(ConnectError::Disconnected.into()));
    }

    fn read_depths_are_lowered_to_what_the_peer_takes(rig) {
        let mut params = [ConnectionParams::default(); 2];
        (params[0].initiator_depth, params[0].responder_resources, params[0].retry_count) = (8, 1, 3);
        params[1].responder_resources = 2;
        let [a, b] = Server::new(rig, 1)?.connect(params)?.map(|(qp, _)| qp.query());
        let [a, b] = [a?, b?].map(|attr| [attr.max_rd_atomic, attr.max_dest_rd_atomic, attr.retry_count]);
        assert_eq!([a, b], [[2, 1, 3], [1, 2, 3]]);
    }

    fn a_rejection_brings_its_private_data(rig) {
        let server = Server::new(rig, 1)?;
        let calling = server.call(&ConnectionParams::with_data(b"may I?"));
        let request = server.request()?;
        assert_eq!(request.private_data(), padded(b"may I?", 56));
        request.reject(b"no")?;
        let rejection = failure(calling);
        assert_eq!(rejection, ConnectError::Rejected(padded(b"no", 148)));
        assert_eq!(alloc::format!("{rejection:?}"), r#"Rejected(b"no")"#);
    }

    fn a_dropped_request_is_rejected(rig) {
        let server = Server::new(rig, 1)?;
        let calling = server.call(&ConnectionParams::default());
        drop(server.request()?);
        assert!(matches!(failure(calling), ConnectError::Rejected(_)));
    }

    fn a_port_without_a_listener_says_so(rig) {
        let mut server = Server::new(rig, 1)?;
        server.listener = None;
        assert_eq!(failure(server.call(&ConnectionParams::default())), ConnectError::NoListener);
    }

    fn a_caller_that_times_out_abandons_its_request(rig) {
        let server = Server::new(rig, 1)?;
        let calling = server.call(&ConnectionParams::default())?;
        let request = server.request()?;
        assert_eq!(calling.finish(MOMENT).err(), Some(Error::TimedOut));
        assert_eq!(failure(server.accept(request, &ConnectionParams::default())), ConnectError::Abandoned);
        assert_eq!(server.listener.map(|listener| listener.next_request(MOMENT).err()), Some(Some(Error::TimedOut)));
    }

    fn a_full_backlog_rejects_and_so_does_a_listener_that_closes(rig) {
        let mut server = Server::new(rig, 1)?;
        let waiting = server.call(&ConnectionParams::default());
        // Its rejection shows that the first request has arrived.
        assert!(matches!(failure(server.call(&ConnectionParams::default())), ConnectError::Rejected(_)));
        server.listener = None;
        assert!(matches!(failure(waiting), ConnectError::Rejected(_)));
    }

    fn a_peer_that_vanishes_ends_the_connection(rig) {
        let server = Server::new(rig, 1)?;
        for victim in 0..2 {
            let mut sides = Vec::from(server.connect([ConnectionParams::default(); 2])?);
            sides.remove(victim);
            sides[0].1.wait_for_end(TIMEOUT)?;
        }
    }

    fn only_granted_addresses_and_fitting_data_are_taken(rig) {
        let server = Server::new(rig, 1)?;
        assert!(refused(rig.context.resolve("127.0.0.2", 7, TIMEOUT), Errno::EACCES).contains("--cm-connect"));
        assert!(refused(rig.context.listen("0.0.0.0", 7, 1), Errno::EACCES).contains("--cm-listen"));
        refused(rig.context.listen(&server.host, server.port, 1), Errno::EADDRINUSE);
        assert!(refused(server.call(&ConnectionParams::with_data(&[0; 57])), Errno::EINVAL).contains("57 bytes"));
        let _calling = server.call(&ConnectionParams::default())?;
        let too_long = server.accept(server.request()?, &ConnectionParams::with_data(&[0; 197]));
        assert!(refused(too_long, Errno::EINVAL).contains("197 bytes of private data, and an accept carries 196"));
    }

    fn a_handshake_can_be_polled_and_survives_it(rig) {
        let server = Server::new(rig, 1)?;
        let calling = server.call(&ConnectionParams::default())?;
        let request = server.request()?;
        assert_eq!([calling.wait(Duration::ZERO), calling.wait(MOMENT)], [const { Err(Error::TimedOut) }; 2]);
        let answering = server.accept(request, &ConnectionParams::default())?;
        assert_eq!(answering.wait(Duration::ZERO), Err(Error::TimedOut));
        let [a, b] = [calling, answering].map(|handshake| {
            handshake.wait(TIMEOUT)?;
            handshake.wait(Duration::ZERO)?;
            handshake.finish(Duration::ZERO)
        });
        assert_eq!([a?.0.query()?.state, b?.0.query()?.state], [QpState::RTS; 2]);
    }

    fn idle_listeners_handshakes_and_channels_make_no_hypercall(rig) {
        let server = Server::new(rig, 1)?;
        let sides = server.connect([ConnectionParams::default(); 2])?;
        let (calling, _request) = (server.call(&ConnectionParams::default())?, server.request()?);
        let look = || {
            assert_eq!(server.listener().next_request(Duration::ZERO).err(), Some(Error::TimedOut));
            assert_eq!(calling.wait(MOMENT), Err(Error::TimedOut));
            assert_eq!((sides[0].1.check(), sides[1].1.check()), (Ok(()), Ok(())));
        };
        look();
        // The events of other identifiers do not disturb them either.
        let _other = rig.context.resolve(&server.host, server.port, TIMEOUT)?;
        let before = counters().hypercalls;
        look();
        assert_eq!(counters().hypercalls, before);
    }

    fn a_wait_set_names_the_listener_handshake_or_channel_that_has_changed(rig) {
        let (server, mut set) = (Server::new(rig, 1)?, WaitSet::new()?);
        let [(_a, to_b), (_b, to_a)] = server.connect([ConnectionParams::default(); 2])?;
        let (calling, request) = (server.call(&ConnectionParams::default())?, server.request()?);
        set.insert(0, server.listener())?;
        set.insert(1, &calling)?;
        set.insert(2, &to_a)?;
        // A source counts as ready until a call has found it empty.
        let quieten = || assert!(server.listener().next_request(Duration::ZERO).is_err() && to_a.check().is_ok());
        quieten();
        assert_eq!((calling.wait(Duration::ZERO), set.wait(MOMENT)), (Err(Error::TimedOut), Err(Error::TimedOut)));

        let _answering = server.accept(request, &ConnectionParams::default())?;
        assert_eq!(set.wait(TIMEOUT)?, 1);
        calling.wait(TIMEOUT)?;
        assert_eq!(set.wait(Duration::ZERO)?, 1);
        let _connected = calling.finish(Duration::ZERO)?;
        set.remove(1);

        let _second = server.call(&ConnectionParams::default())?;
        assert_eq!(set.wait(TIMEOUT)?, 0);
        let _request = server.request()?;
        quieten();
        drop(to_b);
        assert_eq!(set.wait(TIMEOUT)?, 2);
        assert_eq!(to_a.check(), Err(ConnectError::Disconnected.into()));
    }

    fn futures_wake_for_a_request_an_answer_and_an_end(rig) {
        let (server, executor) = (Server::new(rig, 1)?, Executor::new());
        let serving = executor.spawn(async {
            let request = server.listener().next_request_async().await?;
            let (_qp, channel) = server.accept(request, &ConnectionParams::with_data(b"yes"))?.finish_async().await?;
            channel.wait_for_end_async().await.map(|()| channel.check())
        });
        let ending = executor.block_on(TIMEOUT, async {
            // This lets the server's task reach its first wait.
            time::timer(MOMENT).await?;
            let (_qp, channel) = server.call(&ConnectionParams::default())?.finish_async().await?;
            assert_eq!(channel.private_data(), padded(b"yes", 196));
            time::timer(MOMENT).await?;
            drop(channel);
            serving.await
        })??;
        assert_eq!(ending, Err(ConnectError::Disconnected.into()));
    }

    fn a_source_and_a_type_of_service_hold_for_the_connection(rig) {
        let (server, mut options) = (Server::new(rig, 1)?, Options::default());
        (options.source, options.type_of_service) = (Some((own_ip(rig), 0).into()), Some(0x68));
        let route = rig.context.resolve_with::<RC>(&server.host, server.port, &options, TIMEOUT)?;
        let (source, destination) = (route.local_addr()?, route.peer());
        assert!(source.ip() == own_ip(rig) && ![0, server.port].contains(&source.port()), "{source}");
        assert_eq!(destination, server.listener().local_addr()?);

        let calling = route.connect(rig.new_qp(&config(&rig.a))?, &ConnectionParams::default())?;
        let answering = server.accept(server.request()?, &ConnectionParams::default())?;
        let sides = [calling.finish(TIMEOUT)?, answering.finish(TIMEOUT)?];
        for ((qp, channel), ends) in sides.iter().zip([(source, destination), (destination, source)]) {
            assert_eq!((channel.local_addr()?, channel.peer()), ends);
            assert_eq!(qp.query()?.address.traffic_class, 0x68);
        }
    }

    fn a_listener_at_the_ipv6_wildcard_takes_ipv4_unless_told_not_to(rig) {
        let (host, mut options) = (own_ip(rig).to_string(), Options::default());
        let listener = rig.context.listen_with::<RC>("::", 0, 1, &options)?;
        let server = Server { rig, host: host.clone(), port: listener.local_addr()?.port(), listener: Some(listener) };
        server.connect([ConnectionParams::default(); 2])?;
        // Linux has the second errno for a clash with a wildcard.
        let clash = rig.context.listen(&host, server.port, 1).err().and_then(|error| error.errno());
        assert!(matches!(clash, Some(Errno::EADDRINUSE | Errno::EADDRNOTAVAIL)), "{clash:?}");

        options.af_only = true;
        let listener = rig.context.listen_with::<RC>("::", 0, 1, &options)?;
        let server = Server { port: listener.local_addr()?.port(), listener: Some(listener), ..server };
        match failure(server.call(&ConnectionParams::default())) {
            ConnectError::Rejected(_) if rig.has(Quirk::ListenerOfAnotherFamilyRejects) => {}
            other => assert_eq!(other, ConnectError::NoListener),
        }
        rig.context.listen(&host, server.port, 1)?;
    }
}
