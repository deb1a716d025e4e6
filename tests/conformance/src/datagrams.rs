//! UD: addresses, Q_Keys, the GRH and multicast.

use core::net::Ipv6Addr;

use kernel_verbs::*;

use crate::quirks::Quirk;
use crate::rig::*;

fn global(rig: &Rig) -> AddressAttr {
    AddressAttr { is_global: 1, ..rig.port.own_address() }
}

tests! {
    fn a_datagram_can_be_answered_from_its_completion(rig) {
        let (a, b) = (rig.datagram_qp(&rig.a)?, rig.datagram_qp(&rig.b)?);
        for address in [rig.port.own_address(), AddressAttr { traffic_class: 0x28, ..global(rig) }] {
            let size = rig.port.attr.active_mtu.bytes() as usize;
            a.post_receive(3, rig.pd.buffer(GRH_BYTES + 4)?)?;
            b.post_receive(2, rig.pd.buffer(GRH_BYTES + size)?)?;
            // The request keeps its address handle alive.
            a.post(Request::send(rig.filled(&pattern(1, size))?).immediate(9).to(&rig.pd.create_ah(&address)?, b.number(), QKEY))?;
            succeeds(&rig.a, 0, WcOpcode::SEND);

            let mut wc = succeeds(&rig.b, 2, WcOpcode::RECEIVE);
            let buffer = wc.take_buffer().unwrap();
            assert_eq!((wc.source_qp, wc.qp_number, wc.byte_len as usize, wc.immediate), (a.number(), b.number(), GRH_BYTES + size, 9));
            assert_eq!(wc.flags.contains(WcFlags::GRH), address.is_global == 1);
            assert!(buffer[GRH_BYTES..] == pattern(1, size));
            let back = rig.port.address_of_sender(&wc, &buffer)?;
            if address.is_global == 1 {
                assert_eq!((back.dgid, back.traffic_class), (rig.port.gid, address.traffic_class));
            }
            b.post(Request::send(Inline(b"pong")).to(&rig.pd.create_ah(&back)?, wc.source_qp, QKEY))?;
            assert_eq!(&returns(&rig.a, 3, WcOpcode::RECEIVE)[GRH_BYTES..], b"pong");
            succeeds(&rig.b, 0, WcOpcode::SEND);
        }
    }

    /// RoCE has no LIDs and one partition, so there these fields must be zero.
    fn a_receive_reports_its_path(rig) {
        let (mut port, infiniband) = (rig.port, rig.port.attr.link_layer == LinkLayer::INFINIBAND);
        port.pkey_index = (port.attr.pkey_table_len - 1).min(infiniband.into());
        let [a, b] = [&rig.a, &rig.b].map(|cq| rig.pd.create_qp::<UD>(&config(cq)).and_then(|qp| qp.activate(&port, QKEY)).unwrap());
        let (bits, sl) = ((1 << port.attr.lmc) - 1, if infiniband { 5 } else { 0 });
        let address = AddressAttr { dlid: port.attr.lid + u16::from(bits), src_path_bits: bits / 2, sl, ..port.own_address() };
        b.post_receive(0, rig.pd.buffer(GRH_BYTES)?)?;
        a.post(Request::send(()).to(&rig.pd.create_ah(&address)?, b.number(), QKEY))?;
        let wc = succeeds(&rig.b, 0, WcOpcode::RECEIVE);
        let expected = (port.attr.lid + u16::from(bits / 2), sl, bits, port.pkey_index);
        assert_eq!((wc.slid, wc.sl, wc.dlid_path_bits, wc.pkey_index), expected);
        assert_ne!(rig.context.query_pkey(rig.port.number, port.pkey_index.into())?, 0);
    }

    fn datagrams_with_a_wrong_qkey_or_qp_are_dropped(rig) {
        let (a, b, ah) = (rig.datagram_qp(&rig.a)?, rig.datagram_qp(&rig.b)?, rig.pd.create_ah(&global(rig))?);
        b.post_receive(0, rig.pd.buffer(GRH_BYTES + 1)?)?;
        // The top bit asks for the sender's own Q_Key.
        let own = rig.unless(Quirk::NoControlledQkey, 1 << 31, QKEY);
        for (mark, qpn, qkey) in [(1, b.number(), QKEY + 1), (2, 0xab_cdef, QKEY), (3, b.number(), own)] {
            a.post(Request::send(Inline(&[mark])).to(&ah, qpn, qkey))?;
            succeeds(&rig.a, 0, WcOpcode::SEND);
        }
        assert_eq!(returns(&rig.b, 0, WcOpcode::RECEIVE)[GRH_BYTES], 3);
    }

    fn a_datagram_over_the_mtu_is_a_length_error(rig) {
        let (a, b, ah) = (rig.datagram_qp(&rig.a)?, rig.datagram_qp(&rig.b)?, rig.pd.create_ah(&global(rig))?);
        b.post_receive(0, rig.pd.buffer(8192)?)?;
        a.post(Request::send(rig.pd.buffer(4097)?).to(&ah, b.number(), QKEY))?;
        completes(&rig.a, 0, rig.unless(Quirk::LongDatagramSucceeds, WcStatus::LOCAL_LENGTH_ERROR, WcStatus::SUCCESS));
        stays_empty(&rig.b);
    }

    fn a_datagram_longer_than_its_receive_fails_only_there(rig) {
        let (a, b, ah) = (rig.datagram_qp(&rig.a)?, rig.datagram_qp(&rig.b)?, rig.pd.create_ah(&global(rig))?);
        b.post_receive(0, rig.pd.buffer(GRH_BYTES + 3)?)?;
        a.post(Request::send(Inline(b"four")).to(&ah, b.number(), QKEY))?;
        succeeds(&rig.a, 0, WcOpcode::SEND);
        let status = rig.unless(Quirk::ShortReceiveIsAnOperationError, WcStatus::LOCAL_LENGTH_ERROR, WcStatus::LOCAL_QP_OPERATION_ERROR);
        completes(&rig.b, 0, status);
    }

    fn multicast_reaches_each_member_once(rig) {
        let (gid, lid) = (Ipv6Addr::new(0xff1e, 0, 0, 0, 0, 0, 0x7e57, rig.port.attr.lid).into(), 0xc123);
        let (a, members) = (rig.datagram_qp(&rig.a)?, [rig.datagram_qp(&rig.b)?, rig.datagram_qp(&rig.b)?]);
        for member in &members {
            member.attach_multicast(gid, lid)?;
            member.attach_multicast(gid, lid)?;
            (0..2).try_for_each(|_| member.post_receive(0, rig.pd.buffer(GRH_BYTES + 3).unwrap()))?;
        }
        refused(a.attach_multicast(rig.port.gid, lid), Errno::EINVAL);
        refused(a.detach_multicast(gid, lid), Errno::EINVAL);
        for listening in [&members[..], &members[1..]] {
            if !rig.has(Quirk::NoMulticastLoopback) {
                a.post(Request::send(Inline(b"all")).to(&rig.pd.create_ah(&rig.port.address_of(lid, gid))?, MULTICAST_QPN, QKEY))?;
                for member in listening {
                    let mut wc = succeeds(&rig.b, 0, WcOpcode::RECEIVE);
                    assert_eq!((wc.qp_number, &wc.take_buffer().unwrap()[24..]), (member.number(), &[&gid.0[..], b"all"].concat()[..]));
                }
                stays_empty(&rig.b);
            }
            listening[0].detach_multicast(gid, lid)?;
        }
        // Destroying a member leaves its groups.
        a.attach_multicast(gid, lid)?;
        a.destroy()?;
    }
}
