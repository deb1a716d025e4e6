//! Holding all other threads still.
//!
//! Each is sent a signal, and waits in the handler without writing to any of the program's memory.
//! Write-protecting the pages would not do: a fault kills a thread that blocks `SIGSEGV` or whose
//! stack is among the pages, and a system call that writes to them fails.
//!
//! The signal is the one that glibc reserves for `setuid`. So no program blocks or handles it, and
//! debuggers pass it on silently. A paused thread may hold any lock, so whoever pauses the others
//! must not allocate.

use std::arch::asm;
use std::ffi::{c_int, c_void};
use std::io::Write;
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};
use std::{fmt, ptr};

use rustix::fs::{Mode, OFlags, RawDir, open};
use rustix::io::Errno;
use rustix::process::getpid;
use rustix::thread::{Timespec, futex, gettid};

use super::remap::{BlockedSignals, Scratch, explain};
use super::restart;

/// glibc's `SIGSETXID`.
pub(super) const SIGNAL: c_int = 33;
/// Linux has no larger thread id.
const THREAD_IDS: usize = (4 << 20) + 1;
const TIMEOUT: Duration = Duration::from_secs(5);
/// A thread that ends instead of pausing wakes nobody, and is noticed after this long.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
const SA_RESTORER: u64 = 0x0400_0000;

/// What the threads tell each other. It has a mapping to itself, which is never pinned.
#[repr(C)]
struct Board {
    /// Odd during a pause, and then the number of that pause.
    phase: AtomicU32,
    /// Rises whenever a thread has paused.
    arrivals: AtomicU32,
    /// By thread id: the number of the pause that it was last sent, or one more once it has paused.
    threads: [AtomicU32; THREAD_IDS],
}

static BOARD: OnceLock<&Board> = OnceLock::new();
/// glibc's handler, which gets the signals that are not ours.
static GLIBC_HANDLER: OnceLock<Handler> = OnceLock::new();
/// Gets the signals of a timer whose value is [`mark`].
pub(super) static TIMER_HANDLER: OnceLock<fn(&libc::ucontext_t)> = OnceLock::new();

type Handler = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// The kernel's `struct sigaction`. glibc's `sigaction` refuses this signal.
#[derive(Default)]
#[repr(C)]
struct Action {
    handler: usize,
    flags: u64,
    restorer: usize,
    mask: u64,
}

/// The kernel's `siginfo_t`, as `sigqueue` fills it.
#[repr(C)]
struct QueuedSignal {
    number: c_int,
    errno: c_int,
    code: c_int,
    sender: [u32; 3],
    value: *const c_void,
    rest: [u64; 12],
}

/// Why the threads could not be paused.
#[derive(Clone, Copy, Debug)]
pub(super) enum PauseError {
    NoAnswer(u32),
    ForeignThreads,
    System(Errno),
}

impl From<Errno> for PauseError {
    fn from(errno: Errno) -> Self {
        Self::System(errno)
    }
}

impl fmt::Display for PauseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NoAnswer(thread) => write!(
                f,
                "thread {thread} did not pause within {TIMEOUT:?}, and could lose what it writes: \
                 it blocks signal {SIGNAL}, or the kernel holds it"
            ),
            Self::ForeignThreads => {
                write!(f, "the threads cannot be paused, because glibc did not start them")
            }
            Self::System(errno) => f.write_str(&explain(errno)),
        }
    }
}

/// The value that tells our signals from others.
pub(super) fn mark() -> *mut c_void {
    (&raw const BOARD).cast_mut().cast()
}

