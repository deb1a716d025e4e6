//! Threads that fall asleep and wake each other, each in another way.

use alloc::vec::Vec;
use core::pin::pin;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use futures_util::future::{Either, select};
use hermit_app::{println, thread};
use kernel_verbs::time::timer;
use kernel_verbs::*;

use crate::loopback::{Loopback, TIMEOUT};

const THREADS: usize = 8;
const IN_FLIGHT: u64 = 3;

/// Passes three counts around a circle of threads. From an even thread to the next they travel as
/// completions, and from an odd one through a channel, so that only a waker can end the sleep.
pub fn pass_around(context: &Context, rounds: u64) -> Result<()> {
    let queues =
        (0..THREADS / 2).map(|_| Loopback::new(context, None)).collect::<Result<Vec<_>>>()?;
    let channels: Vec<_> = queues.iter().map(|_| async_channel::unbounded::<u64>()).collect();
    let (queues, channels, laps) = (&queues, &channels, 0..rounds * IN_FLIGHT);
    for _ in 0..IN_FLIGHT {
        channels[0].0.try_send(0).expect("the channel is open");
    }
    let post = |index: usize| {
        laps.clone().try_for_each(|lap| {
            let count = context.block_on(TIMEOUT, channels[index].1.recv())?;
            // A thread in a hypercall may be the one that takes the others' interrupt.
            if lap % 16 == 0 {
                context.query_port(1)?;
            }
            queues[index].complete(count.expect("the channel is open") + 1)
        })
    };
    let poll = |index: usize| -> Result<()> {
        let (cq, mut set) = (&queues[index].cq, WaitSet::new()?);
        // The first queue is never watched, at least not from the start.
        if index > 0 {
            set.insert(0, cq)?;
        }
        laps.clone().try_for_each(|lap| {
            let completion = match index {
                0 => cq.wait(TIMEOUT),
                1 => {
                    set.wait(TIMEOUT).map(|_| cq.poll())?.map(|next| next.expect("it was reported"))
                }
                2 => context.block_on(TIMEOUT, cq.next())?,
                _ => context.block_on(TIMEOUT, next_between_timers(cq, lap))?,
            }?;
            let next = &channels[(index + 1) % channels.len()].0;
            next.try_send(completion.check()?.id + 1).expect("the channel is open");
            Ok(())
        })
    };
    thread::scope(|scope| {
        for index in 0..queues.len() {
            let (post, poll) = (&post, &poll);
            scope.spawn(move || post(index).expect("it posts"));
            scope.spawn(move || poll(index).expect("it polls"));
        }
    });
    let counts: Vec<_> = core::iter::from_fn(|| channels[0].1.try_recv().ok()).collect();
    println!("{counts:?}");
    Ok(())
}

async fn next_between_timers(cq: &CompletionQueue, lap: u64) -> Result<Completion> {
    loop {
        let timeout = Duration::from_micros(50 + lap % 32 * 20);
        if let Either::Left((next, _)) = select(pin!(cq.next()), pin!(timer(timeout))).await {
            return next;
        }
    }
}

/// Two threads spin for each other in turn. It prints how often one looked in the average wait.
pub fn take_turns(context: &Context) -> Result<()> {
    const TURNS: u64 = 200;
    let turn = AtomicU64::new(0);
    let run = |first: u64| {
        let mut looks = 0;
        for own in (first..2 * TURNS).step_by(2) {
            context.wait_until(Wake::COMPLETION, TIMEOUT, || {
                looks += 1;
                (turn.load(Relaxed) == own).then_some(())
            })?;
            turn.store(own + 1, Relaxed);
        }
        Ok(looks / TURNS)
    };
    thread::scope(|scope| {
        let other = scope.spawn(|| run(1));
        println!("{}", run(0)?);
        other.join().map(drop)
    })
}
