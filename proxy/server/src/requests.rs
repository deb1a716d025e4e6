//! Answering what clients ask over the proxy's socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::RecvFlags;
use univerbs_device::{Device, GuestId, LinkLayer, Result};
use univerbs_paths::PortAddress;

use crate::guests::Guests;
use crate::listener::Sessions;
use crate::protocol::{self, Reply, Request};

/// Serves the one request of a new connection. Only an attached guest's connection stays open.
pub(crate) fn serve_session(guests: &mut Guests, sessions: &mut Sessions, index: u32) {
    let Some(socket) = sessions.get(index) else { return };
    let received = protocol::receive(socket, RecvFlags::DONTWAIT);
    if received.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
        return;
    }
    let Some(socket) = sessions.take(&guests.host.poller, index) else { return };
    let reply = match received {
        Ok((Request::Attach(request), fds)) => match guests.prepare(request, fds, socket.as_fd()) {
            Ok(guest) => return guests.insert(guest, socket),
            Err(error) => Reply::Refused(error.to_string()),
        },
        Ok((Request::Status, _)) => Reply::Status(guests.status()),
        Ok((Request::Describe, _)) => {
            Reply::describing(&mut *guests.host.device, guests.host.quotas)
        }
        other => Reply::to_unexpected(other.map(drop)),
    };
    let _ = protocol::send_reply(socket.as_fd(), &reply);
}

/// Serves the launcher of an attached guest, which fills the guest's path cache or has left.
pub(crate) fn serve_launcher(guests: &mut Guests, index: u32) {
    let Some(attached) = guests.attached.get_mut(index as usize) else { return };
    let reply = match protocol::receive(attached.socket.as_fd(), RecvFlags::DONTWAIT) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
        Ok((Request::Ports, _)) => {
            infiniband_ports(&mut *guests.host.device, GuestId(index)).map(Reply::Ports)
        }
        Ok((Request::Preload(entries), _)) => {
            let paths = &mut attached.guest.paths;
            entries.into_iter().try_for_each(|entry| paths.insert(entry)).map(|()| Reply::Preloaded)
        }
        _ => return guests.detach(index, "its launcher has left"),
    };
    let reply = reply.unwrap_or_else(|error| Reply::Refused(error.hint));
    let _ = protocol::send(attached.socket.as_fd(), &reply, &[]);
}

/// Serves a worker's supervisor, which asks for the status. Returns false once it has left.
pub(crate) fn serve_supervisor(guests: &mut Guests, socket: BorrowedFd<'_>) -> bool {
    match protocol::receive::<Request>(socket, RecvFlags::DONTWAIT) {
        Ok(_) => protocol::send_reply(socket, &Reply::Status(guests.status())).is_ok(),
        Err(error) => error.kind() == io::ErrorKind::WouldBlock,
    }
}

fn infiniband_ports(device: &mut dyn Device, guest: GuestId) -> Result<Vec<PortAddress>> {
    let (count, context) = (device.describe().port_count as u8, device.open(guest)?);
    let address = |number| {
        let port = device.query_port(context, number).ok()?;
        let gid = device.query_gid(context, number, 0).ok()?.gid.into();
        let address = PortAddress { number, lid: port.lid, gid };
        (port.link_layer == LinkLayer::INFINIBAND).then_some(address)
    };
    let ports = (1..=count).filter_map(address).collect();
    device.close(context);
    Ok(ports)
}
