//! One thread of the server. Each of its clients is a task, and one more task answers their PUTs.

use alloc::collections::BTreeMap;
use core::cell::{Cell, RefCell};
use core::time::Duration;

use async_channel::Receiver;
use futures_lite::FutureExt;
use futures_lite::future::yield_now;
use hermit_app::println;
use kernel_verbs::cm::{Channel, ConnectRequest, ConnectionParams};
use kernel_verbs::time::{Deadline, timer};
use kernel_verbs::*;
use zerocopy::{FromZeros, IntoBytes};

use crate::protocol::{ENTRY_BYTES, Entry, Greeting, STORED};
use crate::table::Table;

const MAX_CLIENTS: u32 = 256;
const RECEIVES: u32 = 64;
const SEND_DEPTH: u32 = 8;

/// The identifiers of sends. That of a receive is the number of its buffer.
const REPLY: u64 = 1 << 32;
const LAST_REQUEST: u64 = REPLY + 1;

pub struct Worker<'a> {
    table: &'a Table,
    pd: &'a ProtectionDomain,
    port: Port,
    handshake_timeout: Duration,
    cq: CompletionQueue,
    srq: SharedReceiveQueue,
    buffers: Region,
    /// The connected clients, by QP number.
    qps: RefCell<BTreeMap<u32, QueuePair<RC>>>,
    handshakes: Cell<u32>,
    puts: Cell<u64>,
}

impl<'a> Worker<'a> {
    pub fn new(
        context: &Context,
        pd: &'a ProtectionDomain,
        table: &'a Table,
        handshake_timeout: Duration,
    ) -> Result<Self> {
        let worker = Self {
            table,
            pd,
            port: context.port(1)?,
            handshake_timeout,
            cq: context.create_cq(RECEIVES + MAX_CLIENTS * SEND_DEPTH)?,
            srq: pd.create_srq(RECEIVES, 1)?,
            buffers: pd.region(RECEIVES as usize * ENTRY_BYTES, Access::empty())?,
            qps: RefCell::default(),
            handshakes: Cell::new(0),
            puts: Cell::new(0),
        };
        (0..RECEIVES).try_for_each(|buffer| worker.post_receive(buffer.into()))?;
        Ok(worker)
    }

    /// Serves the clients that come from `requests` until that closes. Returns the number of PUTs.
    pub fn run(&self, requests: Receiver<ConnectRequest>) -> Result<u64> {
        let executor = Executor::new();
        let spawn_clients = async {
            while let Ok(request) = requests.recv().await {
                executor.spawn(async {
                    let peer = request.peer();
                    if let Err(error) = self.serve(request).await {
                        println!("{peer} was dropped: {error}");
                    }
                });
            }
            Ok(self.puts.get())
        };
        executor.block_on(Deadline::NEVER, spawn_clients.or(self.handle_completions()))?
    }

    /// The life of one connection.
    async fn serve(&self, request: ConnectRequest) -> Result<()> {
        if self.qps.borrow().len() as u32 + self.handshakes.get() >= MAX_CLIENTS {
            return request.reject(b"too many clients");
        }
        self.handshakes.update(|count| count + 1);
        let connected = self.accept(request).await;
        self.handshakes.update(|count| count - 1);
        let (qp, channel) = connected?;

        // A client waits for the greeting, so no PUT comes from a QP that is not in the map yet.
        let number = qp.number();
        qp.post(Request::send(Inline(Greeting::from(self.table.remote()).as_bytes())).id(REPLY))?;
        self.qps.borrow_mut().insert(number, qp);
        channel.wait_for_end_async().await?;

        // Destroying a QP may discard its completions, and with them buffers of the SRQ. So it is
        // flushed first, and stays until one last request has come out behind them.
        let mut qps = self.qps.borrow_mut();
        let qp = qps.remove(&number).expect("only this task removes it");
        qp.flush()?;
        qp.post(Request::send(()).id(LAST_REQUEST))?;
        qps.insert(number, qp);
        println!("{} has left", channel.peer());
        Ok(())
    }

    async fn accept(&self, request: ConnectRequest) -> Result<(QueuePair<RC>, Channel)> {
        let mut config = QpConfig::new(&self.cq);
        (config.srq, config.capacity.max_send_wr) = (Some(&self.srq), SEND_DEPTH);
        let qp = self.pd.create_qp::<RC>(&config)?.init(&self.port, Access::REMOTE_READ)?;
        let handshake = request.accept(qp, &ConnectionParams::default())?;
        let timeout = async { timer(self.handshake_timeout).await.and(Err(Error::TimedOut)) };
        handshake.finish_async().or(timeout).await
    }

    /// Ends only with an error.
    async fn handle_completions(&self) -> Result<u64> {
        loop {
            let completion = self.cq.next().await?;
            match completion.id {
                // If a reply has failed, its client's task will see the connection end.
                REPLY => {}
                LAST_REQUEST => drop(self.qps.borrow_mut().remove(&completion.qp_number)),
                buffer => {
                    if completion.status == WcStatus::SUCCESS {
                        self.put(&completion);
                    }
                    self.post_receive(buffer)?;
                }
            }
            // While PUTs keep coming this loop never waits, and handshakes need their turn.
            yield_now().await;
        }
    }

    fn put(&self, received: &Completion) {
        let mut entry = Entry::new_zeroed();
        self.buffers.read(received.id as usize * ENTRY_BYTES, entry.as_mut_bytes());
        let is_stored =
            received.byte_len as usize == ENTRY_BYTES && entry.is_whole() && self.table.put(&entry);
        self.puts.update(|count| count + u64::from(is_stored));
        // A client that does not take its replies gets no more. One credit stays for the last request.
        let qps = self.qps.borrow();
        if let Some(qp) = qps.get(&received.qp_number).filter(|qp| qp.send_credits() > 1) {
            _ = qp.post(Request::send(Inline(&[if is_stored { STORED } else { 0 }])).id(REPLY));
        }
    }

    fn post_receive(&self, buffer: u64) -> Result<()> {
        let start = buffer as usize * ENTRY_BYTES;
        Ok(self.srq.post_receive(buffer, self.buffers.slice(start..start + ENTRY_BYTES))?)
    }
}
