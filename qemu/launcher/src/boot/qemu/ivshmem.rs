//! The server's side of QEMU's ivshmem protocol.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

use hermit_app_abi::PROXY_PEER;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::boot::ram::DeviceFds;

const PROTOCOL_VERSION: i64 = 0;
const SHARED_MEMORY: i64 = -1;
const GUEST_PEER: i64 = PROXY_PEER as i64 + 1;

/// Queues the whole conversation, for QEMU to read when it starts.
pub fn offer(socket: &UnixStream, device: DeviceFds<'_>) -> io::Result<()> {
    send(socket, PROTOCOL_VERSION, &[])?;
    send(socket, GUEST_PEER, &[])?;
    // QEMU reads as far as the shared memory before the guest starts, and the rest when it finds
    // time. A doorbell that it does not know yet would be lost; an interrupt waits in its eventfd.
    send(socket, PROXY_PEER.into(), &[device.doorbell])?;
    send(socket, SHARED_MEMORY, &[device.mailbox])?;
    send(socket, GUEST_PEER, &[device.interrupt])
}

fn send(socket: &UnixStream, value: i64, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(fds));
    sendmsg(socket, &[IoSlice::new(&value.to_le_bytes())], &mut ancillary, SendFlags::empty())?;
    Ok(())
}
