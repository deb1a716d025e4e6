//! Hiding a pause from the thread that was paused.
//!
//! Linux restarts most system calls after a signal handler. But `poll`, `select`, `sleep` and other
//! waits fail with `EINTR`, which a program that handles no signals does not expect. The pause's
//! handler therefore carries them on.

use std::arch::naked_asm;
use std::ffi::c_long;
use std::ptr;
use std::time::{Duration, Instant};

use libc::{
    REG_R8, REG_R9, REG_R10, REG_RAX, REG_RCX, REG_RDI, REG_RDX, REG_RIP, REG_RSI,
    SYS_clock_nanosleep, SYS_epoll_pwait, SYS_epoll_wait, SYS_nanosleep, SYS_poll, SYS_ppoll,
    ucontext_t,
};
use rustix::thread::Timespec;

use super::remap::PAGE;

const INTERRUPTED: i64 = -libc::EINTR as i64;
/// What [`wait`] returns when another pause has interrupted it.
const PAUSED_AGAIN: i64 = -libc::ERESTART as i64;
const SYSCALL_BYTES: i64 = 2;
/// The length of [`wait`].
const WAIT_BYTES: usize = 29;
const SIGNAL_SET_BYTES: i64 = 8;

/// Makes sure that a system call which the pause's signal has cut short does not fail.
///
/// # Safety
/// `context` is that of the running handler, which blocks all signals.
pub(super) unsafe fn continue_system_call(context: &mut ucontext_t) {
    // SAFETY: the kernel's signal set is the first word of glibc's.
    let mask = unsafe { (&raw const context.uc_sigmask).cast::<u64>().read() };
    let has_signal_stack = context.uc_stack.ss_size != 0;
    let registers = &mut context.uc_mcontext.gregs;
    let next = registers[REG_RIP as usize];
    // The `syscall` instruction copies the address of the next one to RCX.
    if registers[REG_RAX as usize] != INTERRUPTED || registers[REG_RCX as usize] != next {
        return;
    } else if (next as usize).wrapping_sub(wait as *const () as usize) < WAIT_BYTES {
        registers[REG_RAX as usize] = PAUSED_AGAIN;
        return;
    } else if pending_signals() & !mask & !(1 << 32) != 0 {
        // One of the program's own signals would have ended the call as well.
        return;
    }
    // SAFETY: the thread has just executed the instruction before `next`.
    let Some(number) = (unsafe { number_of_call_before(next as usize) }) else { return };
    let arguments = [REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8, REG_R9];
    match Timed::of(number, arguments.map(|register| registers[register as usize])) {
        None => {
            registers[REG_RAX as usize] = number;
            registers[REG_RIP as usize] -= SYSCALL_BYTES;
        }
        // A signal stack is too small for the handlers that would run on top of this one.
        Some(_) if has_signal_stack => {}
        // SAFETY: the call has the arguments that the program gave.
        Some(call) => registers[REG_RAX as usize] = unsafe { call.finish(mask) },
    }
}

fn pending_signals() -> u64 {
    let mut pending = 0_u64;
    // SAFETY: the kernel writes one signal set, which has this size.
    unsafe { libc::syscall(libc::SYS_rt_sigpending, &mut pending, SIGNAL_SET_BYTES) };
    pending
}

/// The kernel does not tell a handler which call it has interrupted. glibc's wrappers load the number
/// just before, so this reads their code.
///
/// # Safety
/// A `syscall` instruction ends at `next`.
unsafe fn number_of_call_before(next: usize) -> Option<c_long> {
    let mut code = [0_u8; 11];
    // An earlier page may be absent, so the kernel copies what crosses into one.
    if next % PAGE >= code.len() {
        // SAFETY: the bytes lie in the page of the instruction, and x86-64 code is readable.
        code = unsafe { ptr::with_exposed_provenance::<[u8; 11]>(next - code.len()).read() };
    } else {
        let local = libc::iovec { iov_base: code.as_mut_ptr().cast(), iov_len: code.len() };
        let remote = libc::iovec { iov_base: ptr::without_provenance_mut(next - 11), ..local };
        let process = rustix::process::getpid().as_raw_pid().into();
        let (local, remote) = (&raw const local as i64, &raw const remote as i64);
        // SAFETY: the kernel writes only `code`.
        unsafe { wait(&[process, local, 1, remote, 1, 0], libc::SYS_process_vm_readv) };
    }
    match code {
        // mov eax, NUMBER; syscall
        [.., 0xb8, low, high, 0, 0, 0x0f, 0x05]
        // mov eax, NUMBER; mov edi, [rsp + OFFSET]; syscall
        | [0xb8, low, high, 0, 0, 0x8b, 0x7c, 0x24, _, 0x0f, 0x05] => {
            let number = u16::from_le_bytes([low, high]).into();
            // It has closed the descriptor even so.
            (number != libc::SYS_close).then_some(number)
        }
        _ => None,
    }
}

