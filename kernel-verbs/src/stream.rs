//! The TCP connections that the command line grants, for exchanging addresses with a peer.

use core::sync::atomic::Ordering::Relaxed;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{
    CloseStream, MAX_STREAM_BYTES, OpenStream, ReadStream, WriteStream,
};
use kernel_verbs_abi::mailbox::ready_bit_of_stream;
use kernel_verbs_abi::verbs::Errno;

use crate::clock::Deadline;
use crate::link::Link;
use crate::pollable::{Pollable, Probe};
use crate::readiness::Readiness;
use crate::{Error, Result};

/// A socket that the command line has granted, from which a [`Stream`] is opened. As a source of
/// events, it is ready when a peer is waiting.
pub struct StreamListener {
    link: &'static Link,
    index: u32,
    readiness: Readiness,
}

impl StreamListener {
    /// The socket of the command line's `index`th `--listen` or `--connect`, counted from 0.
    pub fn new(index: u32) -> Result<Self> {
        let link = Link::get()?;
        Ok(Self { link, index, readiness: Readiness::new(link, ready_bit_of_stream(index)) })
    }

    /// Waits for the next peer, and closes the connection to the one before. The socket of a
    /// `--connect` has its peer at once.
    pub fn accept(&self, deadline: impl Into<Deadline>) -> Result<Stream> {
        self.readiness.wait(deadline.into(), || self.try_accept())
    }

    /// As [`accept`](Self::accept), as a future. Dropping the future loses nothing.
    pub async fn accept_async(&self) -> Result<Stream> {
        self.readiness.next(|| self.try_accept()).await
    }

    fn try_accept(&self) -> Result<Stream> {
        let Self { link, index, .. } = *self;
        link.call(Handle::NONE, &OpenStream { stream: index })?;
        let [reads, writes] = [(); 2].map(|()| Readiness::new(link, ready_bit_of_stream(index)));
        Ok(Stream { link, index, reads, writes })
    }
}

impl Pollable for StreamListener {
    fn probe(&self) -> Result<Probe> {
        Ok(self.readiness.probe())
    }
}

/// A byte stream that the proxy carries. Each read and write is a hypercall. As a source of events,
/// it is ready when a read would not wait.
pub struct Stream {
    link: &'static Link,
    index: u32,
    reads: Readiness,
    writes: Readiness,
}

impl Stream {
    /// Opens the socket of the command line's `index`th `--listen` or `--connect`, counted from 0.
    /// A listening one waits for its next peer.
    pub fn open(index: u32, deadline: impl Into<Deadline>) -> Result<Self> {
        StreamListener::new(index)?.accept(deadline)
    }

    /// Waits for bytes, and returns how many came. Zero means that the peer has closed the stream.
    pub fn read(&self, bytes: &mut [u8], deadline: impl Into<Deadline>) -> Result<usize> {
        self.reads.wait(deadline.into(), || self.try_read(bytes))
    }

    /// As [`read`](Self::read), as a future. Dropping the future loses nothing.
    pub async fn read_async(&self, bytes: &mut [u8]) -> Result<usize> {
        self.reads.next(|| self.try_read(bytes)).await
    }

    /// Fills `bytes`, or fails with `EPIPE` if the peer closes the stream first.
    pub fn read_exact(&self, mut bytes: &mut [u8], deadline: impl Into<Deadline>) -> Result<()> {
        let deadline = deadline.into().instant();
        while !bytes.is_empty() {
            match self.read(bytes, deadline)? {
                0 => {
                    let hint = "the peer has closed the stream";
                    return Err(Error::verb("read_stream", Errno::EPIPE, hint));
                }
                count => bytes = &mut bytes[count..],
            }
        }
        Ok(())
    }

    /// Waits for room, writes the start of `bytes`, and returns how many it wrote.
    pub fn write(&self, bytes: &[u8], deadline: impl Into<Deadline>) -> Result<usize> {
        self.writes.wait(deadline.into(), || self.try_write(bytes))
    }

    /// As [`write`](Self::write), as a future. If it is dropped, it has written nothing.
    pub async fn write_async(&self, bytes: &[u8]) -> Result<usize> {
        self.writes.next(|| self.try_write(bytes)).await
    }

    /// Writes all of `bytes`. Up to 16 KiB go in one piece if the socket has room.
    pub fn write_all(&self, mut bytes: &[u8], deadline: impl Into<Deadline>) -> Result<()> {
        let deadline = deadline.into().instant();
        while !bytes.is_empty() {
            bytes = &bytes[self.write(bytes, deadline)?..];
        }
        Ok(())
    }

    /// A source of events that is ready when a write would not wait.
    pub fn writable(&self) -> impl Pollable {
        Writable(self)
    }

    /// Tells the peer that no more will be written. Reading goes on.
    pub fn shut_down(&self) -> Result<()> {
        self.link.call(Handle::NONE, &CloseStream { stream: self.index })?;
        // A write that waits for room must now fail.
        self.writes.notify();
        Ok(())
    }

    /// Whether the peer has closed its end. This is no hypercall, so a busy loop may ask.
    #[inline]
    pub fn peer_has_closed(&self) -> bool {
        self.link.mailbox.closed_streams().load(Relaxed) >> self.index & 1 == 1
    }

    fn try_read(&self, bytes: &mut [u8]) -> Result<usize> {
        let length = bytes.len().min(MAX_STREAM_BYTES) as u32;
        let read = ReadStream { stream: self.index, length };
        Ok(self.link.call_with(Handle::NONE, &read, &[], bytes)?.1)
    }

    fn try_write(&self, bytes: &[u8]) -> Result<usize> {
        let piece = &bytes[..bytes.len().min(MAX_STREAM_BYTES)];
        let write = WriteStream { stream: self.index };
        let (taken, _) = self.link.call_with(Handle::NONE, &write, piece, &mut [])?;
        Ok(piece.len().min(taken as usize))
    }
}

impl Pollable for Stream {
    fn probe(&self) -> Result<Probe> {
        Ok(self.reads.probe())
    }
}

struct Writable<'a>(&'a Stream);

impl Pollable for Writable<'_> {
    fn probe(&self) -> Result<Probe> {
        Ok(self.0.writes.probe())
    }
}
