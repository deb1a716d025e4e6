//! A key-value server with a worker on each processor. GET is an RDMA READ of its table, in which
//! its processors take no part, and PUT is a SEND to a shared receive queue.
//!
//! ```text
//! univerbs run key-value-server --proxy SOCKET --cpus 4 --cm-listen 127.0.0.1 -- 127.0.0.1 7000
//! ```
//!
//! The main thread takes connection requests and deals them to the workers, until Ctrl-C.

#![no_std]
#![no_main]

extern crate alloc;

mod protocol;
mod table;
mod worker;

use alloc::vec::Vec;
use core::time::Duration;

use async_channel::Sender;
use futures_lite::FutureExt;
use hermit_app::{println, thread};
use kernel_verbs::cm::{ConnectRequest, Listener};
use kernel_verbs::time::Deadline;
use kernel_verbs::{Context, Pollable, Result, StopRequest};

use self::table::Table;
use self::worker::Worker;

hermit_app::entry!(main);

fn main() -> Result<u8> {
    let (host, port, seconds) = match hermit_app::args().collect::<Vec<_>>()[..] {
        [host, port] => (host, port, "10"),
        [host, port, seconds] => (host, port, seconds),
        _ => ("", "", ""),
    };
    let (Ok(port), Ok(handshake_timeout)) =
        (port.parse(), seconds.parse().map(Duration::from_secs))
    else {
        hermit_app::eprintln!("usage: key-value-server ADDRESS PORT [SECONDS_FOR_A_HANDSHAKE]");
        return Ok(2);
    };

    let context = Context::open()?;
    let (pd, listener) = (context.alloc_pd()?, context.listen(host, port, 0)?);
    let table = Table::new(&pd)?;
    println!("listening on port {}", listener.local_addr()?.port());

    thread::scope(|scope| {
        let start_worker = |_| {
            let (sender, requests) = async_channel::unbounded();
            let work = || Worker::new(&context, &pd, &table, handshake_timeout)?.run(requests);
            (sender, scope.spawn(work))
        };
        let (senders, workers): (Vec<_>, Vec<_>) =
            (0..thread::available_parallelism().get()).map(start_worker).unzip();
        // Dropping the senders tells the workers to end.
        context.block_on(Deadline::NEVER, StopRequest.ready().or(deal(&listener, senders)))??;
        for (index, worker) in workers.into_iter().enumerate() {
            println!("worker {index} stored {} values", worker.join()?);
        }
        Ok(0)
    })
}

/// Gives each request to the next worker. It ends if one of them has failed.
async fn deal(listener: &Listener, workers: Vec<Sender<ConnectRequest>>) -> Result<()> {
    for worker in workers.iter().cycle() {
        if worker.try_send(listener.next_request_async().await?).is_err() {
            break;
        }
    }
    Ok(())
}
