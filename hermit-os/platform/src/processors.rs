//! What several processors need beyond the kernel's own scheduler.
//!
//! A Hermit thread never leaves its processor. When another processor wakes it, the kernel puts it
//! on a list that its processor reads only when it is idle, or gets the kernel's wake-up interrupt.
//! The kernel sends that interrupt only to a processor that has already halted. So a woken thread
//! would wait for ever behind one that polls, or if its processor was just about to halt. Here a
//! thread that yields reads the list, and each tick of the real-time clock makes one processor read
//! it. They take turns, because the kernel spins after every interrupt, for 1 ms under TCG.

use std::arch::{asm, naked_asm};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

use x86_64::instructions::interrupts::without_interrupts;
use x86_64::instructions::port::Port;
use x86_64::registers::model_specific::{ApicBase, ApicBaseFlags};

use crate::{idt, paging};

/// The kernel's wake-up interrupt.
const WAKE_VECTOR: u8 = 121;
/// The APIC's command that sends it.
const WAKE: u32 = 1 << 14 | WAKE_VECTOR as u32;

/// The kernel routes the real-time clock to this vector of processor 0, and only acknowledges it.
const CLOCK_VECTOR: u8 = 40;
const CLOCK_INDEX_PORT: u16 = 0x70;
const CLOCK_DATA_PORT: u16 = 0x71;
/// Registers and their values: a period of 1/64 s; a periodic interrupt, and 24 hours as before.
const CLOCK_SETTINGS: [(u8, u8); 2] = [(0xa, 0x2a), (0xb, 0x42)];
/// Reading this register lets the clock interrupt again.
const CLOCK_STATUS: u8 = 0xc;

/// The number of processors. The identifiers of their APICs count from 0.
static COUNT: AtomicU32 = AtomicU32::new(1);
/// The processor that the clock woke last.
static LAST_WOKEN: AtomicU32 = AtomicU32::new(0);
/// The APIC's registers, or null if it is an x2APIC, which has model-specific registers instead.
static APIC: AtomicPtr<u32> = AtomicPtr::new(std::ptr::null_mut());
static KERNELS_CLOCK_HANDLER: AtomicU64 = AtomicU64::new(0);

/// # Safety
/// Called once, on Hermit OS.
pub unsafe fn init() {
    let count = std::thread::available_parallelism().expect("Hermit counts its processors").get();
    if count == 1 {
        return;
    }
    let (frame, flags) = ApicBase::read();
    if !flags.contains(ApicBaseFlags::X2APIC_ENABLE) {
        APIC.store(paging::map_registers(frame.start_address().as_u64()).as_ptr(), SeqCst);
    }
    COUNT.store(count as u32, SeqCst);
    // SAFETY: the clock interrupts only after the last write, and the kernel reads it only at boot.
    unsafe {
        idt::intercept(CLOCK_VECTOR, on_clock, &KERNELS_CLOCK_HANDLER);
        for (register, value) in CLOCK_SETTINGS {
            Port::new(CLOCK_INDEX_PORT).write(register);
            Port::new(CLOCK_DATA_PORT).write(value);
        }
    }
}

pub fn are_several() -> bool {
    COUNT.load(Relaxed) > 1
}

/// The identifier of the APIC of this thread's processor.
pub fn own_id() -> u32 {
    thread_local!(static ID: u32 = std::arch::x86_64::__cpuid(1).ebx >> 24);
    ID.with(|&id| id)
}

/// Makes ready those threads of this processor that other processors have woken.
pub fn collect_woken_threads() {
    if are_several() {
        // SAFETY: the kernel's handler changes no register, and has a stack of its own. It also
        // acknowledges an interrupt, which does nothing while none is in service.
        unsafe { asm!("int {}", const WAKE_VECTOR) };
    }
}

/// Ends the halt of the processor with the APIC `id`.
pub fn wake(id: u32) {
    // SAFETY: interrupts are off, `init` has found the APIC, and all that changes is declared.
    without_interrupts(|| unsafe {
        asm!("call {}", sym send_wake, inout("edx") id => _, out("eax") _, out("ecx") _);
    });
}

/// Sends the wake-up interrupt to the APIC in `edx`. Changes `rax`, `rcx`, `rdx` and the flags.
///
/// # Safety
/// Interrupts are off, and there are several processors.
#[unsafe(naked)]
pub unsafe extern "C" fn send_wake() {
    naked_asm!(
        "mov eax, {wake}",
        "mov rcx, [rip + {apic}]",
        "jrcxz 2f",
        // The destination, and then the command, which sends it.
        "shl edx, 24",
        "mov [rcx + 0x310], edx",
        "mov [rcx + 0x300], eax",
        "ret",
        "2:",
        // An x2APIC takes both in one register.
        "mov ecx, 0x830",
        "wrmsr",
        "ret",
        wake = const WAKE,
        apic = sym APIC,
    )
}

/// Acknowledges the clock, and wakes the next processor.
#[unsafe(naked)]
unsafe extern "C" fn on_clock() {
    naked_asm!(
        "push rax",
        "push rcx",
        "push rdx",
        "mov al, {status}",
        "out {index}, al",
        "in al, {data}",
        "mov eax, [rip + {last}]",
        "inc eax",
        "xor edx, edx",
        "div dword ptr [rip + {count}]",
        "mov [rip + {last}], edx",
        "call {send_wake}",
        "pop rdx",
        "pop rcx",
        "pop rax",
        "jmp [rip + {kernel}]",
        status = const CLOCK_STATUS,
        index = const CLOCK_INDEX_PORT,
        data = const CLOCK_DATA_PORT,
        last = sym LAST_WOKEN,
        count = sym COUNT,
        send_wake = sym send_wake,
        kernel = sym KERNELS_CLOCK_HANDLER,
    )
}
