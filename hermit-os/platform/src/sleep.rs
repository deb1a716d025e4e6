//! Sleeping until the proxy's interrupt. A handler cannot safely call the kernel to wake a thread,
//! so the sleeper halts the processor itself. The old interval timer, which the kernel uses only
//! while it boots, ends the sleep through the same vector. Both interrupt processor 0, which passes
//! the interrupt on if there are several.

use std::arch::naked_asm;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use x86_64::instructions::interrupts;
use x86_64::instructions::port::Port;

use crate::{idt, paging, processors};

/// The kernel only acknowledges it, and lets another thread run.
pub const VECTOR: u8 = 0x60;

/// Other threads that are ready wait for no longer than this.
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

const TIMER_COUNTER_PORT: u16 = 0x40;
const TIMER_MODE_PORT: u16 = 0x43;
const ONE_SHOT: u8 = 0x30;
const TIMER_TICK_NANOSECONDS: u32 = 838;

const IO_APIC: u64 = 0xfec0_0000;
const IO_APIC_WINDOW: usize = 4;
/// The redirection entry of pin 2, where the timer is.
const TIMER_ROUTE: u32 = 0x14;

const NO_PROCESSOR: u32 = u32::MAX;

// A sleeper writes `SLEEPER` and then reads `INTERRUPTED`. Whoever ends the sleep does the reverse,
// so one of the two sees the other.
static INTERRUPTED: AtomicBool = AtomicBool::new(false);
/// The APIC of the sleeper's processor, if there are several.
static SLEEPER: AtomicU32 = AtomicU32::new(NO_PROCESSOR);
static KERNELS_HANDLER: AtomicU64 = AtomicU64::new(0);

#[unsafe(naked)]
unsafe extern "C" fn handler() {
    naked_asm!(
        "push rax",
        "push rcx",
        "push rdx",
        "mov al, 1",
        "xchg [rip + {interrupted}], al",
        "mov edx, [rip + {sleeper}]",
        // A sleeper on processor 0, where this runs, is awake already. `NO_PROCESSOR` is negative.
        "test edx, edx",
        "jle 2f",
        "call {send_wake}",
        "2:",
        "pop rdx",
        "pop rcx",
        "pop rax",
        "jmp [rip + {kernel}]",
        interrupted = sym INTERRUPTED,
        sleeper = sym SLEEPER,
        send_wake = sym processors::send_wake,
        kernel = sym KERNELS_HANDLER,
    )
}

/// # Safety
/// Called once, on Hermit OS, after `processors::init`.
pub unsafe fn init() {
    // SAFETY: nothing raises the vector yet, and `handler` restores the registers that it uses.
    unsafe { idt::intercept(VECTOR, handler, &KERNELS_HANDLER) };
    start_timer(LONGEST_SLEEP);
    let io_apic = paging::map_registers(IO_APIC);
    for (register, value) in [(TIMER_ROUTE + 1, 0), (TIMER_ROUTE, VECTOR.into())] {
        // SAFETY: this sends the timer's pin, which the kernel has masked, to processor 0. The
        // kernel uses these registers only while it boots.
        unsafe {
            io_apic.write_volatile(register);
            io_apic.add(IO_APIC_WINDOW).write_volatile(value);
        }
    }
}

fn start_timer(timeout: Duration) {
    let ticks = timeout.min(LONGEST_SLEEP).subsec_nanos() / TIMER_TICK_NANOSECONDS;
    let [low, high, ..] = ticks.max(2).to_le_bytes();
    for (port, byte) in
        [(TIMER_MODE_PORT, ONE_SHOT), (TIMER_COUNTER_PORT, low), (TIMER_COUNTER_PORT, high)]
    {
        // SAFETY: the timer is ours, and only raises our vector.
        unsafe { Port::new(port).write(byte) };
    }
}

/// One thread at a time calls it.
pub fn sleep(timeout: Duration) {
    if processors::are_several() {
        SLEEPER.store(processors::own_id(), SeqCst);
    }
    interrupts::disable();
    if INTERRUPTED.load(SeqCst) {
        interrupts::enable();
    } else {
        start_timer(timeout);
        interrupts::enable_and_hlt();
    }
    SLEEPER.store(NO_PROCESSOR, SeqCst);
    // The caller looks for work after this, so an interrupt that is forgotten here loses nothing.
    INTERRUPTED.store(false, SeqCst);
}

/// Ends the current [`sleep`], or else the next.
pub fn interrupt() {
    INTERRUPTED.store(true, SeqCst);
    match SLEEPER.load(SeqCst) {
        NO_PROCESSOR => {}
        id => processors::wake(id),
    }
}
