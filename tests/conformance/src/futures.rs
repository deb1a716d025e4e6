//! Completion queues in a wait set, and futures of single requests.

use core::task::{self, Waker};

use kernel_verbs::*;

use crate::rig::*;

fn empty_write(id: u64) -> Request<'static, operation::Write, ()> {
    Request::write((), Remote::default()).id(id)
}

fn is_pending(request: &mut PendingRequest) -> bool {
    core::pin::Pin::new(request).poll(&mut task::Context::from_waker(Waker::noop())).is_pending()
}

tests! {
    fn a_wait_set_names_the_cq_that_has_a_completion(rig) {
        let ((a, b), mut set) = (rig.pair::<RC>()?, WaitSet::new()?);
        set.insert(1, &rig.a)?;
        set.insert(2, &rig.b)?;
        assert_eq!(set.wait(MOMENT), Err(Error::TimedOut));
        for (token, qp, cq) in [(2, &b, &rig.b), (1, &a, &rig.a), (2, &b, &rig.b)] {
            qp.post(empty_write(token))?;
            // It stays ready until it has been polled.
            assert_eq!([set.wait(TIMEOUT)?, set.wait(TIMEOUT)?], [token; 2]);
            assert_eq!(cq.poll()?.map(|completion| completion.id), Some(token));
            assert_eq!(set.wait(MOMENT), Err(Error::TimedOut));
        }
    }

    fn a_cq_is_ready_without_giving_up_its_completion(rig) {
        let (a, _b) = rig.pair::<RC>()?;
        assert_eq!(rig.context.block_on(MOMENT, rig.a.ready()), Err(Error::TimedOut));
        a.post(empty_write(7))?;
        rig.context.block_on(TIMEOUT, rig.a.ready())??;
        assert_eq!(rig.a.poll()?.map(|completion| completion.id), Some(7));
    }

    fn a_request_has_a_future_and_the_others_go_to_polls(rig) {
        let ((a, b), region) = (rig.pair::<RC>()?, rig.pd.region(1, Access::REMOTE)?);
        let mut receive = b.post_receive_async(9, rig.pd.buffer(1)?)?;
        assert!(is_pending(&mut receive));
        a.post(empty_write(1))?;
        let write = a.post_async(Request::write(rig.filled(&[5])?, region.remote(0)).id(2))?;
        a.post(Request::send(Inline(&[6])).id(3))?;
        let read = a.post_async(Request::read(rig.pd.buffer(1)?, region.remote(0)).id(4).signalled(false))?;
        a.post(empty_write(5))?;

        for (future, id, byte) in [(read, 4, 5), (receive, 9, 6), (write, 2, 5)] {
            let mut completion = rig.context.block_on(TIMEOUT, future)??.check()?;
            assert_eq!((completion.id, completion.take_buffer().map(|buffer| buffer[0])), (id, Some(byte)));
        }
        rig.a.arm(Notify::Any);
        rig.a.wait_event(TIMEOUT)?;
        [1, 3, 5].into_iter().for_each(|id| _ = completes(&rig.a, id, WcStatus::SUCCESS));
        stays_empty(&rig.a);
        stays_empty(&rig.b);
    }

    fn futures_fail_while_too_many_completions_wait_for_a_poll(rig) {
        let ((a, _b), depth) = (rig.pair::<RC>()?, u64::from(rig.a.depth()));
        for id in 0..=depth {
            a.post(empty_write(id))?;
            let outcome = rig.context.block_on(TIMEOUT, a.post_async(empty_write(999))?)?;
            assert_eq!(outcome.err(), (id == depth).then_some(Error::Overrun));
        }
        (0..=depth).chain([999]).for_each(|id| _ = succeeds(&rig.a, id, WcOpcode::WRITE));
    }

    fn a_poll_keeps_an_awaited_completion_for_its_future(rig) {
        let (a, _b) = rig.pair::<RC>()?;
        let first = a.post_async(empty_write(1))?;
        a.post(empty_write(2))?;
        succeeds(&rig.a, 2, WcOpcode::WRITE);
        drop(a);
        assert_eq!(rig.context.block_on(TIMEOUT, first)??.id, 1);
    }

    fn a_dropped_future_leaves_its_completion_to_a_poll(rig) {
        let (a, b) = rig.pair::<RC>()?;
        drop(b.post_receive_async(1, rig.pd.buffer(1)?)?);
        let send = a.post_async(Request::send(rig.filled(&[8])?).id(2))?;
        assert_eq!(returns(&rig.b, 1, WcOpcode::RECEIVE)[0], 8);
        // This one is dropped after a poll has met its completion.
        a.post(empty_write(3))?;
        succeeds(&rig.a, 3, WcOpcode::WRITE);
        drop(send);
        assert_eq!(returns(&rig.a, 2, WcOpcode::SEND)[0], 8);
    }

    fn a_future_ends_when_its_qp_is_flushed_or_destroyed(rig) {
        let (a, b) = rig.pair::<RC>()?;
        let (flushed, lost) = (a.post_receive_async(1, ())?, b.post_receive_async(2, rig.pd.buffer(1)?)?);
        a.flush()?;
        assert_eq!(rig.context.block_on(TIMEOUT, flushed)??.status, WcStatus::FLUSHED);

        // The task is asleep when the QP goes, so only a wake-up can end it.
        let executor = Executor::new();
        let task = executor.spawn(lost);
        executor.block_on(TIMEOUT, time::timer(MOMENT))??;
        assert_eq!(b.destroy()?.len(), 1);
        refused(executor.block_on(TIMEOUT, task)?, Errno::ENOENT);
    }
}
