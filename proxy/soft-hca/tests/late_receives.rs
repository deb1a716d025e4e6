//! On an HCA a receive counts from the moment that it is posted. Here it waits in its guest's ring,
//! and the proxy may look at the sender's ring first.

use univerbs_device::{QpAttrMask as Mask, *};
use univerbs_soft_hca::SoftHca;

/// Whether an empty message meets a receive that reaches the device `turns` turns after it.
fn arrives(transport: QpType, turns: usize) -> Result<bool> {
    let mut device = SoftHca::default();
    let context = device.open(GuestId(0))?;
    let (pd, dlid) = (device.alloc_pd(context)?, device.query_port(context, 1)?.lid);
    let send_cq = device.create_cq(context, 1, Cookie(0))?;
    let recv_cq = device.create_cq(context, 1, Cookie(1))?;
    let capacity = QpCapacity { max_send_wr: 1, max_recv_wr: 1, ..QpCapacity::default() };
    let init = QpInit { transport, send_cq, recv_cq, srq: None, capacity, cookie: Cookie(2) };
    let (qp, qpn) = device.create_qp(pd, &init)?;

    let address = AddressAttr { dlid, port: 1, ..AddressAttr::default() };
    let (rights, path, target) = if transport == QpType::UD {
        let ah = device.create_ah(pd, &address)?;
        (Mask::QKEY, Mask::empty(), Target::Datagram { ah, qpn, qkey: 0 })
    } else {
        (Mask::ACCESS, Mask::ADDRESS | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN, Target::None)
    };
    let attr = QpAttr { address, port: 1, dest_qpn: qpn, path_mtu: Mtu::B256, ..QpAttr::default() };
    for (state, mask) in [
        (QpState::INIT, rights | Mask::PKEY_INDEX | Mask::PORT),
        (QpState::RTR, path),
        (QpState::RTS, Mask::SQ_PSN),
    ] {
        device.modify_qp(qp, &QpAttr { state, ..attr }, mask | Mask::STATE)?;
    }

    let (opcode, flags) = (Opcode::SEND, SendFlags::SIGNALLED);
    let send = SendRequest { id: 0, opcode, flags, immediate: 0, target };
    assert!(device.post_send(qp, &[(send, Data::Registered(&[]))]).is_ok());
    (0..turns).for_each(|_| _ = device.progress());
    assert!(device.post_receive(qp, &[(1, &[])]).is_ok());
    device.progress();
    let mut entries = [CqEntry::default()];
    assert_eq!(device.poll_cq(send_cq, &mut entries), Ok(1));
    Ok(device.poll_cq(recv_cq, &mut entries) == Ok(1))
}

#[test]
fn an_unreliable_message_waits_one_turn_for_a_receive() -> Result<()> {
    for transport in [QpType::UC, QpType::UD] {
        assert!(arrives(transport, 1)?, "{transport}");
        assert!(!arrives(transport, 2)?, "{transport}");
    }
    Ok(())
}
