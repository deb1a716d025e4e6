//! Completion queues: events, futures, resizing and overrun.

use core::pin::pin;
use core::task::{self, Waker};
use core::time::Duration;

use kernel_verbs::*;

use crate::rig::*;

/// A pair whose side A completes on `cq`, and may have more outstanding than that holds.
fn deep_pair(rig: &Rig, cq: &CompletionQueue) -> Result<Pair<RC>> {
    let mut deep = config(cq);
    deep.capacity.max_send_wr = 512;
    rig.pair_of([deep, config(&rig.b)], |_| {})
}

/// Returns once all have run.
fn write_many(rig: &Rig, (a, b): &Pair<RC>, ids: core::ops::Range<u64>) -> Result<()> {
    b.post_receive(0, ())?;
    a.post_all(ids.map(|id| Request::write((), Remote::default()).id(id)))?;
    a.post(Request::send(()).signalled(false))?;
    succeeds(&rig.b, 0, WcOpcode::RECEIVE);
    Ok(())
}

tests! {
    fn an_event_comes_whenever_the_completion_does(rig) {
        let (a, _b) = rig.pair::<RC>()?;
        refused(rig.a.wait_event(MOMENT), Errno::EINVAL);
        // Before the arming, just before it, and between the arming and the sleep.
        for (arms_first, pause) in [(false, MOMENT), (false, Duration::ZERO), (true, Duration::ZERO), (true, MOMENT)] {
            if arms_first {
                rig.a.arm(Notify::Any);
            }
            a.post(Request::write((), Remote::default()))?;
            time::sleep_until(pause);
            if !arms_first {
                rig.a.arm(Notify::Any);
            }
            rig.a.wait_event(TIMEOUT)?;
            assert!(rig.a.poll()?.is_some());
        }
    }

    fn an_armed_queue_that_was_drained_waits_again(rig) {
        let (a, _b) = rig.pair::<RC>()?;
        rig.a.arm(Notify::Any);
        a.post(Request::write((), Remote::default()))?;
        succeeds(&rig.a, 0, WcOpcode::WRITE);
        assert_eq!(rig.a.wait_event(MOMENT), Err(Error::TimedOut));
        rig.b.arm(Notify::Any);
        a.post(Request::write((), Remote::default()))?;
        assert_eq!(CompletionQueue::wait_any_event(&[&rig.b, &rig.a], TIMEOUT)?, 1);
    }

    fn a_solicited_wait_sleeps_through_other_completions(rig) {
        let (a, b) = rig.pair::<RC>()?;
        (0..2).try_for_each(|id| b.post_receive(id, ()))?;
        [&rig.a, &rig.b].into_iter().for_each(|cq| cq.arm(Notify::Solicited));
        a.post(Request::send(()))?;
        assert_eq!(rig.a.wait_event(MOMENT), Err(Error::TimedOut));
        // A host HCA cannot tell which receives were solicited.
        if rig.context.device().name() == "soft0" {
            assert_eq!(rig.b.wait_event(MOMENT), Err(Error::TimedOut));
        }
        a.post(Request::send(()).solicited())?;
        rig.b.wait_event(TIMEOUT)?;
        succeeds(&rig.b, 0, WcOpcode::RECEIVE);
        assert!(succeeds(&rig.b, 1, WcOpcode::RECEIVE).flags.contains(WcFlags::SOLICITED));
        a.post(Request::write(Inline(&[1]), Remote::default()))?;
        rig.a.wait_event(TIMEOUT)?;
    }

    fn a_future_gives_the_next_completion(rig) {
        let (a, b) = rig.pair::<RC>()?;
        assert!(pin!(rig.b.next()).poll(&mut task::Context::from_waker(Waker::noop())).is_pending());
        assert_eq!(rig.context.block_on(MOMENT, rig.b.next()).map(drop), Err(Error::TimedOut));
        let exchange = async {
            for id in 0..20 {
                b.post_receive(id, ())?;
                a.post(Request::send(()).id(id))?;
                assert_eq!([rig.b.next().await?.id, rig.a.next().await?.id], [id; 2]);
            }
            Ok::<_, Error>(())
        };
        rig.context.block_on(TIMEOUT, exchange)??;

        let mut pending = pin!(rig.a.next());
        assert!(pending.as_mut().poll(&mut task::Context::from_waker(Waker::noop())).is_pending());
        assert_eq!(rig.context.wake_tasks(MOMENT), Err(Error::TimedOut));
        a.post(Request::write((), Remote::default()))?;
        rig.context.wake_tasks(TIMEOUT)?;
        assert!(pending.poll(&mut task::Context::from_waker(Waker::noop())).is_ready());
    }

    fn a_resize_keeps_the_completions(rig) {
        let cq = rig.context.create_cq(16)?;
        let pair = deep_pair(rig, &cq)?;
        write_many(rig, &pair, 0..10)?;
        (0..2).for_each(|id| _ = succeeds(&cq, id, WcOpcode::WRITE));
        time::sleep_until(MOMENT);
        refused(cq.resize(1), Errno::EINVAL);
        refused(cq.resize(rig.context.device().max_cqe + 1), Errno::EINVAL);
        cq.resize(400)?;
        write_many(rig, &pair, 10..400)?;
        (2..400).for_each(|id| _ = succeeds(&cq, id, WcOpcode::WRITE));
        cq.resize(4)?;
        write_many(rig, &pair, 0..3)?;
        (0..3).for_each(|id| _ = succeeds(&cq, id, WcOpcode::WRITE));
        assert_eq!(cq.depth(), 4);
    }

    fn completions_wait_in_the_device_while_the_ring_is_full(rig) {
        let cq = rig.context.create_cq(64)?;
        let pair = deep_pair(rig, &cq)?;
        for ids in [0..32, 32..64, 64..100] {
            write_many(rig, &pair, ids)?;
            time::sleep_until(MOMENT);
        }
        (0..100).for_each(|id| _ = succeeds(&cq, id, WcOpcode::WRITE));
    }

    fn an_overrun_is_reported_to_waiters_and_as_an_event(rig) {
        let cq = rig.context.create_cq(4)?;
        let (a, _b) = deep_pair(rig, &cq)?;
        a.post_all((0..300).map(|_| Request::write((), Remote::default())))?;
        rig.expect_event(EventKind::CQ_ERROR, Subject::Cq(cq.handle()));
        assert_eq!(core::iter::repeat_with(|| cq.wait(TIMEOUT)).find_map(Result::err), Some(Error::Overrun));
        cq.arm(Notify::Solicited);
        assert_eq!(cq.wait_event(TIMEOUT), Err(Error::Overrun));
        assert_eq!(rig.context.block_on(TIMEOUT, cq.next())?.map(drop), Err(Error::Overrun));
    }

    fn a_deadline_is_never_early(rig) {
        let began = time::Instant::now();
        assert_eq!(rig.context.next_event(MOMENT), Err(Error::TimedOut));
        assert_eq!(rig.a.wait(began + 2 * MOMENT).map(drop), Err(Error::TimedOut));
        assert!(time::Instant::now() >= began + 2 * MOMENT);
    }
}
