//! The verbs under an interface: the UD queue pair, the queues that all connections share, and
//! their buffers.

use alloc::boxed::Box;
use alloc::vec::Vec;

use kernel_verbs::state::Init;
use kernel_verbs::*;

use crate::config::{CONNECTED_MTU, Config, Mode};
use crate::fragment;
use crate::wire::{HEADER_BYTES, HardwareAddress, header};

/// Buffers for UD, in each direction. The longest packet needs 283 at the smallest MTU.
const SMALL_BUFFERS: u32 = 320;
/// Buffers for RC, in each direction.
const LARGE_BUFFERS: u32 = 32;
/// This many small buffers are kept free for ARP and for offers of a connection.
const RESERVE: usize = 8;
const IP_HEADER_BYTES: usize = 20;

/// The identifier of a receive on the UD queue pair.
const DATAGRAM: u64 = 1;

pub type Tap = Box<dyn FnMut(&HardwareAddress, &[u8])>;

/// Frames since the device was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Sent over UD.
    pub datagrams: u64,
    /// Sent over RC.
    pub connected: u64,
    /// Received, over either.
    pub received: u64,
    /// Not sent, because there was no route, neighbour or buffer; or sent and failed.
    pub dropped: u64,
}

/// Where datagrams go.
#[derive(Clone)]
pub struct Destination {
    pub hardware: HardwareAddress,
    pub address: AddressAttr,
    ah: AddressHandle,
    /// The IP MTU.
    mtu: usize,
}

/// A received frame.
pub struct Frame {
    buffer: Buffer,
    start: usize,
    end: usize,
    pub source_lid: u16,
}

impl Frame {
    pub fn bytes(&self) -> &[u8] {
        self.buffer.get(self.start..self.end).unwrap_or_default()
    }
}

pub struct Queues {
    pub port: Port,
    pub pd: ProtectionDomain,
    pub datagrams: QueuePair<UD>,
    pub counters: Counters,
    pub tap: Option<Tap>,
    qkey: u32,
    /// The longest frame that is sent over UD. Frames of up to the port's MTU are received.
    link_mtu: Mtu,
    sends: CompletionQueue,
    receives: CompletionQueue,
    /// Only in connected mode.
    srq: Option<SharedReceiveQueue>,
    small: Vec<Buffer>,
    large: Vec<Buffer>,
    last_ident: u16,
}

impl Queues {
    pub fn new(context: &Context, port: &Port, config: &Config) -> Result<Self> {
        let (pd, mtu) = (context.alloc_pd()?, port.attr.active_mtu.bytes() as usize);
        let new_cq = || context.create_cq(SMALL_BUFFERS + LARGE_BUFFERS);
        let (sends, receives) = (new_cq()?, new_cq()?);
        let datagrams = pd
            .create_qp::<UD>(&qp_config(&sends, &receives, SMALL_BUFFERS))?
            .activate(port, config.qkey)?;
        for buffer in pd.buffers(SMALL_BUFFERS as usize, GRH_BYTES + mtu)? {
            datagrams.post_receive(DATAGRAM, buffer)?;
        }
        let small = pd.buffers(SMALL_BUFFERS as usize, mtu)?.into_iter().collect();

        let (mut srq, mut large) = (None, Vec::new());
        if config.mode == Mode::Connected {
            let new_buffers = || pd.buffers(LARGE_BUFFERS as usize, HEADER_BYTES + CONNECTED_MTU);
            let srq = srq.insert(pd.create_srq(LARGE_BUFFERS, 1)?);
            new_buffers()?.into_iter().try_for_each(|buffer| srq.post_receive(0, buffer))?;
            large.extend(new_buffers()?);
        }
        let (counters, tap, last_ident) = Default::default();
        Ok(Self {
            port: *port,
            pd,
            datagrams,
            counters,
            tap,
            qkey: config.qkey,
            link_mtu: config.broadcast_mtu.min(port.attr.active_mtu).max(Mtu::B256),
            sends,
            receives,
            srq,
            small,
            large,
            last_ident,
        })
    }

    pub fn new_connection(&self) -> Result<QueuePair<RC, Init>> {
        let mut config = qp_config(&self.sends, &self.receives, LARGE_BUFFERS);
        config.srq = self.srq.as_ref();
        self.pd.create_qp::<RC>(&config)?.init(&self.port, Access::empty())
    }

    pub fn destination(
        &self,
        hardware: HardwareAddress,
        address: AddressAttr,
    ) -> Result<Destination> {
        let mtu = self.port.mtu_to(&address).min(self.link_mtu).bytes() as usize - HEADER_BYTES;
        Ok(Destination { hardware, address, ah: self.pd.create_ah(&address)?, mtu })
    }

    fn datagram_mtu(&self) -> usize {
        self.link_mtu.bytes() as usize - HEADER_BYTES
    }

    /// The interface's IP MTU.
    pub fn mtu(&self) -> usize {
        if self.srq.is_some() { CONNECTED_MTU } else { self.datagram_mtu() }
    }

    /// Whether the longest packet could be sent now, even in fragments.
    pub fn has_room(&self) -> bool {
        let fragments = self.mtu().div_ceil((self.datagram_mtu() - IP_HEADER_BYTES) & !7);
        self.small.len() >= fragments + RESERVE && (self.srq.is_none() || !self.large.is_empty())
    }

