//! An echo server and its client as two futures. The guest sleeps whenever both wait.

#![no_std]
#![no_main]

use core::future::poll_fn;
use core::pin::pin;
use core::task::Poll;
use core::time::Duration;

use kernel_verbs::{
    Access, Buffer, CompletionQueue, Connection, Context, Inline, QpConfig, QueuePair, RC, Request,
    Result,
};

hermit_app::entry!(main);

/// Posts `buffer`, and returns it cut to the length of the message.
async fn receive(qp: &QueuePair<RC>, cq: &CompletionQueue, mut buffer: Buffer) -> Result<Buffer> {
    buffer.set_len(buffer.capacity());
    qp.post_receive(0, buffer)?;
    let mut completion = cq.next().await?.check()?;
    let mut buffer = completion.take_buffer().expect("a receive has its buffer");
    buffer.set_len(completion.byte_len as usize);
    Ok(buffer)
}

async fn serve(qp: QueuePair<RC>, cq: &CompletionQueue, mut buffer: Buffer) -> Result<()> {
    loop {
        buffer = receive(&qp, cq, buffer).await?;
        buffer.make_ascii_uppercase();
        qp.post(Request::send(buffer))?;
        buffer = cq.next().await?.check()?.take_buffer().expect("a send has its buffer");
    }
}

async fn ask(qp: QueuePair<RC>, cq: &CompletionQueue, mut buffer: Buffer) -> Result<()> {
    for word in hermit_app::args() {
        qp.post(Request::send(Inline(word.as_bytes())))?;
        cq.next().await?.check()?;
        buffer = receive(&qp, cq, buffer).await?;
        hermit_app::println!("{}", buffer.escape_ascii());
    }
    Ok(())
}

fn main() -> Result<()> {
    let context = Context::open()?;
    let (port, pd) = (context.port(1)?, context.alloc_pd()?);
    let (server_cq, client_cq) = (context.create_cq(4)?, context.create_cq(4)?);
    let new_qp = |cq| pd.create_qp::<RC>(&QpConfig::new(cq))?.init(&port, Access::empty());
    let (server, client) = (new_qp(&server_cq)?, new_qp(&client_cq)?);
    let [to_server, to_client] = [server.number(), client.number()]
        .map(|qpn| Connection::new(&port, port.own_address(), qpn));

    let mut server = pin!(serve(server.connect(&to_client)?, &server_cq, pd.buffer(64)?));
    let mut client = pin!(ask(client.connect(&to_server)?, &client_cq, pd.buffer(64)?));
    let whichever_ends = poll_fn(|task| match server.as_mut().poll(task) {
        Poll::Pending => client.as_mut().poll(task),
        ended => ended,
    });
    context.block_on(Duration::from_secs(30), whichever_ends)?
}
