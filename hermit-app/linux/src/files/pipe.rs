//! Pipes. A pair of Unix sockets is two of them.

use alloc::collections::VecDeque;
use alloc::sync::Arc;

use hermit_app::sync::Mutex;
use hermit_app_abi::files::Status;
use linux_raw_sys::general::{PIPE_BUF, S_IFIFO};

use super::object::{Object, Ready, Transfer, anonymous_status};
use crate::errno::{Errno, Result, ensure};
use crate::wait;

/// What a pipe holds, as on Linux.
pub const PIPE_BYTES: usize = 64 << 10;
/// A write of up to this size is never split.
const ATOMIC_BYTES: usize = PIPE_BUF as usize;

#[derive(Default)]
struct Pipe {
    bytes: VecDeque<u8>,
    reader_has_left: bool,
    writer_has_left: bool,
    writes: u64,
    /// The reads that have made room for a writer that had none.
    freeing_reads: u64,
}

impl Pipe {
    fn room(&self) -> usize {
        PIPE_BYTES - self.bytes.len()
    }
}

/// One end of a pipe. Dropping it closes it.
pub struct PipeEnd {
    pipe: Arc<Mutex<Pipe>>,
    writes: bool,
}

impl PipeEnd {
    /// The end for reading, and the end for writing.
    pub fn pair() -> [Self; 2] {
        let pipe = Arc::<Mutex<Pipe>>::default();
        [false, true].map(|writes| Self { pipe: pipe.clone(), writes })
    }

    /// Tells the other end that this one has left.
    pub fn close(&self) {
        let mut pipe = self.pipe.lock();
        pipe.writer_has_left |= self.writes;
        pipe.reader_has_left |= !self.writes;
        drop(pipe);
        wait::notify_all();
    }

    /// Whether either end has left.
    pub fn is_broken(&self) -> bool {
        let pipe = self.pipe.lock();
        pipe.reader_has_left || pipe.writer_has_left
    }
}

impl Drop for PipeEnd {
    fn drop(&mut self) {
        self.close();
    }
}

impl Object for PipeEnd {
    fn read(&self, buffer: &mut [u8], how: Transfer) -> Result {
        let mut pipe = self.pipe.lock();
        let count = buffer.len().min(pipe.bytes.len());
        if count == 0 {
            let is_at_end = pipe.writer_has_left || pipe.reader_has_left;
            return ensure(buffer.is_empty() || is_at_end, Errno::EAGAIN).map(|()| 0);
        }
        buffer.iter_mut().zip(&pipe.bytes).for_each(|(to, from)| *to = *from);
        if !how.peeks {
            let was_full = pipe.room() < ATOMIC_BYTES;
            pipe.bytes.drain(..count);
            if was_full {
                pipe.freeing_reads += 1;
                drop(pipe);
                wait::notify_all();
            }
        }
        Ok(count)
    }

    fn write(&self, bytes: &[u8], _: Transfer) -> Result {
        let mut pipe = self.pipe.lock();
        ensure(!pipe.reader_has_left && !pipe.writer_has_left, Errno::EPIPE)?;
        ensure(pipe.room() >= bytes.len().min(ATOMIC_BYTES), Errno::EAGAIN)?;
        let count = bytes.len().min(pipe.room());
        pipe.bytes.extend(&bytes[..count]);
        pipe.writes += 1;
        drop(pipe);
        wait::notify_all();
        Ok(count)
    }

    fn ready(&self) -> Ready {
        let pipe = self.pipe.lock();
        if self.writes {
            Ready::OUT.when(pipe.room() >= ATOMIC_BYTES) | Ready::ERROR.when(pipe.reader_has_left)
        } else {
            Ready::IN.when(!pipe.bytes.is_empty()) | Ready::HANG_UP.when(pipe.writer_has_left)
        }
    }

    fn edges(&self, _: Ready) -> u64 {
        let pipe = self.pipe.lock();
        if self.writes { pipe.freeing_reads } else { pipe.writes }
    }

    fn readable_bytes(&self) -> Result {
        Ok(self.pipe.lock().bytes.len())
    }

    fn status(&self) -> Result<Status> {
        Ok(anonymous_status(S_IFIFO))
    }
}
