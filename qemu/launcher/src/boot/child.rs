//! Child processes that cannot outlive the launcher.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, thread};

use rustix::io::{Errno, FdFlags, fcntl_setfd, retry_on_intr};
use rustix::process::{
    PTracer, Pid, Signal, WaitId, WaitIdOptions, getpid, getppid, kill_process,
    set_parent_process_death_signal, set_ptracer, waitid,
};

/// Killed when dropped, and by Linux when the thread that started it dies.
pub struct Child(Mutex<std::process::Child>);

impl Child {
    /// Starts `command` with `inherited` open under the same numbers.
    pub fn spawn(mut command: Command, inherited: &[BorrowedFd<'_>]) -> io::Result<Self> {
        // In a group of its own the child misses the terminal's Ctrl-C, and can end in order.
        command.process_group(0);
        Self::spawn_in_this_group(command, inherited)
    }

    /// As [`spawn`](Self::spawn), for a child that shares the terminal with the launcher.
    pub fn spawn_in_this_group(
        mut command: Command,
        inherited: &[BorrowedFd<'_>],
    ) -> io::Result<Self> {
        let inherited: Vec<RawFd> = inherited.iter().map(AsRawFd::as_raw_fd).collect();
        let launcher = getpid();
        let prepare = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            if getppid() != Some(launcher) {
                return Err(Errno::SRCH.into());
            }
            for &fd in &inherited {
                // SAFETY: the caller's borrows last until `spawn` returns.
                fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::empty())?;
            }
            Ok(())
        };
        // SAFETY: `prepare` only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(prepare) }.spawn().map(|child| Self(child.into()))
    }

    /// After [`trap_at_start`]: leaves the child stopped at its first instruction, for a debugger.
    pub fn hand_over_to_debugger(&self) -> io::Result<()> {
        let pid = Pid::from_child(&self.lock());
        retry_on_intr(|| waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED))?;
        // SAFETY: this request touches no memory.
        checked(unsafe {
            libc::ptrace(libc::PTRACE_DETACH, pid.as_raw_pid(), 0_usize, libc::SIGSTOP as usize)
        })
    }

    /// Sends `signal` to each of the child's threads.
    pub fn signal_threads(&self, signal: i32) {
        let id = self.id();
        for thread in fs::read_dir(format!("/proc/{id}/task")).into_iter().flatten().flatten() {
            if let Ok(thread) = thread.file_name().to_string_lossy().parse::<i32>() {
                // SAFETY: the call touches no memory.
                unsafe { libc::syscall(libc::SYS_tgkill, id, thread, signal) };
            }
        }
    }

    /// Kills the child unless it is ending already, and gives its status.
    pub fn end(&self) -> io::Result<ExitStatus> {
        let mut child = self.lock();
        child.kill()?;
        child.wait()
    }

    pub fn id(&self) -> u32 {
        self.lock().id()
    }

    pub fn try_wait(&self) -> io::Result<Option<ExitStatus>> {
        self.lock().try_wait()
    }

    /// Does nothing once the child has ended, when its id may be another's.
    pub fn signal(&self, signal: Signal) {
        let mut child = self.lock();
        if matches!(child.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&child), signal);
        }
    }

    /// Stops the child, and waits up to a second for all its threads to stand still.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        let (child, options) = (self.lock(), WaitIdOptions::STOPPED | WaitIdOptions::NOHANG);
        for _ in 0..1000 {
            if !matches!(waitid(WaitId::Pid(Pid::from_child(&child)), options), Ok(None)) {
                break;
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn lock(&self) -> MutexGuard<'_, std::process::Child> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Makes the child of `command` stop once it has loaded its program, and lets any of this user's
/// processes debug it.
pub fn trap_at_start(command: &mut Command) {
    let prepare = || {
        // It fails on a kernel without Yama, which has no such limit.
        let _ = set_ptracer(PTracer::Any);
        // SAFETY: this request touches no memory.
        checked(unsafe { libc::ptrace(libc::PTRACE_TRACEME, 0, 0_usize, 0_usize) })
    };
    // SAFETY: `prepare` only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(prepare) };
}

fn checked(result: libc::c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The counter that a child's clock is made of. A VM's runs at the same rate.
pub fn read_time_stamp() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
