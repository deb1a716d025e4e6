//! Every error status that a request can be made to end with.

use kernel_verbs::*;

use crate::quirks::Quirk;
use crate::rig::*;

#[derive(Clone, Copy, Debug)]
enum OneSided {
    Write,
    Read,
    Atomic,
}

impl OneSided {
    const ALL: [(Self, Access); 3] = [
        (Self::Write, Access::REMOTE_WRITE),
        (Self::Read, Access::REMOTE_READ),
        (Self::Atomic, Access::REMOTE_ATOMIC),
    ];

    /// Even an unsignalled request reports its failure, and what follows it is flushed.
    #[track_caller]
    fn fails(
        self,
        rig: &Rig,
        qp: &QueuePair<RC>,
        buffer: Buffer,
        remote: Remote,
        status: WcStatus,
    ) -> Result<()> {
        match self {
            Self::Write => qp.post(Request::write(buffer, remote).id(1).signalled(false)),
            Self::Read => qp.post(Request::read(buffer, remote).id(1).signalled(false)),
            Self::Atomic => qp.post(Request::fetch_add(buffer, remote, 1).id(1).signalled(false)),
        }?;
        qp.post(Request::send(()).id(2).signalled(false))?;
        let mut failed = completes(&rig.a, 1, status);
        assert_eq!((failed.qp_number, failed.take_buffers().len()), (qp.number(), 1));
        completes(&rig.a, 2, WcStatus::FLUSHED);
        rig.expect_state(qp, QpState::ERROR);
        Ok(())
    }
}

/// Checks that each one-sided verb is refused at the remote address that `spoil` gives it.
fn access_is_refused(rig: &Rig, spoil: impl Fn(Access) -> Result<(Region, Remote)>) -> Result<()> {
    for (verb, access) in OneSided::ALL {
        let ((a, b), (region, remote)) = (rig.pair::<RC>()?, spoil(access)?);
        verb.fails(rig, &a, rig.filled(&[1; 8])?, remote, WcStatus::REMOTE_ACCESS_ERROR)?;
        assert!(contents(&region).iter().all(|&byte| byte == 0));
        rig.expect_state(&b, QpState::ERROR);
        if !rig.has(Quirk::FewQpEvents) {
            rig.expect_event(EventKind::QP_ACCESS_ERROR, Subject::Qp(b.number()));
        }
    }
    Ok(())
}

fn at(region: Region, place: impl Fn(Remote) -> Remote) -> Result<(Region, Remote)> {
    let remote = place(region.remote(0));
    Ok((region, remote))
}

fn impatient(connection: &mut Connection) {
    (connection.timeout, connection.retry_count) = (10, 2);
}

