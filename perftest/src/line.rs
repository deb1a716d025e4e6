//! What carries the conversation with a remote end: TCP, or with `-R` a queue pair of its own.

use alloc::boxed::Box;
use core::time::Duration;

use kernel_verbs::cm::{Channel, Terms};
use kernel_verbs::{
    Access, CompletionQueue, Error, QpConfig, QueuePair, RC, Region, Request, Stream, Wake,
    stop_requested,
};

use crate::failure::Result;
use crate::manager::Manager;

pub(crate) const LONGEST_RECORD: usize = 512;
pub(crate) const SETUP_TIMEOUT: Duration = Duration::from_secs(60);
/// How soon a wait for the peer notices Ctrl-C.
pub(crate) const SLICE: Duration = Duration::from_millis(250);

pub(crate) enum Line {
    Tcp(Stream),
    Queues(Box<Queues>),
}

/// Each record is one SEND.
pub(crate) struct Queues {
    qp: QueuePair<RC>,
    channel: Channel,
    sends: CompletionQueue,
    receives: CompletionQueue,
    /// The outgoing record, then the incoming one.
    records: Region,
    is_client: bool,
}

/// Repeats a short wait until it ends, or the user has had enough.
pub(crate) fn until_stopped<T>(
    mut wait: impl FnMut(Duration) -> kernel_verbs::Result<T>,
) -> kernel_verbs::Result<T> {
    loop {
        match wait(SLICE) {
            Err(Error::TimedOut) if !stop_requested() => {}
            outcome => return outcome,
        }
    }
}

impl Line {
    pub fn over_tcp() -> Result<Self> {
        Ok(Self::Tcp(until_stopped(|slice| Stream::open(0, slice))?))
    }

    pub fn over_queues(manager: &Manager) -> Result<Self> {
        let (context, pd) = (&manager.context, manager.context.alloc_pd()?);
        let (sends, receives) = (context.create_cq(4)?, context.create_cq(4)?);
        let records = pd.region(2 * LONGEST_RECORD, Access::empty())?;
        let mut config = QpConfig::new(&sends);
        (config.recv_cq, config.capacity.max_inline_data) = (&receives, 0);
        let (qp, channel) = manager.first_connection(&Terms::default(), || {
            let qp = pd.create_qp::<RC>(&config)?.init(&manager.port, Access::empty())?;
            qp.post_receive(0, records.slice(LONGEST_RECORD..))?;
            Ok(qp)
        })?;
        let is_client = manager.is_client();
        Ok(Self::Queues(Box::new(Queues { qp, channel, sends, receives, records, is_client })))
    }

    /// Stock perftest has one buffer for both directions, so its client must speak first.
    pub fn writes_first(&self) -> bool {
        !matches!(self, Self::Queues(queues) if !queues.is_client)
    }

    pub fn write(&self, record: &[u8]) -> kernel_verbs::Result<()> {
        match self {
            Self::Tcp(stream) => stream.write_all(record, SETUP_TIMEOUT),
            Self::Queues(queues) => queues.write(record),
        }
    }

    /// Returns how many bytes came within a slice of time, or zero if the peer has left.
    pub fn read(&self, into: &mut [u8]) -> kernel_verbs::Result<usize> {
        match self {
            Self::Tcp(stream) => stream.read(into, SLICE),
            Self::Queues(queues) => queues.read(into),
        }
    }

    pub fn peer_has_left(&self) -> bool {
        match self {
            Self::Tcp(stream) => stream.peer_has_closed(),
            Self::Queues(queues) => queues.channel.check().is_err(),
        }
    }

    /// Lets a stock peer finish: it fails if its last words find nobody.
    pub fn linger(&self) {
        match self {
            Self::Tcp(stream) => {
                let _ = stream.write_all(b"done\0", SLICE);
                let _ = stream.read_exact(&mut [0; 5], SETUP_TIMEOUT);
            }
            Self::Queues(queues) => _ = queues.channel.wait_for_end(SLICE),
        }
    }
}

impl Queues {
    /// A failed send is no error here. The peer may have left as soon as it had the last record,
    /// and if it has left too early, the next read says so.
    fn write(&self, record: &[u8]) -> kernel_verbs::Result<()> {
        self.records.write(0, record);
        self.qp.post(Request::send(self.records.slice(..record.len())))?;
        let over = || {
            self.sends.poll().transpose().map(|sent| sent.map(drop)).or(self
                .channel
                .check()
                .err()
                .map(|_| Ok(())))
        };
        self.sends.context().wait_until(Wake::COMPLETION | Wake::NOTICE, SETUP_TIMEOUT, over)?
    }

    fn read(&self, into: &mut [u8]) -> kernel_verbs::Result<usize> {
        // The news that the peer has left may overtake its last record, though not by a slice.
        let had_left = self.channel.check().is_err();
        let length = match self.receives.wait(SLICE).and_then(|received| received.check()) {
            Ok(received) => into.len().min(received.byte_len as usize),
            Err(Error::TimedOut) if had_left => return Ok(0),
            Err(Error::Completion { .. }) => return Ok(0),
            Err(error) => return Err(error),
        };
        self.records.read(LONGEST_RECORD, &mut into[..length]);
        self.qp.post_receive(0, self.records.slice(LONGEST_RECORD..))?;
        Ok(length)
    }
}
