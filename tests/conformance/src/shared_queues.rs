//! Shared receive queues.

use kernel_verbs::*;

use crate::quirks::Quirk;
use crate::rig::*;

fn pair_on(rig: &Rig, srq: &SharedReceiveQueue) -> Result<Pair<RC>> {
    let mut sharing = config(&rig.b);
    sharing.srq = Some(srq);
    rig.pair_of([config(&rig.a), sharing], |_| {})
}

tests! {
    fn queue_pairs_share_receives(rig) {
        let srq = rig.pd.create_srq(3, 1)?;
        let pairs = [pair_on(rig, &srq)?, pair_on(rig, &srq)?];
        (0..).zip(rig.pd.buffers(3, 1)?).try_for_each(|(id, buffer)| srq.post_receive(id, buffer))?;
        assert_eq!(srq.post_receive(9, ()).unwrap_err().error, PostError::QueueFull(3));
        assert_eq!(pairs[0].1.post_receive(9, ()).unwrap_err().error, PostError::UsesSharedQueue);
        for mark in 0..20 {
            let (a, b) = &pairs[usize::from(mark % 3 == 0)];
            a.post(Request::send(Inline(&[mark])))?;
            let mut wc = succeeds(&rig.b, mark.into(), WcOpcode::RECEIVE);
            let buffer = wc.take_buffer().unwrap();
            assert_eq!((wc.qp_number, buffer[0]), (b.number(), mark));
            srq.post_receive(wc.id + 3, buffer)?;
            succeeds(&rig.a, 0, WcOpcode::SEND);
        }
        refused(srq.clone().destroy(), Errno::EBUSY);
        drop(pairs);
        assert_eq!(srq.destroy()?.len(), 3);
    }

    fn shared_receives_may_be_polled_in_any_order(rig) {
        let (srq, other) = (rig.pd.create_srq(2, 1)?, rig.context.create_cq(4)?);
        let mut elsewhere = config(&other);
        elsewhere.srq = Some(&srq);
        let (first, second) = (pair_on(rig, &srq)?, rig.pair_of::<RC>([config(&rig.a), elsewhere], |_| {})?);
        for round in 0..3 {
            for (id, (a, _)) in [(1, &first), (2, &second)] {
                srq.post_receive(id, rig.pd.buffer(1)?)?;
                a.post(Request::send(Inline(&[round + id as u8])))?;
                succeeds(&rig.a, 0, WcOpcode::SEND);
            }
            assert_eq!([returns(&other, 2, WcOpcode::RECEIVE)[0], returns(&rig.b, 1, WcOpcode::RECEIVE)[0]], [round + 2, round + 1]);
        }
    }

    fn the_limit_event_fires_once(rig) {
        let srq = rig.pd.create_srq(8, 1)?;
        let (a, _b) = pair_on(rig, &srq)?;
        (0..4).try_for_each(|id| srq.post_receive(id, ()))?;
        refused(srq.set_limit(1000), Errno::EINVAL);
        srq.set_limit(3)?;
        assert!(matches!(srq.query()?, SrqAttr { max_wr: 8.., max_sge: 1.., limit: 3 }));
        for id in 0..4 {
            a.post(Request::send(()).signalled(false))?;
            succeeds(&rig.b, id, WcOpcode::RECEIVE);
            if id == 1 {
                rig.expect_event(EventKind::SRQ_LIMIT_REACHED, Subject::Srq(srq.handle()));
            }
            assert_eq!(rig.context.next_event(MOMENT), Err(Error::TimedOut));
        }
        assert_eq!(srq.query()?.limit, 0);
    }

    fn a_failed_qp_leaves_shared_receives_to_the_others(rig) {
        let srq = rig.pd.create_srq(4, 1)?;
        let ((_, failing), (a, _b)) = (pair_on(rig, &srq)?, pair_on(rig, &srq)?);
        a.post(Request::send(()).signalled(false))?;
        stays_empty(&rig.b);
        (0..2).try_for_each(|id| srq.post_receive(id, ()))?;
        failing.flush()?;
        if !rig.has(Quirk::FewQpEvents) {
            rig.expect_event(EventKind::QP_LAST_WQE_REACHED, Subject::Qp(failing.number()));
        }
        a.post(Request::send(()))?;
        (0..2).for_each(|id| _ = succeeds(&rig.b, id, WcOpcode::RECEIVE));
    }
}
