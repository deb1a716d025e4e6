//! The image's two entry points, and the way from each to `main`.
#![allow(unsafe_code)]

use core::arch::{asm, global_asm};

use crate::exit::{HANDLERS, exit, fail};
use crate::{constructors, heap, layout, platform, process, qemu};

global_asm!(
    include_str!("qemu/boot.s"),
    version = const hermit_app_abi::VERSION,
    large_page = const hermit_app_abi::LARGE_PAGE_BYTES,
    ram_base = const layout::RAM_BASE,
    start = sym start_in_qemu,
    options(att_syntax),
);

global_asm!(
    ".pushsection .text.hermit_app_process_entry, \"ax\"",
    ".global hermit_app_process_entry",
    "hermit_app_process_entry:",
    "xor ebp, ebp",
    "call {start}",
    ".popsection",
    start = sym start_as_process,
);

/// Entered from `boot.s` in long mode, on the main stack, with the first GiB of RAM mapped.
unsafe extern "C" fn start_in_qemu() -> ! {
    // SAFETY: this runs once, straight after `boot.s`, and `init` maps all of RAM for `run`.
    unsafe {
        qemu::init(HANDLERS);
        run()
    }
}

/// Entered from Linux, on a stack that the proxy cannot reach.
unsafe extern "C" fn start_as_process() -> ! {
    // SAFETY: this runs once, before anything else.
    unsafe { process::init(HANDLERS) };
    let stack_top = layout::ram(layout::after_image().page_tables);
    // SAFETY: RAM is mapped, this part of it is set aside for the stack, and `run` never returns.
    unsafe { asm!("mov rsp, {}", "call {}", in(reg) stack_top, sym run, options(noreturn)) }
}

/// # Safety
/// Called once, with all of RAM mapped.
unsafe extern "C" fn run() -> ! {
    unsafe extern "Rust" {
        /// Defined by `entry!`.
        safe fn hermit_app_main() -> u8;
    }
    // SAFETY: `run` is called once, with all of RAM mapped, and nothing has allocated yet.
    unsafe { heap::init() };
    if let Err(error) = platform::attach_to_proxy() {
        fail(format_args!("error: cannot attach to the proxy: {error}"), None);
    }
    // SAFETY: this is the only call, and the runtime is ready for whatever they do.
    unsafe { constructors::run_constructors() };
    exit(hermit_app_main())
}
