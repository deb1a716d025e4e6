//! Threads that post and poll at the same time. No completion may be lost, repeated or reordered.

use alloc::vec::Vec;

use hermit_app::sync::{Condvar, Mutex};
use hermit_app::thread;
use kernel_verbs::*;

use crate::setup::*;

/// The queues are made on the main thread, and all threads use one region.
pub fn each_thread_has_its_own_queues(setup: &Setup) -> Result<()> {
    let words = setup.pd.region(8 * (THREADS as usize + 1), Access::REMOTE)?;
    thread::scope(|scope| {
        for index in 1..=THREADS as usize {
            let (cq, words) = (setup.cq()?, &words);
            let qp = setup.looped::<RC>(&config(&cq))?;
            scope.spawn(move || {
                let (mut jitter, mut last) = (Jitter::new(index as u64), None);
                for round in 0..setup.rounds {
                    let old = words.slice(8 * index..8 * index + 8);
                    qp.post(Request::fetch_add(old, words.remote(0), 1).id(round)).unwrap();
                    jitter.pause();
                    assert_eq!(next_success(&cq).unwrap().id, round);
                    let drawn = Some(words.load_u64(8 * index));
                    assert!(core::mem::replace(&mut last, drawn) < drawn);
                }
            });
        }
        Ok::<_, Error>(())
    })?;
    assert_eq!(words.load_u64(0), THREADS * setup.rounds);
    Ok(())
}

/// Two of three requests are unsignalled. Their buffers go round between the threads.
pub fn one_thread_posts_and_another_polls(setup: &Setup) -> Result<()> {
    let (cq, target) = (setup.cq()?, setup.pd.region(8, Access::REMOTE)?);
    let (qp, count) = (setup.looped::<RC>(&config(&cq))?, 3 * setup.rounds);
    let (free, refilled) = (Mutex::new(setup.pd.buffers(DEPTH as usize, 8)?), Condvar::new());
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut jitter = Jitter::new(1);
            for number in 0..count {
                let popped = refilled.wait_while(free.lock(), |free| free.is_empty()).pop();
                let mut buffer = popped.expect("the list is not empty");
                buffer.copy_from_slice(&number.to_ne_bytes());
                let write = Request::write(buffer, target.remote(0));
                qp.post(write.id(number).signalled(number % 3 == 2)).unwrap();
                jitter.pause();
            }
        });
        for last in (2..count).step_by(3) {
            let mut completion = next_success(&cq).unwrap();
            assert_eq!(completion.id, last);
            let buffers: Vec<_> = completion.take_buffers().into_iter().collect();
            assert!(buffers.iter().map(|buffer| word_in(buffer)).eq(last - 2..=last));
            free.lock().append(buffers.into_iter().collect());
            refilled.notify_one();
        }
    });
    assert_eq!((target.load_u64(0), free.lock().len()), (count - 1, DEPTH as usize));
    Ok(())
}

/// Each thread posts a batch, and then takes as many completions, whoever's they are.
pub fn threads_share_a_qp_and_a_cq(setup: &Setup) -> Result<()> {
    let (cq, counter) = (setup.cq()?, setup.pd.region(8, Access::REMOTE)?);
    let (qp, count) = (setup.looped::<RC>(&config(&cq))?, 2 * THREADS * setup.rounds);
    let (ids, tickets) = (Checklist::new(count), Checklist::new(count));
    on_each_thread(|index| {
        let (mut jitter, mut buffers) = (Jitter::new(index), setup.pd.buffers(2, 8)?);
        let mut last_ticket = None;
        for round in 0..setup.rounds {
            let first_id = 2 * (round * THREADS + index);
            let requests = core::mem::take(&mut buffers).into_iter().zip(first_id..);
            qp.post_all(
                requests.map(|(old, id)| Request::fetch_add(old, counter.remote(0), 1).id(id)),
            )?;
            for _ in 0..2 {
                jitter.pause();
                let mut completion = next_success(&cq)?;
                let old = completion.take_buffer().expect("it had one");
                ids.tick(completion.id);
                tickets.tick(word_in(&old));
                assert!(last_ticket.replace(word_in(&old)) < last_ticket);
                buffers.push(old);
            }
        }
        Ok(())
    });
    ids.assert_complete();
    tickets.assert_complete();
    Ok(())
}

