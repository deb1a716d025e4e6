//! The calls about the process and the machine.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use hermit_app::eprintln;
use linux_raw_sys::general as linux;

use crate::errno::{Errno, Result, ensure};
use crate::program::{self, PID, USER};
use crate::system::{LIMITS, fill_random};
use crate::time::Clock;
use crate::{exit, memory, user};

pub fn dispatch(number: u32, [a, b, c, d, ..]: [usize; 6]) -> Option<Result> {
    Some(match number {
        linux::__NR_exit_group => exit::with_status(a as u8),
        linux::__NR_getpid | linux::__NR_getpgrp => Ok(PID as usize),
        linux::__NR_getpgid | linux::__NR_getsid => this_process(a).map(|()| PID as usize),
        linux::__NR_getppid => Ok(1),
        linux::__NR_getuid | linux::__NR_geteuid | linux::__NR_getgid | linux::__NR_getegid => {
            Ok(USER as usize)
        }
        linux::__NR_getresuid | linux::__NR_getresgid => {
            [a, b, c].into_iter().try_for_each(|id| user::write(id, &USER)).map(|()| 0)
        }
        linux::__NR_getgroups => Ok(0),
        linux::__NR_uname => uname(a),
        linux::__NR_sysinfo => sysinfo(a),
        linux::__NR_getrandom => getrandom(a, b, c as u32),
        linux::__NR_getrlimit => prlimit(0, a, 0, b),
        linux::__NR_setrlimit => prlimit(0, a, b, 0),
        linux::__NR_prlimit64 => prlimit(a, b, c, d),
        linux::__NR_wait4 | linux::__NR_waitid => Err(Errno::ECHILD),
        linux::__NR_fork | linux::__NR_vfork | linux::__NR_clone => refuse_process("fork"),
        linux::__NR_execve | linux::__NR_execveat => refuse_process("execve"),
        _ => return None,
    })
}

fn this_process(id: usize) -> Result<()> {
    ensure(matches!(id as u32, 0 | PID), Errno::ESRCH)
}

fn refuse_process(call: &str) -> Result {
    static IS_EXPLAINED: AtomicBool = AtomicBool::new(false);

    if !IS_EXPLAINED.swap(true, Relaxed) {
        eprintln!(
            "warning: {} called {call}, which fails because a unikernel is one process; \
             run it with --guest process",
            program::name()
        );
    }
    Err(Errno::ENOSYS)
}

fn uname(address: usize) -> Result {
    let fields = ["Linux", "univerbs", "6.1.0", env!("CARGO_PKG_VERSION"), "x86_64", "(none)"];
    let pad = |text: &str| {
        let mut field = [0_u8; 65];
        field[..text.len()].copy_from_slice(text.as_bytes());
        field
    };
    user::write(address, &fields.map(pad)).map(|()| 0)
}

fn sysinfo(address: usize) -> Result {
    // The words of `struct sysinfo` that are not zero.
    const UPTIME: usize = 0;
    const TOTAL_RAM: usize = 4;
    const FREE_RAM: usize = 5;
    const PROCESSES: usize = 10;
    const MEMORY_UNIT: usize = 13;

    let mut info = [0_u64; 14];
    info[UPTIME] = Clock::Monotonic.now().as_secs();
    (info[TOTAL_RAM], info[FREE_RAM]) = (memory::total_bytes(), memory::free_bytes());
    (info[PROCESSES], info[MEMORY_UNIT]) = (1, 1);
    user::write(address, &info).map(|()| 0)
}

fn getrandom(address: usize, length: usize, flags: u32) -> Result {
    const PIECE_BYTES: usize = 4096;

    let known = linux::GRND_NONBLOCK | linux::GRND_RANDOM | linux::GRND_INSECURE;
    ensure(flags & !known == 0, Errno::EINVAL)?;
    for done in (0..length).step_by(PIECE_BYTES) {
        let piece = &mut [0; PIECE_BYTES][..PIECE_BYTES.min(length - done)];
        fill_random(piece)?;
        user::write_bytes(address.wrapping_add(done), piece)?;
    }
    Ok(length)
}

fn prlimit(process: usize, resource: usize, new: usize, old: usize) -> Result {
    let new: Option<[u64; 2]> = user::read_optional(new)?;
    this_process(process)?;
    let mut limits = LIMITS.lock();
    let limit = limits.get_mut(resource as u32 as usize).ok_or(Errno::EINVAL)?;
    let former = *limit;
    if let Some([soft, hard]) = new {
        ensure(soft <= hard, Errno::EINVAL)?;
        ensure(hard <= former[1], Errno::EPERM)?;
        *limit = [soft, hard];
    }
    user::write_optional(old, &former).map(|()| 0)
}
