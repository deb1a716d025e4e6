//! The calls about threads, apart from their start and end.

use hermit_app::kernel::{Context, fence_other_threads};
use hermit_app::thread::{available_parallelism, yield_now};
use linux_raw_sys::general::{self as linux, membarrier_cmd};
use linux_raw_sys::prctl::{PR_GET_NAME, PR_SET_NAME};

use crate::errno::{Errno, Result, ensure};
use crate::memory::END;
use crate::time::{self, Clock};
use crate::{futex, thread, user};

pub fn dispatch(context: &mut Context, number: u32, arguments: [usize; 6]) -> Option<Result> {
    let [a, b, c, ..] = arguments;
    Some(match number {
        linux::__NR_futex => futex(arguments),
        linux::__NR_sched_yield => {
            yield_now();
            Ok(0)
        }
        linux::__NR_gettid => Ok(thread::current().id as usize),
        linux::__NR_arch_prctl => arch_prctl(context, a as u32, b).map(|()| 0),
        linux::__NR_prctl => prctl(a as u32, b).map(|()| 0),
        linux::__NR_membarrier => membarrier(a as u32, b as u32),
        linux::__NR_getcpu => getcpu(a, b).map(|()| 0),
        linux::__NR_sched_getaffinity => get_affinity(a as u32, b, c),
        linux::__NR_sched_setaffinity => set_affinity(a as u32, b, c).map(|()| 0),
        linux::__NR_sched_getscheduler => exists(a as u32).map(|()| linux::SCHED_NORMAL as usize),
        linux::__NR_sched_getparam => {
            exists(a as u32).and_then(|()| user::write(b, &0_u32)).map(|()| 0)
        }
        _ => return None,
    })
}

fn futex([address, operation, value, fourth, other, last]: [usize; 6]) -> Result {
    let (operation, value, last) = (operation as u32, value as u32, last as u32);
    ensure(address.is_multiple_of(4), Errno::EINVAL)?;
    let timeout = || time::read_timeout(fourth);
    let count = |value: u32| usize::try_from(value as i32).map_err(|_| Errno::EINVAL);
    // Linux wakes a thread before it compares the count.
    let at_least_one = (value as i32).max(1) as usize;
    match operation & linux::FUTEX_CMD_MASK as u32 {
        linux::FUTEX_WAIT_BITSET | linux::FUTEX_WAKE_BITSET if last == 0 => Err(Errno::EINVAL),
        linux::FUTEX_WAIT => {
            futex::wait(address, value, futex::ANY, timeout()?.map(time::after)).map(|()| 0)
        }
        linux::FUTEX_WAIT_BITSET => {
            let is_real = operation & linux::FUTEX_CLOCK_REALTIME != 0;
            let clock = if is_real { Clock::Real } else { Clock::Monotonic };
            let deadline = timeout()?.map(|time| clock.instant_of(time));
            futex::wait(address, value, last, deadline).map(|()| 0)
        }
        linux::FUTEX_WAKE => Ok(futex::wake(address, at_least_one, futex::ANY)),
        linux::FUTEX_WAKE_BITSET => Ok(futex::wake(address, at_least_one, last)),
        command @ (linux::FUTEX_REQUEUE | linux::FUTEX_CMP_REQUEUE) => {
            let expected = (command == linux::FUTEX_CMP_REQUEUE).then_some(last);
            futex::requeue(address, expected, count(value)?, other, count(fourth as u32)?)
        }
        _ => Err(Errno::ENOSYS),
    }
}

fn arch_prctl(context: &mut Context, operation: u32, address: usize) -> Result<()> {
    const ARCH_GET_FS: u32 = 0x1003;

    match operation {
        linux::ARCH_SET_FS => {
            ensure(address < END, Errno::EPERM).map(|()| context.thread_pointer = address)
        }
        ARCH_GET_FS => user::write(address, &context.thread_pointer),
        _ => Err(Errno::EINVAL),
    }
}

fn prctl(operation: u32, address: usize) -> Result<()> {
    let thread = thread::current();
    let mut name = thread.name.lock();
    match operation {
        PR_SET_NAME => user::read_string(address, 15).map(|new| *name = thread::short_name(&new)),
        PR_GET_NAME => user::write(address, &*name),
        _ => Err(Errno::EINVAL),
    }
}

fn membarrier(command: u32, flags: u32) -> Result {
    const QUERY: u32 = membarrier_cmd::MEMBARRIER_CMD_QUERY as u32;
    const FENCE: u32 = membarrier_cmd::MEMBARRIER_CMD_PRIVATE_EXPEDITED as u32;
    const REGISTER: u32 = membarrier_cmd::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED as u32;

    match (command, flags) {
        (QUERY, 0) => return Ok((FENCE | REGISTER) as usize),
        (FENCE, 0) => fence_other_threads(),
        (REGISTER, 0) => {}
        _ => return Err(Errno::EINVAL),
    }
    Ok(0)
}

fn getcpu(cpu: usize, node: usize) -> Result<()> {
    user::write_optional(cpu, &(thread::current().execution.cpu() as u32))?;
    user::write_optional(node, &0_u32)
}

/// Zero names the calling thread.
fn exists(id: u32) -> Result<()> {
    ensure(id == 0 || thread::find(id).is_some(), Errno::ESRCH)
}

fn all_processors() -> u64 {
    u64::MAX >> (u64::BITS - available_parallelism().get() as u32)
}

fn get_affinity(id: u32, size: usize, address: usize) -> Result {
    ensure(size != 0 && size.is_multiple_of(size_of::<u64>()), Errno::EINVAL)?;
    exists(id)?;
    user::write(address, &all_processors()).map(|()| size_of::<u64>())
}

/// The scheduler binds no thread to a processor, so this only checks the request. A thread does
/// keep its processor for as long as no other thread lacks one.
fn set_affinity(id: u32, size: usize, address: usize) -> Result<()> {
    let mut mask = [0; size_of::<u64>()];
    user::read_bytes(address, &mut mask[..size.min(size_of::<u64>())])?;
    exists(id)?;
    ensure(u64::from_le_bytes(mask) & all_processors() != 0, Errno::EINVAL)
}
