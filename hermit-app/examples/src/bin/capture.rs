//! Two IPoIB interfaces exchange a UDP datagram. What the first sees is written out as a pcap file:
//! `univerbs run capture -d soft0 | tshark -r -`.

#![no_std]
#![no_main]

extern crate alloc;

use alloc::vec;
use alloc::vec::Vec;
use core::net::Ipv4Addr;

use ipoib::{Config, HardwareAddress, Ipoib, Mode, now};
use kernel_verbs::{Context, Error, Result};
use smoltcp::iface::SocketSet;
use smoltcp::socket::udp;
use smoltcp::time::Duration;
use smoltcp::wire::Ipv4Cidr;

hermit_app::entry!(main);

const LINKTYPE_IPOIB: u32 = 242;
const ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 0, 0, 1), Ipv4Addr::new(10, 0, 0, 2)];
const PORT: u16 = 4000;

fn write_words(words: &[u32]) {
    hermit_app::stdout()
        .write_bytes(&words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
}

/// As on Linux, 40 bytes precede the frame, and they end with its destination.
fn record(destination: &HardwareAddress, frame: &[u8]) {
    let (time, bytes) = (now(), [&[0; 20], &destination.octets()[..], frame].concat());
    write_words(&[
        time.secs() as u32,
        time.micros() as u32,
        bytes.len() as u32,
        bytes.len() as u32,
    ]);
    hermit_app::stdout().write_bytes(&bytes);
}

fn main() -> Result<()> {
    // The magic number, version 2.4, two unused words, and the longest record.
    write_words(&[0xa1b2_c3d4, 4 << 16 | 2, 0, 0, 1 << 17, LINKTYPE_IPOIB]);

    let (context, mut hosts) = (Context::open()?, Vec::new());
    for address in ADDRESSES {
        let config = Config::new(Ipv4Cidr::new(address, 24), Mode::Datagram);
        let mut device = Ipoib::new(&context, &context.port(1)?, config)?;
        let buffer = || udp::PacketBuffer::new(vec![udp::PacketMetadata::EMPTY], vec![0; 64]);
        let (mut socket, mut sockets) =
            (udp::Socket::new(buffer(), buffer()), SocketSet::new(vec![]));
        socket.bind(PORT).expect("the port is not zero");
        if address == ADDRESSES[0] {
            device.set_tap(record);
            socket.send_slice(b"hello", (ADDRESSES[1], PORT)).expect("the buffer has room");
        }
        let handle = sockets.add(socket);
        hosts.push((device.interface(), device, sockets, handle));
    }

    let deadline = now() + Duration::from_secs(30);
    while now() < deadline {
        for (interface, device, sockets, handle) in &mut hosts {
            interface.poll(now(), device, sockets);
            let socket = sockets.get_mut::<udp::Socket<'_>>(*handle);
            match socket.recv() {
                Ok((b"hello", sender)) => {
                    socket.send_slice(b"welcome", sender).expect("the buffer has room")
                }
                Ok(_) => return Ok(()),
                Err(_) => device.wait(Some(Duration::from_millis(1)))?,
            }
        }
    }
    Err(Error::TimedOut)
}
