//! The descriptor tables, and what happens on a CPU exception.

use core::arch::naked_asm;

use spin::Once;
use x86_64::VirtAddr;
use x86_64::instructions::tables::{lidt, load_tss};
use x86_64::registers::control::Cr2;
use x86_64::registers::segmentation::{CS, Segment};
use x86_64::structures::DescriptorTablePointer;
use x86_64::structures::gdt::{Descriptor, GlobalDescriptorTable};
use x86_64::structures::idt::{Entry, ExceptionVector};
use x86_64::structures::tss::TaskStateSegment;

use super::apic;
use crate::exit;

const EXCEPTIONS: usize = 32;
const STUB_BYTES: usize = 8;
/// One bit for each exception that pushes an error code.
const HAS_ERROR_CODE: u32 = 0x6022_7d00;

/// Every handler runs here: the interrupted stack may have overflowed, or hold a red zone.
static mut HANDLER_STACK: [u128; 2048] = [0; _];
static TSS: Once<TaskStateSegment> = Once::new();
static GDT: Once<GlobalDescriptorTable> = Once::new();
static IDT: Once<[Entry<()>; apic::VECTORS]> = Once::new();

/// # Safety
/// Called once, with interrupts off.
pub(super) unsafe fn init() {
    let tss = TSS.call_once(|| {
        let mut tss = TaskStateSegment::new();
        tss.interrupt_stack_table[0] =
            VirtAddr::from_ptr((&raw const HANDLER_STACK).wrapping_add(1));
        tss
    });
    let mut gdt = GlobalDescriptorTable::new();
    let code = gdt.append(Descriptor::kernel_code_segment());
    let task = gdt.append(Descriptor::tss_segment(tss));
    GDT.call_once(|| gdt).load();
    // SAFETY: both selectors name entries of the table that was just loaded.
    unsafe {
        CS::set_reg(code);
        load_tss(task);
    }

    let idt = IDT.call_once(|| core::array::from_fn(gate));
    let limit = size_of_val(idt) as u16 - 1;
    // SAFETY: the table is static, and each of its gates leads to a handler.
    unsafe { lidt(&DescriptorTablePointer { limit, base: VirtAddr::from_ptr(idt) }) };
}

fn gate(vector: usize) -> Entry<()> {
    let handler = match vector {
        ..EXCEPTIONS => exception_stubs as *const () as usize + vector * STUB_BYTES,
        _ => apic::handler(vector as u8) as usize,
    };
    let mut entry = Entry::missing();
    // SAFETY: the handlers follow the interrupt convention, and the TSS has stack 0.
    unsafe { entry.set_handler_addr(VirtAddr::new(handler as u64)).set_stack_index(0) };
    entry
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
        "mov rsi, [rsp]",
        "mov rdx, [rsp + 8]",
        "and rsp, -16",
        "cld",
        "call {report}",
        exceptions = const EXCEPTIONS,
        report = sym report,
    )
}

/// `first` and `second` are the words on top of the CPU's exception frame.
extern "C" fn report(vector: u8, first: u64, second: u64) -> ! {
    let instruction = if HAS_ERROR_CODE >> vector & 1 == 1 { second } else { first };
    let (name, address) = match ExceptionVector::try_from(vector) {
        Ok(ExceptionVector::Page) => ("page fault", Some(Cr2::read_raw())),
        Ok(ExceptionVector::Division) => ("division error", None),
        Ok(ExceptionVector::InvalidOpcode) => ("invalid instruction", None),
        Ok(ExceptionVector::GeneralProtection) => ("general protection fault", None),
        _ => exit::fault(format_args!("exception {vector}"), instruction, None),
    };
    exit::fault(name, instruction, address)
}