tests! {
    fn a_wrong_remote_key(rig) {
        access_is_refused(rig, |access| at(rig.pd.region(64, access)?, |remote| Remote { rkey: remote.rkey ^ 1, ..remote }))?;
        access_is_refused(rig, |access| at(rig.pd.region(64, access)?, |remote| Remote { rkey: 0, ..remote }))?;
    }

    fn a_stale_remote_key(rig) {
        access_is_refused(rig, |access| {
            let stale = rig.pd.region(64, access)?.remote(0);
            at(rig.pd.region(64, access)?, |remote| Remote { rkey: stale.rkey, ..remote })
        })?;
    }

    fn a_remote_key_of_another_domain(rig) {
        access_is_refused(rig, |access| at(rig.context.alloc_pd()?.region(64, access)?, |remote| remote))?;
    }

    fn a_remote_range_outside_its_region(rig) {
        for offset in [56, 8_u64.wrapping_neg()] {
            access_is_refused(rig, |access| at(rig.pd.region(60, access)?, |remote| remote.offset(offset)))?;
        }
        access_is_refused(rig, |access| at(rig.pd.region(60, access)?, |remote| Remote { address: u64::MAX - 7, ..remote }))?;
    }

    fn a_region_without_the_access(rig) {
        access_is_refused(rig, |access| at(rig.pd.region(64, Access::REMOTE - access)?, |remote| remote))?;
    }

    fn a_qp_without_the_access(rig) {
        for (verb, access) in OneSided::ALL {
            let b = rig.pd.create_qp::<RC>(&config(&rig.b))?.init(&rig.port, Access::REMOTE - access)?;
            let ((a, b), region) = (rig.join(rig.new_qp(&config(&rig.a))?, b, |_| {})?, rig.pd.region(8, Access::REMOTE)?);
            verb.fails(rig, &a, rig.filled(&[1; 8])?, region.remote(0), WcStatus::REMOTE_INVALID_REQUEST)?;
            assert_eq!(region.load_u64(0), 0);
            if !rig.has(Quirk::FewQpEvents) {
                rig.expect_event(EventKind::QP_REQUEST_ERROR, Subject::Qp(b.number()));
            }
        }
    }

    fn local_memory_of_another_domain(rig) {
        for (verb, access) in OneSided::ALL {
            let ((a, _b), region) = (rig.pair::<RC>()?, rig.pd.region(8, access)?);
            // rxe checks the buffer of a READ or an atomic only when the response comes.
            let status = if access == Access::REMOTE_WRITE { rig.bad_local_key() } else { WcStatus::LOCAL_PROTECTION_ERROR };
            verb.fails(rig, &a, rig.context.alloc_pd()?.buffer(8)?, region.remote(0), status)?;
        }
    }

    fn a_receive_that_is_too_short(rig) {
        let (a, b) = rig.pair::<RC>()?;
        b.post_receive(1, rig.pd.buffer(3)?)?;
        b.post_receive(2, rig.pd.buffer(4)?)?;
        a.post(Request::send(Inline(b"four")))?;
        let (remote, local) = rig.unless(
            Quirk::ShortReceiveIsAnOperationError,
            (WcStatus::REMOTE_INVALID_REQUEST, WcStatus::LOCAL_LENGTH_ERROR),
            (WcStatus::REMOTE_OPERATION_ERROR, WcStatus::LOCAL_QP_OPERATION_ERROR),
        );
        completes(&rig.a, 0, remote);
        completes(&rig.b, 1, local);
        completes(&rig.b, 2, WcStatus::FLUSHED);
    }

    fn a_receive_into_another_domain(rig) {
        let (a, b) = rig.pair::<RC>()?;
        b.post_receive(1, rig.context.alloc_pd()?.buffer(4)?)?;
        a.post(Request::send(Inline(b"four")))?;
        completes(&rig.a, 0, rig.unless(Quirk::SmallMessagesAreAcknowledgedEarly, WcStatus::REMOTE_OPERATION_ERROR, WcStatus::SUCCESS));
        assert_eq!(completes(&rig.b, 1, rig.bad_local_key()).take_buffer().unwrap()[..], [0; 4]);
    }

    fn a_peer_that_is_gone_failed_or_not_ready(rig) {
        for fate in 0..3 {
            let (a, b) = rig.pair_of::<RC>([config(&rig.a), config(&rig.b)], impatient)?;
            let _kept = match fate {
                0 => b.destroy().map(|_| (None, None))?,
                1 => b.flush().map(|()| (Some(b), None))?,
                _ => (None, Some(b.reset()?.0.init(&rig.port, Access::REMOTE)?)),
            };
            a.post(Request::send(()))?;
            let error = completes(&rig.a, 0, WcStatus::RETRY_EXCEEDED).check().unwrap_err();
            assert!(alloc::format!("{error}").contains("the peer did not answer"));
        }
    }

    fn a_stranger_is_not_heard(rig) {
        let ((_a, b), region) = (rig.pair::<RC>()?, rig.pd.region(8, Access::REMOTE)?);
        let mut connection = rig.connection(b.number());
        impatient(&mut connection);
        let stranger = rig.new_qp::<RC>(&config(&rig.a))?.connect(&connection)?;
        stranger.post(Request::write(Inline(&[1]), region.remote(0)))?;
        completes(&rig.a, 0, WcStatus::RETRY_EXCEEDED);
        rig.expect_landing(&region, &[rig.has(Quirk::AnyQpOfThePeerIsHeard).into()]);
    }

    fn a_peer_that_is_late_is_reached_by_a_retry(rig) {
        let (a, b) = (rig.new_qp::<RC>(&config(&rig.a))?, rig.new_qp::<RC>(&config(&rig.b))?);
        let mut connection = rig.connection(b.number());
        connection.timeout = 17;
        let a = a.connect(&connection)?;
        a.post(Request::write((), Remote::default()))?;
        stays_empty(&rig.a);
        let _b = b.connect(&rig.connection(a.number()))?;
        succeeds(&rig.a, 0, WcOpcode::WRITE);
    }

    fn rnr_retries_run_out(rig) {
        for retries in [0, 2] {
            let (a, b) = rig.pair_of::<RC>([config(&rig.a), config(&rig.b)], |connection| connection.rnr_retry = retries)?;
            a.post(Request::send(()))?;
            completes(&rig.a, 0, WcStatus::RNR_RETRY_EXCEEDED);
            assert_eq!(b.query()?.state, QpState::RTS);
        }
    }

    fn five_hundred_sends_wait_for_their_receives(rig) {
        let cqs = [rig.context.create_cq(1024)?, rig.context.create_cq(512)?];
        let (a, b) = rig.pair_of::<RC>([QpConfig::new(&cqs[0]), QpConfig::new(&cqs[1])], |_| {})?;
        rig.pd.buffers(256, 2)?.into_iter().try_for_each(|buffer| b.post_receive(0, buffer))?;
        (0..512_u16).try_for_each(|number| a.post(Request::send(Inline(&number.to_le_bytes())).signalled(number == 511)))?;
        for first in [0, 256] {
            let buffers: Buffers = (first..first + 256_u16)
                .map(|number| (returns(&cqs[1], 0, WcOpcode::RECEIVE), number))
                .map(|(buffer, number)| { assert_eq!(buffer[..], number.to_le_bytes()); buffer })
                .collect();
            if first == 0 {
                stays_empty(&cqs[0]);
                buffers.into_iter().try_for_each(|buffer| b.post_receive(0, buffer))?;
            }
        }
        succeeds(&cqs[0], 0, WcOpcode::SEND);
    }

    fn uc_drops_what_it_cannot_deliver(rig) {
        let ((a, b), region) = (rig.pair::<UC>()?, rig.pd.region(8, Access::REMOTE_READ)?);
        b.post_receive(0, rig.pd.buffer(1)?)?;
        a.post(Request::write(Inline(&[1]), region.remote(0)))?;
        a.post(Request::send(Inline(&[2])))?;
        succeeds(&rig.a, 0, WcOpcode::WRITE);
        assert_eq!((returns(&rig.b, 0, WcOpcode::RECEIVE)[0], region.load_u8(0)), (2, 0));
        a.post(Request::send(Inline(&[3])))?;
        (0..2).for_each(|_| _ = succeeds(&rig.a, 0, WcOpcode::SEND));
    }

    fn a_failed_uc_send_stops_only_the_send_queue(rig) {
        let (a, b) = rig.pair::<UC>()?;
        a.post(Request::send(rig.context.alloc_pd()?.buffer(1)?))?;
        completes(&rig.a, 0, rig.bad_local_key());
        rig.expect_state(&a, rig.unless(Quirk::NoSendQueueErrorState, QpState::SQE, QpState::ERROR));
        if !rig.has(Quirk::NoSendQueueErrorState) {
            a.post_receive(1, ())?;
            b.post(Request::send(()).signalled(false))?;
            succeeds(&rig.a, 1, WcOpcode::RECEIVE);
            a.modify(&QpAttr { state: QpState::RTS, ..QpAttr::default() }, QpAttrMask::STATE)?;
            a.post(Request::send(()))?;
            succeeds(&rig.a, 0, WcOpcode::SEND);
        }
    }
}
