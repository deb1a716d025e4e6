//! Running a program in user mode, on one of the runtime's threads.
//!
//! The scheduler knows nothing of user mode. Every interrupt first brings the thread back into the
//! runtime, with the program's state saved, and only then enters the scheduler.

use core::mem::offset_of;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use hermit_app_abi::MAX_CPUS;
use kernel_verbs::time::Instant;
use x86_64::VirtAddr;
use x86_64::instructions::interrupts::{self, without_interrupts};
use x86_64::instructions::tlb;
use x86_64::registers::control::Cr2;
use x86_64::registers::rflags::RFlags;
use x86_64::structures::idt::ExceptionVector;

use super::context::{self, Request, call_scheduler};
use super::futex::fence_other_threads;
use super::user_entry::{self, Exit, INTERRUPT, SYSTEM_CALL, vector_components};
use super::{apic, cpu};

/// The size of the vector state, which is enough for AVX-512.
pub const VECTOR_BYTES: usize = 2688;
// Offsets in that state.
const X87_CONTROL: usize = 0;
const MXCSR: usize = 24;
const XSAVE_HEADER: usize = 512;
/// The flags that a program may change: the arithmetic ones, trap, direction, alignment and ID.
const USER_FLAGS: usize = 0x24_0dd5;

/// Rises whenever a translation is taken away. It starts at 1.
static GENERATION: AtomicU64 = AtomicU64::new(1);
/// The generation at which each processor last emptied its TLB, or 0 if it is not prepared.
static FLUSHED: [AtomicU64; MAX_CPUS as usize] = [const { AtomicU64::new(0) }; _];
/// How many threads are in user mode, or about to enter it.
static IN_USER_MODE: AtomicUsize = AtomicUsize::new(0);

/// The general registers, in the order of Linux's `sigcontext`.
#[derive(
    Clone, Copy, Debug, Default, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable,
)]
#[repr(C)]
#[allow(missing_docs, reason = "they have the processor's names")]
pub struct Registers {
    pub r8: usize,
    pub r9: usize,
    pub r10: usize,
    pub r11: usize,
    pub r12: usize,
    pub r13: usize,
    pub r14: usize,
    pub r15: usize,
    pub rdi: usize,
    pub rsi: usize,
    pub rbp: usize,
    pub rbx: usize,
    pub rdx: usize,
    pub rax: usize,
    pub rcx: usize,
    pub rsp: usize,
    pub rip: usize,
    pub rflags: usize,
}

const _: () = assert!(offset_of!(Registers, rsp) == 8 * 15, "`user_entry` counts on the order");

/// Why a program has stopped running.
#[derive(Clone, Copy, Debug)]
pub enum Trap {
    /// It made a system call.
    SystemCall,
    /// An interrupt came, or [`Execution::interrupt`] was called. Other threads have had their turn.
    Interrupt,
    /// It caused an exception.
    Exception {
        /// The exception's number.
        vector: u8,
        /// What the processor said about it, or 0.
        error_code: usize,
        /// The memory that a page fault concerns.
        address: usize,
    },
}

/// The state of one of the program's threads.
#[derive(Clone)]
#[repr(C, align(64))]
pub struct Context {
    vectors: [u8; VECTOR_BYTES],
    /// The general registers.
    pub registers: Registers,
    /// The base of FS.
    pub thread_pointer: usize,
}

impl Default for Context {
    fn default() -> Self {
        let mut vectors = [0; VECTOR_BYTES];
        vectors[X87_CONTROL..][..2].copy_from_slice(&0x037f_u16.to_le_bytes());
        vectors[MXCSR..][..2].copy_from_slice(&0x1f80_u16.to_le_bytes());
        Self { vectors, registers: Registers::default(), thread_pointer: 0 }
    }
}

impl Context {
    /// The x87 and vector registers, as `xsave` lays them out.
    pub fn vectors(&self) -> &[u8; VECTOR_BYTES] {
        &self.vectors
    }

    /// Replaces them. The reserved bits, which the processor would refuse, are cleared.
    pub fn set_vectors(&mut self, vectors: &[u8; VECTOR_BYTES]) {
        self.vectors = *vectors;
        self.vectors[MXCSR + 2..][..2].fill(0);
        self.vectors[XSAVE_HEADER] &= vector_components() as u8;
        self.vectors[XSAVE_HEADER + 1..][..63].fill(0);
    }

