//! The handshake with the proxy, and the calibration of the clock.

use alloc::format;
use alloc::string::String;

use kernel_verbs_abi::command::{Hello, ReadClock};
use kernel_verbs_abi::verbs::Errno;
use kernel_verbs_abi::{Handle, VERSION};

use crate::device::Device;
use crate::link::Link;
use crate::pages::Pages;
use crate::platform::{self, Platform, read_raw_time_stamp};
use crate::{Error, Result, clock};

/// Calibration ends when its worst error is one part in this many.
const PRECISION: u64 = 400;
/// On a machine so loaded that every hypercall is slow, it ends after this long.
const LONGEST_CALIBRATION_NS: u64 = 500_000_000;

/// Connects the library to the proxy, and calibrates the clock. A runtime calls it once, at boot.
pub fn attach(platform: &'static dyn Platform) -> Result<()> {
    let refuse = |errno, hint: String| Err(Error::verb("handshake", errno, hint));
    if Link::attached().is_some() {
        return refuse(Errno::EBUSY, "the guest is attached already".into());
    }
    let device = Device::new(platform);
    let greeting = match device.mailbox.greeting() {
        Ok(greeting) => greeting,
        Err(found) => {
            let hint = format!("no proxy has greeted (found {found:#x}): boot with `univerbs run`");
            return refuse(Errno::ENODEV, hint);
        }
    };
    let (oldest, newest) = (greeting.oldest_version, greeting.newest_version);
    if !(oldest..=newest).contains(&VERSION) {
        let hint = format!(
            "the image has ABI version {VERSION} and the proxy serves {oldest} to {newest}: \
             upgrade the older one"
        );
        return refuse(Errno::EPROTO, hint);
    }

    platform::follow_stops(platform);
    let link = Link::new(device, greeting.data_path);
    // The proxy reads this word through its own mapping, which proves that both see the same RAM.
    let probe_value = read_raw_time_stamp().wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let (_probe, probe_address) = Pages::holding(&link, "handshake", probe_value)?;
    link.call(Handle::NONE, &Hello { version: VERSION.into(), probe_address, probe_value })?;
    calibrate(&link)?;
    platform::install(platform);
    link.install();
    Ok(())
}

/// For the child of a `fork`, which may then [`attach`] the same platform to a device of its own.
/// The platform must first make the old mailbox say that the device is lost.
pub fn forget_attachment() {
    Link::uninstall();
}

/// The host's clock read `nanoseconds` within `slack` ticks of `ticks`.
#[derive(Clone, Copy)]
struct Sample {
    nanoseconds: u64,
    ticks: u64,
    slack: u64,
}

impl Sample {
    fn take(link: &Link) -> Result<Self> {
        let before = read_raw_time_stamp();
        let nanoseconds = link.call(Handle::NONE, &ReadClock {})?;
        let slack = read_raw_time_stamp().saturating_sub(before) / 2;
        Ok(Self { nanoseconds, ticks: before + slack, slack })
    }
}

/// Measures the rate of the time stamp counter against the proxy's monotonic clock.
fn calibrate(link: &Link) -> Result<()> {
    let mut origin = Sample::take(link)?;
    let start = origin.nanoseconds;
    loop {
        let sample = Sample::take(link)?;
        let ticks = sample.ticks.saturating_sub(origin.ticks);
        let nanoseconds = sample.nanoseconds.saturating_sub(origin.nanoseconds);
        let overdue = sample.nanoseconds.saturating_sub(start) > LONGEST_CALIBRATION_NS;
        let precision = if overdue { PRECISION / 8 } else { PRECISION };
        if nanoseconds > 0 && (origin.slack + sample.slack).saturating_mul(precision) < ticks {
            clock::set_rate(ticks, nanoseconds);
            return Ok(());
        }
        // An origin with less slack reaches the precision sooner. Start again from this sample if
        // that saves more time than has passed.
        if origin.slack.saturating_sub(sample.slack).saturating_mul(precision) > ticks {
            origin = sample;
        }
    }
}
