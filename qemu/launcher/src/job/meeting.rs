//! Where ranks meet: a thread in the launcher of rank 0, to which every launcher connects.
//!
//! In each round it reads one *part* from every rank, and sends all parts to all. The first round is
//! the launchers' own. After that each launcher only passes on its guest's bytes, whose form
//! `kernel_verbs_abi::command::JobAttr` gives.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kernel_verbs_abi::command::MAX_PART_BYTES;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};
use socket2::{SockAddr, Socket, Type};

use super::place::Place;
use crate::sockets::keep_alive;

/// How long after its start a rank waits for the others.
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a stranger's connection can hold up the ranks.
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(5);
const BACKLOG: i32 = 4096;

/// A launcher's part in the first round.
#[derive(Serialize, Deserialize)]
struct Greeting {
    rank: u32,
    size: u32,
    address: Option<IpAddr>,
}

/// One rank's way to the meeting.
pub struct Meeting {
    address: SockAddr,
    greeting: Greeting,
    end: Instant,
}

fn framed(part: &[u8]) -> Vec<u8> {
    [&(part.len() as u32).to_le_bytes(), part].concat()
}

fn read_part(mut socket: &Socket) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_PART_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut part = vec![0; length];
    socket.read_exact(&mut part).map(|()| part)
}

/// Any user of the host can reach an abstract socket, or take its name.
fn checked(socket: Socket) -> Result<Socket> {
    if socket.local_addr()?.is_unix() {
        ensure!(socket_peercred(&socket)?.uid == geteuid(), "another user has the job's socket");
        return Ok(socket);
    }
    Ok(keep_alive(socket.into())?.into())
}

impl Meeting {
    /// On rank 0, this opens the meeting. Without a `rendezvous` it is for this host only.
    pub fn new(place: Place, rendezvous: Option<&str>, own: Option<IpAddr>) -> Result<Self> {
        let address = match rendezvous {
            None => SockAddr::unix(format!("\0univerbs/{}/meeting", place.name))?,
            Some(text) => {
                let failure = || format!("cannot resolve --rendezvous {text}");
                let found = text.to_socket_addrs().with_context(failure)?;
                found.min_by_key(|address| address.is_ipv6()).with_context(failure)?.into()
            }
        };
        let greeting = Greeting { rank: place.rank.number, size: place.rank.size, address: own };
        let meeting = Self { address, greeting, end: Instant::now() + ARRIVAL_TIMEOUT };
        if place.rank.number == 0 {
            match (meeting.open(), rendezvous) {
                (Err(error), Some(text)) => {
                    return Err(error).context(format!("rank 0 cannot listen on {text}"));
                }
                // Another command of this rank has it open, and joining will fail.
                (Err(error), None) if error.kind() == io::ErrorKind::AddrInUse => {}
                (outcome, _) => outcome?,
            }
        }
        Ok(meeting)
    }

    fn open(&self) -> io::Result<()> {
        let listener = Socket::new(self.address.domain(), Type::STREAM, None)?;
        listener.set_reuse_address(true)?;
        listener.bind(&self.address)?;
        listener.listen(BACKLOG)?;
        let (size, end) = (self.greeting.size, self.end);
        // Whatever ends it, the ranks see their connections close.
        let hold = move || admit(listener, size, end).map(|(ranks, first)| hold(&ranks, first));
        thread::Builder::new().name("meeting-host".into()).spawn(hold).map(drop)
    }

    /// Waits for all ranks, and returns their addresses. Threads then connect `guest` to the meeting.
    pub fn join(self, guest: UnixStream) -> Result<Vec<Option<IpAddr>>> {
        let Greeting { rank, size, .. } = self.greeting;
        let (socket, addresses) = self.greet().with_context(|| {
            let advice = match self.address.is_unix() {
                true => "for a job on several hosts, give --rendezvous",
                false => "check that --rendezvous names the host of rank 0",
            };
            format!(
                "rank {rank} has not met all {size} ranks within {ARRIVAL_TIMEOUT:?} ({advice})"
            )
        })?;
        let guest = Socket::from(OwnedFd::from(guest));
        for (mut from, mut to) in [(guest.try_clone()?, socket.try_clone()?), (socket, guest)] {
            thread::Builder::new().name("meeting".into()).spawn(move || {
                let _ = io::copy(&mut from, &mut to);
                let _ = to.shutdown(Shutdown::Both);
            })?;
        }
        Ok(addresses)
    }