    /// A frame for an IP packet of `length` bytes, which is at most the MTU.
    pub fn new_frame(&mut self, length: usize) -> Option<Buffer> {
        let pool = if self.srq.is_some() { &mut self.large } else { &mut self.small };
        Some(start_frame(pool.pop()?, crate::wire::IPV4, length))
    }

    pub fn release(&mut self, buffers: impl IntoIterator<Item = Buffer>) {
        for buffer in buffers {
            if buffer.capacity() > CONNECTED_MTU { &mut self.large } else { &mut self.small }
                .push(buffer);
        }
    }

    pub fn drop_frame(&mut self, frame: impl IntoIterator<Item = Buffer>) {
        self.counters.dropped += 1;
        self.release(frame);
    }

    /// Sends a datagram that is made of `parts`.
    pub fn send_parts(&mut self, to: &Destination, ether_type: u16, [first, second]: [&[u8]; 2]) {
        let Some(buffer) = self.small.pop() else { return self.drop_frame(None) };
        let mut frame = start_frame(buffer, ether_type, first.len() + second.len());
        frame[HEADER_BYTES..][..first.len()].copy_from_slice(first);
        frame[HEADER_BYTES + first.len()..].copy_from_slice(second);
        self.post_datagram(to, frame);
    }

    /// Sends an IP packet over UD.
    pub fn send_datagram(&mut self, to: &Destination, frame: Buffer) {
        let packet = &frame[HEADER_BYTES..];
        if packet.len() <= to.mtu {
            return self.post_datagram(to, frame);
        }
        self.last_ident = self.last_ident.wrapping_add(1);
        fragment::for_each(packet, to.mtu, self.last_ident, |header, piece| {
            self.send_parts(to, crate::wire::IPV4, [header, piece])
        });
        self.release([frame]);
    }

    fn post_datagram(&mut self, to: &Destination, frame: Buffer) {
        self.call_tap(&to.hardware, &frame);
        match self.datagrams.post(Request::send(frame).to(&to.ah, to.hardware.qpn(), self.qkey)) {
            Ok(()) => self.counters.datagrams += 1,
            Err(refused) => self.drop_frame(refused.buffers),
        }
    }

    pub fn send_connected(&mut self, qp: &QueuePair<RC>, to: &HardwareAddress, frame: Buffer) {
        self.call_tap(to, &frame);
        match qp.post(Request::send(frame)) {
            Ok(()) => self.counters.connected += 1,
            Err(refused) => self.drop_frame(refused.buffers),
        }
    }

    pub fn call_tap(&mut self, to: &HardwareAddress, frame: &[u8]) {
        self.tap.iter_mut().for_each(|tap| tap(to, frame));
    }

    /// Takes back the buffers of finished sends. If a send on a connection has failed, it stops
    /// there and returns the number of that queue pair.
    pub fn reap(&mut self) -> Result<Option<u32>> {
        while let Some(mut sent) = self.sends.poll()? {
            self.release(sent.take_buffers());
            if sent.status != WcStatus::SUCCESS {
                self.counters.dropped += 1;
                return match sent.qp_number {
                    number if number == self.datagrams.number() => sent.check().map(|_| None),
                    number => Ok(Some(number)),
                };
            }
        }
        Ok(None)
    }

    /// The next frame. One that failed on a connection is empty.
    pub fn receive(&mut self) -> Result<Option<Frame>> {
        let Some(mut received) = self.receives.poll()? else { return Ok(None) };
        let is_datagram = received.id == DATAGRAM;
        if is_datagram {
            received = received.check()?;
        }
        let start = if is_datagram { GRH_BYTES } else { 0 };
        let end = if received.status == WcStatus::SUCCESS { received.byte_len as usize } else { 0 };
        self.counters.received += u64::from(end > 0);
        Ok(received.take_buffer().map(|buffer| Frame {
            buffer,
            start,
            end,
            source_lid: received.slid,
        }))
    }

    /// Posts a frame's buffer as a receive again.
    pub fn recycle(&self, frame: Frame) -> Result<()> {
        Ok(match self.srq.as_ref().filter(|_| frame.start == 0) {
            Some(srq) => srq.post_receive(0, frame.buffer),
            None => self.datagrams.post_receive(DATAGRAM, frame.buffer),
        }?)
    }
}

fn qp_config<'a>(
    sends: &'a CompletionQueue,
    receives: &'a CompletionQueue,
    depth: u32,
) -> QpConfig<'a> {
    let mut config = QpConfig::new(sends);
    config.recv_cq = receives;
    // In connected mode a large buffer may hold a datagram too.
    config.capacity = QpCapacity {
        max_send_wr: depth + LARGE_BUFFERS,
        max_recv_wr: depth,
        max_inline_data: 0,
        ..config.capacity
    };
    config
}

fn start_frame(mut buffer: Buffer, ether_type: u16, length: usize) -> Buffer {
    buffer.set_len(HEADER_BYTES + length);
    buffer[..HEADER_BYTES].copy_from_slice(&header(ether_type));
    buffer
}
