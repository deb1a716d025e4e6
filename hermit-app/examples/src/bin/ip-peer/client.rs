//! Tries the server's services, and checks every answer.

use alloc::vec::Vec;
use core::net::Ipv4Addr;

use crc32fast::Hasher;
use hermit_app::println;
use kernel_verbs::Result;
use kernel_verbs::time::Instant;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::socket::{icmp, tcp, udp};
use smoltcp::wire::{Icmpv4Packet, Icmpv4Repr};

use crate::host::{Host, packet_buffer};
use crate::{ECHO_PORT, STREAM_PORT};

/// The second is over any MTU of UD.
const SIZES: [usize; 2] = [56, 20_000];
const OWN_PORT: u16 = 49152;

fn pattern(length: usize) -> Vec<u8> {
    (0..length as u32).map(|index| (index.wrapping_mul(0x9e37_79b9) >> 24) as u8).collect()
}

pub fn ping(host: &mut Host, server: Ipv4Addr) -> Result<()> {
    let mut socket = icmp::Socket::new(packet_buffer(), packet_buffer());
    socket.bind(icmp::Endpoint::Ident(OWN_PORT)).expect("the socket is new");
    let handle = host.sockets.add(socket);
    for (seq_no, data) in (0..).zip(SIZES.map(pattern)) {
        let request = Icmpv4Repr::EchoRequest { ident: OWN_PORT, seq_no, data: &data };
        let socket = host.sockets.get_mut::<icmp::Socket<'_>>(handle);
        let room = socket.send(request.buffer_len(), server.into()).expect("the buffer has room");
        request.emit(&mut Icmpv4Packet::new_unchecked(room), &ChecksumCapabilities::default());
        let reply = host.until(handle, |socket: &mut icmp::Socket<'_>| {
            socket.recv().ok().map(|(reply, _)| Vec::from(reply))
        })?;
        assert!(Icmpv4Packet::new_unchecked(&reply).data() == data, "the ping came back changed");
        println!("ping: {} bytes from {server}", data.len());
    }
    Ok(())
}

pub fn echo(host: &mut Host, destination: Ipv4Addr) -> Result<()> {
    let handle = host.add_udp(OWN_PORT);
    for data in SIZES.map(pattern) {
        let socket = host.sockets.get_mut::<udp::Socket<'_>>(handle);
        socket.send_slice(&data, (destination, ECHO_PORT)).expect("the buffer has room");
        let is_whole = host.until(handle, |socket: &mut udp::Socket<'_>| {
            socket.recv().ok().map(|(echo, _)| echo == data)
        })?;
        assert!(is_whole, "the datagram came back changed");
        println!("UDP: {} bytes to {destination} and back", data.len());
    }
    host.sockets.remove(handle);
    Ok(())
}

pub fn stream(host: &mut Host, server: Ipv4Addr, mebibytes: u32) -> Result<()> {
    // A prime length keeps lost or swapped segments from looking right.
    let (data, total) = (pattern(1_000_003), (mebibytes as usize) << 20);
    let pieces =
        || (0..total).step_by(data.len()).map(|start| &data[..data.len().min(total - start)]);
    let mut crc = Hasher::new();
    pieces().for_each(|piece| crc.update(piece));

    let (handle, began) = (host.add_tcp(), Instant::now());
    let socket = host.sockets.get_mut::<tcp::Socket<'_>>(handle);
    let port = OWN_PORT | began.ticks() as u16;
    socket
        .connect(host.interface.context(), (server, STREAM_PORT), port)
        .expect("the socket is new");
    for mut piece in pieces() {
        while !piece.is_empty() {
            let taken = host.until(handle, |socket: &mut tcp::Socket<'_>| {
                socket.send_slice(piece).ok().filter(|&taken| taken > 0)
            })?;
            piece = &piece[taken..];
        }
    }
    host.until(handle, |socket: &mut tcp::Socket<'_>| socket.may_send().then(|| socket.close()))?;
    let mut answer = [0; 4];
    host.until(handle, |socket: &mut tcp::Socket<'_>| {
        (socket.recv_queue() >= answer.len()).then(|| socket.recv_slice(&mut answer))
    })?
    .expect("the bytes are there");
    let seconds = began.elapsed().as_secs_f64();
    assert_eq!(u32::from_be_bytes(answer), crc.finalize(), "the stream arrived changed");
    println!(
        "TCP: {mebibytes} MiB with the right CRC, at {:.1} MiB/s",
        f64::from(mebibytes) / seconds
    );
    host.until(handle, |socket: &mut tcp::Socket<'_>| (!socket.is_active()).then_some(()))
}
