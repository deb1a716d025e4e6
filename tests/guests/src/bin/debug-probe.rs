//! Mistakes that a user has to find, and ranks that misbehave. The first argument says which.

#![no_std]
#![no_main]

extern crate alloc;

use alloc::vec::Vec;
use alloc::{format, vec};
use core::hint::{black_box, spin_loop};
use core::time::Duration;

use hermit_app::{print, println, thread};
use kernel_verbs::cm::ConnectionParams;
use kernel_verbs::time::{Deadline, Instant, sleep_until};
use kernel_verbs::*;

hermit_app::entry!(main);

const TIMEOUT: Duration = Duration::from_secs(100);

fn main() -> Result<u8> {
    let (job, mode) = (Job::current()?, hermit_app::args().next().expect("what shall I do?"));
    match mode {
        "key" | "range" | "access" | "none" => write_wrongly(mode)?,
        "no-receive" => send_without_a_receive()?,
        "many-qps" => hold_many_qps()?,
        "threads" => hang_on_three_threads(),
        "yielding-threads" => hang_in_the_scheduler(),
        "deadline" => outlast_a_breakpoint(),
        "meet" => meet(job)?,
        "connect" => connect_to_rank_0(job)?,
        "rank-2-fails" if job.rank() == 2 => return Ok(7),
        "rank-2-fails" => sleep_for_ever(),
        "rank-1-leaves" if job.rank() == 1 => {}
        "rank-1-leaves" if job.rank() == 0 => sleep_for_ever(),
        "rank-1-leaves" => job.barrier(Deadline::NEVER)?,
        _ => panic!("{mode} is unknown"),
    }
    Ok(0)
}

/// A QP that is its own peer.
fn looped(context: &Context) -> Result<(ProtectionDomain, CompletionQueue, QueuePair<RC>)> {
    let (port, pd, cq) = (context.port(1)?, context.alloc_pd()?, context.create_cq(16)?);
    let qp = pd.create_qp::<RC>(&QpConfig::new(&cq))?.init(&port, Access::REMOTE)?;
    let ourselves = Connection::new(&port, port.own_address(), qp.number());
    Ok((pd, cq, qp.connect(&ourselves)?))
}

fn write_wrongly(mistake: &str) -> Result<()> {
    let (pd, cq, qp) = looped(&Context::open()?)?;
    let access = if mistake == "access" { Access::REMOTE_READ } else { Access::REMOTE_WRITE };
    let region = pd.region(64, access)?;
    let mut target = region.remote(if mistake == "range" { 60 } else { 0 });
    target.rkey ^= if mistake == "key" { 0x7700 } else { 0 };
    println!("{:#x} {:#x}", target.address, target.rkey);
    qp.post(Request::write(pd.buffer(24)?, target).id(0xabc))?;
    cq.wait(TIMEOUT)?.check().map(drop)
}

fn wait_for_stop() {
    println!("ready");
    while !stop_requested() {
        sleep_until(Instant::now() + Duration::from_millis(10));
    }
}

fn send_without_a_receive() -> Result<()> {
    let (pd, _cq, qp) = looped(&Context::open()?)?;
    qp.post(Request::send(pd.buffer(24)?))?;
    wait_for_stop();
    Ok(())
}

/// Their status does not fit one packet.
fn hold_many_qps() -> Result<()> {
    let context = Context::open()?;
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(2)?);
    let qps = (0..1000).map(|_| pd.create_qp::<RC>(&QpConfig::new(&cq)));
    let _qps = qps.collect::<Result<Vec<_>>>()?;
    wait_for_stop();
    Ok(())
}

#[inline(never)]
fn sleep_for_ever() {
    while black_box(true) {
        sleep_until(Instant::now() + TIMEOUT);
    }
}

#[inline(never)]
fn spin_for_ever() {
    while black_box(true) {
        spin_loop();
    }
}

/// On one processor, one of the two that spin is preempted.
fn hang_on_three_threads() {
    let _spinning = [thread::spawn(spin_for_ever), thread::spawn(spin_for_ever)];
    println!("ready");
    sleep_for_ever();
}

#[inline(never)]
fn yield_for_ever() {
    while black_box(true) {
        thread::yield_now();
    }
}

/// With fewer than three processors, each is between two threads most of the time.
fn hang_in_the_scheduler() {
    let _yielding = [(); 3].map(|()| thread::spawn(yield_for_ever));
    println!("ready");
    sleep_for_ever();
}

#[inline(never)]
fn place_for_a_breakpoint() {
    black_box(());
}

fn outlast_a_breakpoint() {
    let start = Instant::now();
    place_for_a_breakpoint();
    println!("{} s have passed", start.elapsed().as_secs());
}

/// The line comes in pieces, with the other ranks' pieces in between.
fn meet(job: Job) -> Result<()> {
    print!("rank {} of {}:", job.rank(), job.size());
    for round in 0..3 {
        let part = |rank: usize| vec![rank as u8; [0, rank + 1, 4096][round]];
        let expected: Vec<_> = (0..job.size()).map(part).collect();
        assert_eq!(job.all_gather(&part(job.rank()), TIMEOUT)?, expected);
        print!(" met");
    }
    assert_eq!(job.all_gather(&[0; 4097], TIMEOUT).unwrap_err().errno(), Some(Errno::EINVAL));
    assert!(Stream::open(0, TIMEOUT).is_err(), "the meeting's stream passes for a granted one");
    println!();
    Ok(())
}

fn connect_to_rank_0(job: Job) -> Result<()> {
    let context = Context::open()?;
    let (port, pd, cq) = (context.port(1)?, context.alloc_pd()?, context.create_cq(16)?);
    let qp = pd.create_qp::<RC>(&QpConfig::new(&cq))?.init(&port, Access::empty())?;
    let listener = context.listen(&format!("rank{}", job.rank()), 0, 1)?;
    let ports = job.all_gather(&listener.local_addr()?.port().to_le_bytes(), TIMEOUT)?;
    let handshake = match job.rank() {
        0 => listener.next_request(TIMEOUT)?.accept(qp, &ConnectionParams::default())?,
        _ => {
            let port = u16::from_le_bytes([ports[0][0], ports[0][1]]);
            context.resolve("rank0", port, TIMEOUT)?.connect(qp, &ConnectionParams::default())?
        }
    };
    let _connected = handshake.finish(TIMEOUT)?;
    job.barrier(TIMEOUT)?;
    println!("connected");
    Ok(())
}
