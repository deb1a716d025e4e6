//! The way into user mode, and the three ways back: a system call, an exception and an interrupt.
//!
//! [`enter`] returns as a function would when the program next leaves user mode. Each way back
//! builds the same frame on whatever stack it has, and jumps to [`leave`]:
//!
//! | from the top | |
//! |---|---|
//! | the cause | an exception's vector, [`SYSTEM_CALL`] or [`INTERRUPT`] |
//! | an error code | or zero |
//! | five words | `rip`, `cs`, `rflags`, `rsp` and `ss`, as the processor pushes them |
//!
//! GS keeps pointing at the processor's state in user mode, since Linux programs do not use it.

use core::arch::naked_asm;
use core::arch::x86_64::{__cpuid, __cpuid_count};
use core::mem::offset_of;

use spin::Once;
use x86_64::instructions::tables::{lgdt, lidt};
use x86_64::registers::control::{Cr4, Cr4Flags};
use x86_64::registers::model_specific::{Efer, EferFlags, FsBase, GsBase, LStar, SFMask, Star};
use x86_64::registers::rflags::RFlags;
use x86_64::registers::segmentation::{FS, GS, Segment, SegmentSelector};
use x86_64::registers::xcontrol::XCr0;
use x86_64::structures::DescriptorTablePointer;
use x86_64::structures::gdt::DescriptorFlags;
use x86_64::structures::idt::{Entry, ExceptionVector};
use x86_64::{PrivilegeLevel, VirtAddr};

use super::apic;
use super::cpu::{self, Cpu};
use super::exceptions::{self, EXCEPTIONS, HAS_ERROR_CODE};

pub(super) const SYSTEM_CALL: usize = 256;
pub(super) const INTERRUPT: usize = 257;

const KERNEL_CODE: u16 = 1 << 3;
const USER_DATA: u16 = 3 << 3 | 3;
const USER_CODE: u16 = 4 << 3 | 3;
const STUB_BYTES: usize = 16;
/// The parts of `xsave`'s state for x87, SSE, AVX and AVX-512.
const KNOWN_COMPONENTS: u32 = 0xe7;

/// All processors share it. It needs no entry for their task segments, which are loaded already.
static GDT: [u64; 5] = [
    0,
    DescriptorFlags::KERNEL_CODE64.bits(),
    DescriptorFlags::KERNEL_DATA.bits(),
    DescriptorFlags::USER_DATA.bits(),
    DescriptorFlags::USER_CODE64.bits(),
];

/// The components of the vector state that `xsave` saves. Without AVX it is 0, and `fxsave` serves.
pub(super) fn vector_components() -> u32 {
    const XSAVE_AND_AVX: u32 = 1 << 26 | 1 << 28;
    static COMPONENTS: Once<u32> = Once::new();

    *COMPONENTS.call_once(|| match __cpuid(1).ecx & XSAVE_AND_AVX {
        XSAVE_AND_AVX => __cpuid_count(0xd, 0).eax & KNOWN_COMPONENTS,
        _ => 0,
    })
}

/// Makes this processor able to run user mode.
///
/// # Safety
/// Interrupts are off, and `cpu` is this processor's.
pub(super) unsafe fn prepare_processor(cpu: &Cpu) {
    static IDT: Once<[Entry<()>; apic::VECTORS]> = Once::new();

    fn pointer<T>(table: &'static T) -> DescriptorTablePointer {
        DescriptorTablePointer { limit: size_of::<T>() as u16 - 1, base: VirtAddr::from_ptr(table) }
    }
    // SAFETY: both tables are static. The GDT has the kernel's code where the old one had it, and
    // each gate leads to a handler. FS and GS get their bases back before anything uses them.
    unsafe {
        lgdt(&pointer(&GDT));
        lidt(&pointer(IDT.call_once(|| core::array::from_fn(gate))));
        // The firmware may have left selectors, which a return to user mode would clear, and
        // their bases with them.
        FS::set_reg(SegmentSelector(0));
        GS::set_reg(SegmentSelector(0));
        FsBase::write(VirtAddr::new_truncate(cpu.thread_pointer() as u64));
        GsBase::write(VirtAddr::from_ptr(cpu));

        Star::write_raw(0, KERNEL_CODE);
        LStar::write(VirtAddr::from_ptr(on_system_call as *const ()));
        SFMask::write(RFlags::INTERRUPT_FLAG | RFlags::TRAP_FLAG);
        Efer::update(|flags| flags.insert(EferFlags::SYSTEM_CALL_EXTENSIONS));
        if vector_components() != 0 {
            Cr4::update(|flags| flags.insert(Cr4Flags::OSXSAVE));
            XCr0::write_raw(vector_components().into());
        }
    }
}

fn gate(vector: usize) -> Entry<()> {
    let mut entry = exceptions::gate(vector);
    if vector < EXCEPTIONS {
        let stub = exception_stubs as *const () as usize + vector * STUB_BYTES;
        // SAFETY: the stub follows the interrupt convention, and every processor has the stack.
        let options = unsafe {
            entry.set_handler_addr(VirtAddr::new(stub as u64)).set_stack_index(cpu::EXCEPTION_STACK)
        };
        if vector == ExceptionVector::Breakpoint as usize {
            options.set_privilege_level(PrivilegeLevel::Ring3);
        }
    }
    entry
}

