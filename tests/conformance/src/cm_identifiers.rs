//! The connection manager through `raw`: identifiers, channels, ports and options.

use core::net::SocketAddr;
use core::time::Duration;

use kernel_verbs::raw::cm::*;
use kernel_verbs::{Errno, Error, QpState, QpType, Result, WaitSet, counters, raw};

use crate::connections::{own_ip, padded};
use crate::quirks::Quirk;
use crate::rig::*;

fn new_id(rig: &Rig, channel: Option<&EventChannel>) -> Result<Id> {
    Id::create(&rig.context, channel, PortSpace::TCP)
}

/// Binds to a free port, and returns the address.
fn bind(rig: &Rig, id: &Id) -> Result<SocketAddr> {
    id.bind_addr((own_ip(rig), 0).into())?;
    Ok(id.addresses()?.local.expect("it is bound"))
}

fn new_qp(rig: &Rig) -> Result<raw::QueuePair> {
    let cq = raw::CompletionQueue::create(&rig.context, 4)?;
    raw::QueuePair::create(&rig.pd, &raw::QpInit::new(QpType::RC, &cq, CAPACITY))
}

fn make_ready(id: &Id, qp: &raw::QueuePair) -> Result<()> {
    let enter = |state| id.init_qp_attr(state).and_then(|(attr, mask)| qp.modify(&attr, mask));
    [QpState::INIT, QpState::RTR, QpState::RTS].into_iter().try_for_each(enter)
}

#[track_caller]
fn expect(channel: &EventChannel, id: &Id, kind: CmEventKind) -> Event {
    let event = channel.get_event(TIMEOUT).expect("an event comes");
    assert_eq!((event.id, event.kind), (id.handle(), kind), "{event:?}");
    event
}

#[track_caller]
fn stays_quiet(channel: &EventChannel) {
    assert_eq!(channel.get_event(MOMENT).map(|event| event.kind), Err(Error::TimedOut));
}

fn resolve(channel: &EventChannel, id: &Id, peer: SocketAddr) -> Result<()> {
    id.resolve_addr(None, peer, TIMEOUT)?;
    expect(channel, id, CmEventKind::ADDRESS_RESOLVED);
    id.resolve_route(TIMEOUT)?;
    expect(channel, id, CmEventKind::ROUTE_RESOLVED);
    Ok(())
}