/// The threads post under a mutex, so their order is known. UC drops a message that overtakes its
/// receive, and the receives show any other change of order.
pub fn a_qp_keeps_its_order_as_threads_take_turns(setup: &Setup) -> Result<()> {
    let (cq, inbox) = (setup.cq()?, setup.pd.region(8 * 2 * DEPTH as usize, Access::empty())?);
    let qp = setup.looped::<UC>(&config(&cq))?;
    let offset = |number: u64| 8 * (number % u64::from(2 * DEPTH)) as usize;
    let (steps, count) = (Mutex::new(0), THREADS * setup.rounds);
    let take_turns = |index| {
        let mut jitter = Jitter::new(index);
        for _ in 0..2 * setup.rounds {
            jitter.pause();
            let mut step = steps.lock();
            let number = *step / 2;
            post_when_room(|| match *step % 2 {
                0 => qp.post_receive(number, inbox.slice(offset(number)..offset(number) + 8)),
                _ => qp.post(Request::send(Inline(&number.to_ne_bytes())).id(number)),
            })?;
            *step += 1;
        }
        Ok(())
    };
    thread::scope(|scope| {
        scope.spawn(|| on_each_thread(take_turns));
        let mut next = [0, 0];
        while next != [count, count] {
            let completion = next_success(&cq).unwrap();
            let is_receive = completion.opcode == WcOpcode::RECEIVE;
            assert_eq!(completion.id, next[usize::from(is_receive)]);
            assert!(!is_receive || inbox.load_u64(offset(completion.id)) == completion.id);
            next[usize::from(is_receive)] += 1;
        }
    });
    Ok(())
}

/// Each worker has its own QP and CQ, and puts back each buffer that it draws.
pub fn workers_share_an_srq(setup: &Setup) -> Result<()> {
    let srq = setup.pd.create_srq(DEPTH, 1)?;
    let buffers = setup.pd.buffers(DEPTH as usize, 8)?;
    (0..).zip(buffers).try_for_each(|(id, buffer)| srq.post_receive(id, buffer))?;
    on_each_thread(|index| {
        let (cq, mut jitter) = (setup.cq()?, Jitter::new(index));
        let mut sharing = config(&cq);
        sharing.srq = Some(&srq);
        let qp = setup.looped::<RC>(&sharing)?;
        for message in (0..setup.rounds).map(|round| round * THREADS + index) {
            qp.post(Request::send(Inline(&message.to_ne_bytes())))?;
            for _ in 0..2 {
                jitter.pause();
                let mut completion = next_success(&cq)?;
                if completion.opcode == WcOpcode::RECEIVE {
                    let buffer = completion.take_buffer().expect("it had one");
                    assert_eq!((word_in(&buffer), completion.qp_number), (message, qp.number()));
                    srq.post_receive(completion.id, buffer)?;
                }
            }
        }
        Ok(())
    });
    assert_eq!(srq.destroy()?.len(), DEPTH as usize);
    Ok(())
}

/// All share one QP. Each also posts plain requests, whose completions a wait set reports.
pub fn each_thread_awaits_its_own_requests(setup: &Setup) -> Result<()> {
    let (cq, target) = (setup.cq()?, setup.pd.region(8, Access::REMOTE)?);
    let qp = setup.looped::<RC>(&config(&cq))?;
    let plain = Checklist::new(THREADS * setup.rounds);
    on_each_thread(|index| {
        let (mut jitter, mut set) = (Jitter::new(index), WaitSet::new()?);
        set.insert(0, &cq)?;
        for id in (0..setup.rounds).map(|round| round * THREADS + index) {
            let write = || Request::write(Inline(&[1]), target.remote(0));
            qp.post(write().id(id))?;
            let pending = qp.post_async(write().id(!id))?;
            jitter.pause();
            assert_eq!(in_time(|| setup.context.block_on(TIMEOUT, pending))??.check()?.id, !id);
            let completion = loop {
                in_time(|| set.wait(TIMEOUT))?;
                if let Some(completion) = cq.poll()? {
                    break completion;
                }
            };
            plain.tick(completion.check()?.id);
        }
        Ok(())
    });
    plain.assert_complete();
    Ok(())
}
