//! The TCP connections that the command line grants, for exchanging addresses with a peer.

use core::sync::atomic::Ordering::Relaxed;

use kernel_verbs_abi::Handle;
use kernel_verbs_abi::command::{
    CloseStream, MAX_STREAM_BYTES, OpenStream, ReadStream, WriteStream,
};
use kernel_verbs_abi::verbs::Errno;

use crate::link::Link;
use crate::time::Deadline;
use crate::{Error, Result};

/// A byte stream that the proxy carries. Every call is a hypercall.
pub struct Stream {
    link: &'static Link,
    stream: u32,
}

impl Stream {
    /// Opens the socket of the command line's `index`th `--listen` or `--connect`, counted from 0.
    /// A listening one waits for its next peer.
    pub fn open(index: u32, deadline: impl Into<Deadline>) -> Result<Self> {
        let link = Link::get()?;
        let open = OpenStream { stream: index };
        link.retry_on_notice(deadline.into(), || link.call(Handle::NONE, &open))?;
        Ok(Self { link, stream: index })
    }

    /// Waits for bytes, and returns how many came. Zero means that the peer has closed the stream.
    pub fn read(&self, bytes: &mut [u8], deadline: impl Into<Deadline>) -> Result<usize> {
        let read =
            ReadStream { stream: self.stream, length: bytes.len().min(MAX_STREAM_BYTES) as u32 };
        let attempt = || self.link.call_with(Handle::NONE, &read, &[], bytes);
        Ok(self.link.retry_on_notice(deadline.into(), attempt)?.1)
    }

    /// Fills `bytes`, or fails with `EPIPE` if the peer closes the stream first.
    pub fn read_exact(&self, mut bytes: &mut [u8], deadline: impl Into<Deadline>) -> Result<()> {
        let deadline = deadline.into().instant();
        while !bytes.is_empty() {
            match self.read(bytes, deadline)? {
                0 => {
                    return Err(Error::verb(
                        "read_stream",
                        Errno::EPIPE,
                        "the peer has closed the stream",
                    ));
                }
                count => bytes = &mut bytes[count..],
            }
        }
        Ok(())
    }

    /// Writes all of `bytes`. Up to 16 KiB go in one piece if the socket has room.
    pub fn write_all(&self, mut bytes: &[u8], deadline: impl Into<Deadline>) -> Result<()> {
        let (write, deadline) = (WriteStream { stream: self.stream }, deadline.into().instant());
        while !bytes.is_empty() {
            let piece = &bytes[..bytes.len().min(MAX_STREAM_BYTES)];
            let attempt = || self.link.call_with(Handle::NONE, &write, piece, &mut []);
            let (taken, _) = self.link.retry_on_notice(deadline.into(), attempt)?;
            bytes = &bytes[piece.len().min(taken as usize)..];
        }
        Ok(())
    }

    /// Tells the peer that no more will be written. Reading goes on.
    pub fn shut_down(&self) -> Result<()> {
        self.link.call(Handle::NONE, &CloseStream { stream: self.stream })
    }

    /// Whether the peer has closed its end. This is no hypercall, so a busy loop may ask.
    #[inline]
    pub fn peer_has_closed(&self) -> bool {
        self.link.mailbox.closed_streams().load(Relaxed) >> self.stream & 1 == 1
    }
}