    /// Runs the program from this state until its next trap. It reaches only the pages that are
    /// mapped for user mode.
    ///
    /// # Panics
    /// If no thread has been spawned yet, so that there is no scheduler.
    pub fn run(&mut self, execution: &Execution) -> Trap {
        assert!(interrupts::are_enabled(), "user mode needs the scheduler");
        if VirtAddr::try_new(self.registers.rip as u64).is_err() {
            let vector = ExceptionVector::GeneralProtection as u8;
            return Trap::Exception { vector, error_code: 0, address: 0 };
        }
        self.registers.rflags &= USER_FLAGS;
        self.registers.rflags |= RFlags::INTERRUPT_FLAG.bits() as usize;

        // SAFETY: interrupts are off, and `rip` and the flags have just been checked.
        let trap = without_interrupts(|| unsafe { self.run_here(execution) });
        if let Trap::Interrupt = trap {
            // SAFETY: interrupts are on, which they are only on a thread that has a scheduler.
            unsafe { call_scheduler(Request::Interrupted) };
        }
        trap
    }

    /// # Safety
    /// Interrupts are off, `rip` is canonical, and the flags give no privilege.
    unsafe fn run_here(&mut self, execution: &Execution) -> Trap {
        // SAFETY: interrupts stay off in the runtime, so the thread keeps this processor.
        let cpu = unsafe { cpu::this() };
        // `interrupt` sets the request before it reads the processor, so one side sees the other.
        execution.cpu.store(cpu.index, SeqCst);
        if execution.is_requested.swap(false, SeqCst) {
            return Trap::Interrupt;
        }

        IN_USER_MODE.fetch_add(1, SeqCst);
        let generation = GENERATION.load(SeqCst);
        let flushed = FLUSHED[cpu.index].load(Relaxed);
        if flushed != generation {
            if flushed == 0 {
                // SAFETY: interrupts are off, and this is the processor's own state.
                unsafe { user_entry::prepare_processor(cpu) };
            }
            FLUSHED[cpu.index].store(generation, Relaxed);
            tlb::flush_all();
        }

        execution.start_or_stop_clock();
        let own_thread_pointer = cpu.thread_pointer();
        // SAFETY: the processor is prepared, and `set_vectors` keeps the image valid. Nothing uses
        // the runtime's thread pointer or handler while the program's are in their place.
        let Exit { cause, error_code } = unsafe {
            cpu.after_interrupt.set(user_entry::on_interrupt);
            cpu.set_thread_pointer(self.thread_pointer);
            let (registers, vectors) = (&raw mut self.registers, self.vectors.as_mut_ptr());
            let exit = user_entry::enter(registers.cast(), vectors, vector_components());
            cpu.set_thread_pointer(own_thread_pointer);
            cpu.after_interrupt.set(context::preempt);
            exit
        };
        execution.start_or_stop_clock();
        IN_USER_MODE.fetch_sub(1, SeqCst);

        match cause {
            SYSTEM_CALL => Trap::SystemCall,
            INTERRUPT => Trap::Interrupt,
            _ => Trap::Exception {
                vector: cause as u8,
                error_code,
                address: Cr2::read_raw() as usize,
            },
        }
    }
}

/// What other threads can see of one that runs a [`Context`].
#[derive(Debug, Default)]
pub struct Execution {
    cpu: AtomicUsize,
    is_requested: AtomicBool,
    /// Twice the ticks spent in user mode. While the thread is there, the time of its entry has
    /// been taken off and bit 0 is set. One word lets other threads read all this at once.
    clock: AtomicU64,
}

impl Execution {
    /// Ends the current [`Context::run`], or else the next.
    pub fn interrupt(&self) {
        self.is_requested.store(true, SeqCst);
        without_interrupts(|| apic::reschedule(self.cpu()));
    }

    /// The processor on which it last ran.
    pub fn cpu(&self) -> usize {
        self.cpu.load(SeqCst)
    }

    /// How long it has been in user mode.
    pub fn ticks(&self) -> u64 {
        let clock = self.clock.load(SeqCst);
        clock.wrapping_add((clock & 1) * (Instant::now().ticks() << 1)) >> 1
    }

    fn start_or_stop_clock(&self) {
        let (clock, now) = (self.clock.load(Relaxed), Instant::now().ticks() << 1);
        let clock = if clock & 1 == 0 { clock.wrapping_sub(now) } else { clock.wrapping_add(now) };
        self.clock.store(clock ^ 1, Relaxed);
    }
}

/// Makes every processor forget the translations of user mode, after a page has lost a permission
/// or its frame. No thread uses the old ones once this has returned.
pub fn flush_translations() {
    // A thread counts itself before it reads the generation, so one side sees the other.
    GENERATION.fetch_add(1, SeqCst);
    if IN_USER_MODE.load(SeqCst) != 0 {
        fence_other_threads();
    }
}