/// A call whose timeout would begin anew if it were made again, so that frequent pauses could keep it
/// from ever ending. The handler waits in its place, and counts the time across further pauses.
enum Timed {
    Poll { fds: i64, count: i64, timeout: Duration },
    Epoll { fd: i64, events: i64, count: i64, timeout: Duration, mask: i64 },
    Sleep { length: *const Timespec, left: *mut Timespec },
}

impl Timed {
    fn of(number: c_long, [a, b, c, d, e, _]: [i64; 6]) -> Option<Self> {
        let milliseconds = |word| u64::try_from(word as i32).ok().map(Duration::from_millis);
        let sleep = |length: i64, left: i64| {
            let [length, left] = [length, left].map(|at| ptr::with_exposed_provenance_mut(at as _));
            // Where both are one, the kernel has already shortened the sleep.
            (length != left).then_some(Self::Sleep { length, left })
        };
        let epoll = |mask| {
            Some(Self::Epoll { fd: a, events: b, count: c, timeout: milliseconds(d)?, mask })
        };
        #[expect(non_upper_case_globals, reason = "libc's names")]
        match number {
            SYS_poll => Some(Self::Poll { fds: a, count: b, timeout: milliseconds(c)? }),
            SYS_epoll_wait => epoll(0),
            SYS_epoll_pwait => epoll(e),
            SYS_nanosleep => sleep(a, b),
            SYS_clock_nanosleep if b as i32 & libc::TIMER_ABSTIME == 0 => sleep(c, d),
            _ => None,
        }
    }

    /// Waits with the program's signal `mask`, and returns the call's result.
    ///
    /// # Safety
    /// The pointers are those that the program gave to the call.
    unsafe fn finish(self, mask: u64) -> i64 {
        let own_mask = &raw const mask as i64;
        let poll = |fds, count, timeout: &mut Timespec| loop {
            let arguments = [fds, count, &raw mut *timeout as i64, own_mask, SIGNAL_SET_BYTES, 0];
            // SAFETY: the kernel writes the program's array, and lowers `timeout` as time passes.
            match unsafe { wait(&arguments, SYS_ppoll) } {
                PAUSED_AGAIN => {}
                result => return result,
            }
        };
        match self {
            Self::Poll { fds, count, timeout } => {
                poll(fds, count, &mut timeout.try_into().unwrap_or_default())
            }
            Self::Epoll { fd, events, count, timeout, mask } => {
                let (end, mask) =
                    (Instant::now() + timeout, if mask == 0 { own_mask } else { mask });
                loop {
                    let left = end.duration_since(Instant::now()).as_micros().div_ceil(1000) as i64;
                    let arguments = [fd, events, count, left, mask, SIGNAL_SET_BYTES];
                    // SAFETY: the kernel writes only the program's array.
                    match unsafe { wait(&arguments, SYS_epoll_pwait) } {
                        PAUSED_AGAIN => {}
                        result => return result,
                    }
                }
            }
            Self::Sleep { length, left } => {
                // SAFETY: the kernel has just read `length`, and has written `left` unless it is null.
                let mut timeout = unsafe { if left.is_null() { *length } else { *left } };
                let result = poll(0, 0, &mut timeout);
                if !left.is_null() {
                    // SAFETY: the program gave it to be written.
                    unsafe { left.write(timeout) };
                }
                result
            }
        }
    }
}

/// Makes a system call at an address that a nested handler can recognise. It describes its frame,
/// because the thread may be cancelled here.
///
/// # Safety
/// As for the system call.
#[unsafe(naked)]
unsafe extern "C" fn wait(arguments: &[i64; 6], number: c_long) -> i64 {
    naked_asm!(
        ".cfi_startproc",
        "mov rax, rsi",
        "mov rsi, [rdi + 8]",
        "mov rdx, [rdi + 16]",
        "mov r10, [rdi + 24]",
        "mov r8, [rdi + 32]",
        "mov r9, [rdi + 40]",
        "mov rdi, [rdi]",
        "syscall",
        "ret",
        ".cfi_endproc",
    )
}
