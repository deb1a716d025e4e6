//! A ring all-reduce: every rank ends with the sum of all ranks' vectors.
//!
//!     univerbs run --guests 4 allreduce
//!
//! Each rank connects one RC queue pair to the next rank and one to the rank before. In each step it
//! passes on the vector that it received last, and adds the one that arrives.

#![no_std]
#![no_main]

use core::time::Duration;

use kernel_verbs::{
    Access, Connection, Context, Gid, Job, QpConfig, RC, Request, Result, WcOpcode,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

hermit_app::entry!(main);

const TIMEOUT: Duration = Duration::from_secs(60);
const ELEMENTS: usize = 1024;

/// What a rank tells the others.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Endpoint {
    gid: Gid,
    lid: u32,
    sending_qp: u32,
    receiving_qp: u32,
}

fn element(rank: usize, index: usize) -> u64 {
    (rank as u64 + 1) * (index as u64 + 1)
}

fn main() -> Result<()> {
    let (job, context) = (Job::current()?, Context::open()?);
    let (rank, size) = (job.rank(), job.size());
    let (port, pd, cq) = (context.port(1)?, context.alloc_pd()?, context.create_cq(16)?);
    let new_qp = || pd.create_qp::<RC>(&QpConfig::new(&cq))?.init(&port, Access::empty());
    let (sender, receiver) = (new_qp()?, new_qp()?);

    let own = Endpoint {
        gid: port.gid,
        lid: port.attr.lid.into(),
        sending_qp: sender.number(),
        receiving_qp: receiver.number(),
    };
    let all = job.all_gather(own.as_bytes(), TIMEOUT)?;
    let [next, previous] = [rank + 1, rank + size - 1]
        .map(|peer| Endpoint::read_from_bytes(&all[peer % size]).expect("all ranks run this"));
    let to = |peer: &Endpoint, qp| {
        Connection::new(&port, port.address_of(peer.lid as u16, peer.gid), qp)
    };
    let sender = sender.connect(&to(&next, next.receiving_qp))?;
    let receiver = receiver.connect(&to(&previous, previous.sending_qp))?;
    job.barrier(TIMEOUT)?;

    let mut sums: [u64; ELEMENTS] = core::array::from_fn(|index| element(rank, index));
    let (mut outgoing, mut spare) = (pd.buffer(8 * ELEMENTS)?, pd.buffer(8 * ELEMENTS)?);
    outgoing.copy_from_slice(sums.as_bytes());
    for _ in 1..size {
        receiver.post_receive(0, spare)?;
        sender.post(Request::send(outgoing))?;
        let mut pair = [cq.wait(TIMEOUT)?.check()?, cq.wait(TIMEOUT)?.check()?];
        pair.sort_unstable_by_key(|completion| completion.opcode == WcOpcode::RECEIVE);
        [spare, outgoing] = pair.map(|mut done| done.take_buffer().expect("each has a buffer"));
        for (sum, &bytes) in sums.iter_mut().zip(outgoing.as_chunks().0) {
            *sum += u64::from_le_bytes(bytes);
        }
    }
    // A rank that left now could take along an acknowledgement that its neighbour still needs.
    job.barrier(TIMEOUT)?;

    for (index, &sum) in sums.iter().enumerate() {
        assert_eq!(sum, (0..size).map(|rank| element(rank, index)).sum(), "element {index}");
    }
    hermit_app::println!("{ELEMENTS} sums are right, from {} to {}", sums[0], sums[ELEMENTS - 1]);
    Ok(())
}
