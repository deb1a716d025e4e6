//! What QEMU itself prints. It goes on to standard error, and the end of it is kept, because only
//! there does QEMU say why it has ended.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

const KEPT_BYTES: usize = 4096;

pub struct Messages {
    /// `None` once QEMU has closed its end.
    socket: Option<UnixStream>,
    latest: Vec<u8>,
}

impl Messages {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self { socket: Some(socket), latest: Vec::new() })
    }

    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        self.socket.as_ref().map(AsFd::as_fd)
    }

    /// Passes on what has arrived, without waiting.
    pub fn relay(&mut self) {
        let Some(socket) = &self.socket else { return };
        let relayed = self.latest.len();
        // The bound keeps a QEMU that prints without end from holding the launcher here.
        let outcome = socket.take(64 * KEPT_BYTES as u64).read_to_end(&mut self.latest);
        if self.latest.len() > relayed {
            let _ = io::stderr().write_all(&self.latest[relayed..]);
            self.latest.drain(..self.latest.len().saturating_sub(KEPT_BYTES));
        } else if !outcome.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            self.socket = None;
        }
    }

    pub fn last_line(&self) -> Option<String> {
        String::from_utf8_lossy(&self.latest).trim().lines().next_back().map(String::from)
    }

    /// The signal that has made QEMU shut down. It catches SIGTERM, SIGHUP and SIGINT, and then
    /// exits with status 0.
    pub fn fatal_signal(&self) -> Option<i32> {
        let text = String::from_utf8_lossy(&self.latest);
        text.rsplit_once("terminating on signal ")?.1.split_whitespace().next()?.parse().ok()
    }
}