/// All other threads are paused until this is dropped.
pub(super) struct Pause(Option<&'static Board>);

impl Pause {
    /// One thread at a time may call this. It has blocked its signals, because a handler that ran
    /// during the pause might wait for a paused thread.
    pub fn begin(_: &BlockedSignals) -> Result<Self, PauseError> {
        let mut is_alone = true;
        for_other_threads(|_| {
            is_alone = false;
            Ok(())
        })?;
        if is_alone {
            return Ok(Self(None));
        }
        let board = board()?;
        install_handler()?;
        let (phase, pause) = (board.phase.fetch_add(1, SeqCst).wrapping_add(1), Self(Some(board)));
        let began = Instant::now();
        // A thread may start another before it pauses, so this ends only with a list that is all
        // paused.
        loop {
            let (arrivals, mut running, mut last) = (board.arrivals.load(Acquire), 0, 0);
            for_other_threads(|thread| {
                let state = &board.threads[thread as usize];
                let known = state.load(Acquire);
                if known == phase.wrapping_add(1) {
                    return Ok(());
                } else if known != phase {
                    state.store(phase, Relaxed);
                    send_signal(thread)?;
                }
                (running, last) = (running + 1, thread);
                Ok(())
            })?;
            if running == 0 {
                return Ok(pause);
            } else if began.elapsed() > TIMEOUT {
                return Err(PauseError::NoAnswer(last));
            }
            board.wait_for_arrivals(arrivals, running);
        }
    }

    /// Whether there are other threads.
    pub fn holds_threads(&self) -> bool {
        self.0.is_some()
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        if let Some(board) = self.0 {
            board.phase.fetch_add(1, SeqCst);
            let _ = futex::wake(&board.phase, futex::Flags::PRIVATE, i32::MAX as u32);
        }
    }
}

impl Board {
    fn wait_for_arrivals(&self, before: u32, count: u32) {
        loop {
            let now = self.arrivals.load(Acquire);
            let wait = || futex::wait(&self.arrivals, futex::Flags::PRIVATE, now, Some(&NAP));
            if now.wrapping_sub(before) >= count || wait() == Err(Errno::TIMEDOUT) {
                return;
            }
        }
    }

    /// Pauses the calling thread, if a pause is under way.
    fn wait(&self) {
        let phase = self.phase.load(Acquire);
        if phase.is_multiple_of(2) {
            return;
        }
        let state = &self.threads[gettid().as_raw_pid() as usize];
        // From the first instruction on, this thread's stack may be moved. Compiled code might write
        // to it.
        // SAFETY: this changes only two atomics, and the futex calls only read theirs.
        unsafe {
            asm!(
                "mov dword ptr [{state}], {paused:e}",
                "lock inc dword ptr [rdi]",
                "mov eax, {futex}",
                "syscall",
                "mov rdi, {phase_word}",
                "mov esi, {wait}",
                "mov edx, {phase:e}",
                "2:",
                "mov eax, {futex}",
                "syscall",
                "cmp dword ptr [rdi], edx",
                "je 2b",
                state = in(reg) state.as_ptr(),
                paused = in(reg) phase.wrapping_add(1),
                phase_word = in(reg) self.phase.as_ptr(),
                phase = in(reg) phase,
                futex = const libc::SYS_futex,
                wait = const libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG,
                inout("rdi") self.arrivals.as_ptr() => _,
                inout("rsi") libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG => _,
                inout("rdx") 1 => _,
                in("r10") 0_usize,
                out("rax") _,
                out("rcx") _,
                out("r11") _,
                options(nostack),
            );
        }
    }
}

fn board() -> Result<&'static Board, Errno> {
    if let Some(board) = BOARD.get() {
        return Ok(board);
    }
    let memory = std::mem::ManuallyDrop::new(Scratch::zeroed(size_of::<Board>())?);
    // SAFETY: zeros are a valid board, and the mapping is never removed.
    Ok(BOARD.get_or_init(|| unsafe { &*memory.start().cast() }))
}

