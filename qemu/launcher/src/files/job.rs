//! The TCP ports through which the guests of one job reach each other, with no flag.
//!
//! They are ports of the host's loopback interface, where other programs listen too. So beside each
//! listener its launcher holds a *marker*: an abstract Unix socket that is named after the job and
//! the port. A guest may connect only to a port that has a marker of the same user's.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use rustix::process::geteuid;

use super::{Result, errno};
use crate::sockets;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 1024;

pub struct Job {
    name: String,
}

/// Dropping it closes its port to the job.
pub struct Marker(OwnedFd);

impl Marker {
    /// Forgets the looks that others have taken, each of which waits in the backlog.
    pub fn drain(&self) {
        for _ in 0..BACKLOG {
            let Ok(_look) = net::accept_with(&self.0, FLAGS) else { break };
        }
    }
}

impl Job {
    pub fn new(name: &str) -> Self {
        Self { name: name.into() }
    }

    /// A new socket, and the address of the marker of `port`.
    fn marker(&self, port: u16) -> Result<(OwnedFd, SocketAddrUnix)> {
        let name = format!("univerbs/{}/port/{port}", self.name);
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
        Ok((socket, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
    }

    /// Listens on `port`, or on a free one if that is 0.
    pub fn listen(&self, port: u16) -> Result<(OwnedFd, Marker)> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map_err(errno)?;
        listener.set_nonblocking(true).map_err(errno)?;
        let (marker, address) = self.marker(listener.local_addr().map_err(errno)?.port())?;
        net::bind(&marker, &address)?;
        net::listen(&marker, BACKLOG)?;
        Ok((sockets::keep_alive(listener.into()).map_err(errno)?, Marker(marker)))
    }

    /// The address of the guest of this job that listens on `port`, if one does.
    pub fn find(&self, port: u16) -> Option<SocketAddr> {
        let (socket, address) = self.marker(port).ok()?;
        net::connect(&socket, &address).ok()?;
        let is_ours = sockopt::socket_peercred(&socket).ok()?.uid == geteuid();
        is_ours.then(|| (Ipv4Addr::LOCALHOST, port).into())
    }
}
