//! The few Linux system calls that a process guest makes. The usual crates for this gain `std`
//! as soon as another package of the same workspace asks for it.

use core::time::Duration;

pub(super) const READ: usize = 0;
pub(super) const WRITE: usize = 1;
pub(super) const MMAP: usize = 9;
pub(super) const MUNMAP: usize = 11;
pub(super) const SIGACTION: usize = 13;
pub(super) const PREAD: usize = 17;
pub(super) const PWRITE: usize = 18;
pub(super) const SCHED_YIELD: usize = 24;
pub(super) const CLONE: usize = 56;
pub(super) const EXIT: usize = 60;
pub(super) const SIGALTSTACK: usize = 131;
pub(super) const ARCH_PRCTL: usize = 158;
pub(super) const FUTEX: usize = 202;
pub(super) const EXIT_GROUP: usize = 231;
pub(super) const PPOLL: usize = 271;
pub(super) const MEMBARRIER: usize = 324;

pub(super) const STDIN: i32 = 0;
pub(super) const STDOUT: i32 = 1;
pub(super) const STDERR: i32 = 2;

const READ_WRITE: usize = 0b11;
const MAP_SHARED: usize = 0x1;
const MAP_FIXED: usize = 0x10;
const MAP_FIXED_NOREPLACE: usize = 0x10_0000;

/// Makes a system call, and returns its result or its `errno`.
///
/// # Safety
/// Whatever that call asks of its arguments.
pub(super) unsafe fn syscall<const N: usize>(
    number: usize,
    given: [usize; N],
) -> Result<usize, i32> {
    let mut arguments = [0; 6];
    arguments[..N].copy_from_slice(&given);
    let result: isize;
    // SAFETY: the caller passes what this call needs. Linux changes only `rax`, `rcx` and `r11`.
    unsafe {
        core::arch::asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") arguments[0],
            in("rsi") arguments[1],
            in("rdx") arguments[2],
            in("r10") arguments[3],
            in("r8") arguments[4],
            in("r9") arguments[5],
            lateout("rcx") _,
            lateout("r11") _,
            options(nostack),
        );
    }
    usize::try_from(result).map_err(|_| -result as i32)
}

/// Errors are dropped: they mean that the launcher is gone, and then Linux ends the guest.
pub(super) fn write(fd: i32, bytes: &[u8]) {
    // SAFETY: the kernel reads only `bytes`.
    let _ = unsafe { syscall(WRITE, [fd as usize, bytes.as_ptr() as usize, bytes.len()]) };
}

/// Maps part of a file, shared and writable, at an address where nothing is mapped yet.
pub(super) fn map_shared(address: usize, bytes: usize, fd: i32, offset: u64) -> Result<(), i32> {
    let flags = MAP_SHARED | MAP_FIXED_NOREPLACE;
    // SAFETY: the kernel refuses to replace a mapping.
    unsafe { syscall(MMAP, [address, bytes, READ_WRITE, flags, fd as _, offset as _]) }.map(drop)
}

/// Maps part of a file, shared and writable, in place of what is at `address`.
///
/// # Safety
/// The file holds the same bytes as the memory that it replaces.
pub(super) unsafe fn replace_with_shared(
    address: usize,
    bytes: usize,
    fd: i32,
    offset: u64,
) -> Result<(), i32> {
    let flags = MAP_SHARED | MAP_FIXED;
    // SAFETY: the caller promises that no value changes.
    unsafe { syscall(MMAP, [address, bytes, READ_WRITE, flags, fd as _, offset as _]) }.map(drop)
}

/// A `struct timespec`.
pub(super) fn timespec(duration: Duration) -> [u64; 2] {
    [duration.as_secs().min(i64::MAX as u64), duration.subsec_nanos().into()]
}

pub(crate) fn exit(status: u8) -> ! {
    loop {
        // SAFETY: the call takes no pointer.
        let _ = unsafe { syscall(EXIT_GROUP, [status.into()]) };
    }
}
