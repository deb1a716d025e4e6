//! The service's log: one JSON object on each line of standard error.
//!
//! A thread of its own writes the lines, so a log that is full, closed or unread never stops a
//! guest. Lines that cannot be queued or written are dropped, and counted.

use std::io::{self, BufRead, BufReader, PipeWriter, Read, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use tracing_subscriber::fmt::MakeWriter;

const QUEUED_LINES: usize = 1024;
/// A worker's longer line is cut into several.
const MAX_LINE_BYTES: u64 = 4096;
/// How long a service that is stopping waits for its last lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static DROPPED: AtomicU64 = AtomicU64::new(0);

/// How many lines have been lost.
pub(crate) fn dropped_lines() -> u64 {
    DROPPED.load(Relaxed)
}

#[derive(Clone)]
struct Queue(SyncSender<Vec<u8>>);

impl Queue {
    fn push(&self, line: Vec<u8>) {
        if self.0.try_send(line).is_err() {
            DROPPED.fetch_add(1, Relaxed);
        }
    }
}

/// The formatter writes each line with one call.
impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line.into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The running log. Dropping it waits briefly for the queued lines to be written.
pub(crate) struct Log {
    queue: Queue,
    flushed: Receiver<()>,
}

impl Log {
    pub fn start() -> io::Result<Self> {
        let (sender, lines) = mpsc::sync_channel(QUEUED_LINES);
        let (queue, (has_flushed, flushed)) = (Queue(sender), mpsc::channel());
        spawn_and_await("log", move || {
            write_lines(&lines);
            let _ = has_flushed.send(());
        })?;
        let writer = queue.clone();
        format_into(move || writer.clone());
        Ok(Self { queue, flushed })
    }

    /// A pipe for the workers' standard error, whose lines join the log. It never blocks them.
    pub fn pipe_for_workers(&self) -> io::Result<PipeWriter> {
        let ((reader, writer), queue) = (io::pipe()?, self.queue.clone());
        rustix::io::ioctl_fionbio(&writer, true)?;
        spawn_and_await("worker-log", move || {
            let (mut reader, mut line) = (BufReader::new(reader), Vec::new());
            while let Ok(1..) = reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
                queue.push(std::mem::take(&mut line));
            }
        })?;
        Ok(writer)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.queue.push(Vec::new());
        let _ = self.flushed.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// Starts a worker's log, which goes straight into the pipe from [`Log::pipe_for_workers`].
pub(crate) fn start_in_worker() {
    format_into(io::stderr);
}

/// Returns once the thread runs. Its start needs system calls that the sandbox will forbid.
fn spawn_and_await(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let (has_started, started) = mpsc::channel::<()>();
    thread::Builder::new().name(name.into()).spawn(move || {
        drop(has_started);
        work();
    })?;
    let _ = started.recv();
    Ok(())
}

fn format_into(writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    let format = tracing_subscriber::fmt().json().flatten_event(true).with_target(false);
    // It would report a failed write with `eprintln!`, which panics.
    format.log_internal_errors(false).with_writer(writer).init();
}

/// Writes lines until an empty one comes. When the log has caught up after a loss, it says so.
fn write_lines(lines: &Receiver<Vec<u8>>) {
    let mut reported = 0;
    while let Some(line) = lines.recv().ok().filter(|line| !line.is_empty()) {
        let dropped = dropped_lines();
        if io::stderr().write_all(&line).is_err() {
            DROPPED.fetch_add(1, Relaxed);
        } else if dropped > reported {
            tracing::warn!(lines = dropped - reported, "dropped");
            reported = dropped;
        }
    }
}
