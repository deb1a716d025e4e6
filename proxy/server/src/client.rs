//! The launcher's side of the proxy's socket.

use std::io;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use kernel_verbs_abi::mailbox::{DataPath, Mailbox};
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{RecvFlags, SocketAddrUnix, connect};
use univerbs_device::Description;
use univerbs_paths::{CacheEntry, PortAddress};
use zerocopy::FromBytes;

use crate::mapped::Mapped;
use crate::poller::signal;
use crate::protocol::{self, Attach, Grant, Rank, Reply, Request, Segment};
use crate::status::Status;

/// Even with every byte of their names escaped, this many fit a message.
const ENTRIES_PER_MESSAGE: usize = 400;
const TIMEOUT: Duration = Duration::from_secs(20);

/// What the proxy needs to know about a guest.
pub struct GuestSpec<'a> {
    /// A name for the log and the status.
    pub name: &'a str,
    /// Its RAM: a memfd that is sealed against shrinking.
    pub ram: BorrowedFd<'a>,
    /// Where that appears in guest-physical addresses.
    pub segments: Vec<Segment>,
    /// How it is to post and poll.
    pub data_path: DataPath,
    /// The connected or listening sockets that it may use.
    pub streams: &'a [OwnedFd],
    /// The addresses that it may use with the connection manager.
    pub grants: Vec<Grant>,
    /// It may use every other address too.
    pub any_address: bool,
    /// A stream socket that takes a line for each verb, request and completion.
    pub trace: Option<OwnedFd>,
    /// Its place in a job.
    pub rank: Option<Rank>,
}

impl<'a> GuestSpec<'a> {
    /// A guest that is granted no socket and no address.
    pub fn new(
        name: &'a str,
        ram: BorrowedFd<'a>,
        segments: Vec<Segment>,
        data_path: DataPath,
    ) -> Self {
        Self {
            name,
            ram,
            segments,
            data_path,
            streams: &[],
            grants: Vec::new(),
            any_address: false,
            trace: None,
            rank: None,
        }
    }
}

/// A connection to a proxy. It serves one request.
pub struct Connection(pub(crate) OwnedFd);

impl Connection {
    /// Connects to the proxy that listens at `path`.
    pub fn open(path: &Path) -> io::Result<Self> {
        let socket = protocol::new_socket()?;
        set_socket_timeout(&socket, Timeout::Send, Some(TIMEOUT))?;
        let address = SocketAddrUnix::new(path)?;
        retry_on_intr(|| connect(&socket, &address))?;
        Ok(Self(socket))
    }

    /// The id of the proxy's process, unless it is in another PID namespace.
    pub fn process_id(&self) -> Option<u32> {
        protocol::peer_pid(self.0.as_fd()).try_into().ok().filter(|&id| id != 0)
    }

    /// Asks what the proxy is doing.
    pub fn status(self) -> io::Result<Status> {
        match self.ask(&Request::Status, &[])? {
            (Reply::Status(status), _) => Ok(status),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// Asks what a guest would find.
    pub fn describe(self) -> io::Result<Description> {
        let decode = |reply| {
            let Reply::Description { device, ports, quota_flags } = reply else { return None };
            let ports = ports
                .iter()
                .map(|port| FromBytes::read_from_bytes(port).ok())
                .collect::<Option<_>>()?;
            Some(Description {
                device: FromBytes::read_from_bytes(&device).ok()?,
                ports,
                quota_flags,
            })
        };
        decode(self.ask(&Request::Describe, &[])?.0).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Attaches a guest, which the proxy serves until the result is dropped.
    pub fn attach(self, guest: GuestSpec<'_>) -> io::Result<Attachment> {
        let GuestSpec { name, ram, segments, data_path, streams, grants, any_address, trace, rank } =
            guest;
        let sockets = streams.iter().chain(&trace).map(AsFd::as_fd);
        let fds: Vec<_> = [ram].into_iter().chain(sockets).collect();
        let (_, fds) = self.ask(
            &Request::Attach(Attach {
                name: name.into(),
                segments,
                data_path: data_path.0,
                grants,
                any_address,
                traced: trace.is_some(),
                rank,
            }),
            &fds,
        )?;
        let [mailbox, doorbell, interrupt]: [OwnedFd; 3] =
            fds.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
        let view = Mapped::mailbox(mailbox.as_fd())?;
        if trace.is_some() && view.is_traced().load(SeqCst) == 0 {
            return Err(io::Error::other("it is too old for --trace: restart it"));
        }
        Ok(Attachment { view, mailbox, doorbell, interrupt, connection: self })
    }

    fn ask(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> io::Result<(Reply, Vec<OwnedFd>)> {
        set_socket_timeout(&self.0, Timeout::Recv, Some(TIMEOUT))?;
        // A proxy that turns a client away says why, and closes without reading its request. The
        // send may then fail, or the first receive, and the reason is still there to be read.
        match protocol::send(self.0.as_fd(), request, fds) {
            Err(error) if !matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                return Err(error);
            }
            _ => {}
        }
        let receive = || protocol::receive_reply(self.0.as_fd(), RecvFlags::empty());
        match receive()
            .or_else(|error| if error.kind() == ConnectionReset { receive() } else { Err(error) })
        {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(io::Error::other("the proxy has closed the connection: see its log"))
            }
            Ok((Reply::Refused(reason), _)) => Err(io::Error::other(reason)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(io::Error::other(format!("the proxy has not answered for {TIMEOUT:?}")))
            }
            outcome => outcome,
        }
    }
}

/// An attached guest's hypercall device.
pub struct Attachment {
    /// The device's shared memory.
    pub mailbox: OwnedFd,
    /// The eventfd that wakes the proxy.
    pub doorbell: OwnedFd,
    /// The eventfd that wakes the guest.
    pub interrupt: OwnedFd,
    connection: Connection,
    view: Mapped<Mailbox>,
}

impl Attachment {
    /// Becomes readable when the proxy has detached the guest, or has died.
    pub fn socket(&self) -> BorrowedFd<'_> {
        self.connection.0.as_fd()
    }

    /// The guest's InfiniBand ports.
    pub fn ports(&self) -> io::Result<Vec<PortAddress>> {
        match self.connection.ask(&Request::Ports, &[])? {
            (Reply::Ports(ports), _) => Ok(ports),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// Adds to the guest's path cache.
    pub fn preload(&self, entries: &[CacheEntry]) -> io::Result<()> {
        let send = |part: &[CacheEntry]| self.connection.ask(&Request::Preload(part.into()), &[]);
        entries.chunks(ENTRIES_PER_MESSAGE).try_for_each(|part| send(part).map(drop))
    }

    /// Asks the guest to finish.
    pub fn request_stop(&self) {
        self.view.stop_requested().store(1, SeqCst);
        self.view.notices().fetch_add(1, SeqCst);
        signal(&self.interrupt);
    }

    /// Sets the clock of a stopped guest back by `ticks` of the time stamp counter.
    pub fn add_stopped_ticks(&self, ticks: u64) {
        self.view.stopped_ticks().fetch_add(ticks, SeqCst);
    }

    /// Tells the guest that its device is gone, unless the proxy has already said why.
    pub fn declare_lost(&self, reason: &str) {
        if !self.view.is_lost() {
            self.view.declare_lost(reason);
        }
        signal(&self.interrupt);
    }
}
