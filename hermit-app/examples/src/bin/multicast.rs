//! One UD queue pair calls a multicast group, and each member answers the sender.

#![no_std]
#![no_main]

use core::net::Ipv6Addr;
use core::time::Duration;

use kernel_verbs::{Context, GRH_BYTES, Inline, MULTICAST_QPN, QpConfig, Request, Result, UD};

hermit_app::entry!(main);

const TIMEOUT: Duration = Duration::from_secs(10);
const QKEY: u32 = 0x1111_1111;
const GROUP: Ipv6Addr = Ipv6Addr::new(0xff12, 0x7562, 0xffff, 0, 0, 0, 0, 0x99);
const GROUP_LID: u16 = 0xc099;

fn main() -> Result<()> {
    let context = Context::open()?;
    let (port, pd) = (context.port(1)?, context.alloc_pd()?);
    let new_end = || -> Result<_> {
        let cq = context.create_cq(16)?;
        let qp = pd.create_qp::<UD>(&QpConfig::new(&cq))?.activate(&port, QKEY)?;
        for buffer in pd.buffers(4, GRH_BYTES + 16)? {
            qp.post_receive(0, buffer)?;
        }
        Ok((qp, cq))
    };
    let (caller, answers) = new_end()?;
    let members = [("first", new_end()?), ("second", new_end()?)];
    for (_, (qp, _)) in &members {
        qp.attach_multicast(GROUP.into(), GROUP_LID)?;
    }

    let group = pd.create_ah(&port.address_of(GROUP_LID, GROUP.into()))?;
    caller.post(Request::send(Inline(b"who?")).to(&group, MULTICAST_QPN, QKEY).signalled(false))?;

    for (name, (qp, cq)) in &members {
        let mut call = cq.wait(TIMEOUT)?.check()?;
        let received = call.take_buffer().expect("a receive has its buffer");
        let back = pd.create_ah(&port.address_of_sender(&call, &received)?)?;
        qp.post(Request::send(Inline(name.as_bytes())).to(&back, call.source_qp, QKEY))?;

        let mut answer = answers.wait(TIMEOUT)?.check()?;
        let received = answer.take_buffer().expect("a receive has its buffer");
        let text = &received[GRH_BYTES..answer.byte_len as usize];
        hermit_app::println!("{} is here", text.escape_ascii());
    }
    Ok(())
}
