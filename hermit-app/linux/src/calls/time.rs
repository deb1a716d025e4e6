//! The calls that read clocks, sleep and set timers.

use core::time::Duration;

use kernel_verbs::time::Instant;
use linux_raw_sys::general as linux;
use zerocopy::{FromBytes, IntoBytes};

use crate::errno::{Errno, Result, ensure};
use crate::files::{self, TimerFd};
use crate::signals::{Info, Target, is_signal};
use crate::time::{self, Clock, Pair, timespec, timeval};
use crate::timers::{self, Timer};
use crate::{thread, user, wait};

/// The part of `struct sigevent` that has a meaning.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Notification {
    value: u64,
    signal: u32,
    how: u32,
    thread: u32,
    padding: u32,
}

pub fn dispatch(number: u32, [a, b, c, d, ..]: [usize; 6]) -> Option<Result> {
    let outcome = match number {
        linux::__NR_clock_gettime => {
            Clock::new(a).and_then(|clock| user::write(b, &timespec(clock.now())))
        }
        linux::__NR_clock_getres => {
            Clock::new(a).and_then(|_| user::write_optional::<Pair>(b, &[0, 1]))
        }
        linux::__NR_gettimeofday => user::write_optional(a, &timeval(Clock::Real.now()))
            .and(user::write_optional(b, &[0_i32; 2])),
        linux::__NR_time => {
            let now = Clock::Real.now().as_secs() as usize;
            return Some(user::write_optional(a, &now).map(|()| now));
        }
        linux::__NR_times => return Some(times(a)),
        linux::__NR_getrusage => getrusage(a as i32, b),
        linux::__NR_nanosleep => sleep(linux::CLOCK_MONOTONIC as usize, 0, a, b),
        linux::__NR_clock_nanosleep => sleep(a, b as u32, c, d),
        linux::__NR_alarm => return Some(Ok(alarm(a as u32))),
        linux::__NR_setitimer => setitimer(a as u32, b, c),
        linux::__NR_getitimer => getitimer(a as u32, b),
        linux::__NR_timer_create => timer_create(a, b, c),
        linux::__NR_timer_settime => timer_settime(a as i32, b as u32, c, d),
        linux::__NR_timer_gettime => timers::with_created(a as i32, |timer| timer.setting())
            .and_then(|setting| user::write(b, &setting.map(timespec))),
        linux::__NR_timer_getoverrun => {
            return Some(timers::with_created(a as i32, |timer| {
                timer.overruns.min(i32::MAX as u32) as usize
            }));
        }
        linux::__NR_timer_delete => timers::delete(a as i32),
        linux::__NR_timerfd_create => return Some(timerfd_create(a, b as u32)),
        linux::__NR_timerfd_settime => timerfd_settime(a, b as u32, c, d),
        linux::__NR_timerfd_gettime => with_timerfd(a, |timer| timer.setting())
            .and_then(|setting| user::write(b, &setting.map(timespec))),
        _ => return None,
    };
    Some(outcome.map(|()| 0))
}

fn times(address: usize) -> Result {
    let ticks =
        |clock: Clock| clock.now().as_millis() as usize * time::CLOCK_TICKS_PER_SECOND / 1000;
    user::write_optional(address, &[ticks(Clock::Process), 0, 0, 0])?;
    Ok(ticks(Clock::Monotonic))
}

/// Of `struct rusage`, only the time in user mode is counted.
fn getrusage(who: i32, address: usize) -> Result<()> {
    let mut usage = [Pair::default(); 9];
    match who as u32 {
        linux::RUSAGE_SELF => usage[0] = timeval(Clock::Process.now()),
        linux::RUSAGE_THREAD => usage[0] = timeval(Clock::Thread(thread::current().id).now()),
        _ => ensure(who == linux::RUSAGE_CHILDREN, Errno::EINVAL)?,
    }
    user::write(address, &usage)
}

fn deadline(clock: Clock, flags: u32, time: Duration) -> Instant {
    if flags & linux::TIMER_ABSTIME != 0 { clock.instant_of(time) } else { time::after(time) }
}

