//! Sleeping until the proxy's interrupt. A handler cannot safely call the kernel to wake a thread,
//! so the sleeper halts the processor itself. The old interval timer, which the kernel uses only
//! while it boots, ends the sleep through the same vector.

use std::arch::naked_asm;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use x86_64::VirtAddr;
use x86_64::instructions::interrupts::{self, without_interrupts};
use x86_64::instructions::port::Port;
use x86_64::instructions::tables::sidt;
use x86_64::structures::idt::Entry;

use crate::paging;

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

static HAS_COME: AtomicBool = AtomicBool::new(false);
static KERNELS_HANDLER: AtomicU64 = AtomicU64::new(0);

#[unsafe(naked)]
unsafe extern "C" fn handler() {
    naked_asm!("mov byte ptr [rip + {}], 1", "jmp [rip + {}]", sym HAS_COME, sym KERNELS_HANDLER)
}

pub fn init() {
    let io_apic = paging::map_registers(IO_APIC);
    without_interrupts(|| {
        // SAFETY: the kernel's table has every vector, and is not in use while interrupts are off.
        // The new handler changes no register, and goes on to the old one on the old one's stack.
        unsafe {
            let gate = &mut *sidt().base.as_mut_ptr::<Entry<()>>().add(VECTOR.into());
            KERNELS_HANDLER.store(gate.handler_addr().as_u64(), Ordering::Relaxed);
            gate.set_handler_addr(VirtAddr::from_ptr(handler as *const ())).set_stack_index(0);
        }
        start_timer(LONGEST_SLEEP);
        for (register, value) in [(TIMER_ROUTE + 1, 0), (TIMER_ROUTE, VECTOR.into())] {
            // SAFETY: this sends the timer's pin, which the kernel has masked, to CPU 0.
            unsafe {
                io_apic.write_volatile(register);
                io_apic.add(IO_APIC_WINDOW).write_volatile(value);
            }
        }
    });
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

pub fn sleep(timeout: Duration) {
    interrupts::disable();
    if HAS_COME.load(Ordering::Relaxed) {
        interrupts::enable();
    } else {
        start_timer(timeout);
        interrupts::enable_and_hlt();
    }
    // The caller looks for work after this, so an interrupt that is forgotten here loses nothing.
    HAS_COME.store(false, Ordering::SeqCst);
}
