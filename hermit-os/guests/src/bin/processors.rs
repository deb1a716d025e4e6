//! Checks that threads run on every processor, and that they wake each other across processors.
#![allow(clippy::print_stdout, reason = "this is a guest")]

use std::arch::x86_64::__cpuid;
use std::collections::BTreeSet;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use kernel_verbs::{Access, Connection, Context, QpConfig, RC, Request, Result};

const ROUNDS: u64 = 50;

fn main() -> Result<()> {
    kernel_verbs_hermit::attach()?;
    pass_a_number_back_and_forth();

    // The kernel gives threads to the processors in turn, so each gets two.
    let count = thread::available_parallelism().expect("Hermit knows its processors").get();
    let threads: Vec<_> = (0..2 * count).map(|_| thread::spawn(count_by_atomics)).collect();
    let join = |thread: thread::JoinHandle<_>| thread.join().expect("the thread has not panicked");
    let used = threads.into_iter().map(join).collect::<Result<BTreeSet<_>>>()?;
    println!("threads ran on {} of {count} processors", used.len());
    Ok(())
}

/// One lost wake-up would stop both threads.
fn pass_a_number_back_and_forth() {
    let ((to_helper, from_main), (to_main, from_helper)) = (channel::<u64>(), channel());
    let helper = thread::spawn(move || from_main.iter().try_for_each(|n| to_main.send(n + 1)));
    for number in 0..ROUNDS {
        to_helper.send(number).expect("the helper is running");
        assert_eq!(from_helper.recv(), Ok(number + 1));
    }
    drop(to_helper);
    assert!(matches!(helper.join(), Ok(Ok(()))));
}

/// Waits for each completion with no timeout. Gives the identifier of its processor's APIC.
fn count_by_atomics() -> Result<u32> {
    let context = Context::open()?;
    let (port, pd, cq) = (context.port(1)?, context.alloc_pd()?, context.create_cq(4)?);
    let qp = pd.create_qp::<RC>(&QpConfig::new(&cq))?.init(&port, Access::REMOTE_ATOMIC)?;
    let itself = Connection::new(&port, port.own_address(), qp.number());
    let qp = qp.connect(&itself)?;
    let (counter, old) = (pd.region(8, Access::REMOTE_ATOMIC)?, pd.region(8, Access::empty())?);
    for expected in 0..ROUNDS {
        qp.post(Request::fetch_add(old.slice(..), counter.remote(0), 1))?;
        cq.wait(Duration::MAX)?.check()?;
        assert_eq!(old.load_u64(0), expected);
    }
    Ok(__cpuid(1).ebx >> 24)
}
