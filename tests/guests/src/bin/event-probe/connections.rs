//! A server that holds many idle connections, and its clients.

use alloc::vec::Vec;
use core::cell::Cell;
use core::time::Duration;

use futures_util::FutureExt;
use hermit_app::println;
use kernel_verbs::cm::{Channel, ConnectionParams, Handshake};
use kernel_verbs::state::Init;
use kernel_verbs::time::Deadline;
use kernel_verbs::*;

use crate::loopback::TIMEOUT;

type Connected = (QueuePair<RC>, Channel);

fn new_qp(pd: &ProtectionDomain, cq: &CompletionQueue) -> Result<QueuePair<RC, Init>> {
    let mut config = QpConfig::new(cq);
    (config.capacity.max_send_wr, config.capacity.max_recv_wr) = (1, 1);
    pd.create_qp::<RC>(&config)?.init(&cq.context().port(1)?, Access::empty())
}

fn start_handshake(
    pd: &ProtectionDomain,
    cq: &CompletionQueue,
    host: &str,
    port: u16,
) -> Result<Handshake> {
    cq.context()
        .resolve(host, port, TIMEOUT)?
        .connect(new_qp(pd, cq)?, &ConnectionParams::default())
}

/// Takes `count` connections, and then waits on every kind of source. It prints the hypercalls that
/// it has made since then when a client leaves, and ends at Ctrl-C.
pub fn serve(context: &Context, style: &str, host: &str, count: usize) -> Result<()> {
    let (pd, cq, listener) =
        (context.alloc_pd()?, context.create_cq(4)?, context.listen(host, 0, 0)?);
    println!("{} is the port", listener.local_addr()?.port());
    let accept = |_| {
        listener
            .next_request(Deadline::NEVER)?
            .accept(new_qp(&pd, &cq)?, &ConnectionParams::default())?
            .finish(TIMEOUT)
    };
    let connections = (0..count).map(accept).collect::<Result<Vec<Connected>>>()?;
    let channels = connections.iter().map(|(_, channel)| channel).enumerate();

    let at_rest = Cell::new(0);
    let come_to_rest = || {
        at_rest.set(counters().hypercalls);
        println!("idle");
    };
    let report =
        |index| println!("{index} left after {} hypercalls", counters().hypercalls - at_rest.get());
    if style == "tasks" {
        let executor = Executor::new();
        for (index, channel) in channels {
            executor.spawn(channel.wait_for_end_async().map(move |_| report(index)));
        }
        executor.spawn(listener.next_request_async().map(|_| panic!("a request came")));
        executor.spawn(cq.next().map(|_| panic!("a completion came")));
        executor.spawn(context.next_event_async().map(|_| panic!("an event came")));
        executor.spawn(time::timer(Duration::from_secs(3600)));
        // Tasks start in the order in which they were spawned.
        executor.spawn(async { come_to_rest() });
        executor.block_on(Deadline::NEVER, StopRequest.ready())??;
    } else {
        let (mut set, [stop, other]) = (WaitSet::new()?, [u64::MAX, u64::MAX - 1]);
        for (index, channel) in channels {
            channel.check()?;
            set.insert(index as u64, channel)?;
        }
        assert!(
            listener.next_request(Duration::ZERO).is_err()
                && context.next_event(Duration::ZERO).is_err()
        );
        set.insert(stop, &StopRequest)?;
        set.insert(other, &listener)?;
        set.insert(other - 1, &cq)?;
        set.insert(other - 2, context)?;
        set.insert(other - 3, &(time::Instant::now() + Duration::from_secs(3600)))?;
        come_to_rest();
        while let token = set.wait(Deadline::NEVER)?
            && token != stop
        {
            connections[token as usize].1.check().expect_err("it was reported");
            set.remove(token);
            report(token as usize);
        }
    }
    // The proxy frees them all at once, which is quicker.
    core::mem::forget(connections);
    println!("stopped");
    Ok(())
}

/// Holds `count` connections until Ctrl-C. If it `drops_one`, it ends the middle one when the first
/// granted stream has a peer.
pub fn hold(context: &Context, host: &str, port: u16, count: usize, drops_one: bool) -> Result<()> {
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(4)?);
    let connect = |_| start_handshake(&pd, &cq, host, port)?.finish(TIMEOUT);
    let mut connections = (0..count).map(connect).collect::<Result<Vec<Connected>>>()?;
    println!("connected");
    if drops_one {
        Stream::open(0, Deadline::NEVER)?;
        connections.remove(count / 2);
    }
    context.block_on(Deadline::NEVER, StopRequest.ready())?
}

/// Leaves a handshake unfinished until Ctrl-C.
pub fn stall(context: &Context, host: &str, port: u16) -> Result<()> {
    let handshake = start_handshake(&context.alloc_pd()?, &context.create_cq(4)?, host, port)?;
    handshake.wait(TIMEOUT)?;
    println!("stalled");
    context.block_on(Deadline::NEVER, StopRequest.ready())?
}
