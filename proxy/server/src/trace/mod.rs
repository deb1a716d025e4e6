//! The trace of one guest: each verb, request and completion, as a line for its launcher.
//!
//! No write blocks. While the launcher is behind, the lines wait here, and the
//! guest's requests wait in its rings.

mod names;
mod verbs;
mod work;

use std::fmt;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::epoll::EventFlags;
use rustix::net::{SendFlags, send};

pub(crate) use self::work::RingTrace;
use self::work::UserIds;
use crate::poller::{Poller, Token};

/// A peer can cause lines at any rate. Beyond this many bytes, those are left out.
const MAX_UNSENT_BYTES: usize = 16 << 20;

pub(crate) struct Trace {
    socket: OwnedFd,
    unsent: Vec<u8>,
    user_ids: UserIds,
    /// The hypercall that is running.
    call: Option<String>,
}

impl Trace {
    /// A trace into `socket`, which wakes the proxy when it has room again.
    pub fn new(poller: &Poller, socket: OwnedFd) -> io::Result<Self> {
        poller.add(socket.as_fd(), Token::Doorbell, EventFlags::OUT | EventFlags::ET)?;
        Ok(Self { socket, unsent: Vec::new(), user_ids: UserIds::default(), call: None })
    }

    #[cold]
    pub fn line(&mut self, text: impl fmt::Display) {
        if self.unsent.len() < MAX_UNSENT_BYTES {
            let _ = writeln!(self.unsent, "{text}");
        }
        self.send();
    }

    /// Sends what fits, and returns whether that was all.
    #[cold]
    pub fn send(&mut self) -> bool {
        if !self.unsent.is_empty() {
            match send(&self.socket, &self.unsent, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(count) => drop(self.unsent.drain(..count)),
                Err(rustix::io::Errno::AGAIN) => {}
                // Nobody reads.
                Err(_) => self.unsent.clear(),
            }
        }
        self.unsent.is_empty()
    }

    pub fn close(mut self, poller: &Poller) {
        self.send();
        poller.remove(self.socket.as_fd());
    }
}