    fn greet(&self) -> Result<(Socket, Vec<Option<IpAddr>>)> {
        let socket = loop {
            let socket = Socket::new(self.address.domain(), Type::STREAM, None)?;
            match socket.connect_timeout(&self.address, GREETING_TIMEOUT) {
                Ok(()) => break checked(socket)?,
                Err(_) if Instant::now() < self.end => thread::sleep(RETRY_PAUSE),
                Err(error) => return Err(error.into()),
            }
        };
        (&socket).write_all(&framed(&serde_json::to_vec(&self.greeting)?))?;
        socket.set_read_timeout(Some(ARRIVAL_TIMEOUT))?;
        let address = |_| Ok(serde_json::from_slice::<Greeting>(&read_part(&socket)?)?.address);
        let addresses = (0..self.greeting.size).map(address).collect::<Result<_>>()?;
        socket.set_read_timeout(None)?;
        Ok((socket, addresses))
    }
}

/// Waits until the guest at the other end wants to meet, and says false if it never will.
pub fn has_waiting_guest(mut guest: &UnixStream) -> bool {
    guest.read_exact(&mut [0]).is_ok()
}

/// Waits for every rank until `end`. Returns their connections, and the parts of the first round.
fn admit(listener: Socket, size: u32, end: Instant) -> Result<(Vec<Socket>, Vec<u8>)> {
    let mut ranks = BTreeMap::new();
    let next = || -> Result<_> {
        listener.set_read_timeout(Some(RETRY_PAUSE.max(end - Instant::now())))?;
        let socket = checked(listener.accept()?.0)?;
        socket.set_read_timeout(Some(GREETING_TIMEOUT))?;
        let part = read_part(&socket)?;
        socket.set_read_timeout(None)?;
        let greeting: Greeting = serde_json::from_slice(&part)?;
        ensure!(greeting.size == size && greeting.rank < size);
        Ok((greeting.rank, (socket, framed(&part))))
    };
    while ranks.len() < size as usize {
        ensure!(Instant::now() < end);
        match next() {
            Ok((rank, arrival)) => _ = ranks.entry(rank).or_insert(arrival),
            Err(_) => thread::sleep(RETRY_PAUSE),
        }
    }
    let (sockets, parts): (_, Vec<_>) = ranks.into_values().unzip();
    Ok((sockets, parts.concat()))
}

/// Holds rounds until a rank has left.
fn hold(ranks: &[Socket], mut parts: Vec<u8>) -> io::Result<()> {
    loop {
        // Rank 0 comes last, because this thread ends with it.
        ranks.iter().rev().try_for_each(|mut rank| rank.write_all(&parts))?;
        parts = collect(ranks)?;
    }
}

/// Takes the parts as they come, so that a rank that has left is noticed at once.
fn collect(ranks: &[Socket]) -> io::Result<Vec<u8>> {
    let mut parts = vec![Vec::new(); ranks.len()];
    let mut awaited: Vec<_> = (0..ranks.len()).collect();
    while !awaited.is_empty() {
        let sources = awaited.iter().map(|&rank| PollFd::new(&ranks[rank], PollFlags::IN));
        let mut sources: Vec<_> = sources.collect();
        rustix::io::retry_on_intr(|| poll(&mut sources, None))?;
        for (&rank, _) in awaited.iter().zip(sources).filter(|(_, it)| !it.revents().is_empty()) {
            parts[rank] = framed(&read_part(&ranks[rank])?);
        }
        awaited.retain(|&rank| parts[rank].is_empty());
    }
    Ok(parts.concat())
}
