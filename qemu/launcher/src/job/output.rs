//! The output of a job's ranks, in whole lines that carry the rank.

use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, poll};

/// A longer line is cut into several.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// A rank's pipe. Once `ended` is closed it ends where it would wait, since a process that the rank
/// has left behind may keep it open.
struct RankPipe<'a> {
    pipe: PipeReader,
    ended: &'a PipeReader,
}

impl Read for RankPipe<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let sources = [self.pipe.as_fd(), self.ended.as_fd()];
        let mut sources = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        poll(&mut sources, None)?;
        if sources[0].revents().is_empty() { Ok(0) } else { self.pipe.read(bytes) }
    }
}

/// Copies `pipe` to `out`. If that fails it closes the pipe, so that the rank fails too.
pub fn relay(
    rank: u32,
    pipe: PipeReader,
    ended: &PipeReader,
    mut out: impl Write,
) -> io::Result<()> {
    let mut reader = BufReader::new(RankPipe { pipe, ended });
    loop {
        let mut line = format!("[{rank}] ").into_bytes();
        if reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        } else if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        // Both streams may lead to one pipe, which keeps only short writes together.
        let _turn = io::stdout().lock();
        out.write_all(&line)?;
    }
}
