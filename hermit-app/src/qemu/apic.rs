//! The local APIC: sleeping until the proxy's interrupt or the timer's.
//!
//! Interrupts are on only inside `sleep`. One that comes at another time waits in the APIC and
//! ends the next sleep at once, so none is lost and none disturbs a measurement.

use core::arch::{asm, naked_asm};
use core::sync::atomic::{AtomicU32, Ordering};
use core::time::Duration;

use super::paging;

/// Also the address of a message-signalled interrupt for CPU 0.
pub(super) const BASE: u32 = 0xfee0_0000;
const END_OF_INTERRUPT: u32 = 0xb0;
const SPURIOUS: u32 = 0xf0;
const TIMER: u32 = 0x320;
const TIMER_COUNT: u32 = 0x380;
const TIMER_DIVIDER: u32 = 0x3e0;
const ENABLED: u32 = 1 << 8;
const DIVIDE_BY_1: u32 = 0b1011;

pub(super) const PROXY_VECTOR: u8 = 32;
const TIMER_VECTOR: u8 = 33;
const SPURIOUS_VECTOR: u8 = 47;
pub(super) const VECTORS: usize = 48;

/// Arming the timer wakes another thread of QEMU. With long timeouts cut to one length, a run of
/// short sleeps shares a single arming.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
const NOT_ARMED: u32 = u32::MAX;
/// The nanoseconds that the running timer was armed with.
static ARMED_FOR: AtomicU32 = AtomicU32::new(NOT_ARMED);

fn write(register: u32, value: u32) {
    // SAFETY: `init` mapped the registers, and none of them makes the APIC touch memory.
    unsafe { ((BASE + register) as usize as *mut u32).write_volatile(value) };
}

pub(super) fn init() {
    paging::map_device(BASE.into(), paging::REGISTERS);
    write(SPURIOUS, ENABLED | u32::from(SPURIOUS_VECTOR));
    write(TIMER_DIVIDER, DIVIDE_BY_1);
    write(TIMER, TIMER_VECTOR.into());
}

pub(super) fn sleep(timeout: Duration) {
    // The timer counts nanoseconds, in QEMU and in KVM. A count of 0 would stop it.
    let count = timeout.min(LONGEST_SLEEP).subsec_nanos().max(1);
    if count < ARMED_FOR.load(Ordering::Relaxed) {
        ARMED_FOR.store(count, Ordering::Relaxed);
        write(TIMER_COUNT, count);
    }
    // SAFETY: the handlers change no register. `sti` takes effect only once `hlt` has begun.
    unsafe { asm!("sti", "hlt", "cli") };
}

pub(super) fn handler(vector: u8) -> unsafe extern "C" fn() {
    match vector {
        PROXY_VECTOR => acknowledge,
        TIMER_VECTOR => timer_expired,
        _ => ignore,
    }
}

#[unsafe(naked)]
unsafe extern "C" fn timer_expired() {
    naked_asm!(
        "mov dword ptr [rip + {armed_for}], {not_armed}",
        "jmp {acknowledge}",
        armed_for = sym ARMED_FOR,
        not_armed = const NOT_ARMED,
        acknowledge = sym acknowledge,
    )
}

#[unsafe(naked)]
unsafe extern "C" fn acknowledge() {
    naked_asm!(
        "push rax",
        "mov eax, {register}",
        "mov dword ptr [rax], 0",
        "pop rax",
        "iretq",
        register = const BASE + END_OF_INTERRUPT,
    )
}

#[unsafe(naked)]
unsafe extern "C" fn ignore() {
    naked_asm!("iretq")
}