tests! {
    fn one_channel_carries_the_events_of_both_ends(rig) {
        let channel = EventChannel::create(&rig.context)?;
        let (listener, client) = (new_id(rig, Some(&channel))?, new_id(rig, Some(&channel))?);
        let (address, client_qp, server_qp) = (bind(rig, &listener)?, new_qp(rig)?, new_qp(rig)?);
        listener.listen(0)?;
        client.set_option(CmOption::ACK_TIMEOUT, 19)?;
        resolve(&channel, &client, address)?;
        let asked = ConnParam { responder_resources: 1, initiator_depth: 3, retry_count: 5, rnr_retry: 6 };
        client.connect(Some(&client_qp), asked, b"ask")?;

        let event = expect(&channel, &listener, CmEventKind::CONNECT_REQUEST);
        assert_eq!((event.qp_number, event.has_srq, event.private_data), (client_qp.number(), false, padded(b"ask", 56)));
        assert_eq!(event.param, ConnParam { responder_resources: 3, initiator_depth: 1, ..asked });
        let server = event.request.expect("a request has an identifier");
        make_ready(&server, &server_qp)?;
        server.accept(&server_qp, ConnParam { responder_resources: 2, ..event.param }, b"answer")?;

        let event = expect(&channel, &client, CmEventKind::CONNECT_RESPONSE);
        assert_eq!((event.qp_number, event.param.initiator_depth, event.private_data), (server_qp.number(), 2, padded(b"answer", 196)));
        make_ready(&client, &client_qp)?;
        client.establish()?;
        expect(&channel, &server, CmEventKind::ESTABLISHED);
        assert_eq!((client_qp.query()?.timeout, client_qp.query()?.dest_qpn), (19, server_qp.number()));

        let [ours, theirs] = [client.addresses()?, server.addresses()?];
        assert_eq!((ours.peer, theirs.local, ours.local), (Some(address), Some(address), theirs.peer));
        assert_eq!((theirs.port, theirs.sgid, theirs.dgid, theirs.pkey), (Some(1), rig.port.gid, ours.sgid, rig.unless(Quirk::RequestsLackTheirPkey, 0xffff, 0)));

        // Linux tells the end that has disconnected only when the other has answered.
        client.disconnect()?;
        assert_eq!(server.get_event(TIMEOUT)?.kind, CmEventKind::DISCONNECTED);
        server.disconnect()?;
        assert_eq!(client.get_event(TIMEOUT)?.kind, CmEventKind::DISCONNECTED);
    }

    fn a_client_may_reject_the_response_and_cannot_disconnect_early(rig) {
        let channel = EventChannel::create(&rig.context)?;
        let (listener, client) = (new_id(rig, Some(&channel))?, new_id(rig, Some(&channel))?);
        let (address, client_qp, server_qp) = (bind(rig, &listener)?, new_qp(rig)?, new_qp(rig)?);
        listener.listen(1)?;
        resolve(&channel, &client, address)?;
        client.connect(Some(&client_qp), ConnParam::default(), &[])?;
        let server = expect(&channel, &listener, CmEventKind::CONNECT_REQUEST).request.expect("an identifier");
        make_ready(&server, &server_qp)?;
        // Each side may answer only in its turn.
        refused(client.reject(&[]), Errno::EINVAL);
        refused(client.establish(), Errno::EINVAL);
        server.accept(&server_qp, ConnParam::default(), &[])?;
        refused(server.reject(&[]), Errno::EINVAL);
        refused(server.accept(&server_qp, ConnParam::default(), &[]), Errno::EINVAL);
        expect(&channel, &client, CmEventKind::CONNECT_RESPONSE);

        client.disconnect()?;
        server.disconnect()?;
        stays_quiet(&channel);
        client.reject(b"not you")?;
        let event = expect(&channel, &server, CmEventKind::REJECTED);
        assert_eq!((RejectReason(event.status), event.private_data), (RejectReason::BY_THE_PEER, padded(b"not you", 148)));
    }

    fn a_wait_set_reports_a_channel_when_one_of_its_identifiers_has_an_event(rig) {
        let (channel, mut set) = (EventChannel::create(&rig.context)?, WaitSet::new()?);
        let id = new_id(rig, Some(&channel))?;
        set.insert(7, &channel)?;
        for (round, kind) in [CmEventKind::ADDRESS_RESOLVED, CmEventKind::ROUTE_RESOLVED].into_iter().enumerate() {
            stays_quiet(&channel);
            assert_eq!(set.wait(MOMENT), Err(Error::TimedOut));
            match round {
                0 => id.resolve_addr(None, (own_ip(rig), 7).into(), TIMEOUT)?,
                _ => id.resolve_route(TIMEOUT)?,
            }
            assert_eq!((set.wait(TIMEOUT)?, channel.get_event(Duration::ZERO)?.kind), (7, kind));
        }
    }

    fn an_identifier_takes_its_events_along_when_it_migrates(rig) {
        let [old, new] = [EventChannel::create(&rig.context)?, EventChannel::create(&rig.context)?];
        let id = new_id(rig, Some(&old))?;
        stays_quiet(&new);
        id.resolve_addr(None, (own_ip(rig), 7).into(), TIMEOUT)?;
        id.migrate(Some(&new))?;
        stays_quiet(&old);
        expect(&new, &id, CmEventKind::ADDRESS_RESOLVED);

        id.migrate(None)?;
        id.resolve_route(TIMEOUT)?;
        stays_quiet(&new);
        assert_eq!(id.get_event(TIMEOUT)?.kind, CmEventKind::ROUTE_RESOLVED);
        let foreign = EventChannel::create(&kernel_verbs::Context::open()?)?;
        refused(id.migrate(Some(&foreign)), Errno::EINVAL);
    }

    fn a_channel_asks_only_the_identifier_that_has_an_event(rig) {
        let channel = EventChannel::create(&rig.context)?;
        let ids = (0..50).map(|_| new_id(rig, Some(&channel))).collect::<Result<alloc::vec::Vec<_>>>()?;
        // An identifier that is dropped takes its events with it.
        new_id(rig, Some(&channel))?.resolve_addr(None, (own_ip(rig), 7).into(), TIMEOUT)?;
        stays_quiet(&channel);

        let before = counters().hypercalls;
        assert_eq!(channel.get_event(Duration::ZERO).err(), Some(Error::TimedOut));
        ids[31].resolve_addr(None, (own_ip(rig), 7).into(), TIMEOUT)?;
        let event = rig.context.block_on(TIMEOUT, channel.get_event_async())??;
        assert_eq!(event.id, ids[31].handle());
        stays_quiet(&channel);
        // One to resolve, one for the event, and one that finds no second event.
        assert_eq!(counters().hypercalls - before, 3);
    }

    fn a_port_is_shared_only_by_those_who_ask_and_do_not_listen(rig) {
        let [first, second, plain] = [new_id(rig, None)?, new_id(rig, None)?, new_id(rig, None)?];
        assert_eq!(first.addresses()?.local, None);
        first.set_option(CmOption::REUSE_ADDRESS, 1)?;
        second.set_option(CmOption::REUSE_ADDRESS, 1)?;
        let address = bind(rig, &first)?;
        refused(plain.bind_addr(address), Errno::EADDRINUSE);
        second.bind_addr(address)?;
        refused(second.listen(1), Errno::EADDRINUSE);
        // The port spaces are apart.
        Id::create(&rig.context, None, PortSpace::UDP)?.bind_addr(address)?;

        drop((first, second));
        let next = new_id(rig, None)?;
        next.bind_addr(address)?;
        next.listen(1)?;
    }

    fn calls_out_of_order_or_range_are_refused(rig) {
        let (id, qp) = (new_id(rig, None)?, new_qp(rig)?);
        for outcome in [
            id.resolve_route(TIMEOUT),
            id.init_qp_attr(QpState::INIT).map(drop),
            id.connect(Some(&qp), ConnParam::default(), &[]),
            id.accept(&qp, ConnParam::default(), &[]),
            id.reject(&[]),
            id.establish(),
            id.disconnect(),
            id.set_option(CmOption::ACK_TIMEOUT, 32),
            id.set_option(CmOption::TYPE_OF_SERVICE, 256),
            id.join_multicast([239, 1, 2, 3].into(), false),
        ] {
            refused(outcome, Errno::EINVAL);
        }
        refused(id.set_option(CmOption(4), 0), Errno::EOPNOTSUPP);
        refused(Id::create(&rig.context, None, PortSpace(0x13f)), Errno::EOPNOTSUPP);
        assert!(refused(id.listen(1), Errno::EACCES).contains("0.0.0.0:0"));

        let address = bind(rig, &id)?;
        refused(id.bind_addr(address), Errno::EINVAL);
        id.listen(1)?;
        refused(id.listen(1), Errno::EINVAL);
        refused(id.resolve_addr(None, address, TIMEOUT), Errno::EINVAL);
        refused(id.set_option(CmOption::AF_ONLY, 1), Errno::EINVAL);
    }
}
