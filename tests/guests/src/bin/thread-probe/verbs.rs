//! Threads that sleep in `kernel-verbs`.

use alloc::vec::Vec;
use core::time::Duration;

use hermit_app::thread;
use kernel_verbs::{Access, Connection, Context, QpConfig, RC, Request, Result};

/// With `--spin 0`, each wait is a sleep. None has a timeout that could hide a lost wake-up.
pub fn every_thread_sleeps_for_its_completions() -> Result<()> {
    let threads: Vec<_> = (0..6).map(|_| thread::spawn(count_by_atomics)).collect();
    count_by_atomics()?;
    threads.into_iter().try_for_each(thread::JoinHandle::join)
}

fn count_by_atomics() -> Result<()> {
    let context = Context::open()?;
    let (port, pd, cq) = (context.port(1)?, context.alloc_pd()?, context.create_cq(4)?);
    let qp = pd.create_qp::<RC>(&QpConfig::new(&cq))?.init(&port, Access::REMOTE_ATOMIC)?;
    let itself = Connection::new(&port, port.own_address(), qp.number());
    let qp = qp.connect(&itself)?;
    let (counter, old) = (pd.region(8, Access::REMOTE_ATOMIC)?, pd.region(8, Access::empty())?);
    for expected in 0..200 {
        qp.post(Request::fetch_add(old.slice(..), counter.remote(0), 1))?;
        cq.wait(Duration::MAX)?.check()?;
        assert_eq!(old.load_u64(0), expected);
    }
    Ok(())
}
