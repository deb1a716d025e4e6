//! The interface, as applications and smoltcp see it.

use alloc::boxed::Box;
use core::net::Ipv4Addr;

use kernel_verbs::time::{Deadline, Instant, ticks_per_second};
use kernel_verbs::{AddressAttr, Context, Error, Port, Result, Wake, stop_requested};
use smoltcp::iface::{self, Interface};
use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::{time, wire};

use crate::config::Config;
use crate::driver::Driver;
use crate::neighbours::RETRY;
use crate::queues::{Counters, Frame};
use crate::wire::{HEADER_BYTES, HardwareAddress};

/// The current time, as smoltcp counts it.
pub fn now() -> time::Instant {
    let ticks = u128::from(Instant::now().ticks());
    time::Instant::from_micros((ticks * 1_000_000 / u128::from(ticks_per_second())) as i64)
}

/// An IPoIB interface. It resolves addresses by itself, so to smoltcp its medium is plain IP.
pub struct Ipoib {
    driver: Driver,
    /// The frame that smoltcp gets next.
    next: Option<Frame>,
    /// The frame that it got last. Its buffer is posted again at the next poll.
    delivered: Option<Frame>,
    /// smoltcp was refused a transmission, and has not been told of room since.
    is_tx_blocked: bool,
    /// smoltcp takes no errors, so they wait for [`wait`](Self::wait).
    failure: Option<Error>,
}

impl Ipoib {
    /// Creates its queues on `port`, and joins the broadcast group of the port's partition.
    pub fn new(context: &Context, port: &Port, config: Config) -> Result<Self> {
        let driver = Driver::new(context, port, config)?;
        let device =
            Self { driver, next: None, delivered: None, is_tx_blocked: false, failure: None };
        device.join(Ipv4Addr::BROADCAST).map(|()| device)
    }

    /// A smoltcp interface on this device, with its address and its gateway.
    pub fn interface(&mut self) -> Interface {
        let (Config { address, gateway, .. }, mut config) =
            (self.driver.config, iface::Config::new(wire::HardwareAddress::Ip));
        config.random_seed = Instant::now().ticks();
        let mut interface = Interface::new(config, self, now());
        interface.update_ip_addrs(|addresses| addresses.extend([wire::IpCidr::Ipv4(address)]));
        if let Some(gateway) = gateway {
            interface.routes_mut().add_default_ipv4_route(gateway).expect("a new table has room");
        }
        interface
    }

    /// Its link address.
    pub fn hardware_address(&self) -> HardwareAddress {
        self.driver.own.hardware
    }

    /// What it has sent and received.
    pub fn counters(&self) -> Counters {
        self.driver.queues.counters
    }

    /// Receives what is sent to a multicast `group`. The smoltcp interface must join it too.
    pub fn join(&self, group: Ipv4Addr) -> Result<()> {
        let driver = &self.driver;
        driver
            .queues
            .datagrams
            .attach_multicast(driver.group(group).gid(), driver.config.broadcast_lid)
    }

    /// Undoes [`join`](Self::join).
    pub fn leave(&self, group: Ipv4Addr) -> Result<()> {
        let driver = &self.driver;
        driver
            .queues
            .datagrams
            .detach_multicast(driver.group(group).gid(), driver.config.broadcast_lid)
    }

    /// Sends the ARP request for `ip` straight to UD queue pair `qpn` at `address`, for links on
    /// which a broadcast does not arrive. Both sides then know each other.
    pub fn introduce(&mut self, ip: Ipv4Addr, address: AddressAttr, qpn: u32) -> Result<()> {
        let destination = self
            .driver
            .queues
            .destination(HardwareAddress::new(qpn, address.dgid, false), address)?;
        self.driver.send_arp_request(ip, &destination);
        Ok(())
    }

    /// Shows `tap` every frame that is sent or received, from its 4-byte header on, with its
    /// destination. A received frame has this interface as its destination.
    pub fn set_tap(&mut self, tap: impl FnMut(&HardwareAddress, &[u8]) + 'static) {
        self.driver.queues.tap = Some(Box::new(tap));
    }

    /// Sleeps until smoltcp has work, `delay` has passed, or the user presses Ctrl-C. The delay is
    /// what `Interface::poll_delay` gives. It fails if the device has failed.
    pub fn wait(&mut self, delay: Option<time::Duration>) -> Result<()> {
        // smoltcp asks for a delay of zero while it has something to send. With no room to send,
        // that would be a busy loop.
        let delay = delay.filter(|&delay| !self.is_tx_blocked || delay > time::Duration::ZERO);
        let delays =
            delay.map(Into::into).into_iter().chain(self.driver.is_resolving.then_some(RETRY));
        let deadline = delays.min().map_or(Deadline::NEVER, Deadline::from);
        let context = self.driver.queues.pd.context().clone();
        let has_work = || {
            self.poll();
            let can_go_on = self.next.is_some()
                || self.driver.queues.has_room() && core::mem::take(&mut self.is_tx_blocked);
            (can_go_on || self.failure.is_some() || stop_requested()).then_some(())
        };
        match context.wait_until(Wake::COMPLETION | Wake::NOTICE, deadline, has_work) {
            Ok(()) | Err(Error::TimedOut) => self.failure.clone().map_or(Ok(()), Err),
            Err(error) => Err(error),
        }
    }

    fn poll(&mut self) {
        let mut poll = || {
            self.delivered
                .take()
                .into_iter()
                .try_for_each(|frame| self.driver.queues.recycle(frame))?;
            self.driver.reap()?;
            if self.next.is_none() {
                self.next = self.driver.receive()?;
            }
            Ok(())
        };
        if let Err(error) = poll() {
            self.failure.get_or_insert(error);
        }
    }
}

pub struct RxToken<'a>(&'a [u8]);
pub struct TxToken<'a>(&'a mut Driver);

impl phy::Device for Ipoib {
    type RxToken<'a> = RxToken<'a>;
    type TxToken<'a> = TxToken<'a>;

    fn receive(&mut self, _: time::Instant) -> Option<(RxToken<'_>, TxToken<'_>)> {
        self.poll();
        // A frame is delivered even if there is no room to answer it. Otherwise two interfaces with
        // full send queues would wait for each other.
        self.delivered = self.next.take();
        Some((
            RxToken(&self.delivered.as_ref()?.bytes()[HEADER_BYTES..]),
            TxToken(&mut self.driver),
        ))
    }

    fn transmit(&mut self, _: time::Instant) -> Option<TxToken<'_>> {
        if !self.driver.queues.has_room() {
            self.poll();
        }
        self.is_tx_blocked = !self.driver.queues.has_room();
        (!self.is_tx_blocked).then_some(TxToken(&mut self.driver))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) =
            (Medium::Ip, self.driver.queues.mtu());
        capabilities
    }
}

impl phy::RxToken for RxToken<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for TxToken<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let Some(mut frame) = self.0.queues.new_frame(length) else {
            self.0.queues.drop_frame(None);
            return fill(&mut alloc::vec![0; length]);
        };
        let result = fill(&mut frame[HEADER_BYTES..]);
        self.0.transmit(frame);
        result
    }
}
