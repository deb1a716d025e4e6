//! The device that a benchmark is to run on, and the runs that it cannot hold.

use anyhow::{Result, bail};
use perftest::{Role, Settings};
use univerbs_device::{Description, PortAttr, PortState};

use crate::error::refuse;

const MELLANOX: u32 = 0x02c9;
/// What Linux's software devices give as their vendor.
const NO_VENDOR: u32 = 0xff_ffff;

/// The device that a benchmark is to run on.
pub struct Target<'a> {
    /// Its limits and ports, as a guest sees them.
    pub description: &'a Description,
    /// Whether it is soft0.
    pub is_soft: bool,
    /// Whether a service holds it, so that the guests of other commands can reach it.
    pub is_shared: bool,
}

impl Target<'_> {
    pub(crate) fn has_rate_limiter(&self) -> bool {
        !self.is_soft && self.description.device.vendor_id != NO_VENDOR
    }

    /// Like perftest, univerbs sends inline by default only on devices that are known to gain by it.
    pub(crate) fn gains_by_inline(&self) -> bool {
        self.is_soft || self.description.device.vendor_id == MELLANOX
    }
}

pub fn active_port(description: &Description, number: u8) -> Result<&PortAttr> {
    let name = description.device.name();
    let Some(port) = description.ports.get(usize::from(number) - 1) else {
        refuse!(
            "-i {number}: {name} has no such port; its ports are 1 to {}",
            description.ports.len()
        );
    };
    if port.state != PortState::ACTIVE {
        bail!(
            "port {number} of {name} is {}: bring it up, or pick another with -d and -i",
            port.state
        );
    }
    Ok(port)
}

/// Refuses a run that the device, or the quotas of a proxy service, cannot hold.
pub fn check_limits(settings: &Settings, description: &Description) -> Result<()> {
    let device = &description.device;
    let check = |what: &str, wanted: u64, field: &str, most: u64| -> Result<()> {
        match description.quota_flag(field) {
            _ if wanted <= most => Ok(()),
            Some(flag) => refuse!("{what} comes to {wanted}, and the proxy's {flag} allows {most}"),
            None => refuse!("{what} comes to {wanted}, and {} allows {most}", device.name()),
        }
    };
    macro_rules! check {
        ($what:literal, $wanted:expr, $field:ident) => {
            check($what, $wanted.into(), stringify!($field), device.$field.into())
        };
    }
    let is_alone = settings.role != Role::Both;
    let (qps, rx_depth) = (u64::from(settings.qps), u64::from(settings.rx_depth));
    check!("the send depth (-t)", settings.tx_depth, max_qp_wr)?;
    if settings.use_srq {
        check!("the receive depth (-r)", rx_depth, max_srq_wr)?;
    } else {
        check!("the receive depth (-r)", rx_depth, max_qp_wr)?;
    }
    check!("the number of QPs (-q)", if is_alone { qps } else { 2 * qps }, max_qp)?;
    let signalled = qps * u64::from(settings.tx_depth.div_ceil(settings.cq_moderation));
    let receives = if settings.use_srq { rx_depth } else { qps * rx_depth };
    check!("the completion queue (-q, -t, -Q, -r)", signalled + receives, max_cqe)?;
    let region = settings.area_bytes() as u64 * if settings.mr_per_qp { 1 } else { qps };
    check!("the size of a memory region (-s, -q)", region, max_mr_size)
}
