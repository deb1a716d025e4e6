//! The vDSO: a shared object of one page, through which libc reads the clocks with no system call.
//!
//! perftest finds the processor's rate by reading the time stamp counter and then `gettimeofday`.
//! With a system call between the two, a busy host can spoil that, and its figures become `inf`.
#![allow(unsafe_code)]

use core::arch::global_asm;
use core::mem::offset_of;
use core::ptr::NonNull;

use elf::abi;
use hermit_app::kernel::device_addresses;
use kernel_verbs::time::ticks_per_second;
use kernel_verbs_abi::mailbox::{MAILBOX_LINES, Mailbox};
use kernel_verbs_abi::shared::SharedLines;
use linux_raw_sys::general as linux;
use zerocopy::{Immutable, IntoBytes};

use super::object::{FILE_HEADER_BYTES, PROGRAM_HEADER_BYTES};
use crate::errno::Result;
use crate::memory::{Backing, PAGE_BYTES, Protection, Region, SPACE};
use crate::{time, user};

/// The room for the object. Its [`Parameters`] follow.
const OBJECT_BYTES: usize = 1024;

/// The identifiers of the clocks that it reads, with a bit for each.
const REAL: u32 = 1 << linux::CLOCK_REALTIME | 1 << linux::CLOCK_REALTIME_COARSE;
const MONOTONIC: u32 = 1 << linux::CLOCK_MONOTONIC
    | 1 << linux::CLOCK_MONOTONIC_RAW
    | 1 << linux::CLOCK_MONOTONIC_COARSE
    | 1 << linux::CLOCK_BOOTTIME;

/// What its code needs in order to give the same times as [`time::Clock::now`].
#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct Parameters {
    ticks_per_second: u64,
    boot_nanoseconds: u64,
    /// The address of the mailbox's count of the ticks for which the guest was stopped.
    stopped_ticks: usize,
}

/// Maps it at `address`.
pub fn map(address: usize) -> Result<()> {
    let mailbox = NonNull::new(device_addresses().0 as *mut u8).expect("the mailbox is mapped");
    // SAFETY: the mailbox has this many aligned lines, and stays mapped.
    let mailbox = Mailbox::new(unsafe { SharedLines::new(mailbox, MAILBOX_LINES) });
    let parameters = Parameters {
        ticks_per_second: ticks_per_second(),
        boot_nanoseconds: time::boot_time().as_nanos() as u64,
        stopped_ticks: mailbox.stopped_ticks().as_ptr().addr(),
    };

    let page = address..address + PAGE_BYTES;
    let (protection, backing) = (Protection::WRITE, Backing::Zeros);
    SPACE.lock().map(Region { addresses: page.clone(), protection, backing })?;
    user::write_bytes(address, &VDSO)?;
    user::write(address + OBJECT_BYTES, &parameters)?;
    SPACE.lock().protect(page, Protection::READ | Protection::EXECUTE)
}

// SAFETY: the assembly below defines it in read-only data, and pads it to this size.
unsafe extern "C" {
    safe static VDSO: [u8; OBJECT_BYTES];
}