/// Calls `visit` with the id of each other thread that can still run.
fn for_other_threads(mut visit: impl FnMut(u32) -> Result<(), Errno>) -> Result<(), Errno> {
    let tasks = open(c"/proc/self/task", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let mut buffer = [MaybeUninit::uninit(); 2048];
    let (mut entries, mut is_listed) = (RawDir::new(tasks, &mut buffer), false);
    let [this, main] = [gettid(), getpid()].map(|id| id.as_raw_pid() as u32);
    while let Some(entry) = entries.next() {
        match entry?.file_name().to_str().ok().and_then(|name| name.parse().ok()) {
            Some(thread) if thread == this => is_listed = true,
            Some(thread) if thread != main || !has_ended(main) => visit(thread)?,
            _ => {}
        }
    }
    // A list can break off at a thread that has just ended. The caller has seen that one, and so
    // asks again. But the `/proc` of another PID namespace never has this thread.
    let own = || open(ProcPath::of_status(this).as_bytes(), OFlags::CLOEXEC, Mode::empty());
    if is_listed { Ok(()) } else { own().map(drop) }
}

/// A path that is formatted without allocating.
struct ProcPath([u8; 48], usize);

impl ProcPath {
    fn of_status(thread: u32) -> Self {
        let mut bytes = [0; 48];
        let mut rest = &mut bytes[..];
        let _ = write!(rest, "/proc/self/task/{thread}/stat");
        let unused = rest.len();
        Self(bytes, bytes.len() - unused)
    }

    fn as_bytes(&self) -> &[u8] {
        &self.0[..self.1]
    }
}

/// A main thread that has ended stays on the list, as a zombie.
fn has_ended(thread: u32) -> bool {
    let mut status = [0; 64];
    let length = open(ProcPath::of_status(thread).as_bytes(), OFlags::CLOEXEC, Mode::empty())
        .and_then(|file| rustix::io::read(file, &mut status));
    // The state follows the thread's name, which is in parentheses and may contain any.
    let after_name = status[..length.unwrap_or(0)].rsplit(|&byte| byte == b')').next();
    after_name.is_some_and(|rest| rest.starts_with(b" Z"))
}

fn send_signal(thread: u32) -> Result<(), Errno> {
    let (number, code, value) = (SIGNAL, libc::SI_QUEUE, mark().cast_const());
    let info = QueuedSignal { number, errno: 0, code, sender: [0; _], value, rest: [0; _] };
    let process = getpid().as_raw_pid();
    // SAFETY: the kernel only reads `info`, which has the size of a `siginfo_t`.
    let result =
        unsafe { libc::syscall(libc::SYS_rt_tgsigqueueinfo, process, thread, SIGNAL, &info) };
    match Errno::from_io_error(&std::io::Error::last_os_error()) {
        Some(errno) if result != 0 && errno != Errno::SRCH => Err(errno),
        _ => Ok(()),
    }
}

fn install_handler() -> Result<(), PauseError> {
    let (mut old, handler) = (Action::default(), on_signal as Handler as usize);
    // SAFETY: the kernel only writes `old`.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, SIGNAL, ptr::null::<Action>(), &mut old, 8) };
    if old.handler == handler {
        return Ok(());
    } else if old.handler <= libc::SIG_IGN || old.flags & SA_RESTORER == 0 {
        return Err(PauseError::ForeignThreads);
    }
    // SAFETY: glibc installs a function of this type, with `SA_SIGINFO`.
    GLIBC_HANDLER.get_or_init(|| unsafe { std::mem::transmute::<usize, Handler>(old.handler) });
    let flags = (libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK) as u64 | SA_RESTORER;
    let new = Action { handler, flags, restorer: old.restorer, mask: u64::MAX };
    // SAFETY: the kernel only reads `new`, whose handler suits its flags.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, SIGNAL, &new, ptr::null::<Action>(), 8) };
    Ok(())
}

unsafe extern "C" fn on_signal(number: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both for this thread alone. Every `siginfo_t` has room for a value.
    let (code, value, interrupted) =
        unsafe { ((*info).si_code, (*info).si_value().sival_ptr, &mut *context.cast()) };
    match code {
        libc::SI_QUEUE if value == mark() => _ = BOARD.get().inspect(|board| board.wait()),
        libc::SI_TIMER if value == mark() => _ = TIMER_HANDLER.get().inspect(|on| on(interrupted)),
        _ => {
            // SAFETY: it gets what the kernel would have given it.
            GLIBC_HANDLER.get().inspect(|handler| unsafe { handler(number, info, context) });
            return;
        }
    }
    // SAFETY: this is the context that the signal has interrupted, and all signals are blocked.
    unsafe { restart::continue_system_call(interrupted) };
}
