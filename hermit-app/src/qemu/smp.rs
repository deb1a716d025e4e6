//! Starting the other processors.

use alloc::boxed::Box;
use core::arch::global_asm;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use hermit_app_abi::MAX_CPUS;
use spin::Once;

use super::cpu::{self, Cpu};
use super::{apic, exceptions};
use crate::layout::{self, PAGE_BYTES};
use crate::tls;

/// A processor starts in real mode, at a page below 1 MiB. The firmware is done with this one.
const TRAMPOLINE_PAGE: u8 = 8;

/// Each processor's first stack pointer, which `smp.s` reads. A `Startup` lies there.
static STACKS: [AtomicUsize; MAX_CPUS as usize] = [const { AtomicUsize::new(0) }; _];
/// The physical address of the root page table, which `smp.s` reads.
static ROOT_TABLE: AtomicUsize = AtomicUsize::new(0);

global_asm!(
    include_str!("smp.s"),
    stacks = sym STACKS,
    root_table = sym ROOT_TABLE,
    start = sym enter,
    options(att_syntax),
);

unsafe extern "C" {
    static hermit_app_trampoline: u8;
    static hermit_app_trampoline_end: u8;
}

#[repr(align(16))]
struct Startup {
    index: usize,
    cpu: *mut Cpu,
    /// Serves until the processor runs a thread. It is read only if its scheduler panics.
    thread_pointer: usize,
    run: unsafe fn() -> !,
}

/// Allocates what processor `index` needs. Once started, it calls `run` with interrupts off.
///
/// # Safety
/// Called once for each index. `stack_top` ends an unused stack, and is aligned to 16 bytes.
pub(super) unsafe fn prepare(index: usize, stack_top: usize, run: unsafe fn() -> !) {
    let cpu = Box::leak(Box::<Cpu>::new_uninit()).as_mut_ptr();
    let startup = (stack_top as *mut Startup).wrapping_sub(1);
    // SAFETY: this is the top of an unused stack, whose alignment is that of `Startup`.
    unsafe { startup.write(Startup { index, cpu, thread_pointer: tls::thread_pointer(), run }) };
    STACKS[index].store(startup as usize, SeqCst);
}

/// Starts processor `index`, and does not wait for it.
///
/// # Safety
/// Interrupts are off. Called once for each index, after `prepare`.
pub(super) unsafe fn start(index: usize) {
    static TRAMPOLINE: Once = Once::new();

    TRAMPOLINE.call_once(|| {
        ROOT_TABLE.store(layout::after_image().page_tables as usize, SeqCst);
        let (code, end) = (&raw const hermit_app_trampoline, &raw const hermit_app_trampoline_end);
        let page = layout::ram(u64::from(TRAMPOLINE_PAGE) * PAGE_BYTES as u64);
        // SAFETY: the two symbols bound a few bytes of code, and nothing else uses the page.
        unsafe { page.copy_from_nonoverlapping(code, end.addr() - code.addr()) };
    });
    // SAFETY: the page holds the trampoline, interrupts are off, and the processor has not started.
    unsafe { apic::start(index, TRAMPOLINE_PAGE) };
}

/// Entered from `smp.s` in long mode.
unsafe extern "C" fn enter(startup: &Startup) -> ! {
    // SAFETY: this runs once on this processor, with interrupts off, and `prepare` gave it `cpu`.
    unsafe {
        cpu::init(startup.cpu, startup.index, startup.thread_pointer);
        exceptions::load_table();
        apic::enable();
        (startup.run)()
    }
}
