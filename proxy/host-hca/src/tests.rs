use std::io::Write;
use std::process::{Command, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use univerbs_device::*;

use crate::ffi::cm;
use crate::ffi::verbs::{self, *};
use crate::{EVENTS_PER_ACK, HostHca};

/// Whether a C compiler agrees with every claim, given the real headers.
fn headers_agree(claims: &[String]) -> bool {
    let mut source = String::from("#include <stddef.h>\n#include <rdma/rdma_cma.h>\n");
    claims.iter().for_each(|claim| source += &format!("_Static_assert({claim}, \"\");\n"));
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    compiler.wait().unwrap().success()
}

#[test]
fn declarations_match_the_real_headers() {
    let mut claims = [verbs::layout_claims(), cm::layout_claims()].concat();
    let union = std::mem::offset_of!(ibv_send_wr, wr);
    let members = [
        ("rdma.rkey", 8),
        ("atomic.compare_add", 8),
        ("atomic.swap", 16),
        ("atomic.rkey", 24),
        ("ud.remote_qpn", 8),
        ("ud.remote_qkey", 12),
    ];
    claims.extend(members.map(|(path, offset)| {
        format!("offsetof(struct ibv_send_wr, wr.{path}) == {}", union + offset)
    }));
    macro_rules! same {
        ($($c:literal $rust:expr),* $(,)?) => { claims.extend([$(format!("({}) == {}", $c, $rust)),*]) };
    }
    same! {
        "offsetof(struct ibv_sge, lkey)" std::mem::offset_of!(Sge, lkey),
        "offsetof(struct ibv_qp_cap, max_send_sge)" std::mem::offset_of!(QpCapacity, max_send_sge),
        "offsetof(struct ibv_srq_attr, srq_limit)" std::mem::offset_of!(SrqAttr, limit),
        "RDMA_PS_TCP" PortSpace::TCP.0,
        "RDMA_PS_UDP" PortSpace::UDP.0,
        "RDMA_UDP_QKEY" UDP_QKEY,
        "RDMA_OPTION_ID" cm::RDMA_OPTION_ID,
        "RDMA_OPTION_ID_TOS" CmOption::TYPE_OF_SERVICE.0,
        "RDMA_OPTION_ID_REUSEADDR" CmOption::REUSE_ADDRESS.0,
        "RDMA_OPTION_ID_AFONLY" CmOption::AF_ONLY.0,
        "RDMA_OPTION_ID_ACK_TIMEOUT" CmOption::ACK_TIMEOUT.0,
        "RDMA_CM_JOIN_MC_ATTR_ADDRESS" cm::RDMA_CM_JOIN_MC_ATTR_ADDRESS,
        "RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS" cm::RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
        "RDMA_MC_JOIN_FLAG_FULLMEMBER" cm::RDMA_MC_JOIN_FLAG_FULLMEMBER,
        "RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER" cm::RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER,
        "RDMA_CM_EVENT_ADDR_RESOLVED" CmEventKind::ADDRESS_RESOLVED.0,
        "RDMA_CM_EVENT_MULTICAST_JOIN" CmEventKind::MULTICAST_JOIN.0,
        "RDMA_CM_EVENT_TIMEWAIT_EXIT" CmEventKind::TIMEWAIT_EXIT.0,
        "RDMA_CM_EVENT_CONNECT_RESPONSE" CmEventKind::CONNECT_RESPONSE.0,
        "RDMA_CM_EVENT_DEVICE_REMOVAL" CmEventKind::DEVICE_REMOVAL.0,
        "IBV_MW_TYPE_2" IBV_MW_TYPE_2,
        "IBV_SRQ_LIMIT" IBV_SRQ_LIMIT,
        "IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B" IBV_DEVICE_MEM_WINDOW_TYPE_2,
        "IBV_LINK_LAYER_ETHERNET" IBV_LINK_LAYER_ETHERNET,
        "IBV_QPF_GRH_REQUIRED" IBV_QPF_GRH_REQUIRED,
        "IBV_TRANSPORT_IB" IBV_TRANSPORT_IB,
        "IBV_TRANSPORT_IWARP" IBV_TRANSPORT_IWARP,
        "IBV_EVENT_DEVICE_FATAL" EventKind::DEVICE_FATAL.0,
        "IBV_WR_SEND_WITH_INV" Opcode::SEND_WITH_INVALIDATE.0,
        "IBV_WR_BIND_MW" Opcode::BIND_WINDOW.0,
        "IBV_SEND_INLINE" SendFlags::INLINE.bits(),
        "IBV_ACCESS_MW_BIND" Access::MW_BIND.bits(),
        "IBV_QP_DEST_QPN" QpAttrMask::DEST_QPN.bits(),
        "IBV_QP_MIN_RNR_TIMER" QpAttrMask::MIN_RNR_TIMER.bits(),
        "IBV_QPS_ERR" QpState::ERROR.0,
        "IBV_QPT_UD" QpType::UD.0,
        "IBV_WC_GENERAL_ERR" WcStatus::GENERAL_ERROR.0,
        "IBV_WC_RECV_RDMA_WITH_IMM" WcOpcode::RECEIVE_WRITE_IMMEDIATE.0,
        "IBV_WC_WITH_INV" WcFlags::WITH_INVALIDATE.bits(),
        "IBV_EVENT_GID_CHANGE" EventKind::GID_CHANGE.0,
        "IBV_GID_TYPE_ROCE_V2" GidKind::ROCE_V2.0,
    }
    assert!(headers_agree(&claims));
    assert!(!headers_agree(&["sizeof(struct ibv_wc) == 1".into()]));
}

/// A failed QP whose posts flush to its own CQ, each giving that CQ one event.
fn flushing_qp(hca: &mut HostHca, context: ContextId, pd: PdId) -> (QpId, CqId) {
    let cq = hca.create_cq(context, 4, Cookie(0)).unwrap();
    let capacity = QpCapacity {
        max_send_wr: 4,
        max_recv_wr: 1,
        max_send_sge: 1,
        max_recv_sge: 1,
        max_inline_data: 0,
    };
    let init = QpInit {
        transport: QpType::RC,
        send_cq: cq,
        recv_cq: cq,
        srq: None,
        capacity,
        cookie: Cookie(0),
    };
    let (qp, _) = hca.create_qp(pd, &init).unwrap();
    let placement =
        QpAttrMask::STATE | QpAttrMask::PORT | QpAttrMask::PKEY_INDEX | QpAttrMask::ACCESS;
    hca.modify_qp(qp, &QpAttr { state: QpState::INIT, port: 1, ..Default::default() }, placement)
        .unwrap();
    hca.modify_qp(qp, &QpAttr { state: QpState::ERROR, ..Default::default() }, QpAttrMask::STATE)
        .unwrap();
    (qp, cq)
}

fn cause_event(hca: &mut HostHca, (qp, cq): (QpId, CqId)) {
    hca.prepare_to_sleep();
    let request = SendRequest {
        id: 0,
        opcode: Opcode::SEND,
        flags: SendFlags::SIGNALLED,
        immediate: 0,
        target: Target::None,
    };
    hca.post_send(qp, &[(request, Data::Registered(&[]))]).unwrap();
    let source = hca.event_source().unwrap();
    assert_eq!(
        poll(
            &mut [PollFd::new(&source, PollFlags::IN)],
            Some(&Timespec { tv_sec: 60, tv_nsec: 0 })
        ),
        Ok(1)
    );
    hca.collect_events();
    assert_eq!(hca.poll_cq(cq, &mut [CqEntry::default(); 2]), Ok(1));
}

/// A wrong count makes `ibv_destroy_cq` wait for ever, so the test runs on a thread of its own.
#[test]
#[ignore = "needs rxe"]
fn rxe_destroys_a_cq_after_any_number_of_events() {
    let (finished, ending) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let mut hca = HostHca::open("rxe0").unwrap();
        let context = hca.open(GuestId(0)).unwrap();
        let pd = hca.alloc_pd(context).unwrap();
        for (batch, events) in [
            (EVENTS_PER_ACK, 0),
            (EVENTS_PER_ACK, 1),
            (EVENTS_PER_ACK, 200),
            (4, 3),
            (4, 4),
            (4, 5),
            (4, 11),
        ] {
            hca.events_per_ack = batch;
            // The second queue shares the channel, and must not be charged with the first's events.
            let queues = [(); 2].map(|()| flushing_qp(&mut hca, context, pd));
            cause_event(&mut hca, queues[1]);
            (0..events).for_each(|_| cause_event(&mut hca, queues[0]));
            assert_eq!(
                queues.map(|(_, cq)| hca.cqs[cq.index()].unacknowledged),
                [events % batch, 1]
            );
            for (qp, cq) in queues {
                hca.destroy_qp(qp).unwrap();
                hca.destroy_cq(cq).unwrap();
            }
        }
        finished.send(()).unwrap();
    });
    ending.recv_timeout(std::time::Duration::from_secs(120)).expect("every destruction returns");
}
