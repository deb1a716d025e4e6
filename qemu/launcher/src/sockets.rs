//! Opening sockets: those that the command line grants to a guest, and the launcher's own.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::net::{self, SocketAddrUnix, sockopt};
use socket2::{Domain, Socket, Type};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const BACKLOG: i32 = 1024;

/// A peer whose machine dies sends no reset, and is noticed after about a minute this way.
pub fn keep_alive(socket: OwnedFd) -> io::Result<OwnedFd> {
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, Duration::from_secs(15))?;
    sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(5))?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    Ok(socket)
}

pub fn listen(address: impl ToSocketAddrs, shown: &str) -> Result<OwnedFd> {
    TcpListener::bind(address)
        .and_then(|listener| keep_alive(listener.into()))
        .with_context(|| format!("cannot listen on {shown}"))
}

pub fn connect(address: impl ToSocketAddrs, shown: &str) -> Result<OwnedFd> {
    connect_from(None, address, shown)
}

/// Without a `source`, the host's routes choose one.
pub fn connect_from(
    source: Option<IpAddr>,
    address: impl ToSocketAddrs,
    shown: &str,
) -> Result<OwnedFd> {
    let attempt = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if let Some(source) = source {
            let explain =
                |error| io::Error::other(format!("cannot connect from {source}: {error}"));
            socket.bind(&SocketAddr::new(source, 0).into()).map_err(explain)?;
        }
        socket.connect_timeout(&address.into(), CONNECT_TIMEOUT).map(|()| socket)
    };
    let mut outcome: io::Result<Socket> = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in address.to_socket_addrs().with_context(|| format!("cannot resolve {shown}"))? {
        outcome = outcome.or_else(|_| attempt(address));
    }
    outcome
        .and_then(|stream| keep_alive(stream.into()))
        .with_context(|| format!("cannot connect to {shown}: start its server first"))
}

/// A Unix socket of the kind that the proxy speaks on.
pub fn listen_for_packets(path: &str) -> io::Result<OwnedFd> {
    let listener = univerbs_proxy::new_socket()?;
    net::bind(&listener, &SocketAddrUnix::new(path)?)?;
    net::listen(&listener, BACKLOG)?;
    Ok(listener)
}
