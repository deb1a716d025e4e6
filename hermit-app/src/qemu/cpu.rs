//! What each processor keeps for itself. The base of its GS segment points there.

use core::arch::{asm, naked_asm};
use core::cell::{Cell, UnsafeCell};
use core::mem::{MaybeUninit, offset_of};

use x86_64::VirtAddr;
use x86_64::instructions::tables::load_tss;
use x86_64::registers::model_specific::{FsBase, GsBase};
use x86_64::registers::segmentation::{CS, Segment};
use x86_64::structures::gdt::{Descriptor, GlobalDescriptorTable};
use x86_64::structures::tss::TaskStateSegment;

// Entries of the interrupt stack table. No handler can run on the stack that it interrupts, which
// may have overflowed, or hold data below the stack pointer (the red zone).
pub(super) const EXCEPTION_STACK: u16 = 0;
pub(super) const INTERRUPT_STACK: u16 = 1;

/// A deadline that never comes. Deadlines are readings of the time stamp counter.
pub(super) const NEVER: u64 = u64::MAX;

#[repr(C, align(64))]
pub(super) struct Cpu {
    address: *const Cpu,
    /// The base of the FS segment. The copy spares reading the register, and most writes.
    thread_pointer: Cell<usize>,
    /// The processor's number, which is also the identifier of its APIC.
    pub index: usize,
    /// When the APIC's timer will fire, at the latest.
    pub timer_deadline: Cell<u64>,
    /// Where an interrupt handler jumps when it is done.
    pub after_interrupt: Cell<unsafe extern "C" fn()>,
    /// The scheduler's saved stack pointer, while a thread runs.
    pub scheduler: Cell<usize>,
    /// The thread's own stack pointer, while it runs a program in user mode.
    pub kernel_stack: MaybeUninit<Cell<usize>>,
    /// Holds the program's stack pointer during the first instructions of a system call.
    pub user_stack: MaybeUninit<Cell<usize>>,
    tss: UnsafeCell<TaskStateSegment>,
    gdt: GlobalDescriptorTable,
    exception_stack: UnsafeCell<MaybeUninit<[u128; 2048]>>,
    idle_interrupt_stack: UnsafeCell<MaybeUninit<[u128; 16]>>,
}

/// # Safety
/// Called once, on the first processor. `thread_pointer` comes from `tls::init`.
pub(super) unsafe fn init_first(thread_pointer: usize) {
    static mut FIRST: MaybeUninit<Cpu> = MaybeUninit::uninit();
    // SAFETY: this is the only use of the static.
    unsafe { init((&raw mut FIRST).cast(), 0, thread_pointer) };
}

/// Sets up `cpu` as the state of the processor that calls this, and loads its descriptors.
///
/// # Safety
/// Called once on each processor, with interrupts off. `cpu` is this processor's for good, and
/// `thread_pointer` comes from `tls::init`.
pub(super) unsafe fn init(cpu: *mut Cpu, index: usize, thread_pointer: usize) {
    // SAFETY: the caller gives the memory, and every field but the stacks is written before the
    // reference is made. The selectors name entries of the table that has just been loaded.
    unsafe {
        let mut tss = TaskStateSegment::new();
        tss.interrupt_stack_table[usize::from(EXCEPTION_STACK)] =
            VirtAddr::from_ptr((&raw const (*cpu).exception_stack).add(1));
        let mut gdt = GlobalDescriptorTable::new();
        let code = gdt.append(Descriptor::kernel_code_segment());
        let task = gdt.append(Descriptor::tss_segment_unchecked((&raw const (*cpu).tss).cast()));

        (&raw mut (*cpu).thread_pointer).write(Cell::new(0));
        (&raw mut (*cpu).address).write(cpu);
        (&raw mut (*cpu).index).write(index);
        (&raw mut (*cpu).timer_deadline).write(Cell::new(NEVER));
        (&raw mut (*cpu).after_interrupt).write(Cell::new(return_from_interrupt));
        (&raw mut (*cpu).scheduler).write(Cell::new(0));
        (&raw mut (*cpu).tss).write(UnsafeCell::new(tss));
        (&raw mut (*cpu).gdt).write(gdt);

        let cpu = &*cpu;
        cpu.take_interrupts_as_idle();
        cpu.gdt.load_unsafe();
        CS::set_reg(code);
        load_tss(task);
        GsBase::write(VirtAddr::from_ptr(cpu));
        cpu.set_thread_pointer(thread_pointer);
    }
}

