//! The server's side of QEMU's ivshmem protocol.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

use hermit_app_abi::PROXY_PEER;
use hermit_app_abi::files::SERVER_PEER;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use super::accelerator::Accelerator;
use crate::boot::ram::DeviceFds;

const PROTOCOL_VERSION: i64 = 0;
const SHARED_MEMORY: i64 = -1;
const GUEST_PEER: i64 = PROXY_PEER as i64 + 1;

/// Queues all of the server's messages, for QEMU to read when it starts.
///
/// QEMU reads up to the shared memory before it starts the guest, and the rest whenever its main
/// loop gets to them. So the order matters:
/// - The doorbells come early, because QEMU drops a ring for a peer that it does not know yet.
/// - Under KVM the interrupt comes early too. If the guest unmasks its MSI-X vector before QEMU has
///   the eventfd, QEMU fails an assertion.
/// - Under TCG the interrupt comes last, because QEMU enters it in a table that it allocates only
///   after the shared memory. An interrupt that is raised meanwhile waits in the eventfd.
pub fn offer(
    socket: &UnixStream,
    device: DeviceFds<'_>,
    accelerator: Accelerator,
) -> io::Result<()> {
    send(socket, PROTOCOL_VERSION, &[])?;
    send(socket, GUEST_PEER, &[])?;
    send(socket, PROXY_PEER.into(), &[device.doorbell])?;
    send(socket, SERVER_PEER.into(), &[device.file_server])?;
    let (memory, interrupt) = ((SHARED_MEMORY, device.mailbox), (GUEST_PEER, device.interrupt));
    let rest = match accelerator {
        Accelerator::Kvm => [interrupt, memory],
        Accelerator::Tcg => [memory, interrupt],
    };
    rest.into_iter().try_for_each(|(value, fd)| send(socket, value, &[fd]))
}

fn send(socket: &UnixStream, value: i64, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(fds));
    sendmsg(socket, &[IoSlice::new(&value.to_le_bytes())], &mut ancillary, SendFlags::empty())?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::AsFd;

    use super::*;

    /// The race that this prevents is too rare for the tests that boot under KVM to meet it.
    #[test]
    fn under_kvm_nothing_follows_the_shared_memory() {
        let (server, mut qemu) = UnixStream::pair().unwrap();
        let file = std::fs::File::open("/dev/null").unwrap();
        let fd = file.as_fd();
        let device = DeviceFds { mailbox: fd, doorbell: fd, interrupt: fd, file_server: fd };
        offer(&server, device, Accelerator::Kvm).unwrap();
        drop(server);

        let mut bytes = Vec::new();
        qemu.read_to_end(&mut bytes).unwrap();
        let values: Vec<_> = bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect();
        assert_eq!(values[2..], [PROXY_PEER.into(), SERVER_PEER.into(), GUEST_PEER, SHARED_MEMORY]);
    }
}
