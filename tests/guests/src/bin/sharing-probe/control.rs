//! Control verbs on one thread, while others post and poll.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU64};
use core::time::Duration;

use hermit_app::sync::Mutex;
use hermit_app::{println, thread};
use kernel_verbs::*;

use crate::setup::*;

fn empty_write() -> Request<'static, operation::Write, ()> {
    Request::write((), Remote::default())
}

/// A thread's first post opens its ring, and no later one leaves the guest.
pub fn each_thread_opens_one_ring(setup: &Setup) -> Result<()> {
    let cq = setup.cq()?;
    let qp = setup.looped::<RC>(&config(&cq))?;
    let count_hypercalls = || {
        let before = counters().hypercalls;
        for _ in 0..setup.rounds {
            qp.post(empty_write())?;
            // `cq.wait` would ask the proxy to watch the queue, which is a hypercall too.
            let poll = || cq.poll().transpose();
            setup.context.wait_until(Wake::COMPLETION, TIMEOUT, poll)??.check()?;
        }
        Ok::<_, Error>(counters().hypercalls - before)
    };
    assert_eq!(count_hypercalls()?, 0);
    let twice = || [count_hypercalls(), count_hypercalls()];
    assert_eq!(thread::scope(|scope| scope.spawn(twice).join()), [Ok(1), Ok(0)]);
    assert_eq!(count_hypercalls()?, 0);
    Ok(())
}

/// Runs `disturb` again and again, for as long as `work` runs on the other threads.
fn disturbing(mut disturb: impl FnMut() -> Result<()>, work: impl Fn(u64) -> Result<()> + Sync) {
    thread::scope(|scope| {
        let workers = scope.spawn(|| on_each_thread(&work));
        while !workers.is_finished() {
            disturb().expect("the control verb succeeds");
        }
    });
}

pub fn a_cq_is_resized_under_its_pollers(setup: &Setup) -> Result<()> {
    let cq = setup.cq()?;
    let (qp, ids) = (setup.looped::<RC>(&config(&cq))?, Checklist::new(THREADS * setup.rounds));
    let mut depths = [64, 200].into_iter().cycle();
    let resize = || {
        thread::sleep(Duration::from_micros(500));
        cq.resize(depths.next().expect("it cycles"))
    };
    disturbing(resize, |index| {
        let mut jitter = Jitter::new(index);
        for round in 0..setup.rounds {
            qp.post(empty_write().id(round * THREADS + index))?;
            jitter.pause();
            ids.tick(next_success(&cq)?.id);
        }
        Ok(())
    });
    ids.assert_complete();
    assert!(cq.poll()?.is_none());
    Ok(())
}

/// The proxy would detach the guest if a post reached it after a reset.
pub fn a_qp_is_reset_under_its_posters(setup: &Setup) -> Result<()> {
    let cq = raw::CompletionQueue::create(&setup.context, 2 * DEPTH)?;
    let capacity = QpCapacity { max_send_wr: 1, max_recv_wr: DEPTH, ..QpCapacity::default() };
    let qp = raw::QueuePair::create(&setup.pd, &raw::QpInit::new(QpType::RC, &cq, capacity))?;
    let (accepted, resets) = (AtomicU64::new(0), AtomicU64::new(0));
    let init_and_reset = || {
        let mask = QpAttrMask::PORT | QpAttrMask::PKEY_INDEX | QpAttrMask::ACCESS;
        let init = QpAttr { state: QpState::INIT, port: 1, ..QpAttr::default() };
        qp.modify(&init, mask | QpAttrMask::STATE)?;
        // On one processor the posters would otherwise see INIT only if a time slice ended here.
        thread::yield_now();
        qp.modify(&QpAttr::default(), QpAttrMask::STATE)?;
        resets.fetch_add(1, SeqCst);
        Ok(())
    };
    disturbing(init_and_reset, |index| {
        let mut jitter = Jitter::new(index);
        while resets.load(SeqCst) < setup.rounds / 8 || accepted.load(SeqCst) < setup.rounds / 8 {
            // SAFETY: the receive names no memory.
            match unsafe { qp.post_recv(&[raw::RecvWr { id: 0, sges: &[] }]) } {
                Ok(()) => _ = accepted.fetch_add(1, SeqCst),
                Err(bad) => assert!(matches!(
                    bad.error,
                    PostError::WrongState(QpState::RESET) | PostError::QueueFull(DEPTH)
                )),
            }
            jitter.pause();
        }
        Ok(())
    });
    assert_eq!(qp.query()?.state, QpState::RESET);
    Ok(())
}

/// Each send waits for a receive, which comes only after its region has been dropped.
pub fn regions_are_dropped_while_another_thread_polls(setup: &Setup) -> Result<()> {
    let (cq, count) = (setup.cq()?, setup.rounds / 8);
    let (qp, messages) = (setup.looped::<RC>(&config(&cq))?, Checklist::new(THREADS * count));
    let inboxes = Mutex::new(setup.pd.buffers(THREADS as usize, 8)?);
    on_each_thread(|index| {
        for message in (0..count).map(|round| round * THREADS + index) {
            let region = setup.pd.region(8, Access::empty())?;
            region.store_u64(0, message);
            post_when_room(|| qp.post(Request::send(region.slice(..))))?;
            drop(region);
            let inbox = inboxes.lock().pop().expect("there is one for each thread");
            qp.post_receive(0, inbox)?;
            loop {
                if let Some(inbox) = next_success(&cq)?.take_buffer() {
                    messages.tick(word_in(&inbox));
                    inboxes.lock().push(inbox);
                    break;
                }
            }
        }
        Ok(())
    });
    messages.assert_complete();
    Ok(())
}

/// The test stops the proxy after "ready", so that one thread's hypercall gets no answer. It lets
/// the proxy go on only after "posted".
pub fn posts_and_polls_go_on_during_a_hypercall(setup: &Setup) -> Result<()> {
    let (cq, Setup { pd, port, .. }) = (setup.cq()?, setup);
    let (qp, srq) = (setup.looped::<RC>(&config(&cq))?, pd.create_srq(1, 1)?);
    let ud = pd.create_qp::<UD>(&config(&cq))?.activate(port, 1)?;
    let (shared, ah) = (SharedBuffer::from(pd.buffer(8)?), pd.create_ah(&port.own_address())?);
    ud.post(Request::send(&shared).to(&ah, ud.number(), 1))?;
    drop((shared, ah));
    cq.arm(Notify::Any);
    cq.wait_event(TIMEOUT)?;

    let (answers, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    let call_again_and_again = || {
        println!("ready");
        while !is_over.load(SeqCst) {
            setup.context.query_port(1).expect("the proxy answers in the end");
            answers.fetch_add(1, SeqCst);
        }
    };
    // This thread has never posted, and so has no ring yet.
    let post_and_poll = || {
        let mut seen = Vec::new();
        while seen.last_chunk().is_none_or(|&[first, .., last]: &[u64; 6]| first != last) {
            thread::sleep(Duration::from_millis(100));
            seen.push(answers.load(SeqCst));
        }
        cq.poll()?.expect("the datagram has been sent").check()?;
        (0..DEPTH.into()).try_for_each(|id| qp.post(empty_write().id(id)))?;
        srq.post_receive(0, ())?;
        println!("posted");
        for id in 0..DEPTH.into() {
            assert_eq!(next_success(&cq)?.id, id);
        }
        Ok(())
    };
    thread::scope(|scope| {
        scope.spawn(call_again_and_again);
        let outcome = scope.spawn(post_and_poll).join();
        is_over.store(true, SeqCst);
        outcome
    })
}
