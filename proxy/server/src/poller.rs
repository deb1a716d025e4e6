//! Waiting for descriptors.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

/// What a ready descriptor stands for. They are served in this order, because the index of a guest
/// or worker that leaves may pass to a new one when a session is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Token {
    Stream {
        guest: u32,
        number: u8,
    },
    Stop,
    Device,
    Doorbell,
    /// The connection of an attached guest, by the guest's index.
    Launcher(u32),
    Worker(u32),
    Supervisor,
    /// A connection that has not made its request yet.
    Session(u32),
    Listener,
}

impl From<Token> for EventData {
    fn from(token: Token) -> Self {
        let (kind, number, index) = match token {
            Token::Stream { guest, number } => (0, number, guest),
            Token::Stop => (1, 0, 0),
            Token::Device => (2, 0, 0),
            Token::Doorbell => (3, 0, 0),
            Token::Session(index) => (4, 0, index),
            Token::Worker(index) => (5, 0, index),
            Token::Launcher(index) => (6, 0, index),
            Token::Supervisor => (7, 0, 0),
            Token::Listener => (8, 0, 0),
        };
        Self::new_u64(kind | u64::from(number) << 8 | u64::from(index) << 32)
    }
}

impl From<EventData> for Token {
    fn from(data: EventData) -> Self {
        let (bits, index) = (data.u64(), (data.u64() >> 32) as u32);
        match bits as u8 {
            0 => Self::Stream { guest: index, number: (bits >> 8) as u8 },
            1 => Self::Stop,
            2 => Self::Device,
            3 => Self::Doorbell,
            4 => Self::Session(index),
            5 => Self::Worker(index),
            6 => Self::Launcher(index),
            7 => Self::Supervisor,
            _ => Self::Listener,
        }
    }
}

pub(crate) struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(epoll::CreateFlags::CLOEXEC)?))
    }

    pub fn add(
        &self,
        fd: BorrowedFd<'_>,
        token: Token,
        flags: EventFlags,
    ) -> rustix::io::Result<()> {
        epoll::add(&self.0, fd, token.into(), flags)
    }

    /// Closing is not enough while another process has the descriptor too.
    pub fn remove(&self, fd: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// The descriptors that are ready within `timeout`. A signal ends the wait early.
    pub fn wait(&self, timeout: Option<Duration>) -> io::Result<Vec<(Token, EventFlags)>> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut events = [MaybeUninit::uninit(); 64];
        let events = match epoll::wait(&self.0, &mut events, timeout.as_ref()) {
            Err(rustix::io::Errno::INTR) => return Ok(Vec::new()),
            outcome => outcome?.0,
        };
        let mut ready: Vec<_> =
            events.iter().map(|event| (event.data.into(), event.flags)).collect();
        ready.sort_unstable_by_key(|&(token, _)| token);
        Ok(ready)
    }
}

/// Wakes whoever waits for `eventfd`. That fails only if its counter is full, which wakes too.
pub(crate) fn signal(eventfd: &OwnedFd) {
    let _ = rustix::io::write(eventfd, &1_u64.to_ne_bytes());
}
