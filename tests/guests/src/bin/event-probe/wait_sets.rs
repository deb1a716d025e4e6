//! Wait sets of completion queues, contexts and timers.

use alloc::vec::Vec;
use core::time::Duration;

use hermit_app::println;
use kernel_verbs::time::Instant;
use kernel_verbs::*;

use crate::loopback::{Loopback, MOMENT, TIMEOUT, near_srq_limit};

pub fn check_all(context: &Context) -> Result<()> {
    for check in [
        it_names_the_queue_that_completed_without_a_hypercall,
        ready_sources_take_turns,
        it_forgets_what_is_removed_replaced_or_dropped,
        two_sets_share_a_source,
        it_reports_an_asynchronous_event_and_a_timer,
    ] {
        check(context, &mut WaitSet::new()?)?;
        println!("passed");
    }
    Ok(())
}

fn fill(context: &Context, set: &mut WaitSet, count: u64) -> Result<Vec<Loopback>> {
    let add = |token| {
        let queue = Loopback::new(context, None)?;
        set.insert(token, &queue.cq).map(|()| queue)
    };
    (0..count).map(add).collect()
}

fn it_names_the_queue_that_completed_without_a_hypercall(
    context: &Context,
    set: &mut WaitSet,
) -> Result<()> {
    let (queues, before) = (fill(context, set, 40)?, counters().hypercalls);
    for token in (0..100).map(|step| step * 7 % 40) {
        assert_eq!(set.wait(Duration::ZERO), Err(Error::TimedOut));
        queues[token as usize].complete(token)?;
        assert_eq!([set.wait(TIMEOUT)?, set.wait(Duration::ZERO)?], [token; 2]);
        assert_eq!(queues[token as usize].cq.poll()?.map(|completion| completion.id), Some(token));
    }
    assert_eq!(counters().hypercalls, before);
    Ok(())
}

fn ready_sources_take_turns(context: &Context, set: &mut WaitSet) -> Result<()> {
    let queues = fill(context, set, 3)?;
    set.insert(3, &Instant::now())?;
    assert_eq!(set.wait(Duration::ZERO)?, 3);
    for queue in &queues {
        queue.complete(0)?;
    }
    // The timer stays ready, so these waits never sleep.
    let (mut unseen, deadline) = (0b1111, Instant::now() + TIMEOUT);
    while unseen != 0 && Instant::now() < deadline {
        unseen &= !(1 << set.wait(Duration::ZERO)?);
    }
    let mut round = (0..4).map(|_| set.wait(Duration::ZERO)).collect::<Result<Vec<_>>>()?;
    round.sort_unstable();
    assert_eq!(round, [0, 1, 2, 3]);
    Ok(())
}

fn it_forgets_what_is_removed_replaced_or_dropped(
    context: &Context,
    set: &mut WaitSet,
) -> Result<()> {
    let mut queues = fill(context, set, 3)?;
    for queue in &queues {
        queue.complete(0)?;
        context.block_on(TIMEOUT, queue.cq.ready())??;
    }
    assert!(set.remove(0) && !set.remove(0));
    set.insert(1, &StopRequest)?;
    assert_eq!([set.wait(Duration::ZERO)?, set.wait(Duration::ZERO)?], [2, 2]);
    queues.pop();
    assert_eq!(set.wait(MOMENT), Err(Error::TimedOut));
    Ok(())
}

fn two_sets_share_a_source(context: &Context, set: &mut WaitSet) -> Result<()> {
    let (queues, mut other) = (fill(context, set, 1)?, WaitSet::new()?);
    other.insert(9, &queues[0].cq)?;
    for _ in 0..2 {
        assert!(set.wait(MOMENT).is_err() && other.wait(MOMENT).is_err());
        queues[0].complete(0)?;
        assert_eq!([set.wait(TIMEOUT)?, other.wait(TIMEOUT)?], [0, 9]);
        queues[0].cq.poll()?.expect("it was reported");
    }
    Ok(())
}

fn it_reports_an_asynchronous_event_and_a_timer(
    context: &Context,
    set: &mut WaitSet,
) -> Result<()> {
    let (queue, due) = (near_srq_limit(context)?, Instant::now() + 2 * MOMENT);
    set.insert(0, context)?;
    set.insert(1, &due)?;
    assert_eq!(context.next_event(Duration::ZERO), Err(Error::TimedOut));
    assert_eq!((set.wait(TIMEOUT)?, Instant::now() >= due), (1, true));
    set.remove(1);
    queue.qp.post(Request::send(()))?;
    assert_eq!(set.wait(TIMEOUT)?, 0);
    assert_eq!(context.next_event(Duration::ZERO)?.kind, EventKind::SRQ_LIMIT_REACHED);
    Ok(())
}
