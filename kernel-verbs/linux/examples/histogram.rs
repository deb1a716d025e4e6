//! Counts how often each byte occurs in the files of a directory, and writes the counts to a file.
//!
//! ```sh
//! univerbs run --cpus 2 --dir data --dir-rw results histogram -- data results/counts
//! ```
//!
//! Each processor has a thread with a queue pair of its own, which adds its counts to one table
//! with RDMA atomics.
#![allow(clippy::print_stdout, reason = "this is a guest")]

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, thread};

use kernel_verbs::{Access, Connection, Context, ProtectionDomain, QpConfig, RC, Region, Request};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const WORD: usize = size_of::<u64>();

fn count<'a>(
    pd: &ProtectionDomain,
    table: &Region,
    files: impl Iterator<Item = &'a PathBuf>,
) -> Result<()> {
    let mut counts = [0; 256];
    for file in files {
        fs::read(file)?.into_iter().for_each(|byte| counts[usize::from(byte)] += 1);
    }

    let (port, cq) = (pd.context().port(1)?, pd.context().create_cq(4)?);
    let qp = pd.create_qp::<RC>(&QpConfig::new(&cq))?.init(&port, Access::REMOTE_ATOMIC)?;
    let itself = Connection::new(&port, port.own_address(), qp.number());
    let (qp, former) = (qp.connect(&itself)?, pd.region(WORD, Access::empty())?);
    for (byte, count) in counts.into_iter().enumerate() {
        let request = Request::fetch_add(former.slice(..), table.remote(byte * WORD), count);
        qp.post(request).map_err(kernel_verbs::Error::from)?;
        cq.wait(Duration::from_secs(60))?.check()?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let [_, directory, output] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: histogram DIRECTORY OUTPUT".into());
    };
    let files = fs::read_dir(directory)?.map(|entry| Ok(entry?.path()));
    let files = files.collect::<Result<Vec<_>>>()?;

    kernel_verbs_linux::attach()?;
    let pd = Context::open()?.alloc_pd()?;
    let table = pd.region(256 * WORD, Access::REMOTE_ATOMIC)?;
    let threads = thread::available_parallelism()?.get();
    thread::scope(|scope| {
        let (pd, table, files) = (&pd, &table, &files);
        let start = |first| {
            scope.spawn(move || count(pd, table, files.iter().skip(first).step_by(threads)))
        };
        let workers: Vec<_> = (0..threads).map(start).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("no worker panics"))
    })?;

    let lines = (0..256).map(|byte| format!("{byte} {}\n", table.load_u64(byte * WORD)));
    fs::write(output, lines.collect::<String>())?;
    println!("{threads} threads have counted {} files", files.len());
    Ok(())
}
