//! A guest's place among the guests that were started together, and their meetings.

use alloc::vec::Vec;
use alloc::{format, vec};

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{JobAttr, MAX_PART_BYTES, QueryJob};
use kernel_verbs_abi::verbs::Errno;

use crate::clock::Deadline;
use crate::link::Link;
use crate::mutex::Mutex;
use crate::stream::Stream;
use crate::{Error, Result};

/// Locked during a meeting. It is true once one has failed, which leaves the ranks out of step.
static IS_BROKEN: Mutex<bool> = Mutex::new(false);

/// The guests that `univerbs run --guests N`, `mpirun` or `srun` has started. A guest that runs alone
/// is a job of one.
///
/// Meetings go through the launchers, and are meant for setting up. All ranks must make the same
/// calls in the same order.
#[derive(Clone, Copy, Debug)]
pub struct Job(JobAttr);

impl Job {
    /// This guest's job.
    pub fn current() -> Result<Self> {
        Link::get()?.call(Handle::NONE, &QueryJob {}).map(Self)
    }

    /// This guest's number, from 0. To the connection manager, rank 3 is the host `rank3`.
    pub fn rank(&self) -> usize {
        self.0.rank as usize
    }

    /// The number of guests.
    pub fn size(&self) -> usize {
        self.0.size as usize
    }

    /// Waits until every rank has called it. Fails with `EPIPE` if one has ended instead.
    pub fn barrier(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.all_gather(&[], deadline).map(drop)
    }

    /// As [`barrier`](Self::barrier), and returns every rank's `part`, of up to 4,096 bytes, in the
    /// order of the ranks.
    pub fn all_gather(&self, part: &[u8], deadline: impl Into<Deadline>) -> Result<Vec<Vec<u8>>> {
        if part.len() > MAX_PART_BYTES {
            let hint = format!("a part has {} bytes; the limit is {MAX_PART_BYTES}", part.len());
            return Err(Error::verb("all_gather", Errno::EINVAL, hint));
        } else if self.size() == 1 {
            return Ok(vec![part.into()]);
        }
        let mut is_broken = IS_BROKEN.lock();
        if *is_broken {
            return Err(Error::verb("all_gather", Errno::EPIPE, "an earlier meeting has failed"));
        }
        let parts = self.meet(part, deadline.into().instant().into());
        *is_broken = parts.is_err();
        parts.map_err(|error| match error.errno() {
            Some(_) => Error::verb("all_gather", Errno::EPIPE, "a rank has ended, or never came"),
            None => error,
        })
    }

    fn meet(&self, part: &[u8], deadline: Deadline) -> Result<Vec<Vec<u8>>> {
        let stream = Stream::open(self.0.stream, deadline)?;
        stream.write_all(&[&(part.len() as u32).to_le_bytes(), part].concat(), deadline)?;
        let read_part = |_| {
            let mut length = [0; 4];
            stream.read_exact(&mut length, deadline)?;
            let mut part = vec![0; MAX_PART_BYTES.min(u32::from_le_bytes(length) as usize)];
            stream.read_exact(&mut part, deadline).map(|()| part)
        };
        (0..self.size()).map(read_part).collect()
    }
}
