//! The interrupt descriptor table, and what happens on a CPU exception.

use core::arch::naked_asm;

use hermit_app_abi::Frame;
use spin::Once;
use x86_64::VirtAddr;
use x86_64::instructions::tables::lidt;
use x86_64::registers::control::Cr2;
use x86_64::structures::DescriptorTablePointer;
use x86_64::structures::idt::{Entry, ExceptionVector};

use super::context::HAS_SCHEDULER;
use super::{apic, cpu, stuck};
use crate::types::{Fault, Handlers};

pub(super) const EXCEPTIONS: usize = 32;
const STUB_BYTES: usize = 8;
const NMI: usize = ExceptionVector::NonMaskableInterrupt as usize;
const POSTPONED_NMI: usize = apic::POSTPONED_NMI_VECTOR as usize;
/// One bit for each exception that pushes an error code.
pub(super) const HAS_ERROR_CODE: u32 = 0x6022_7d00;

static IDT: Once<[Entry<()>; apic::VECTORS]> = Once::new();
static HANDLERS: Once<Handlers> = Once::new();

/// # Safety
/// Called once, after `cpu::init` on the first processor.
pub(super) unsafe fn init(handlers: Handlers) {
    HANDLERS.call_once(|| handlers);
    IDT.call_once(|| core::array::from_fn(gate));
    // SAFETY: the caller has run `cpu::init` on this processor.
    unsafe { load_table() };
}

/// Makes this processor use the table, which all share.
///
/// # Safety
/// `cpu::init` has run on this processor, so that it has the stacks that the gates name.
pub(super) unsafe fn load_table() {
    let idt = IDT.wait();
    let limit = size_of_val(idt) as u16 - 1;
    // SAFETY: the table is static, and each of its gates leads to a handler.
    unsafe { lidt(&DescriptorTablePointer { limit, base: VirtAddr::from_ptr(idt) }) };
}

pub(super) fn gate(vector: usize) -> Entry<()> {
    let stubs = exception_stubs as *const () as usize;
    let (handler, stack) = match vector {
        NMI => (on_nmi as *const () as usize, cpu::EXCEPTION_STACK),
        POSTPONED_NMI => (stubs + NMI * STUB_BYTES, cpu::EXCEPTION_STACK),
        ..EXCEPTIONS => (stubs + vector * STUB_BYTES, cpu::EXCEPTION_STACK),
        _ => (apic::handler(vector as u8) as usize, cpu::INTERRUPT_STACK),
    };
    let mut entry = Entry::missing();
    // SAFETY: the handlers follow the interrupt convention, and every processor has both stacks.
    unsafe { entry.set_handler_addr(VirtAddr::new(handler as u64)).set_stack_index(stack) };
    entry
}

/// Where there is a scheduler, an NMI waits until interrupts are on. Until then a thread may be on its
/// way to or from the run queue, where `stuck` would not find it.
#[unsafe(naked)]
unsafe extern "C" fn on_nmi() {
    naked_asm!(
        "cmp byte ptr [rip + {has_scheduler}], 0",
        "jne {postpone}",
        "jmp {stubs} + {offset}",
        has_scheduler = sym HAS_SCHEDULER,
        postpone = sym apic::postpone_nmi,
        stubs = sym exception_stubs,
        offset = const NMI * STUB_BYTES,
    )
}

/// One stub of `STUB_BYTES` for each exception. Each pushes its vector and goes on to `report`.
#[unsafe(naked)]
unsafe extern "C" fn exception_stubs() {
    naked_asm!(
        ".set .Lvector, 0",
        ".rept {exceptions}",
        // Spelt out, so that the assembler picks no shorter form: push imm8; jmp rel32; nop.
        ".byte 0x6a, .Lvector, 0xe9",
        ".long 2f - . - 4",
        "nop",
        ".set .Lvector, .Lvector + 1",
        ".endr",
        "2:",
        "pop rdi",
        "mov eax, {has_error_code}",
        "bt eax, edi",
        "jnc 3f",
        "pop rax",
        "3:",
        "mov rsi, rsp",
        "mov rdx, rbp",
        "and rsp, -16",
        "cld",
        "call {report}",
        exceptions = const EXCEPTIONS,
        has_error_code = const HAS_ERROR_CODE,
        report = sym report,
    )
}

/// `pushed` is what the processor has put on the stack, without an error code.
pub(super) extern "C" fn report(vector: u8, pushed: &[u64; 5], frame_pointer: u64) -> ! {
    let &[instruction, _, _, stack_pointer, _] = pushed;
    let frame = Frame { instruction, stack_pointer, frame_pointer, page_table: 0 };
    let &Handlers { on_fault, on_frame } = HANDLERS.wait();
    let (name, address) = match ExceptionVector::try_from(vector) {
        Ok(ExceptionVector::NonMaskableInterrupt) => stuck::report_threads(frame, on_frame),
        Ok(ExceptionVector::Page) => ("page fault", Some(Cr2::read_raw())),
        Ok(ExceptionVector::Division) => ("division error", None),
        Ok(ExceptionVector::InvalidOpcode) => ("invalid instruction", None),
        Ok(ExceptionVector::GeneralProtection) => ("general protection fault", None),
        _ => on_fault(Fault { name: &format_args!("exception {vector}"), frame, address: None }),
    };
    on_fault(Fault { name: &name, frame, address })
}
