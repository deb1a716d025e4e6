//! An IP stack on an IPoIB device.

use alloc::vec;

use ipoib::{Config, Ipoib, now};
use kernel_verbs::{Context, Error, Port, Result};
use smoltcp::iface::{Interface, SocketHandle, SocketSet};
use smoltcp::socket::{AnySocket, tcp, udp};
use smoltcp::storage::{PacketBuffer, PacketMetadata};
use smoltcp::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(30);
const WINDOW_BYTES: usize = 512 << 10;

pub struct Host {
    pub device: Ipoib,
    pub interface: Interface,
    pub sockets: SocketSet<'static>,
}

pub fn packet_buffer<H: Clone>() -> PacketBuffer<'static, H> {
    PacketBuffer::new(vec![PacketMetadata::EMPTY; 8], vec![0; 128 << 10])
}

impl Host {
    pub fn new(context: &Context, port: &Port, config: Config) -> Result<Self> {
        let mut device = Ipoib::new(context, port, config)?;
        Ok(Self { interface: device.interface(), device, sockets: SocketSet::new(vec![]) })
    }

    pub fn add_udp(&mut self, port: u16) -> SocketHandle {
        let mut socket = udp::Socket::new(packet_buffer(), packet_buffer());
        socket.bind(port).expect("the port is not zero");
        self.sockets.add(socket)
    }

    pub fn add_tcp(&mut self) -> SocketHandle {
        let buffer = || tcp::SocketBuffer::new(vec![0; WINDOW_BYTES]);
        let mut socket = tcp::Socket::new(buffer(), buffer());
        socket.set_ack_delay(None);
        socket.set_timeout(Some(TIMEOUT));
        self.sockets.add(socket)
    }

    /// Sleeps until there is work, but for a second at most, and does it.
    pub fn turn(&mut self) -> Result<()> {
        let delay =
            self.interface.poll_delay(now(), &self.sockets).unwrap_or(Duration::from_secs(1));
        self.device.wait(Some(delay))?;
        self.interface.poll(now(), &mut self.device, &mut self.sockets);
        Ok(())
    }

    /// Runs the stack until `look` finds something in a socket.
    pub fn until<S: AnySocket<'static>, T>(
        &mut self,
        socket: SocketHandle,
        mut look: impl FnMut(&mut S) -> Option<T>,
    ) -> Result<T> {
        let deadline = now() + TIMEOUT;
        while now() < deadline {
            if let Some(found) = look(self.sockets.get_mut(socket)) {
                return Ok(found);
            }
            self.turn()?;
        }
        Err(Error::TimedOut)
    }
}
