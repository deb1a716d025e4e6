//! Without an argument, two interfaces in connected mode: one starts late, and then each floods the
//! other. With `mtu`, it prints the MTU and the longest frame for several broadcast groups.

#![no_std]
#![no_main]

extern crate alloc;

use alloc::rc::Rc;
use alloc::vec;
use core::cell::Cell;
use core::net::Ipv4Addr;

use ipoib::smoltcp::iface::{Interface, SocketHandle, SocketSet};
use ipoib::smoltcp::phy::Device;
use ipoib::smoltcp::socket::udp::{PacketBuffer, PacketMetadata, Socket};
use ipoib::smoltcp::time::Duration;
use ipoib::smoltcp::wire::Ipv4Cidr;
use ipoib::{Config, Ipoib, Mode, now};
use kernel_verbs::{Context, Mtu, Result};

hermit_app::entry!(main);

/// More than the send and the receive buffers together.
const FLOOD: usize = 200;

/// Longer than any MTU of UD.
const LONG_DATAGRAM: [u8; 5000] = [7; _];

fn config(number: u8, mode: Mode) -> Config {
    Config::new(Ipv4Cidr::new(Ipv4Addr::new(10, 0, 0, number), 24), mode)
}

struct Host {
    device: Ipoib,
    interface: Interface,
    sockets: SocketSet<'static>,
    socket: SocketHandle,
    peer: Ipv4Addr,
}

impl Host {
    fn new(context: &Context, config: Config) -> Result<Self> {
        let mut device = Ipoib::new(context, &context.port(1)?, config)?;
        let buffer = || {
            PacketBuffer::new(
                vec![PacketMetadata::EMPTY; 2 * FLOOD],
                vec![0; 2 * LONG_DATAGRAM.len()],
            )
        };
        let (mut socket, mut sockets) = (Socket::new(buffer(), buffer()), SocketSet::new(vec![]));
        socket.bind(1).expect("the port is not zero");
        Ok(Self {
            interface: device.interface(),
            device,
            socket: sockets.add(socket),
            sockets,
            peer: Ipv4Addr::new(10, 0, 0, 3 - config.address.address().octets()[3]),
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

/// A sender in connected mode leaves the fragmenting to the driver, since its peer has only UD.
fn print_mtus(context: &Context) -> Result<()> {
    for group_mtu in [None, Some(Mtu::B512), Some(Mtu::B4096)] {
        let new_host = |mut config: Config| {
            config.broadcast_mtu = group_mtu.unwrap_or(config.broadcast_mtu);
            Host::new(context, config)
        };
        let mut hosts =
            [new_host(config(1, Mode::Connected))?, new_host(config(2, Mode::Datagram))?];
        let (longest, sender) = (Rc::new(Cell::new(0)), &mut hosts[0]);
        let seen = longest.clone();
        sender.device.set_tap(move |_, frame| seen.set(seen.get().max(frame.len())));
        let socket = sender.sockets.get_mut::<Socket<'_>>(sender.socket);
        socket.send_slice(&LONG_DATAGRAM, (sender.peer, 1)).expect("there is room");
        run_until(&mut hosts, |received| received == [0, LONG_DATAGRAM.len()])?;
        let mtu = hosts[1].device.capabilities().max_transmission_unit;
        hermit_app::println!("{mtu} {}", longest.get());
    }
    Ok(())
}

fn main() -> Result<()> {
    let context = Context::open()?;
    if hermit_app::args().next() == Some("mtu") {
        return print_mtus(&context);
    }
    let mut first = Host::new(&context, config(1, Mode::Connected))?;
    first.send(1);
    kernel_verbs::time::sleep_until(core::time::Duration::from_millis(50));
    let mut hosts = [first, Host::new(&context, config(2, Mode::Connected))?];
    run_until(&mut hosts, |received| received == [0, 1])?;

    let settled = now() + Duration::from_millis(200);
    run_until(&mut hosts, |_| now() > settled)?;
    hosts.iter_mut().for_each(|host| host.send(FLOOD));
    run_until(&mut hosts, |received| received == [FLOOD, FLOOD + 1])?;
    assert!(hosts.iter().all(|host| host.device.counters().connected > 0));
    Ok(())
}
