//! Linux's structures for signals, as they are on x86-64.

use alloc::format;
use alloc::string::String;

use linux_raw_sys::general as linux;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::program::{PID, USER};

/// A set of signals. Bit 0 stands for signal 1.
pub type Set = u64;

pub const fn bit(signal: u32) -> Set {
    1 << (signal - 1)
}

/// These cannot be blocked, caught or ignored.
pub const UNBLOCKABLE: Set = bit(linux::SIGKILL) | bit(linux::SIGSTOP);
/// By default these do nothing. Some would stop a process, but here nobody could continue it.
const HARMLESS: Set = bit(linux::SIGCHLD)
    | bit(linux::SIGURG)
    | bit(linux::SIGWINCH)
    | bit(linux::SIGCONT)
    | bit(linux::SIGSTOP)
    | bit(linux::SIGTSTP)
    | bit(linux::SIGTTIN)
    | bit(linux::SIGTTOU);

pub fn is_signal(number: u32) -> bool {
    (1..=Set::BITS).contains(&number)
}

pub fn name(signal: u32) -> String {
    const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM \
                         STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
    let name = NAMES.split(' ').nth(signal as usize - 1);
    name.map_or_else(|| format!("signal {signal}"), |name| format!("SIG{name}"))
}

/// Whom a signal is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Any thread that does not block it.
    Process,
    Thread(u32),
}

/// `siginfo_t`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Info {
    pub signal: u32,
    errno: i32,
    /// What caused it.
    pub code: i32,
    padding: u32,
    /// The sender's process and user; or a timer and its overruns; or the halves of an address.
    pub origin: [u32; 2],
    /// What the sender attached.
    pub value: u64,
    unused: [u64; 12],
}

impl Info {
    pub const fn new(signal: u32, code: i32) -> Self {
        Self { signal, errno: 0, code, padding: 0, origin: [0; 2], value: 0, unused: [0; _] }
    }

    /// A signal that the program sends to itself.
    pub fn from_program(signal: u32, code: i32) -> Self {
        Self { origin: [PID, USER], ..Self::new(signal, code) }
    }

    pub fn from_timer(signal: u32, timer: i32, value: u64) -> Self {
        Self { origin: [timer as u32, 0], value, ..Self::new(signal, linux::SI_TIMER) }
    }

    pub fn from_fault(signal: u32, code: u32, address: usize) -> Self {
        Self { origin: [address as u32, (address >> 32) as u32], ..Self::new(signal, code as i32) }
    }
}

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Action {
    pub handler: usize,
    pub flags: u64,
    /// Where the handler returns to. The code there calls `rt_sigreturn`.
    pub restorer: usize,
    /// What is blocked while the handler runs.
    pub mask: Set,
}

impl Action {
    pub const DEFAULT: Self = Self { handler: 0, flags: 0, restorer: 0, mask: 0 };
    const IGNORE: usize = 1;

    pub fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }

    pub fn has_handler(&self) -> bool {
        self.handler > Self::IGNORE
    }

    pub fn ignores(&self, signal: u32) -> bool {
        self.handler == Self::IGNORE || !self.has_handler() && HARMLESS & bit(signal) != 0
    }
}

/// `stack_t`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AlternateStack {
    pub start: usize,
    pub flags: u32,
    padding: u32,
    /// Zero if there is none.
    pub length: usize,
}

impl AlternateStack {
    pub fn holds(&self, stack_pointer: usize) -> bool {
        stack_pointer > self.start && stack_pointer - self.start <= self.length
    }

    /// The same, with the flags that describe it to a thread at `stack_pointer`.
    pub fn seen_from(self, stack_pointer: usize) -> Self {
        let flags = match self.length {
            0 => linux::SS_DISABLE,
            _ if self.holds(stack_pointer) => linux::SS_ONSTACK,
            _ => 0,
        };
        Self { flags, padding: 0, ..self }
    }
}
