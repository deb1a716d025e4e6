//! Waiting for several descriptors: `poll`, `select` and `epoll`.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use kernel_verbs::time::Instant;
use linux_raw_sys::general as linux;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::errno::{Errno, Result, ensure};
use crate::files::{self, Description, Epoll, Event, Ready};
use crate::signals::with_mask;
use crate::system::MOST_DESCRIPTORS;
use crate::time::{self, Pair};
use crate::{user, wait};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PollFd {
    fd: i32,
    events: u16,
    found: u16,
}

pub fn dispatch(number: u32, [a, b, c, d, e, f]: [usize; 6]) -> Option<Result> {
    let select = |deadline| select(a as i32, [b, c, d], deadline);
    Some(match number {
        linux::__NR_poll => poll(a, b, in_milliseconds(c)),
        linux::__NR_ppoll => with_timeout(c, TIMESPEC, |end| with_mask(d, e, || poll(a, b, end))),
        linux::__NR_select => with_timeout(e, TIMEVAL, select),
        linux::__NR_pselect6 => user::read_optional::<[usize; 2]>(f).and_then(|mask| {
            let [mask, size] = mask.unwrap_or_default();
            with_timeout(e, TIMESPEC, |end| with_mask(mask, size, || select(end)))
        }),
        linux::__NR_epoll_create if a as i32 <= 0 => Err(Errno::EINVAL),
        linux::__NR_epoll_create => epoll_create(0),
        linux::__NR_epoll_create1 => epoll_create(a as u32),
        linux::__NR_epoll_ctl => epoll_ctl(a, b as u32, c, d).map(|()| 0),
        linux::__NR_epoll_wait => epoll_wait(a, b, c as i32, in_milliseconds(d)),
        linux::__NR_epoll_pwait => {
            with_mask(e, f, || epoll_wait(a, b, c as i32, in_milliseconds(d)))
        }
        _ => return None,
    })
}

/// A negative timeout never ends.
fn in_milliseconds(timeout: usize) -> Option<Instant> {
    u64::try_from(timeout as i32).ok().map(Duration::from_millis).map(time::after)
}

/// How a timeout is read, and how it is written.
type Format = (fn(Pair) -> Result<Duration>, fn(Duration) -> Pair);
const TIMESPEC: Format = (time::from_timespec, time::timespec);
const TIMEVAL: Format = (time::from_timeval, time::timeval);

/// Calls `wait` with the end of the timeout at `address`, and leaves there what remains of it.
fn with_timeout(
    address: usize,
    (decode, encode): Format,
    wait: impl FnOnce(Option<Instant>) -> Result,
) -> Result {
    let timeout = user::read_optional(address)?.map(decode).transpose()?;
    let deadline = timeout.map(time::after);
    let outcome = wait(deadline);
    if let Some(deadline) = deadline {
        // As on Linux, a timeout in read-only memory is no error.
        let _ = user::write(address, &encode(deadline - Instant::now()));
    }
    outcome
}

/// Waits until `count` gives more than zero, and gives that. At the deadline it gives zero.
fn until_any(deadline: Option<Instant>, mut count: impl FnMut() -> usize) -> Result {
    match wait::until(deadline, || Some(count()).filter(|&count| count > 0)) {
        Err(Errno::ETIMEDOUT) => Ok(0),
        outcome => outcome,
    }
}

fn poll(address: usize, count: usize, deadline: Option<Instant>) -> Result {
    ensure(count <= MOST_DESCRIPTORS, Errno::EINVAL)?;
    let mut entries: Vec<PollFd> = user::read_list(address, count)?;
    let outcome = until_any(deadline, || {
        for entry in &mut entries {
            let wanted = Ready::from_bits_truncate(entry.events.into()) | Ready::ALWAYS;
            entry.found = match files::get(entry.fd as usize) {
                Ok(description) => (description.object.ready() & wanted).bits() as u16,
                Err(_) if entry.fd < 0 => 0,
                Err(_) => linux::POLLNVAL as u16,
            };
        }
        entries.iter().filter(|entry| entry.found != 0).count()
    });
    user::write(address, &entries[..]).and(outcome)
}

fn select(count: i32, addresses: [usize; 3], deadline: Option<Instant>) -> Result {
    /// What makes a descriptor count as ready, for each of the three sets.
    const EVENTS: [Ready; 3] =
        [Ready::IN.union(Ready::ALWAYS), Ready::OUT.union(Ready::ERROR), Ready::URGENT];

    let count = usize::try_from(count).map_err(|_| Errno::EINVAL)?.min(MOST_DESCRIPTORS);
    let words = |address| if address == 0 { 0 } else { count.div_ceil(64) };
    let mut members: Vec<(usize, usize, Arc<Description>)> = Vec::new();
    for (set, address) in addresses.into_iter().enumerate() {
        let bits: Vec<u64> = user::read_list(address, words(address))?;
        let is_member =
            |fd: &usize| bits.get(fd / 64).is_some_and(|word| word >> (fd % 64) & 1 == 1);
        for fd in (0..count).filter(is_member) {
            members.push((set, fd, files::get(fd)?));
        }
    }

    let mut found = [[0_u64; MOST_DESCRIPTORS / 64]; 3];
    let total = until_any(deadline, || {
        let ready =
            members.iter().filter(|(set, _, it)| it.object.ready().intersects(EVENTS[*set]));
        ready.map(|&(set, fd, _)| found[set][fd / 64] |= 1 << (fd % 64)).count()
    })?;
    for (address, bits) in addresses.into_iter().zip(found) {
        user::write(address, &bits[..words(address)])?;
    }
    Ok(total)
}

fn epoll_create(flags: u32) -> Result {
    ensure(flags & !linux::EPOLL_CLOEXEC == 0, Errno::EINVAL)?;
    files::add(Epoll::default(), linux::O_RDWR | flags)
}

fn epoll_ctl(set: usize, operation: u32, fd: usize, event: usize) -> Result<()> {
    let event =
        if operation == linux::EPOLL_CTL_DEL { Event::default() } else { user::read(event)? };
    let (set, member) = (files::get(set)?, files::get(fd)?);
    ensure(!member.object.is_seekable(), Errno::EPERM)?;
    set.downcast::<Epoll>().ok_or(Errno::EINVAL)?.control(operation, fd as u32, &member, event)
}

fn epoll_wait(set: usize, address: usize, most: i32, deadline: Option<Instant>) -> Result {
    ensure(most > 0, Errno::EINVAL)?;
    let (set, mut events) =
        (files::get(set)?.downcast::<Epoll>().ok_or(Errno::EINVAL)?, Vec::new());
    let count = until_any(deadline, || {
        events = set.take(most as usize);
        events.len()
    })?;
    user::write(address, &events[..]).map(|()| count)
}
