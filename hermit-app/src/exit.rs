//! The run from a machine that has RAM and a stack to the exit status, and every way it can fail.
#![allow(unsafe_code)]

use core::fmt::{self, Display};
use core::panic::PanicInfo;
use core::sync::atomic::{AtomicBool, Ordering};

use hermit_app_abi::ConsoleSlot;

use crate::machine::{attach_to_proxy, machine};
use crate::{console, eprintln, heap, memory};

const FAILURE: u8 = 1;

/// What `main` may return: nothing, an exit status, or a `Result` of either. An error is printed
/// and gives status 1.
pub trait Termination {
    /// Prints what went wrong, if anything, and gives the exit status.
    fn report(self) -> u8;
}

impl Termination for () {
    fn report(self) -> u8 {
        0
    }
}

impl Termination for u8 {
    fn report(self) -> u8 {
        self
    }
}

impl<T: Termination, E: Display> Termination for Result<T, E> {
    fn report(self) -> u8 {
        match self {
            Ok(value) => value.report(),
            Err(error) => {
                eprintln!("error: {error}");
                FAILURE
            }
        }
    }
}

/// Ends the guest at once. `status` becomes the exit status of `univerbs run`.
pub fn exit(status: u8) -> ! {
    console::send(ConsoleSlot::EXIT, &[status]);
    machine().halt(status)
}

/// # Safety
/// Called once, with all of RAM mapped.
pub(crate) unsafe extern "C" fn run() -> ! {
    unsafe extern "Rust" {
        /// Defined by `entry!`.
        safe fn hermit_app_main() -> u8;
    }
    // SAFETY: the caller's promise.
    unsafe { heap::init() };
    match attach_to_proxy() {
        Ok(()) => exit(hermit_app_main()),
        Err(error) => fail(format_args!("error: cannot attach to the proxy: {error}")),
    }
}

/// Reports a CPU fault. `address` is the memory that the instruction could not reach, if any.
pub(crate) fn fault(name: impl Display, instruction: u64, address: Option<u64>) -> ! {
    match address {
        Some(address) if memory::stack_guard().contains(&address) => fail(format_args!(
            "stack overflow at instruction {instruction:#x}: the stack holds 2 MiB; \
             keep large values on the heap"
        )),
        Some(address) => fail(format_args!(
            "CPU fault: {name} at instruction {instruction:#x}, accessing {address:#x}"
        )),
        None => fail(format_args!("CPU fault: {name} at instruction {instruction:#x}")),
    }
}

/// The panic handler that `entry!` installs.
#[doc(hidden)]
pub fn panic(info: &PanicInfo<'_>) -> ! {
    if heap::last_allocation_failed() {
        let mebibytes = memory::heap().len() >> 20;
        let cause = info.message();
        fail(format_args!("out of memory: {cause}; the heap holds {mebibytes} MiB: raise --memory"))
    }
    fail(format_args!("{info}"))
}

fn fail(cause: fmt::Arguments<'_>) -> ! {
    static FAILING: AtomicBool = AtomicBool::new(false);

    if FAILING.swap(true, Ordering::Relaxed) {
        console::send(ConsoleSlot::STDERR, b"\nthe guest failed again while reporting a failure\n");
    } else {
        eprintln!("{cause}");
    }
    exit(FAILURE)
}
