//! Two interfaces in connected mode. One starts late, and then each floods the other.

#![no_std]
#![no_main]

extern crate alloc;

use alloc::vec;
use core::net::Ipv4Addr;

use ipoib::smoltcp::iface::{Interface, SocketHandle, SocketSet};
use ipoib::smoltcp::socket::udp::{PacketBuffer, PacketMetadata, Socket};
use ipoib::smoltcp::time::Duration;
use ipoib::smoltcp::wire::Ipv4Cidr;
use ipoib::{Config, Ipoib, Mode, now};
use kernel_verbs::{Context, Result};

hermit_app::entry!(main);

/// More than the send and the receive buffers together.
const FLOOD: usize = 200;

struct Host {
    device: Ipoib,
    interface: Interface,
    sockets: SocketSet<'static>,
    socket: SocketHandle,
    peer: Ipv4Addr,
}

impl Host {
    fn new(context: &Context, number: u8) -> Result<Self> {
        let config =
            Config::new(Ipv4Cidr::new(Ipv4Addr::new(10, 0, 0, number), 24), Mode::Connected);
        let mut device = Ipoib::new(context, &context.port(1)?, config)?;
        let buffer =
            || PacketBuffer::new(vec![PacketMetadata::EMPTY; 2 * FLOOD], vec![0; 2 * FLOOD]);
        let (mut socket, mut sockets) = (Socket::new(buffer(), buffer()), SocketSet::new(vec![]));
        socket.bind(1).expect("the port is not zero");
        Ok(Self {
            interface: device.interface(),
            device,
            socket: sockets.add(socket),
            sockets,
            peer: Ipv4Addr::new(10, 0, 0, 3 - number),
        })
    }

    /// Sends what it can, and receives nothing.
    fn send(&mut self, count: usize) {
        for _ in 0..count {
            self.sockets
                .get_mut::<Socket<'_>>(self.socket)
                .send_slice(b"x", (self.peer, 1))
                .expect("there is room");
            self.interface.poll_egress(now(), &mut self.device, &mut self.sockets);
        }
    }
}

fn run_until(hosts: &mut [Host], done: impl Fn(&[usize]) -> bool) -> Result<()> {
    let (deadline, mut received) = (now() + Duration::from_secs(60), vec![0; hosts.len()]);
    while !done(&received) {
        assert!(now() < deadline, "only {received:?} have arrived");
        for (host, received) in hosts.iter_mut().zip(&mut received) {
            host.interface.poll(now(), &mut host.device, &mut host.sockets);
            host.device.wait(Some(Duration::from_millis(1)))?;
            *received = host.sockets.get::<Socket<'_>>(host.socket).recv_queue();
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let context = Context::open()?;
    let mut first = Host::new(&context, 1)?;
    first.send(1);
    kernel_verbs::time::sleep_until(core::time::Duration::from_millis(50));
    let mut hosts = [first, Host::new(&context, 2)?];
    run_until(&mut hosts, |received| received == [0, 1])?;

    let settled = now() + Duration::from_millis(200);
    run_until(&mut hosts, |_| now() > settled)?;
    hosts.iter_mut().for_each(|host| host.send(FLOOD));
    run_until(&mut hosts, |received| received == [FLOOD, FLOOD + 1])?;
    assert!(hosts.iter().all(|host| host.device.counters().connected > 0));
    Ok(())
}
