//! The TCP sockets that the command line grants to a guest.

use std::io;
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::net::sockopt;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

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
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in address.to_socket_addrs().with_context(|| format!("cannot resolve {shown}"))? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    outcome
        .and_then(|stream| keep_alive(stream.into()))
        .with_context(|| format!("cannot connect to {shown}: start its server first"))
}
