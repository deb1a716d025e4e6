//! The calls through which the program's libibverbs uses the hypercall device. They are specified
//! in `hermit_app_abi::linux`.

use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use hermit_app::kernel::PROXY_INTERRUPTED;
use hermit_app_abi::linux::{END_SLEEP, PHYSICAL_ADDRESS, PIN, SLEEP, UNPIN};

use crate::errno::{Errno, Result};
use crate::memory::{PAGE_BYTES, Protection, SPACE};
use crate::{time, wait};

pub fn dispatch(number: u32, [a, b, c, ..]: [usize; 6]) -> Option<Result> {
    Some(match number {
        SLEEP => sleep(Duration::from_nanos(a as u64)),
        END_SLEEP => {
            PROXY_INTERRUPTED.store(1, SeqCst);
            wait::notify_all();
            Ok(0)
        }
        PHYSICAL_ADDRESS => physical_address(a),
        PIN => pin(a, b, c != 0),
        UNPIN => SPACE.lock().unpin(a).map(|()| 0),
        _ => return None,
    })
}

fn sleep(timeout: Duration) -> Result {
    let look = || (PROXY_INTERRUPTED.swap(0, SeqCst) != 0).then_some(0);
    wait::until(Some(time::after(timeout)), look)
}

fn physical_address(address: usize) -> Result {
    Ok(SPACE.lock().physical_address(address, Protection::READ)? as usize)
}

fn pin(address: usize, length: usize, is_writable: bool) -> Result {
    let end = address.checked_add(length).ok_or(Errno::EFAULT)?;
    let access = if is_writable { Protection::WRITE } else { Protection::READ };
    let start = if length == 0 { end } else { address / PAGE_BYTES * PAGE_BYTES };
    SPACE.lock().pin(start..end, access)
}
