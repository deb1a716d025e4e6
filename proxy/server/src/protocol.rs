//! The proxy's socket: each packet is one JSON message, with descriptors beside it.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use kernel_verbs_abi::command::MAX_STREAMS;
use rustix::fs::{MemfdFlags, fcntl_get_seals, fstat, memfd_create};
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recv, recvmsg,
    sendmsg, socket_with, socketpair, sockopt,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use univerbs_device::{Description, Device};
use univerbs_paths::{CacheEntry, PortAddress};
use zerocopy::IntoBytes;

use crate::quota::Quotas;
use crate::status::Status;

/// The most guests that one proxy serves at a time.
pub const MAX_GUESTS: usize = 256;
const MAX_NAME_CHARACTERS: usize = 40;
const MAX_MESSAGE_BYTES: usize = 200 << 10;
/// A status with millions of queue pairs fits.
const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_DESCRIPTORS: usize = MAX_STREAMS + 2;

/// A stretch of guest-physical addresses, and its place in the RAM file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Segment {
    /// Its first guest-physical address.
    pub address: u64,
    /// Its offset in the file.
    pub offset: u64,
    /// Its length in bytes.
    pub length: u64,
}

/// An address that a guest may use with the connection manager.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    /// What the guest may call it, besides by its number.
    pub name: String,
    /// The address.
    pub ip: IpAddr,
    /// The only port, or any.
    pub port: Option<u16>,
    /// Whether it is to listen at, or else to connect to.
    pub listens: bool,
}

/// A guest's place in a job of several. Its last stream leads to their meetings.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rank {
    /// Its number, from 0.
    pub number: u32,
    /// The number of guests in the job.
    pub size: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Attach {
    pub name: String,
    pub segments: Vec<Segment>,
    pub data_path: u32,
    pub grants: Vec<Grant>,
    #[serde(default)]
    pub any_address: bool,
    /// The last descriptor is a stream socket for the trace.
    #[serde(default)]
    pub traced: bool,
    pub rank: Option<Rank>,
}

impl Attach {
    /// The name, made fit for the log and the status.
    pub fn printable_name(&self) -> String {
        self.name
            .chars()
            .filter(|character| !character.is_control())
            .take(MAX_NAME_CHARACTERS)
            .collect()
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// Comes with the RAM file, then the granted sockets. The guest lasts as long as the connection.
    Attach(Attach),
    Status,
    Describe,
    /// For an attached guest: asks for its InfiniBand ports.
    Ports,
    /// For an attached guest: adds to its path cache.
    Preload(Vec<CacheEntry>),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply {
    /// Comes with the mailbox, the doorbell and the interrupt.
    Attached,
    Status(Status),
    /// Comes with a memfd, which holds a reply that is too long for a packet.
    InFile,
    /// The records as they are laid out in the ABI.
    Description {
        device: Vec<u8>,
        ports: Vec<Vec<u8>>,
        quota_flags: Vec<(String, String)>,
    },
    Ports(Vec<PortAddress>),
    Preloaded,
    Refused(String),
}

impl Reply {
    /// What a guest would find of `device`, under `quotas`.
    pub fn describing(device: &mut dyn Device, quotas: Quotas) -> Self {
        match quotas.describe(device) {
            Ok(Description { device, ports, quota_flags }) => Self::Description {
                device: device.as_bytes().into(),
                ports: ports.iter().map(|port| port.as_bytes().into()).collect(),
                quota_flags,
            },
            Err(_) if device.removed() => Self::Refused(device_is_gone(device.describe().name())),
            Err(error) => Self::Refused(error.to_string()),
        }
    }

    /// The answer to a first request that is malformed, or that needs an attached guest.
    pub fn to_unexpected(request: io::Result<()>) -> Self {
        Self::Refused(match request {
            Ok(()) => "no guest is attached".into(),
            Err(error) => format!("the proxy cannot read the request: {error}"),
        })
    }
}

pub(crate) fn device_is_gone(name: &str) -> String {
    format!("{name} is gone from the host: once it is back, start the proxy again")
}

pub(crate) fn too_many_guests() -> String {
    format!("the proxy has its limit of {MAX_GUESTS} guests: try again later")
}

/// A new socket of the kind that the proxy speaks on.
pub fn new_socket() -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub(crate) fn socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// The process that made the connection, or 0 if that is in another PID namespace.
pub(crate) fn peer_pid(socket: BorrowedFd<'_>) -> i32 {
    sockopt::socket_peercred(socket).map_or(0, |peer| peer.pid.as_raw_pid())
}

/// The next request, which stays in the socket with its descriptors. Never blocks.
pub(crate) fn peek(socket: BorrowedFd<'_>) -> io::Result<Request> {
    let mut text = vec![0; MAX_MESSAGE_BYTES];
    let (length, _) = recv(socket, &mut text[..], RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
    Ok(serde_json::from_slice(&text[..length])?)
}

/// Never blocks.
pub(crate) fn send(
    socket: BorrowedFd<'_>,
    message: &impl Serialize,
    fds: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if fds.len() > MAX_DESCRIPTORS || !ancillary.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::other(format!("a guest has at most {MAX_STREAMS} sockets")));
    }
    let text = serde_json::to_vec(message)?;
    sendmsg(
        socket,
        &[IoSlice::new(&text)],
        &mut ancillary,
        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
    )?;
    Ok(())
}

/// Sends a reply of any length. Never blocks.
pub(crate) fn send_reply(socket: BorrowedFd<'_>, reply: &Reply) -> io::Result<()> {
    let text = serde_json::to_vec(reply)?;
    if text.len() <= MAX_MESSAGE_BYTES / 2 {
        return send(socket, reply, &[]);
    }
    let mut file = File::from(memfd_create("reply", MemfdFlags::CLOEXEC)?);
    file.write_all(&text)?;
    send(socket, &Reply::InFile, &[file.as_fd()])
}

pub(crate) fn receive_reply(
    socket: BorrowedFd<'_>,
    flags: RecvFlags,
) -> io::Result<(Reply, Vec<OwnedFd>)> {
    match receive(socket, flags)? {
        (Reply::InFile, mut fds) => {
            let file = File::from(fds.pop().ok_or(io::ErrorKind::InvalidData)?);
            // Only a memfd has seals, and reading one never blocks.
            fcntl_get_seals(&file)?;
            let mut text = vec![0; (fstat(&file)?.st_size as u64).min(MAX_FILE_BYTES) as usize];
            file.read_exact_at(&mut text, 0)?;
            Ok((serde_json::from_slice(&text)?, fds))
        }
        other => Ok(other),
    }
}

pub(crate) fn receive<T: DeserializeOwned>(
    socket: BorrowedFd<'_>,
    flags: RecvFlags,
) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let mut text = vec![0; MAX_MESSAGE_BYTES];
    let flags = flags | RecvFlags::CMSG_CLOEXEC;
    // Stopping and resuming the process interrupts a wait that has a timeout, as a client's has.
    let packet = retry_on_intr(|| {
        recvmsg(socket, &mut [IoSliceMut::new(&mut text)], &mut ancillary, flags)
    })?;
    let mut fds = Vec::new();
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    if packet.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    } else if packet.flags.intersects(ReturnFlags::TRUNC | ReturnFlags::CTRUNC)
        || fds.len() > MAX_DESCRIPTORS
    {
        return Err(io::Error::other(
            "the message is too long, or its descriptors are over `ulimit -n`",
        ));
    }
    Ok((serde_json::from_slice(&text[..packet.bytes])?, fds))
}