/// The state of the processor that calls it.
///
/// # Safety
/// Interrupts are off, and the caller does not use the result after it could have been moved to
/// another processor.
pub(super) unsafe fn this() -> &'static Cpu {
    let cpu: *const Cpu;
    // SAFETY: `init` pointed GS at a `Cpu`, which holds its own address.
    unsafe {
        asm!("mov {}, gs:[{}]", out(reg) cpu, const offset_of!(Cpu, address), options(nostack));
        &*cpu
    }
}

impl Cpu {
    pub fn thread_pointer(&self) -> usize {
        self.thread_pointer.get()
    }

    /// # Safety
    /// `pointer` comes from `tls::init`, and belongs to the next thread that runs here.
    pub unsafe fn set_thread_pointer(&self, pointer: usize) {
        if self.thread_pointer.replace(pointer) != pointer {
            FsBase::write(VirtAddr::new_truncate(pointer as u64));
        }
    }

    /// The top of the stack on which the next interrupt will be handled.
    pub fn interrupt_stack(&self) -> usize {
        // SAFETY: only this processor uses its TSS, and no reference to it exists.
        let table = unsafe { (*self.tss.get()).interrupt_stack_table };
        table[usize::from(INTERRUPT_STACK)].as_u64() as usize
    }

    /// Makes interrupts run on the stack that ends at `top`, and go on to `then`.
    ///
    /// # Safety
    /// Nothing else uses that stack while interrupts are on, and `then` returns from an interrupt.
    pub unsafe fn take_interrupts(&self, top: usize, then: unsafe extern "C" fn()) {
        let top = VirtAddr::new_truncate(top as u64);
        // SAFETY: only this processor uses its TSS, and no reference to it exists.
        unsafe { (*self.tss.get()).interrupt_stack_table[usize::from(INTERRUPT_STACK)] = top };
        self.after_interrupt.set(then);
    }

    /// Makes interrupts do no more than end a halt.
    pub fn take_interrupts_as_idle(&self) {
        // SAFETY: the stack serves only this, and such a handler needs six words of it.
        unsafe { self.take_interrupts(self.idle_stack_top(), end_halt) };
    }

    pub fn takes_interrupts_as_idle(&self) -> bool {
        self.interrupt_stack() == self.idle_stack_top()
    }

    fn idle_stack_top(&self) -> usize {
        self.idle_interrupt_stack.get().wrapping_add(1) as usize
    }
}

#[unsafe(naked)]
pub(super) unsafe extern "C" fn return_from_interrupt() {
    naked_asm!("iretq")
}

/// Returns into [`wait_for_interrupt`], behind its `hlt`. No interrupt should come between `sti` and
/// `hlt`, but one does where KVM itself runs on an emulated processor, and would then be slept through.
#[unsafe(naked)]
unsafe extern "C" fn end_halt() {
    naked_asm!(
        "push rax",
        "mov rax, [rsp + 8]",
        "cmp byte ptr [rax], {hlt}",
        "jne 2f",
        "inc qword ptr [rsp + 8]",
        "2:",
        "pop rax",
        "iretq",
        hlt = const 0xf4,
    )
}

/// Halts the processor until an interrupt has been handled. Interrupts are off before and after.
///
/// One that comes while they are off waits in the APIC, and ends the next halt at once.
pub(super) fn wait_for_interrupt() {
    // SAFETY: the handlers change no register.
    unsafe { asm!("sti", "hlt", "cli") };
}
