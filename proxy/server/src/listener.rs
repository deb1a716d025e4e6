//! The socket that clients connect to, and the connections that have not made their request yet.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{FlockOperation, Mode, flock};
use rustix::net::{SocketAddrUnix, SocketFlags, accept_with};
use slab::Slab;

use crate::client::Connection;
use crate::poller::{Poller, Token, signal};
use crate::protocol::{self, MAX_GUESTS, Reply};

/// Beside the most guests, there is room for clients that ask for the status.
const MAX_CONNECTIONS: usize = MAX_GUESTS + 64;

/// Listens at `path` with the permissions `mode`, in place of a stale socket but of nothing else.
pub(crate) fn claim(path: &Path, mode: u32) -> io::Result<OwnedFd> {
    // Two proxies that start together must not both find the socket stale.
    let directory =
        fs::File::open(path.parent().filter(|parent| *parent != "").unwrap_or(".".as_ref()))?;
    for _ in 0..100 {
        if flock(&directory, FlockOperation::NonBlockingLockExclusive).is_ok() {
            break;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    if let Ok(file) = fs::symlink_metadata(path) {
        let refuse = |reason| Err(io::Error::other(reason));
        match Connection::open(path) {
            _ if !file.file_type().is_socket() => {
                return refuse("it exists and is no socket: remove it, or pick another path");
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                fs::remove_file(path)?
            }
            _ => return refuse("another program is serving there: stop it, or pick another path"),
        }
    }
    let listener = protocol::new_socket()?;
    rustix::process::umask(Mode::from_raw_mode(0o177));
    rustix::net::bind(&listener, &SocketAddrUnix::new(path)?)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    rustix::net::listen(&listener, 256)?;
    Ok(listener)
}

/// Makes connections to a proxy that runs on another thread of this process.
pub struct Connector {
    sockets: Sender<OwnedFd>,
    /// The eventfd that tells the proxy of them.
    wake_up: OwnedFd,
}

impl Connector {
    /// A new connection.
    pub fn connect(&self) -> io::Result<Connection> {
        let (ours, theirs) = protocol::socket_pair()?;
        self.sockets.send(theirs).map_err(|_| io::Error::other("the proxy has ended"))?;
        signal(&self.wake_up);
        Ok(Connection(ours))
    }
}

/// Each connection is a [`Token::Session`] of the poller, until it is taken out.
#[derive(Default)]
pub(crate) struct Sessions {
    listener: Option<OwnedFd>,
    /// The connections that a [`Connector`] has made.
    local: Option<Receiver<OwnedFd>>,
    waiting: Slab<OwnedFd>,
    /// The last client was turned away. Only the first of a row is logged.
    refusing: bool,
}

impl Sessions {
    pub fn listen(&mut self, poller: &Poller, listener: OwnedFd) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&listener, true)?;
        poller.add(listener.as_fd(), Token::Listener, EventFlags::IN | EventFlags::ET)?;
        self.listener = Some(listener);
        Ok(())
    }

    pub fn connector(&mut self, poller: &Poller) -> io::Result<Connector> {
        let wake_up = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        poller.add(wake_up.as_fd(), Token::Listener, EventFlags::IN | EventFlags::ET)?;
        let (sockets, local) = mpsc::channel();
        self.local = Some(local);
        Ok(Connector { sockets, wake_up })
    }

    fn accept(&self) -> Option<OwnedFd> {
        let local = self.local.as_ref().and_then(|local| local.try_recv().ok());
        local.or_else(|| accept_with(self.listener.as_ref()?, SocketFlags::CLOEXEC).ok())
    }

    /// Takes every client that has connected. `elsewhere` counts connections that were taken out
    /// and are still open.
    pub fn accept_all(&mut self, poller: &Poller, elsewhere: usize) {
        while let Some(socket) = self.accept() {
            let is_full = self.waiting.len() + elsewhere >= MAX_CONNECTIONS;
            if is_full {
                if !self.refusing {
                    tracing::warn!(limit = MAX_CONNECTIONS, "refusing connections");
                }
                let reason = format!(
                    "the proxy has its limit of {MAX_CONNECTIONS} connections: try again later"
                );
                let _ = protocol::send(socket.as_fd(), &Reply::Refused(reason), &[]);
            } else if let Err(error) = self.add(poller, socket) {
                tracing::warn!(%error, "cannot take a connection");
            }
            self.refusing = is_full;
        }
    }

    pub fn add(&mut self, poller: &Poller, socket: OwnedFd) -> io::Result<()> {
        let entry = self.waiting.vacant_entry();
        poller.add(socket.as_fd(), Token::Session(entry.key() as u32), EventFlags::IN)?;
        entry.insert(socket);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn get(&self, index: u32) -> Option<BorrowedFd<'_>> {
        self.waiting.get(index as usize).map(AsFd::as_fd)
    }

    pub fn take(&mut self, poller: &Poller, index: u32) -> Option<OwnedFd> {
        self.waiting.try_remove(index as usize).inspect(|socket| poller.remove(socket.as_fd()))
    }
}
