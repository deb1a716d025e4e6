//! The guest as a Linux process. Its standard input is the RAM file, which it maps where a QEMU
//! guest sees its RAM.
#![allow(unsafe_code)]

mod linux;
mod signals;

use core::arch::{asm, global_asm};
use core::ptr::NonNull;
use core::time::Duration;

use hermit_app_abi::{BOOT_INFO, BootInfo};
use kernel_verbs::MAILBOX_BYTES;

use self::linux::{STDERR, STDIN, STDOUT, syscall};
use crate::exit;
use crate::layout::boot_info;
use crate::machine::Machine;
use crate::memory::{self, PAGE_BYTES, RAM_BASE};

const MAILBOX: usize = RAM_BASE as usize / 2;

global_asm!(
    ".pushsection .text.hermit_app_process_entry, \"ax\"",
    ".global hermit_app_process_entry",
    "hermit_app_process_entry:",
    "xor ebp, ebp",
    "call {start}",
    ".popsection",
    start = sym start,
);

unsafe extern "C" fn start() -> ! {
    // The console is in RAM, so until that is mapped nothing may panic.
    if let Err(message) = map_ram() {
        linux::write(STDERR, message.as_bytes());
        linux::exit(2);
    }
    signals::init();
    let stack_top = memory::ram(memory::layout().page_tables);
    // SAFETY: RAM is mapped, this part of it is set aside for the stack, and `run` never returns.
    unsafe { asm!("mov rsp, {}", "call {}", in(reg) stack_top, sym exit::run, options(noreturn)) }
}

fn map_ram() -> Result<(), &'static str> {
    let mut header = [0_u64; 2];
    let arguments =
        [STDIN as usize, header.as_mut_ptr() as usize, size_of_val(&header), BOOT_INFO as usize];
    // SAFETY: the kernel writes only `header`. After a failure it is still zero.
    let _ = unsafe { syscall(linux::PREAD, arguments) };
    let [BootInfo::MAGIC, ram_bytes] = header else {
        return Err("this is a unikernel image: start it with `univerbs run IMAGE`\n");
    };

    let guard = memory::stack_guard();
    let guard = [guard.start as usize, (guard.end - guard.start) as usize];
    linux::map_shared(RAM_BASE as usize, ram_bytes as usize, STDIN, 0)
        // SAFETY: nothing uses this part of the new mapping.
        .and_then(|_| unsafe { syscall(linux::MUNMAP, guard) })
        .map(drop)
        .map_err(|_| "cannot map the guest's RAM: lower --memory, or raise `ulimit -v`\n")
}

pub(crate) struct Process;

impl Machine for Process {
    fn open_device(&self) -> NonNull<u8> {
        linux::map_shared(MAILBOX, MAILBOX_BYTES, boot_info().mailbox_fd, 0)
            .unwrap_or_else(|errno| panic!("cannot map the mailbox: errno {errno}"));
        const { NonNull::new(MAILBOX as *mut u8).unwrap() }
    }

    fn ring_doorbell(&self) {
        linux::write(boot_info().doorbell_fd, &1_u64.to_ne_bytes());
    }

    fn sleep(&self, timeout: Duration) {
        const POLLIN: i32 = 1;
        let fd = boot_info().interrupt_fd;
        let mut poll_fd = [fd, POLLIN];
        let mut timespec = [timeout.as_secs().min(i64::MAX as u64), timeout.subsec_nanos().into()];
        let arguments = [poll_fd.as_mut_ptr() as usize, 1, timespec.as_mut_ptr() as usize];
        // SAFETY: these are a `pollfd` and a `timespec`.
        if unsafe { syscall(linux::PPOLL, arguments) } == Ok(1) {
            let mut count = 0_u64;
            let arguments = [fd as usize, &raw mut count as usize, size_of_val(&count)];
            // SAFETY: the kernel writes only `count`.
            let _ = unsafe { syscall(linux::READ, arguments) };
        }
    }

    fn announce_slot(&self, number: u8) {
        linux::write(STDOUT, &[number]);
    }

    unsafe fn map_page(&self, address: usize, offset: u64) {
        linux::map_shared(address, PAGE_BYTES, STDIN, offset)
            .unwrap_or_else(|errno| panic!("cannot map a page at {address:#x}: errno {errno}"));
    }

    fn halt(&self, status: u8) -> ! {
        linux::exit(status)
    }
}
