//! Each processor's interrupt controller, the local APIC: its timer, the interrupts that
//! processors send each other, and the first instructions of every interrupt handler.

use core::arch::naked_asm;
use core::mem::offset_of;
use core::sync::atomic::AtomicU32;

use kernel_verbs::time::{Instant, ticks_per_second};

use super::cpu::{self, Cpu};
use super::paging;

const BASE: u32 = 0xfee0_0000;
// Offsets of registers.
const END_OF_INTERRUPT: u32 = 0xb0;
const SPURIOUS: u32 = 0xf0;
const COMMAND: u32 = 0x300;
const DESTINATION: u32 = 0x310;
const TIMER: u32 = 0x320;
const LINT1: u32 = 0x360;
const TIMER_COUNT: u32 = 0x380;
const TIMER_DIVIDER: u32 = 0x3e0;
// Values in them.
const ENABLED: u32 = 1 << 8;
const DIVIDE_BY_1: u32 = 0b1011;
const ASSERT: u32 = 1 << 14;
const TO_SELF: u32 = 1 << 18;
const NMI: u32 = 0b100 << 8;
const INIT: u32 = 0b101 << 8;
const STARTUP: u32 = 0b110 << 8;

pub(super) const PROXY_VECTOR: u8 = 32;
const TIMER_VECTOR: u8 = 33;
const RESCHEDULE_VECTOR: u8 = 34;
/// Does what an NMI is sent for, once interrupts are on.
pub(super) const POSTPONED_NMI_VECTOR: u8 = 35;
const SPURIOUS_VECTOR: u8 = 47;
pub(super) const VECTORS: usize = 48;

/// The proxy's interrupt sets it to 1, and the thread that waits for the proxy clears it.
pub static PROXY_INTERRUPTED: AtomicU32 = AtomicU32::new(0);
/// Rises at each of the device's interrupts, which also wakes all threads that wait on it. So any
/// number of them can wait for the host: read it, look for what is wanted, and wait while it stays.
pub static WAKEUPS: AtomicU32 = AtomicU32::new(0);

fn write(register: u32, value: u32) {
    // SAFETY: `map` mapped the registers at boot, and none of them makes the APIC touch memory.
    unsafe { ((BASE + register) as usize as *mut u32).write_volatile(value) };
}

/// Maps the registers. Each processor sees its own at the same address.
pub(super) fn map() {
    paging::map_device(BASE as usize, paging::REGISTERS);
}

/// Switches on this processor's APIC.
pub(super) fn enable() {
    write(SPURIOUS, ENABLED | u32::from(SPURIOUS_VECTOR));
    // QEMU's `inject-nmi` comes by this pin.
    write(LINT1, NMI);
    write(TIMER_DIVIDER, DIVIDE_BY_1);
    write(TIMER, TIMER_VECTOR.into());
}

/// Makes sure that this processor is interrupted at `deadline` or before.
///
/// Setting the timer wakes another thread of QEMU, so one that will fire in time is left alone.
/// A run of short waits with long timeouts then shares a single setting.
pub(super) fn interrupt_by(cpu: &Cpu, deadline: u64) {
    if deadline < cpu.timer_deadline.get() {
        cpu.timer_deadline.set(deadline);
        let ticks = u128::from(deadline.saturating_sub(Instant::now().ticks()));
        // The timer counts nanoseconds, in QEMU and in KVM. A count of 0 would stop it.
        let nanoseconds = ticks * 1_000_000_000 / u128::from(ticks_per_second());
        write(TIMER_COUNT, u32::try_from(nanoseconds + 1).unwrap_or(u32::MAX));
    }
}

/// Interrupts must be off, so that nothing comes between the two writes.
fn send(cpu: usize, command: u32) {
    write(DESTINATION, (cpu as u32) << 24);
    write(COMMAND, ASSERT | command);
}

/// Makes another processor run its scheduler. Interrupts must be off.
pub(super) fn reschedule(cpu: usize) {
    send(cpu, RESCHEDULE_VECTOR.into());
}

/// Starts another processor in real mode, at physical page number `page`.
///
/// # Safety
/// Interrupts are off, the processor has not been started, and the page holds code for it.
pub(super) unsafe fn start(cpu: usize, page: u8) {
    // Virtual processors need none of the delays that hardware does.
    send(cpu, INIT);
    send(cpu, STARTUP | u32::from(page));
    send(cpu, STARTUP | u32::from(page));
}

pub(super) fn handler(vector: u8) -> unsafe extern "C" fn() {
    match vector {
        PROXY_VECTOR => on_proxy,
        TIMER_VECTOR => on_timer,
        RESCHEDULE_VECTOR => acknowledge,
        _ => cpu::return_from_interrupt,
    }
}

/// Returns from an NMI, and leaves `POSTPONED_NMI_VECTOR` pending. That takes a single write, so it
/// may come between the two of `send`.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn postpone_nmi() {
    naked_asm!(
        "push rax",
        "mov eax, {register}",
        "mov dword ptr [rax], {command}",
        "pop rax",
        "iretq",
        register = const BASE + COMMAND,
        command = const TO_SELF | ASSERT | POSTPONED_NMI_VECTOR as u32,
    )
}

#[unsafe(naked)]
unsafe extern "C" fn on_proxy() {
    naked_asm!(
        "mov dword ptr [rip + {interrupted}], 1",
        "lock inc dword ptr [rip + {wakeups}]",
        "jmp {acknowledge}",
        interrupted = sym PROXY_INTERRUPTED,
        wakeups = sym WAKEUPS,
        acknowledge = sym acknowledge,
    )
}

#[unsafe(naked)]
unsafe extern "C" fn on_timer() {
    naked_asm!(
        "mov qword ptr gs:[{deadline}], {never}",
        "jmp {acknowledge}",
        deadline = const offset_of!(Cpu, timer_deadline),
        never = const cpu::NEVER as i64,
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
        "jmp qword ptr gs:[{next}]",
        register = const BASE + END_OF_INTERRUPT,
        next = const offset_of!(Cpu, after_interrupt),
    )
}
