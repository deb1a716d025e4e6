//! Two RC queue pairs send one buffer back and forth, as `ibv_rc_pingpong` does.

#![no_std]
#![no_main]

use core::time::Duration;

use kernel_verbs::{Access, Connection, Context, QpConfig, RC, Request, Result, WcOpcode};

hermit_app::entry!(main);

const TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> Result<()> {
    let context = Context::open()?;
    let (port, pd, cq) = (context.port(1)?, context.alloc_pd()?, context.create_cq(16)?);
    let new_qp = || pd.create_qp::<RC>(&QpConfig::new(&cq))?.init(&port, Access::empty());
    let (ping, pong) = (new_qp()?, new_qp()?);
    let to_pong = Connection::new(&port, port.own_address(), pong.number());
    let to_ping = Connection::new(&port, port.own_address(), ping.number());
    let sides = [ping.connect(&to_pong)?, pong.connect(&to_ping)?];

    let (mut message, mut spare) = (pd.buffer(1)?, pd.buffer(1)?);
    for turn in 0..100 {
        message[0] += 1;
        // Posting gives the buffers away, and the two completions hand them back.
        sides[1 - turn % 2].post_receive(0, spare)?;
        sides[turn % 2].post(Request::send(message))?;
        let mut pair = [cq.wait(TIMEOUT)?.check()?, cq.wait(TIMEOUT)?.check()?];
        pair.sort_unstable_by_key(|completion| completion.opcode == WcOpcode::RECEIVE);
        [spare, message] = pair.map(|mut done| done.take_buffer().expect("each has a buffer"));
    }
    hermit_app::println!("the message made {} trips", message[0]);
    Ok(())
}
