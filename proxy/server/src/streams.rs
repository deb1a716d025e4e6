//! The sockets that a guest was granted. It reaches no others.

use std::os::fd::{AsFd, OwnedFd};

use kernel_verbs_abi::command::{MAX_STREAM_BYTES, MAX_STREAMS};
use rustix::event::epoll::EventFlags;
use rustix::net::{
    RecvFlags, SendFlags, Shutdown, SocketFlags, accept_with, recv, send, shutdown, sockopt,
};
use univerbs_device::{Errno, Error, Result};

use crate::poller::{Poller, Token};

const INTEREST: EventFlags =
    EventFlags::IN.union(EventFlags::OUT).union(EventFlags::RDHUP).union(EventFlags::ET);

/// The number of the stream to a job's meetings. It is far from those of the user's sockets, so that
/// a wrong index does not lead to it.
pub(crate) const JOB_STREAM: u8 = MAX_STREAMS as u8 - 1;

pub(crate) struct Stream {
    token: Token,
    listener: Option<OwnedFd>,
    connected: Option<OwnedFd>,
}

fn failed(error: rustix::io::Errno) -> Error {
    // The guest retries on EAGAIN, and needs no text for it.
    let hint = if error == rustix::io::Errno::AGAIN { String::new() } else { error.to_string() };
    Error::new(Errno(error.raw_os_error() as u32), hint)
}

impl Stream {
    pub fn new(poller: &Poller, token: Token, socket: OwnedFd) -> rustix::io::Result<Self> {
        let listens = sockopt::socket_acceptconn(&socket)?;
        rustix::io::ioctl_fionbio(&socket, true)?;
        poller.add(socket.as_fd(), token, INTEREST)?;
        let (listener, connected) =
            if listens { (Some(socket), None) } else { (None, Some(socket)) };
        Ok(Self { token, listener, connected })
    }

    /// Returns whether it has a new peer.
    pub fn open(&mut self, poller: &Poller) -> Result<bool> {
        let Some(listener) = &self.listener else { return Ok(false) };
        let socket =
            accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).map_err(failed)?;
        // Only TCP has the option.
        let _ = sockopt::set_tcp_nodelay(&socket, true);
        poller.add(socket.as_fd(), self.token, INTEREST).map_err(failed)?;
        self.connected = Some(socket);
        Ok(true)
    }

    fn socket(&self) -> Result<&OwnedFd> {
        self.connected.as_ref().ok_or_else(|| Error::invalid("the stream is not open"))
    }

    pub fn read(&self, length: usize, into: &mut Vec<u8>) -> Result<()> {
        into.resize(length.min(MAX_STREAM_BYTES), 0);
        let (count, _) =
            recv(self.socket()?, &mut into[..], RecvFlags::DONTWAIT).map_err(failed)?;
        into.truncate(count);
        Ok(())
    }

    pub fn write(&self, bytes: &[u8]) -> Result<u32> {
        let bytes = &bytes[..bytes.len().min(MAX_STREAM_BYTES)];
        let count = send(self.socket()?, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
            .map_err(failed)?;
        Ok(count as u32)
    }

    pub fn shut_down(&self) -> Result<()> {
        shutdown(self.socket()?, Shutdown::Write).map_err(failed)
    }

    pub fn close(self, poller: &Poller) {
        for socket in [self.listener, self.connected].iter().flatten() {
            poller.remove(socket.as_fd());
        }
    }
}