/// Why the program has left user mode.
#[repr(C)]
pub(super) struct Exit {
    pub cause: usize,
    pub error_code: usize,
}

/// Runs the program until it leaves user mode, and saves its state where it came from.
///
/// # Safety
/// Interrupts are off, and go to [`on_interrupt`] once they are on. The processor is prepared.
/// `registers` are the 18 words of `Registers`, with a canonical `rip` and harmless flags.
/// `vectors` is a valid, aligned image for `components`, which come from [`vector_components`].
#[unsafe(naked)]
pub(super) unsafe extern "C" fn enter(
    registers: *mut usize,
    vectors: *mut u8,
    components: u32,
) -> Exit {
    naked_asm!(
        ".irp register, rbp, rbx, r12, r13, r14, r15, rdx, rsi, rdi",
        "push \\register",
        ".endr",
        "mov gs:[{kernel_stack}], rsp",
        "mov eax, edx",
        "xor edx, edx",
        "test eax, eax",
        "jz 2f",
        "xrstor64 [rsi]",
        "jmp 3f",
        "2:",
        "fxrstor64 [rsi]",
        "3:",
        "push {user_data}",
        "push [rdi + 8 * 15]",
        "push [rdi + 8 * 17]",
        "push {user_code}",
        "push [rdi + 8 * 16]",
        "mov rcx, rdi",
        ".set .Loffset, 0",
        ".irp register, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx",
        "mov \\register, [rcx + .Loffset]",
        ".set .Loffset, .Loffset + 8",
        ".endr",
        "iretq",
        kernel_stack = const offset_of!(Cpu, kernel_stack),
        user_data = const USER_DATA,
        user_code = const USER_CODE,
    )
}

/// The second half of [`enter`].
#[unsafe(naked)]
unsafe extern "C" fn leave() {
    naked_asm!(
        "push rcx",
        "mov rcx, gs:[{kernel_stack}]",
        "mov rcx, [rcx]",
        ".set .Loffset, 0",
        ".irp register, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax",
        "mov [rcx + .Loffset], \\register",
        ".set .Loffset, .Loffset + 8",
        ".endr",
        "pop [rcx + 8 * 14]",
        "pop r8",
        "pop r9",
        "pop [rcx + 8 * 16]",
        "pop rax",
        "pop [rcx + 8 * 17]",
        "pop [rcx + 8 * 15]",
        // This thread may move to a processor that is not prepared, and knows no stack segment.
        "xor edx, edx",
        "mov ss, edx",
        "mov rsp, gs:[{kernel_stack}]",
        "pop rdi",
        "pop rsi",
        "pop rax",
        "test eax, eax",
        "jz 2f",
        "xsave64 [rsi]",
        "vzeroupper",
        "jmp 3f",
        "2:",
        "fxsave64 [rsi]",
        "3:",
        // Compiled code expects the default rounding, an empty x87 stack, and clear flags.
        "fninit",
        "push 0x1f80",
        "ldmxcsr [rsp]",
        "mov [rsp], rdx",
        "popfq",
        "mov rax, r8",
        "mov rdx, r9",
        ".irp register, r15, r14, r13, r12, rbx, rbp",
        "pop \\register",
        ".endr",
        "ret",
        kernel_stack = const offset_of!(Cpu, kernel_stack),
    )
}

/// `syscall` changes no stack, and leaves `rip` in `rcx` and the flags in `r11`.
#[unsafe(naked)]
unsafe extern "C" fn on_system_call() {
    naked_asm!(
        "mov gs:[{user_stack}], rsp",
        "mov rsp, gs:[{kernel_stack}]",
        "push qword ptr gs:[{user_stack}]",
        "push r11",
        "push {user_code}",
        "push rcx",
        "push 0",
        "push {cause}",
        "jmp {leave}",
        user_stack = const offset_of!(Cpu, user_stack),
        kernel_stack = const offset_of!(Cpu, kernel_stack),
        user_code = const USER_CODE,
        cause = const SYSTEM_CALL,
        leave = sym leave,
    )
}

/// The end of every interrupt that comes in user mode.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn on_interrupt() {
    naked_asm!("push 0", "push {cause}", "jmp {leave}", cause = const INTERRUPT, leave = sym leave)
}

/// One stub of `STUB_BYTES` for each exception. A fault of the runtime itself is reported as ever.
#[unsafe(naked)]
unsafe extern "C" fn exception_stubs() {
    naked_asm!(
        "4:",
        ".set .Lvector, 0",
        ".rept {exceptions}",
        ".org 4b + .Lvector * {stub_bytes}, 0x90",
        ".if (({has_error_code} >> .Lvector) & 1) == 0",
        "push 0",
        ".endif",
        ".byte 0x6a, .Lvector", // push imm8
        "jmp 2f",
        ".set .Lvector, .Lvector + 1",
        ".endr",
        "2:",
        "test byte ptr [rsp + 24], 3",
        "jnz {leave}",
        "mov rdi, [rsp]",
        "lea rsi, [rsp + 16]",
        "mov rdx, rbp",
        "and rsp, -16",
        "cld",
        "call {report}",
        exceptions = const EXCEPTIONS,
        stub_bytes = const STUB_BYTES,
        has_error_code = const HAS_ERROR_CODE,
        leave = sym leave,
        report = sym exceptions::report,
    )
}
