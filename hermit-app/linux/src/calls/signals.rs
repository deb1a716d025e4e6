//! The calls that send, block, catch and wait for signals.

use hermit_app::kernel::Context;
use linux_raw_sys::general as linux;

use crate::errno::{Errno, Result, ensure};
use crate::program::PID;
use crate::signals::{self, Info, Set, Target, is_signal, read_set};
use crate::{thread, time, user, wait};

pub fn dispatch(context: &Context, number: u32, [a, b, c, d, ..]: [usize; 6]) -> Option<Result> {
    let sent = |signal, code| Info::from_program(signal as u32, code);
    let queued = |signal, address| {
        let mut info: Info = user::read(address)?;
        info.signal = signal as u32;
        Ok(info)
    };
    let outcome = match number {
        linux::__NR_rt_sigaction => sigaction(a as u32, b, c, d),
        linux::__NR_rt_sigprocmask => sigprocmask(a as u32, b, c, d),
        linux::__NR_rt_sigpending => {
            check_size(b).and_then(|()| user::write(a, &signals::pending()))
        }
        linux::__NR_sigaltstack => sigaltstack(a, b, context.registers.rsp),
        // Zero and a negative number name the group, of which this process is the only member.
        linux::__NR_kill if a as i32 == 0 || a as i32 == -(PID as i32) => {
            send(PID as usize, None, sent(b, linux::SI_USER as i32))
        }
        linux::__NR_kill => send(a, None, sent(b, linux::SI_USER as i32)),
        linux::__NR_tkill => send(PID as usize, Some(a), sent(b, linux::SI_TKILL)),
        linux::__NR_tgkill => send(a, Some(b), sent(c, linux::SI_TKILL)),
        linux::__NR_rt_sigqueueinfo => queued(b, c).and_then(|info| send(a, None, info)),
        linux::__NR_rt_tgsigqueueinfo => queued(c, d).and_then(|info| send(a, Some(b), info)),
        linux::__NR_pause => return Some(pause()),
        linux::__NR_rt_sigsuspend if a == 0 => Err(Errno::EFAULT),
        linux::__NR_rt_sigsuspend => return Some(signals::with_mask(a, b, pause)),
        linux::__NR_rt_sigtimedwait => return Some(sigtimedwait(a, b, c, d)),
        _ => return None,
    };
    Some(outcome.map(|()| 0))
}

fn check_size(set_size: usize) -> Result<()> {
    ensure(set_size == size_of::<Set>(), Errno::EINVAL)
}

fn sigaction(signal: u32, new: usize, old: usize, set_size: usize) -> Result<()> {
    check_size(set_size)?;
    user::write_optional(old, &signals::change_action(signal, user::read_optional(new)?)?)
}

fn sigprocmask(how: u32, new: usize, old: usize, set_size: usize) -> Result<()> {
    check_size(set_size)?;
    let former = match (user::read_optional::<Set>(new)?, how) {
        (None, _) => signals::change_mask(|mask| mask),
        (Some(set), linux::SIG_BLOCK) => signals::change_mask(|mask| mask | set),
        (Some(set), linux::SIG_UNBLOCK) => signals::change_mask(|mask| mask & !set),
        (Some(set), linux::SIG_SETMASK) => signals::change_mask(|_| set),
        _ => return Err(Errno::EINVAL),
    };
    user::write_optional(old, &former)
}

fn sigaltstack(new: usize, old: usize, stack_pointer: usize) -> Result<()> {
    let former = signals::change_alternate_stack(user::read_optional(new)?, stack_pointer)?;
    user::write_optional(old, &former)
}

/// Signal 0 only asks whether the receiver exists.
fn send(process: usize, thread: Option<usize>, info: Info) -> Result<()> {
    let thread = thread.map(|id| id as u32);
    ensure(
        process as u32 == PID && thread.is_none_or(|id| thread::find(id).is_some()),
        Errno::ESRCH,
    )?;
    if info.signal == 0 {
        return Ok(());
    }
    ensure(is_signal(info.signal), Errno::EINVAL)?;
    signals::send(thread.map_or(Target::Process, Target::Thread), info)
}

fn pause() -> Result {
    wait::alone(None, || None)
}

fn sigtimedwait(set: usize, info: usize, timeout: usize, set_size: usize) -> Result {
    let wanted = read_set(set, set_size)?;
    let timeout = time::read_timeout(timeout)?;
    match wait::until(timeout.map(time::after), || signals::take_pending(wanted)) {
        Ok(taken) => user::write_optional(info, &taken).map(|()| taken.signal as usize),
        Err(Errno::ETIMEDOUT) => Err(Errno::EAGAIN),
        Err(errno) => Err(errno),
    }
}
