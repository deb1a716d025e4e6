//! A Linux program's TCP sockets. Each is a socket of the host, at an address that was granted.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::Context;
use hermit_app_abi::files::SocketAddress;
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{self, AddressFamily, SocketAddrAny, SocketFlags, SocketType};

use super::handle::{Handle, Kind};
use super::job::Job;
use super::{Result, errno};
use crate::sockets;
use crate::stderr::report;

const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// A guest that tries many addresses must not flood the terminal.
const MAX_REPORTS: usize = 16;

#[derive(Default)]
pub struct Network {
    /// They listen from the start, so that a client need not wait for the guest's boot.
    listeners: Vec<(SocketAddr, OwnedFd)>,
    peers: Vec<SocketAddr>,
    /// Where the guest's connection manager may listen.
    pub own_addresses: Vec<SocketAddress>,
    pub job: Option<Job>,
    reported: BTreeSet<String>,
}

fn encode(address: Option<SocketAddrAny>) -> Result<SocketAddress> {
    Ok(SocketAddr::try_from(address.ok_or(Errno::NOTCONN)?)?.into())
}

/// The socket's own address, or its peer's.
pub fn address(socket: BorrowedFd<'_>, of_peer: bool) -> Result<SocketAddress> {
    encode(if of_peer { net::getpeername(socket)? } else { Some(net::getsockname(socket)?) })
}

impl Network {
    /// Takes the values of `--listen` and `--connect`, and returns the addresses of their hosts.
    pub fn grant(
        &mut self,
        listen: &[String],
        connect: &[String],
    ) -> anyhow::Result<Vec<(String, IpAddr)>> {
        let mut hosts = Vec::new();
        let mut note = |flag: &str, address: SocketAddr| {
            let name = flag.rsplit_once(':').map_or(flag, |(name, _)| name);
            hosts.push((name.trim_matches(['[', ']']).into(), address.ip()));
        };
        for flag in listen {
            let listener = sockets::listen(flag, flag)?;
            ioctl_fionbio(&listener, true)?;
            let address = SocketAddr::try_from(net::getsockname(&listener)?)?;
            note(flag, address);
            self.listeners.push((address, listener));
        }
        for flag in connect {
            for peer in flag.to_socket_addrs().with_context(|| format!("cannot resolve {flag}"))? {
                note(flag, peer);
                self.peers.push(peer);
            }
        }
        Ok(hosts)
    }

    /// The listener for `wanted`. Programs bind "any address", and then get the one that the user
    /// chose. `is_taken` tells whether the guest has the listener of a `--listen` already.
    pub fn bind(&mut self, wanted: SocketAddr, is_taken: impl Fn(usize) -> bool) -> Result<Handle> {
        let fits = |granted: SocketAddr| {
            let is_any = wanted.ip().is_unspecified() && (wanted.is_ipv6() || granted.is_ipv4());
            granted.port() == wanted.port() && (is_any || granted.ip() == wanted.ip())
        };
        let fitting = self.listeners.iter().enumerate().filter(|(_, (granted, _))| fits(*granted));
        let best = fitting.min_by_key(|(number, (granted, _))| {
            (is_taken(*number), granted.is_ipv6() != wanted.is_ipv6())
        });
        let is_local = wanted.ip().is_unspecified() || wanted.ip() == Ipv4Addr::LOCALHOST;
        match best {
            Some((number, _)) if is_taken(number) => Err(Errno::ADDRINUSE),
            Some((number, (_, listener))) => {
                let listener = listener.try_clone().map_err(errno)?;
                Ok(Handle::new(Kind::Listener(Some(number)), Some(listener)))
            }
            None if is_local && let Some(job) = &self.job => {
                let (listener, marker) = job.listen(wanted.port())?;
                let handle = Handle::new(Kind::Listener(None), Some(listener));
                Ok(Handle { marker: Some(marker), ..handle })
            }
            None if wanted.port() == 0 => Err(self.refuse(format!(
                "bind a free port of {}: give the program a fixed port, and grant it with --listen",
                wanted.ip()
            ))),
            None if wanted.ip().is_unspecified() => Err(self.refuse(format!(
                "bind {wanted}: grant it with --listen ADDRESS:{}",
                wanted.port()
            ))),
            None => Err(self.refuse(format!("bind {wanted}: grant it with --listen {wanted}"))),
        }
    }

    /// Starts to connect. The socket becomes writable when that has ended, well or not.
    pub fn connect(&mut self, wanted: SocketAddr) -> Result<OwnedFd> {
        let is_wanted = |peer: &&SocketAddr| {
            (peer.ip().to_canonical(), peer.port()) == (wanted.ip(), wanted.port())
        };
        let peer = match (self.peers.iter().find(is_wanted), &self.job) {
            (Some(peer), _) => *peer,
            // The other guest may not listen yet, and programs try again after this error.
            (None, Some(job)) if wanted.ip() == Ipv4Addr::LOCALHOST => {
                job.find(wanted.port()).ok_or(Errno::CONNREFUSED)?
            }
            (None, _) => {
                let advice = format!("connect to {wanted}: grant it with --connect {wanted}");
                return Err(self.refuse(advice));
            }
        };
        let family = if peer.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = net::socket_with(family, SocketType::STREAM, SOCKET_FLAGS, None)?;
        let socket = sockets::keep_alive(socket).map_err(errno)?;
        match net::connect(&socket, &peer) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(error) => Err(error),
        }
    }

    fn refuse(&mut self, deed_and_advice: String) -> Errno {
        if self.reported.len() < MAX_REPORTS && self.reported.insert(deed_and_advice.clone()) {
            report!("univerbs: the guest may not {deed_and_advice}");
        }
        Errno::ACCESS
    }
}

/// The listener's next connection, and its peer.
pub fn accept(listener: BorrowedFd<'_>) -> Result<(OwnedFd, SocketAddress)> {
    let (socket, peer) = net::acceptfrom_with(listener.as_fd(), SOCKET_FLAGS)?;
    Ok((socket, encode(peer)?))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_guest_of_a_job_reaches_the_listeners_of_that_job_and_no_others() {
        let guest_of = |name: &str| {
            let job = Some(Job::new(&format!("{name}-{}", std::process::id())));
            Network { job, ..Network::default() }
        };
        let listener = guest_of("ours").bind("0.0.0.0:0".parse().unwrap(), |_| false).unwrap();
        let ours: SocketAddr = address(listener.fd().unwrap(), false).unwrap().into();
        assert_eq!(ours.ip(), Ipv4Addr::LOCALHOST);
        assert!(guest_of("ours").connect(ours).is_ok());
        assert_eq!(guest_of("theirs").connect(ours).err(), Some(Errno::CONNREFUSED));
        assert_eq!(Network::default().connect(ours).err(), Some(Errno::ACCESS));

        let stranger = TcpListener::bind("127.0.0.1:0").unwrap();
        let refused = guest_of("ours").connect(stranger.local_addr().unwrap());
        assert_eq!(refused.err(), Some(Errno::CONNREFUSED));
    }
}
