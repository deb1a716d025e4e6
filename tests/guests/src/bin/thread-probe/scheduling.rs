//! Preemption, and the use of every processor.
#![allow(unsafe_code)]

use core::arch::asm;
use core::arch::x86_64::__cpuid;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use hermit_app::thread;

/// Runs `act` on more threads than there are processors, and gives each its index and their number.
fn crowd(act: impl Fn(usize, usize) + Sync) {
    let (act, count) = (&act, thread::available_parallelism().get() + 3);
    thread::scope(|scope| {
        (0..count).for_each(|index| drop(scope.spawn(move || act(index, count))))
    });
}

/// Each waits for its turn in a loop that makes no call.
pub fn threads_that_never_block_take_turns() {
    let turn = AtomicUsize::new(0);
    crowd(|index, count| {
        for round in 0..3 {
            while turn.load(SeqCst) != round * count + index {}
            turn.fetch_add(1, SeqCst);
        }
    });
}

/// Each thread fills what an interrupt could disturb with a mark of its own, and spins until all
/// the others have done the same.
pub fn registers_survive_preemption() {
    let arrived = AtomicUsize::new(0);
    crowd(|index, count| {
        let mark = 0x0101_0101 * (index + 1);
        let differences: usize;
        // SAFETY: the block declares every register that it changes, leaves the x87 stack empty and
        // the direction flag clear, and writes only the counter and below the stack pointer.
        unsafe {
            asm!(
                ".irp register, rcx, r8, r9, r10, r11, r12, r13, r14, r15",
                "mov \\register, rdi",
                ".endr",
                ".irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
                "movq xmm\\number, rdi",
                "mov [rsp - 8 * \\number - 8], rdi",
                ".endr",
                "fild qword ptr [rsp - 8]",
                "std",
                "lock inc qword ptr [rsi]",
                "2:",
                "cmp [rsi], rdx",
                "jne 2b",
                "cld",
                "xor eax, eax",
                ".irp register, rcx, r8, r9, r10, r11, r12, r13, r14, r15",
                "xor \\register, rdi",
                "or rax, \\register",
                ".endr",
                "fistp qword ptr [rsp - 8]",
                ".irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
                "movq rcx, xmm\\number",
                "xor rcx, rdi",
                "or rax, rcx",
                "mov rcx, [rsp - 8 * \\number - 8]",
                "xor rcx, rdi",
                "or rax, rcx",
                ".endr",
                in("rdi") mark,
                in("rsi") arrived.as_ptr(),
                in("rdx") count,
                out("rax") differences,
                out("r12") _,
                out("r13") _,
                out("r14") _,
                out("r15") _,
                clobber_abi("C"),
            );
        }
        assert_eq!(differences, 0);
    });
}

/// Ends once each processor's APIC identifier has been seen. It is for QEMU guests only.
pub fn every_processor_runs_a_thread() {
    let count = thread::available_parallelism().get();
    let seen = AtomicU64::new(0);
    let look = || {
        while seen.load(SeqCst) != u64::MAX >> (64 - count) {
            seen.fetch_or(1 << (__cpuid(1).ebx >> 24), SeqCst);
        }
    };
    thread::scope(|scope| {
        (1..count).for_each(|_| drop(scope.spawn(look)));
        look();
    });
}
