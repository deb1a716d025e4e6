//! Echoes UDP, and answers each TCP stream with its CRC. smoltcp answers the pings.

use alloc::vec::Vec;

use crc32fast::Hasher;
use kernel_verbs::{Result, stop_requested};
use smoltcp::socket::{tcp, udp};

use crate::host::Host;
use crate::{ECHO_PORT, GROUP, STREAM_PORT};

pub fn serve(host: &mut Host) -> Result<()> {
    let (echo, mut streams) =
        (host.add_udp(ECHO_PORT), [(); 2].map(|()| (host.add_tcp(), Hasher::new())));
    host.device.join(GROUP)?;
    host.interface.join_multicast_group(GROUP).expect("the table has room");
    let address = host.device.hardware_address();
    hermit_app::println!("ready at {} {}", address.qpn(), address.gid());

    while !stop_requested() {
        let socket = host.sockets.get_mut::<udp::Socket<'_>>(echo);
        while let Ok((bytes, sender)) =
            socket.recv().map(|(bytes, from)| (Vec::from(bytes), from.endpoint))
        {
            // UDP may drop what finds no room.
            let _ = socket.send_slice(&bytes, sender);
        }
        // One socket listens while the other closes.
        for (stream, crc) in &mut streams {
            checksum(host.sockets.get_mut(*stream), crc);
        }
        host.turn()?;
    }
    Ok(())
}

fn checksum(socket: &mut tcp::Socket<'_>, crc: &mut Hasher) {
    if !socket.is_open() {
        crc.reset();
        socket.listen(STREAM_PORT).expect("the socket is closed");
    }
    while socket.can_recv() && socket.recv(|bytes| (bytes.len(), crc.update(bytes))).is_ok() {}
    if socket.state() == tcp::State::CloseWait {
        socket.send_slice(&crc.clone().finalize().to_be_bytes()).expect("this half is open");
        socket.close();
    }
}
