//! The output of a job's ranks, in whole lines that carry the rank.

use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, poll};

/// A longer line is cut into several.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// A rank's pipe. Once `ended` is closed it ends with what it holds then, since a process that the rank
/// has left behind may keep it open.
struct RankPipe<'a> {
    pipe: PipeReader,
    ended: &'a PipeReader,
    bytes_left: Option<u64>,
}

impl Read for RankPipe<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let sources = [self.pipe.as_fd(), self.ended.as_fd()];
        let mut sources = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        poll(&mut sources, None)?;
        if self.bytes_left.is_none() && !sources[1].revents().is_empty() {
            self.bytes_left = Some(rustix::io::ioctl_fionread(&self.pipe)?);
        }
        let count = (&self.pipe).take(self.bytes_left.unwrap_or(u64::MAX)).read(bytes)?;
        self.bytes_left = self.bytes_left.map(|left| left - count as u64);
        Ok(count)
    }
}

/// Copies `pipe` to `out`. If that fails it closes the pipe, so that the rank fails too.
pub fn relay(
    rank: u32,
    pipe: PipeReader,
    ended: &PipeReader,
    mut out: impl Write,
) -> io::Result<()> {
    let mut reader = BufReader::new(RankPipe { pipe, ended, bytes_left: None });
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