// Its symbols have no versions, so they match whichever version a libc asks for.
global_asm!(
    ".pushsection .rodata.vdso, \"a\"",
    ".balign 8",
    ".globl {start}",
    "{start}:",
    // The file header.
    r#".ascii "\177ELF""#,
    ".byte {ELFCLASS64}, {ELFDATA2LSB}, {EV_CURRENT}",
    ".zero 9",
    ".short {ET_DYN}, {EM_X86_64}",
    ".long {EV_CURRENT}",
    ".quad 0, {FILE_HEADER_BYTES}, 0",
    ".long 0",
    ".short {FILE_HEADER_BYTES}, {PROGRAM_HEADER_BYTES}, 2, 0, 0, 0",
    // Two program headers.
    ".long {PT_LOAD}, {PF_R} + {PF_X}",
    ".quad 0, 0, 0, {PAGE_BYTES}, {PAGE_BYTES}, {PAGE_BYTES}",
    ".long {PT_DYNAMIC}, {PF_R}",
    ".quad .Ldynamic - {start}, .Ldynamic - {start}, .Ldynamic - {start}",
    ".quad .Lsymbols - .Ldynamic, .Lsymbols - .Ldynamic, 8",
    ".Ldynamic:",
    ".quad {DT_SYMTAB}, .Lsymbols - {start}, {DT_SYMENT}, 24, {DT_HASH}, .Lhash - {start}",
    ".quad {DT_STRTAB}, .Lnames - {start}, {DT_STRSZ}, .Lnames_end - .Lnames",
    ".quad {DT_SONAME}, .Lown_name - .Lnames, 0, 0",
    // The null symbol and two functions. Any section's number but 0 marks a symbol as defined.
    ".Lsymbols:",
    ".zero 24",
    ".long .Lgettimeofday_name - .Lnames",
    ".short {GLOBAL_FUNCTION}, 1",
    ".quad .Lgettimeofday - {start}, 0",
    ".long .Lclock_gettime_name - .Lnames",
    ".short {GLOBAL_FUNCTION}, 1",
    ".quad .Lclock_gettime - {start}, 0",
    // One bucket and three symbols. The bucket leads to symbol 1, and that to symbol 2.
    ".Lhash: .long 1, 3, 1, 0, 2, 0",
    ".Lnames: .byte 0",
    r#".Lown_name: .asciz "linux-vdso.so.1""#,
    r#".Lgettimeofday_name: .asciz "__vdso_gettimeofday""#,
    r#".Lclock_gettime_name: .asciz "__vdso_clock_gettime""#,
    ".Lnames_end:",

    // The rare caller that wants the time zone, or no time, gets the system call.
    ".Lgettimeofday:",
    "mov eax, {NR_GETTIMEOFDAY}",
    "test rsi, rsi",
    "jnz .Lsystem_call",
    "test rdi, rdi",
    "jz .Lsystem_call",
    "mov rsi, rdi",
    "mov r8, [rip + .Lparameters + {boot_nanoseconds}]",
    "mov r9d, 1000",
    "jmp .Lread",

    ".Lclock_gettime:",
    "mov eax, {NR_CLOCK_GETTIME}",
    "cmp edi, 32",
    "jae .Lsystem_call",
    "mov r9d, 1",
    "xor r8d, r8d",
    "mov ecx, {MONOTONIC}",
    "bt ecx, edi",
    "jc .Lread",
    "mov r8, [rip + .Lparameters + {boot_nanoseconds}]",
    "mov ecx, {REAL}",
    "bt ecx, edi",
    "jc .Lread",
    ".Lsystem_call:",
    "syscall",
    "ret",

    // Writes to `rsi` the seconds and the fraction of a clock that is `r8` nanoseconds ahead of the
    // monotonic one. The unit of the fraction is `r9` nanoseconds.
    ".Lread:",
    "mov rdi, [rip + .Lparameters + {stopped_ticks}]",
    "mov rcx, [rdi]",
    // Without the fence, a thread could read an earlier time than one that another has shown it.
    "lfence",
    "rdtsc",
    // A stop between the two readings would make the clock jump.
    "cmp rcx, [rdi]",
    "jne .Lread",
    "shl rdx, 32",
    "or rax, rdx",
    "sub rax, rcx",
    "mov rcx, [rip + .Lparameters + {ticks_per_second}]",
    "mov edi, 1000000000",
    // The whole seconds and the rest become nanoseconds apart, so that no product overflows.
    "xor edx, edx",
    "div rcx",
    "imul rax, rdi",
    "add r8, rax",
    "mov rax, rdx",
    "mul rdi",
    "div rcx",
    "add rax, r8",
    "xor edx, edx",
    "div rdi",
    "mov [rsi], rax",
    "mov rax, rdx",
    "xor edx, edx",
    "div r9",
    "mov [rsi + 8], rax",
    "xor eax, eax",
    "ret",

    ".org {start} + {OBJECT_BYTES}",
    ".Lparameters:",
    ".popsection",
    start = sym VDSO,
    ticks_per_second = const offset_of!(Parameters, ticks_per_second),
    boot_nanoseconds = const offset_of!(Parameters, boot_nanoseconds),
    stopped_ticks = const offset_of!(Parameters, stopped_ticks),
    OBJECT_BYTES = const OBJECT_BYTES,
    PAGE_BYTES = const PAGE_BYTES,
    FILE_HEADER_BYTES = const FILE_HEADER_BYTES,
    PROGRAM_HEADER_BYTES = const PROGRAM_HEADER_BYTES,
    REAL = const REAL,
    MONOTONIC = const MONOTONIC,
    NR_GETTIMEOFDAY = const linux::__NR_gettimeofday,
    NR_CLOCK_GETTIME = const linux::__NR_clock_gettime,
    GLOBAL_FUNCTION = const abi::STB_GLOBAL << 4 | abi::STT_FUNC,
    ELFCLASS64 = const abi::ELFCLASS64,
    ELFDATA2LSB = const abi::ELFDATA2LSB,
    EV_CURRENT = const abi::EV_CURRENT,
    ET_DYN = const abi::ET_DYN,
    EM_X86_64 = const abi::EM_X86_64,
    PT_LOAD = const abi::PT_LOAD,
    PT_DYNAMIC = const abi::PT_DYNAMIC,
    PF_R = const abi::PF_R,
    PF_X = const abi::PF_X,
    DT_SYMTAB = const abi::DT_SYMTAB,
    DT_SYMENT = const abi::DT_SYMENT,
    DT_HASH = const abi::DT_HASH,
    DT_STRTAB = const abi::DT_STRTAB,
    DT_STRSZ = const abi::DT_STRSZ,
    DT_SONAME = const abi::DT_SONAME,
);
