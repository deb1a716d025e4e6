//! The channel on which two ends exchange their keys and results: TCP, or with `-R` and `-z` a
//! queue pair of its own.

use alloc::boxed::Box;

use kernel_verbs::cm::{Channel, ConnectionParams};
use kernel_verbs::{
    Access, CompletionQueue, Error, QpConfig, QueuePair, RC, Region, Request, Stream, Wake,
};

use crate::failure::Result;
use crate::rdma_cm::RdmaCm;
use crate::timeouts::{SETUP_TIMEOUT, SLICE, until_stopped};

pub(crate) const LONGEST_RECORD: usize = 512;

pub(crate) enum ControlChannel {
    Tcp(Stream),
    RdmaCm(Box<CmLink>),
}

/// The channel of `-R` and `-z`. Each record travels as one SEND.
pub(crate) struct CmLink {
    qp: QueuePair<RC>,
    channel: Channel,
    sends: CompletionQueue,
    receives: CompletionQueue,
    /// Holds the outgoing record, followed by the incoming one.
    records: Region,
    is_client: bool,
}

impl ControlChannel {
    pub fn over_tcp() -> Result<Self> {
        Ok(Self::Tcp(until_stopped(|slice| Stream::open(0, slice))?))
    }

    pub fn over_rdma_cm(rdma_cm: &RdmaCm) -> Result<Self> {
        let (context, pd) = (&rdma_cm.context, rdma_cm.context.alloc_pd()?);
        let (sends, receives) = (context.create_cq(4)?, context.create_cq(4)?);
        let records = pd.region(2 * LONGEST_RECORD, Access::empty())?;
        let mut config = QpConfig::new(&sends);
        (config.recv_cq, config.capacity.max_inline_data) = (&receives, 0);
        let (qp, channel) = rdma_cm.first_connection(&ConnectionParams::default(), || {
            let qp = pd.create_qp::<RC>(&config)?.init(&rdma_cm.port, Access::empty())?;
            qp.post_receive(0, records.slice(LONGEST_RECORD..))?;
            Ok(qp)
        })?;
        let is_client = rdma_cm.is_client();
        Ok(Self::RdmaCm(Box::new(CmLink { qp, channel, sends, receives, records, is_client })))
    }

    /// Stock perftest has one buffer for both directions, so its client must write first.
    pub fn writes_first(&self) -> bool {
        !matches!(self, Self::RdmaCm(link) if !link.is_client)
    }

    pub fn write(&self, record: &[u8]) -> kernel_verbs::Result<()> {
        match self {
            Self::Tcp(stream) => stream.write_all(record, SETUP_TIMEOUT),
            Self::RdmaCm(link) => link.write(record),
        }
    }

    /// Returns how many bytes came within a slice of time, or zero if the peer has left.
    pub fn read(&self, into: &mut [u8]) -> kernel_verbs::Result<usize> {
        match self {
            Self::Tcp(stream) => stream.read(into, SLICE),
            Self::RdmaCm(link) => link.read(into),
        }
    }

    pub fn peer_has_left(&self) -> bool {
        match self {
            Self::Tcp(stream) => stream.peer_has_closed(),
            Self::RdmaCm(link) => link.channel.check().is_err(),
        }
    }

    /// Lets a stock peer finish: it fails if we close before its final write.
    pub fn linger(&self) {
        match self {
            Self::Tcp(stream) => {
                let _ = stream.write_all(b"done\0", SLICE);
                let _ = stream.read_exact(&mut [0; 5], SETUP_TIMEOUT);
            }
            Self::RdmaCm(link) => _ = link.channel.wait_for_end(SLICE),
        }
    }
}

impl CmLink {
    /// A failed send is no error here. The peer may have left as soon as it had the last record,
    /// and if it has left too early, the next read says so.
    fn write(&self, record: &[u8]) -> kernel_verbs::Result<()> {
        self.records.write(0, record);
        self.qp.post(Request::send(self.records.slice(..record.len())))?;
        let is_finished = || {
            self.sends.poll().transpose().map(|sent| sent.map(drop)).or(self
                .channel
                .check()
                .err()
                .map(|_| Ok(())))
        };
        self.sends.context().wait_until(
            Wake::COMPLETION | Wake::NOTICE,
            SETUP_TIMEOUT,
            is_finished,
        )?
    }

    fn read(&self, into: &mut [u8]) -> kernel_verbs::Result<usize> {
        // The disconnect event may arrive before the last record, so wait one more slice after it.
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
