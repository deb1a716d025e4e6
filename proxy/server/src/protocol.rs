//! The proxy's socket: each packet is one JSON message, with descriptors beside it.

use std::collections::BTreeMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{BorrowedFd, OwnedFd};

use kernel_verbs_abi::command::MAX_STREAMS;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use univerbs_paths::PortAddress;

use crate::{CacheEntry, Quotas};

const MAX_MESSAGE_BYTES: usize = 200 << 10;
const MAX_DESCRIPTORS: usize = MAX_STREAMS + 1;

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

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// Comes with the RAM file, then the granted sockets. The guest lasts as long as the connection.
    Attach {
        name: String,
        segments: Vec<Segment>,
        data_path: u32,
        grants: Vec<Grant>,
    },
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
    /// The records as they are laid out in the ABI.
    Description {
        device: Vec<u8>,
        ports: Vec<Vec<u8>>,
    },
    Ports(Vec<PortAddress>),
    Preloaded,
    Refused(String),
}

/// What a proxy is doing.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// The device's name.
    pub device: String,
    /// Objects that are alive in the device.
    pub device_objects: usize,
    /// The limits of each guest.
    pub quotas: Quotas,
    /// The attached guests.
    pub guests: Vec<GuestStatus>,
}

/// What one guest holds and has done.
#[derive(Debug, Serialize, Deserialize)]
pub struct GuestStatus {
    /// Its number in the log.
    pub id: u64,
    /// What its launcher calls it.
    pub name: String,
    /// Its launcher's process id.
    pub pid: i32,
    /// Its objects, counted by kind.
    pub objects: BTreeMap<String, u64>,
    /// Its registered memory, in whole pages.
    pub registered_bytes: u64,
    /// The host memory that its queues may take.
    pub queue_bytes: u64,
    /// Its pieces of scattered memory.
    pub mappings: u64,
    /// What it has done.
    pub traffic: Traffic,
}

/// Totals since a guest attached.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    /// Requests on send queues.
    pub sends: u64,
    /// The bytes that those named.
    pub send_bytes: u64,
    /// Posted receives.
    pub receives: u64,
    /// Relayed completions.
    pub completions: u64,
    /// Hypercalls.
    pub hypercalls: u64,
    /// Interrupts that woke it.
    pub interrupts: u64,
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

pub(crate) fn receive<T: DeserializeOwned>(
    socket: BorrowedFd<'_>,
    flags: RecvFlags,
) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let mut text = vec![0; MAX_MESSAGE_BYTES];
    let packet = recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut text)],
        &mut ancillary,
        flags | RecvFlags::CMSG_CLOEXEC,
    )?;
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
        return Err(io::Error::other("the message is too long, or its descriptors did not fit"));
    }
    Ok((serde_json::from_slice(&text[..packet.bytes])?, fds))
}
