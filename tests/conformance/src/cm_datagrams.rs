//! The connection manager's UDP port space: looking up a UD queue pair, and multicast groups.

use alloc::string::ToString;
use core::net::{IpAddr, Ipv4Addr};

use kernel_verbs::cm::*;
use kernel_verbs::raw::cm::{CmEventKind, Id, PortSpace};
use kernel_verbs::*;

use crate::connections::{own_ip, padded};
use crate::rig::*;

const GROUP: IpAddr = IpAddr::V4(Ipv4Addr::new(239, 1, 2, 3));

fn listen(rig: &Rig) -> Result<(Listener<UD>, u16)> {
    let listener = rig.context.listen_with(&own_ip(rig).to_string(), 0, 1, &Options::default())?;
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

fn look_up(rig: &Rig, port: u16, private_data: &[u8]) -> Result<Lookup> {
    let host = own_ip(rig).to_string();
    rig.context.resolve_with::<UD>(&host, port, &Options::default(), TIMEOUT)?.look_up(private_data)
}

fn new_qp(rig: &Rig, cq: &CompletionQueue) -> Result<QueuePair<UD>> {
    rig.pd.create_qp::<UD>(&config(cq))?.activate(&rig.port, UDP_QKEY)
}

/// Sends to `destination`, and expects `receiver` to get it.
fn reaches(rig: &Rig, destination: &Destination, receiver: &QueuePair<UD>) -> Result<()> {
    let (sender, ah) = (new_qp(rig, &rig.a)?, rig.pd.create_ah(&destination.address)?);
    receiver.post_receive(0, rig.pd.buffer(GRH_BYTES + 4)?)?;
    sender.post(Request::send(Inline(b"here")).to(&ah, destination.qp_number, destination.qkey))?;
    succeeds(&rig.a, 0, WcOpcode::SEND);
    assert_eq!(&returns(&rig.b, 0, WcOpcode::RECEIVE)[GRH_BYTES..], b"here");
    Ok(())
}

tests! {
    fn a_look_up_gives_the_way_to_the_servers_datagram_qp(rig) {
        let ((listener, port), qp) = (listen(rig)?, new_qp(rig, &rig.b)?);
        let (asked, answered) = (pattern(1, 180), pattern(2, 136));
        assert!(refused(look_up(rig, port, &[0; 181]), Errno::EINVAL).contains("carries 180"));
        let lookup = look_up(rig, port, &asked)?;
        let request = listener.next_request(TIMEOUT)?;
        assert_eq!((request.private_data(), lookup.wait(MOMENT)), (&*asked, Err(Error::TimedOut)));
        request.reply(&qp, &answered)?;

        let destination = lookup.finish(TIMEOUT)?;
        assert_eq!((destination.qp_number, destination.qkey, &destination.private_data), (qp.number(), UDP_QKEY, &answered));
        reaches(rig, &destination, &qp)?;
    }

    fn a_look_up_is_rejected_or_finds_no_listener(rig) {
        let (listener, port) = listen(rig)?;
        let failure = |lookup: Lookup| lookup.finish(TIMEOUT).map(drop);
        let lookup = look_up(rig, port, &[])?;
        listener.next_request(TIMEOUT)?.reject(b"no")?;
        assert_eq!(failure(lookup), Err(ConnectError::Rejected(padded(b"no", 136)).into()));

        let lookup = look_up(rig, port, &[])?;
        drop(listener.next_request(TIMEOUT)?);
        assert_eq!(failure(lookup), Err(ConnectError::Rejected(padded(b"", 136)).into()));

        drop(listener);
        assert_eq!(failure(look_up(rig, port, &[])?), Err(ConnectError::NoListener.into()));
    }

    fn a_group_that_is_joined_by_address_reaches_its_members(rig) {
        let mut options = Options::default();
        options.source = Some((own_ip(rig), 0).into());
        let member = rig.context.join_multicast(&GROUP.to_string(), &options, TIMEOUT)?;
        options.send_only = true;
        let sender = rig.context.join_multicast(&GROUP.to_string(), &options, TIMEOUT)?;
        let [ours, theirs] = [&member, &sender].map(MulticastGroup::destination);
        assert!(ours.address.dgid.is_multicast() && ours.address.dgid.0.ends_with(&[1, 2, 3]), "{ours:?}");
        assert_eq!((theirs.address.dgid, theirs.qp_number, theirs.qkey), (ours.address.dgid, MULTICAST_QPN, UDP_QKEY));

        let qp = new_qp(rig, &rig.b)?;
        member.attach(&qp)?;
        reaches(rig, theirs, &qp)?;
    }

    fn a_group_is_joined_once_and_leaving_discards_its_event(rig) {
        let id = Id::create(&rig.context, None, PortSpace::UDP)?;
        refused(id.join_multicast(GROUP, false), Errno::EINVAL);
        id.bind_addr((own_ip(rig), 0).into())?;
        refused(id.join_multicast(own_ip(rig), false), Errno::EINVAL);
        refused(id.join_multicast([239, 1, 2, 4].into(), false), Errno::EACCES);
        let (attr, mask) = id.init_qp_attr(QpState::INIT)?;
        assert_eq!((attr.qkey, attr.port, mask.contains(QpAttrMask::QKEY)), (UDP_QKEY, 1, true));

        id.join_multicast(GROUP, false)?;
        refused(id.join_multicast(GROUP, false), Errno::EADDRINUSE);
        let event = id.get_event(TIMEOUT)?;
        assert_eq!((event.kind, event.peer), (CmEventKind::MULTICAST_JOIN, Some((GROUP, 0).into())));
        id.leave_multicast(GROUP)?;
        refused(id.leave_multicast(GROUP), Errno::EADDRNOTAVAIL);

        id.join_multicast(GROUP, false)?;
        id.leave_multicast(GROUP)?;
        assert_eq!(id.get_event(MOMENT).map(|event| event.kind), Err(Error::TimedOut));
    }
}
