//! Running one future on the calling thread.

use alloc::sync::Arc;
use core::pin::pin;
use core::task::{self, Poll, Waker};

use kernel_verbs_abi::sleep::Activity;

use crate::clock::{Deadline, Instant};
use crate::device::Device;
use crate::sleepers::{Dispatch, Parker};
use crate::wait::Wait;
use crate::{Error, Result};

/// Polls `future` whenever it is woken. In between, the thread spins briefly and then sleeps.
pub(crate) fn block_on<F: Future>(
    device: &Device,
    parker: &Arc<Parker>,
    deadline: Deadline,
    future: F,
) -> Result<F::Output> {
    let (end, waker) = (deadline.instant(), Waker::from(parker.clone()));
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut task::Context::from_waker(&waker)) {
            return Ok(output);
        }
        if Instant::now() >= end {
            return Err(Error::TimedOut);
        }
        Wait::new(device, Activity::READY, end.into()).on(parker).until(|| {
            device.dispatch();
            parker.take_wake().then_some(())
        })?;
    }
}
