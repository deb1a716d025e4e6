//! Queries, limits and the QP state machine.

use alloc::format;
use alloc::vec::Vec;

use kernel_verbs::*;

use crate::quirks::Quirk;
use crate::rig::*;

fn moved_to(state: QpState) -> QpAttr {
    QpAttr { state, ..QpAttr::default() }
}

tests! {
    fn the_device_describes_itself(rig) {
        let (device, port) = (rig.context.device(), rig.context.query_port(rig.port.number)?);
        assert!(device.features.contains(DeviceFeatures::ATOMICS) && device.node_guid != 0 && !device.name().is_empty());
        assert!(port.state == PortState::ACTIVE && port.active_mtu.bytes() >= 1024 && port.max_message_size >= 1 << 21);
        assert_eq!(rig.context.query_gid(rig.port.number, rig.port.gid_index.into())?.gid, rig.port.gid);
        assert_eq!(rig.context.query_pkey(rig.port.number, 0)?, 0xffff);
        assert!(refused(rig.context.query_port(9), Errno::EINVAL).contains("no port 9"));
        refused(rig.context.query_gid(rig.port.number, port.gid_table_len), Errno::EINVAL);
    }

    /// On rxe, entry 0 is link-local and reaches nobody.
    fn the_default_gid_is_routable(rig) {
        let entry = rig.context.query_gid(rig.port.number, rig.port.gid_index.into())?;
        let roce = rig.port.attr.link_layer == LinkLayer::ETHERNET;
        assert_eq!(entry.kind, if roce { GidKind::ROCE_V2 } else { GidKind::INFINIBAND });
        assert_eq!(core::net::Ipv6Addr::from(entry.gid).is_unicast_link_local(), !roce);
    }

    fn the_limits_are_the_true_ones(rig) {
        let device = *rig.context.device();
        let over = refused(rig.context.create_cq(device.max_cqe + 1), Errno::EINVAL);
        assert!(over.contains(&format!("{}", device.max_cqe)) && over.contains(&format!("{}", device.max_cqe + 1)), "{over}");
        rig.context.create_cq(device.max_cqe)?;
        refused(rig.context.create_cq(0), Errno::EINVAL);
        for excess in [0, 1] {
            let deep = QpCapacity { max_send_wr: device.max_qp_wr.min(1 << 15), ..CAPACITY };
            let wide = QpCapacity { max_send_sge: device.max_sge + excess, ..CAPACITY };
            for capacity in [if excess == 0 { deep } else { QpCapacity { max_recv_wr: device.max_qp_wr + 1, ..CAPACITY } }, wide] {
                let mut config = config(&rig.a);
                config.capacity = capacity;
                assert_eq!(rig.pd.create_qp::<RC>(&config).is_ok(), excess == 0, "{capacity:?}");
            }
            assert_eq!(rig.pd.create_srq(4, device.max_srq_sge + excess).is_ok(), excess == 0);
            let (initiator, target) = (device.max_qp_init_rd_atom + excess, device.max_qp_rd_atom + excess);
            for depths in [(initiator as u8, 1), (1, target as u8)] {
                let adjust = |connection: &mut Connection| (connection.max_rd_atomic, connection.max_dest_rd_atomic) = depths;
                assert_eq!(rig.pair_of::<RC>([config(&rig.a), config(&rig.b)], adjust).is_ok(), excess == 0, "{depths:?}");
            }
        }
    }

    fn no_key_is_zero(rig) {
        for _ in 0..300 {
            assert_ne!(rig.pd.region(1, Access::REMOTE_READ)?.remote(0).rkey, 0);
        }
    }

    fn a_query_gives_what_was_set(rig) {
        let mut connection = rig.connection(0x1234);
        (connection.mtu, connection.rq_psn, connection.sq_psn, connection.address.hop_limit) = (Mtu::B512, 11, 22, 9);
        (connection.timeout, connection.retry_count, connection.rnr_retry, connection.min_rnr_timer) = (15, 3, 4, 5);
        (connection.max_rd_atomic, connection.max_dest_rd_atomic, connection.address.is_global) = (2, 8, 1);
        let qp = rig.pd.create_qp::<RC>(&config(&rig.a))?;
        assert_eq!((qp.query()?.state, qp.capacity()), (QpState::RESET, CAPACITY));
        let found = qp.init(&rig.port, Access::REMOTE_READ)?.connect(&connection)?.query()?;
        assert_eq!((found.state, found.access, found.port, found.dest_qpn), (QpState::RTS, Access::REMOTE_READ, 1, 0x1234));
        assert_eq!((found.path_mtu, found.rq_psn, found.sq_psn), (Mtu::B512, 11, 22));
        assert_eq!([found.timeout, found.retry_count, found.rnr_retry, found.min_rnr_timer], [15, 3, 4, 5]);
        assert_eq!([found.max_rd_atomic, found.max_dest_rd_atomic, found.address.hop_limit], [2, 8, rig.unless(Quirk::HopLimitOfTheRoute, 9, 64)]);
        assert_eq!((found.address.dgid, rig.datagram_qp(&rig.a)?.query()?.qkey), (rig.port.gid, QKEY));
    }

    fn each_move_needs_exactly_its_attributes(rig) {
        use QpAttrMask as Mask;
        let cq = raw::CompletionQueue::create(&rig.context, 4)?;
        let (path, place) = (Mask::ADDRESS | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN, Mask::PORT | Mask::PKEY_INDEX);
        let retries = Mask::TIMEOUT | Mask::RETRY_COUNT | Mask::RNR_RETRY | Mask::MAX_RD_ATOMIC;
        let moves = [
            (QpType::RC, [place | Mask::ACCESS, path | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER, Mask::SQ_PSN | retries]),
            (QpType::UC, [place | Mask::ACCESS, path, Mask::SQ_PSN]),
            (QpType::UD, [place | Mask::QKEY, Mask::empty(), Mask::SQ_PSN]),
        ];
        for (transport, masks) in moves {
            let init = raw::QpInit::new(transport, &cq, CAPACITY);
            let qp = raw::QueuePair::create(&rig.pd, &init)?;
            let attr = QpAttr { port: rig.port.number, path_mtu: Mtu::B1024, address: rig.port.own_address(), ..QpAttr::default() };
            refused(qp.modify(&QpAttr { state: QpState::RTS, ..attr }, masks[2] | Mask::STATE), Errno::EINVAL);
            for (state, mask) in [QpState::INIT, QpState::RTR, QpState::RTS].into_iter().zip(masks) {
                let (attr, mask) = (QpAttr { state, ..attr }, mask | Mask::STATE);
                for wrong in (mask - Mask::STATE).iter().chain([Mask::NOTIFY_SQ_DRAINED]) {
                    refused(qp.modify(&attr, mask ^ wrong), Errno::EINVAL);
                }
                qp.modify(&attr, mask)?;
                assert_eq!(qp.query()?.state, state);
            }
            refused(qp.modify(&moved_to(QpState::RTR), Mask::STATE), Errno::EINVAL);
        }
    }

    fn the_error_state_flushes_in_order(rig) {
        let sends = rig.context.create_cq(16)?;
        let mut apart = config(&rig.a);
        apart.send_cq = &sends;
        let (a, _b) = rig.pair_of::<RC>([apart, config(&rig.b)], |_| {})?;
        for id in 0..6 {
            if id == 3 {
                a.flush()?;
            }
            a.post_receive(id, rig.pd.buffer(1)?)?;
            a.post(Request::send(rig.pd.buffer(1)?).id(id).signalled(false))?;
        }
        if rig.has(Quirk::WorksOnlyWhenWoken) {
            a.flush()?;
        }
        for cq in [&sends, &rig.a] {
            (0..6).for_each(|id| assert_eq!(completes(cq, id, WcStatus::FLUSHED).take_buffers().len(), 1));
        }
    }

    fn a_reset_returns_the_buffers_and_the_qp_works_again(rig) {
        let (mut a, mut b) = rig.pair::<RC>()?;
        for round in 0..3 {
            b.post_receive(1, rig.pd.buffer(1)?)?;
            a.post(Request::send(rig.filled(&[round])?).id(2))?;
            assert_eq!(returns(&rig.b, 1, WcOpcode::RECEIVE)[0], round);
            // That send's completion is never polled, and the next send finds no receive.
            a.post(Request::send(rig.filled(&[10])?))?;
            a.post_receive(3, rig.filled(&[20])?)?;
            refused(a.modify(&moved_to(QpState::RESET), QpAttrMask::STATE), Errno::EINVAL);
            let (fresh, buffers) = a.reset()?;
            assert_eq!(buffers.into_iter().map(|buffer| buffer[0]).collect::<Vec<_>>(), [round, 10, 20]);
            stays_empty(&rig.a);
            (a, b) = rig.join(fresh.init(&rig.port, Access::REMOTE)?, b.reset()?.0.init(&rig.port, Access::REMOTE)?, |_| {})?;
        }
    }

    fn a_drained_send_queue_holds_requests_until_it_resumes(rig) {
        let (a, _b) = rig.pair::<RC>()?;
        a.modify(&QpAttr { notify_sq_drained: 1, ..moved_to(QpState::SQD) }, QpAttrMask::STATE | QpAttrMask::NOTIFY_SQ_DRAINED)?;
        rig.expect_event(EventKind::SQ_DRAINED, Subject::Qp(a.number()));
        a.post(Request::write((), Remote::default()))?;
        stays_empty(&rig.a);
        a.modify(&moved_to(QpState::RTS), QpAttrMask::STATE)?;
        if rig.has(Quirk::WorksOnlyWhenWoken) {
            a.post(Request::write((), Remote::default()).signalled(false))?;
        }
        succeeds(&rig.a, 0, WcOpcode::WRITE);
    }

    fn a_qp_receives_before_it_is_ready_to_send(rig) {
        let (a, b) = (rig.new_qp::<RC>(&config(&rig.a))?, rig.new_qp::<RC>(&config(&rig.b))?);
        b.post_receive(0, ())?;
        let (to_a, to_b) = (rig.connection(a.number()), rig.connection(b.number()));
        let (a, b) = (a.connect(&to_b)?, b.ready_to_receive(&to_a)?);
        a.post(Request::send(()))?;
        succeeds(&rig.b, 0, WcOpcode::RECEIVE);
        if !rig.has(Quirk::FewQpEvents) {
            rig.expect_event(EventKind::COMMUNICATION_ESTABLISHED, Subject::Qp(b.number()));
        }
    }
}