fn sleep(clock: usize, flags: u32, time: usize, remaining: usize) -> Result<()> {
    let end = deadline(Clock::for_waiting(clock)?, flags, time::read_timespec(time)?);
    if wait::alone(Some(end), || None::<()>) == Err(Errno::ETIMEDOUT) {
        return Ok(());
    }
    if flags & linux::TIMER_ABSTIME == 0 {
        user::write_optional(remaining, &timespec(end - Instant::now()))?;
    }
    Err(Errno::EINTR)
}

/// Sets the alarm, or stops it if `time` is zero. Gives its former setting.
fn set_alarm(time: Duration, interval: Duration) -> [Duration; 2] {
    timers::with_alarm(|alarm| alarm.set((!time.is_zero()).then(|| time::after(time)), interval))
}

/// Gives the seconds that were left, rounded, but 0 only if no alarm was set.
fn alarm(seconds: u32) -> usize {
    let [_, left] = set_alarm(Duration::from_secs(seconds.into()), Duration::ZERO);
    ((left + Duration::from_millis(500)).as_secs() as usize).max((!left.is_zero()).into())
}

fn setitimer(which: u32, new: usize, old: usize) -> Result<()> {
    ensure(which == linux::ITIMER_REAL, Errno::EINVAL)?;
    let [interval, time] =
        user::read_optional::<[Pair; 2]>(new)?.unwrap_or_default().map(time::from_timeval);
    user::write_optional(old, &set_alarm(time?, interval?).map(timeval))
}

fn getitimer(which: u32, address: usize) -> Result<()> {
    ensure(which == linux::ITIMER_REAL, Errno::EINVAL)?;
    user::write(address, &timers::with_alarm(|alarm| alarm.setting()).map(timeval))
}

fn timer_create(clock: usize, notification: usize, id_address: usize) -> Result<()> {
    let (clock, notification) = (Clock::for_waiting(clock)?, user::read_optional(notification)?);
    timers::create(|id| {
        let signal = match notification {
            None => Some((Target::Process, Info::from_timer(linux::SIGALRM, id, id as u64))),
            Some(Notification { how: linux::SIGEV_NONE, .. }) => None,
            Some(Notification { value, signal, how, thread, .. }) => {
                let target = match how {
                    linux::SIGEV_SIGNAL => Target::Process,
                    linux::SIGEV_THREAD_ID if thread::find(thread).is_some() => {
                        Target::Thread(thread)
                    }
                    _ => return Err(Errno::EINVAL),
                };
                ensure(is_signal(signal), Errno::EINVAL)?;
                Some((target, Info::from_timer(signal, id, value)))
            }
        };
        user::write(id_address, &id)?;
        Ok(Timer::new(clock, signal))
    })
}

/// What sets a timer to the `itimerspec` at `address`, and gives its former setting.
fn setter(flags: u32, address: usize) -> Result<impl FnOnce(&mut Timer) -> [Duration; 2]> {
    let [interval, time] = user::read::<[Pair; 2]>(address)?.map(time::from_timespec);
    let (interval, time) = (interval?, time?);
    Ok(move |timer: &mut Timer| {
        timer.set((!time.is_zero()).then(|| deadline(timer.clock, flags, time)), interval)
    })
}

fn timer_settime(id: i32, flags: u32, new: usize, old: usize) -> Result<()> {
    user::write_optional(old, &timers::with_created(id, setter(flags, new)?)?.map(timespec))
}

fn timerfd_create(clock: usize, flags: u32) -> Result {
    ensure(flags & !linux::TFD_CREATE_FLAGS == 0, Errno::EINVAL)?;
    let clock = Clock::for_waiting(clock).map_err(|_| Errno::EINVAL)?;
    files::add(TimerFd::new(clock), linux::O_RDWR | flags)
}

fn with_timerfd<T>(fd: usize, act: impl FnOnce(&mut Timer) -> T) -> Result<T> {
    let timer = files::get(fd)?.downcast::<TimerFd>().ok_or(Errno::EINVAL)?;
    Ok(act(&mut timer.timer.lock()))
}

fn timerfd_settime(fd: usize, flags: u32, new: usize, old: usize) -> Result<()> {
    user::write_optional(old, &with_timerfd(fd, setter(flags, new)?)?.map(timespec))
}
