//! `std` beside verbs: threads draw tickets from one counter, by RDMA atomics.
//!
//! Each thread opens a context of its own, and channels carry the QP numbers.
#![allow(clippy::print_stdout, reason = "this is a guest")]

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use kernel_verbs::{
    Access, CompletionQueue, Connection, Context, ProtectionDomain, QpConfig, QueuePair, RC,
    Remote, Request, Result,
};

const WORKERS: usize = 3;
const TICKETS_EACH: usize = 100;

/// One thread's ends of the two channels between it and its peer.
type Channels = (Sender<u32>, Receiver<u32>);

fn connect(
    pd: &ProtectionDomain,
    cq: &CompletionQueue,
    (out, back): Channels,
) -> Result<QueuePair<RC>> {
    let port = pd.context().port(1)?;
    let qp = pd.create_qp::<RC>(&QpConfig::new(cq))?.init(&port, Access::REMOTE_ATOMIC)?;
    let swap =
        |number| out.send(number).ok().and_then(|()| back.recv().ok()).expect("the peer lives");
    let connection = Connection::new(&port, port.own_address(), swap(qp.number()));
    let qp = qp.connect(&connection)?;
    // Neither side sends before both are ready.
    swap(0);
    Ok(qp)
}

fn draw_tickets(channels: Channels, counter: Remote) -> Result<Vec<u64>> {
    let context = Context::open()?;
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(4)?);
    let (qp, ticket) = (connect(&pd, &cq, channels)?, pd.region(8, Access::empty())?);
    let draw = |_| {
        qp.post(Request::fetch_add(ticket.slice(..), counter, 1))?;
        cq.wait(Duration::from_secs(10))?.check()?;
        Ok(ticket.load_u64(0))
    };
    (0..TICKETS_EACH).map(draw).collect()
}

fn main() -> Result<()> {
    kernel_verbs_hermit::attach()?;
    let context = Context::open()?;
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(4)?);
    let counter = pd.region(8, Access::REMOTE_ATOMIC)?;

    let start_worker = |_| {
        let ((to_worker, from_main), (to_main, from_worker)) = (channel(), channel());
        let remote = counter.remote(0);
        let worker = thread::spawn(move || draw_tickets((to_main, from_main), remote));
        Ok((worker, connect(&pd, &cq, (to_worker, from_worker))?))
    };
    let workers = (0..WORKERS).map(start_worker).collect::<Result<Vec<_>>>()?;

    let mut tickets = std::collections::BTreeSet::new();
    for (worker, _qp) in workers {
        tickets.extend(worker.join().expect("the worker has not panicked")?);
    }
    println!(
        "{WORKERS} threads drew {} different tickets on {}",
        tickets.len(),
        context.device().name()
    );
    Ok(())
}
