//! What all the guests of one proxy share.

use std::io;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use univerbs_device::{CqEntry, Device, DeviceAttr};

use crate::background::Background;
use crate::poller::{Poller, Token};
use crate::quota::{Quotas, Usage};
use crate::relay::COMPLETIONS_PER_POLL;
use crate::submit::Staging;

pub(crate) struct Host {
    pub device: Box<dyn Device>,
    /// The device's own limits, which the quotas may lower.
    pub limits: DeviceAttr,
    pub quotas: Quotas,
    /// The spin that the user has fixed, for the status.
    pub fixed_spin: Option<Duration>,
    /// What all guests together count against the quotas.
    pub usage: Usage,
    pub guest_count: usize,
    /// The interrupts that were sent since the loop last read the clock.
    pub interrupts: u32,
    pub poller: Poller,
    /// Present if the device has slow verbs.
    pub background: Option<Background>,
    /// The zero of the clock that guests read.
    pub epoch: Instant,
    pub staging: Staging,
    /// Where the device puts completions on their way to a ring.
    pub completions: [CqEntry; COMPLETIONS_PER_POLL],
}

impl Host {
    pub fn new(
        device: Box<dyn Device>,
        quotas: Quotas,
        fixed_spin: Option<Duration>,
    ) -> io::Result<Self> {
        let poller = Poller::new()?;
        if let Some(source) = device.event_source() {
            poller.add(source, Token::Device, EventFlags::IN)?;
        }
        Ok(Self {
            limits: device.describe(),
            background: device.has_slow_verbs().then(|| Background::new(&poller)).transpose()?,
            device,
            quotas: quotas.clamped(),
            fixed_spin,
            usage: Usage::default(),
            guest_count: 0,
            interrupts: 0,
            poller,
            epoch: Instant::now(),
            staging: Staging::default(),
            completions: [CqEntry::default(); _],
        })
    }
}
