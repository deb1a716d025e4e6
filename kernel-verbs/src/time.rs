//! The clock, deadlines and timers.

use kernel_verbs_abi::sleep::Activity;

use crate::Result;
pub use crate::clock::{Deadline, Instant, ticks_per_second};
use crate::link::Link;
use crate::pollable::when;
use crate::reactor::Trigger;
use crate::sleepers::Interest;

/// Blocks the thread until `deadline`.
pub fn sleep_until(deadline: impl Into<Deadline>) {
    let end = deadline.into().instant();
    while Instant::now() < end {
        let Some(link) = Link::attached() else { continue };
        link.platform.yield_now();
        link.sleepers.announce(None, Interest::Activity(Activity::empty())).block(end, &**link);
    }
}

/// A future that ends at `deadline`, or fails if the device is lost. A duration counts from this
/// call.
#[doc(alias = "sleep")]
pub fn timer(deadline: impl Into<Deadline>) -> impl Future<Output = Result<()>> + Send + 'static {
    timer_at(deadline.into().instant())
}

fn timer_at(due: Instant) -> impl Future<Output = Result<()>> {
    when(Trigger::Time(due), move || (Instant::now() >= due).then_some(()))
}
