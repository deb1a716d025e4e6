//! The ways in which a run ends: with a status, a panic or a fault.

use core::fmt::{self, Display, Write};
use core::panic::PanicInfo;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use hermit_app_abi::{ConsoleSlot, Frame};
use kernel_verbs::time::Instant;

use crate::types::{Fault, Handlers};
use crate::{backtrace, console, constructors, heap, layout, machine, tls};

pub(crate) const HANDLERS: Handlers =
    Handlers { on_fault: report_fault, on_frame: backtrace::send };

const FAILURE: u8 = 1;
/// How long one thread's report of a failure may hold up the others. It can be stuck, for example
/// on a lock that the second thread held when it failed.
const LONGEST_REPORT: Duration = Duration::from_secs(5);

/// The thread pointer of the thread that is reporting a failure, or zero.
static FAILING_THREAD: AtomicUsize = AtomicUsize::new(0);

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
                console::stderr().print(format_args!("error: {error}\n"));
                FAILURE
            }
        }
    }
}

/// Ends the guest with all its threads. `status` becomes the exit status of `univerbs run`.
///
/// The destructors of linked C objects run first. No Rust value is dropped.
pub fn exit(status: u8) -> ! {
    constructors::run_destructors();
    if FAILING_THREAD.load(SeqCst) != 0 {
        wait_for_report();
        halt(FAILURE);
    }
    halt(status)
}

fn halt(status: u8) -> ! {
    console::send(ConsoleSlot::EXIT, &[status]);
    machine::halt(status)
}

/// Gives the failing thread time to print its cause and end the guest.
fn wait_for_report() {
    let end = Instant::now() + LONGEST_REPORT;
    while Instant::now() < end {
        machine::nap(LONGEST_REPORT / 10);
    }
}

fn report_fault(Fault { name, frame, address }: Fault<'_>) -> ! {
    let instruction = frame.instruction;
    let fail = |cause: fmt::Arguments<'_>| -> ! { fail(cause, Some(frame)) };
    match address {
        Some(address) if layout::main_stack_guard().contains(&address) => fail(format_args!(
            "stack overflow at instruction {instruction:#x}: the stack holds 2 MiB; \
             keep large values on the heap"
        )),
        Some(address) if layout::THREAD_STACKS.contains(&(address as usize)) => fail(format_args!(
            "stack overflow in a thread at instruction {instruction:#x}: \
             raise its thread::Builder::stack_size, or keep large values on the heap"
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
    let frame = Some(backtrace::here());
    if heap::last_allocation_failed() {
        let mebibytes = layout::heap().len() >> 20;
        let cause = info.message();
        fail(
            format_args!("out of memory: {cause}; the heap holds {mebibytes} MiB: raise --memory"),
            frame,
        )
    }
    fail(format_args!("{info}"), frame)
}

/// Prints `cause` and the backtrace from `frame`, and ends the guest. It takes no lock, since this
/// thread may hold any.
pub(crate) fn fail(cause: fmt::Arguments<'_>, frame: Option<Frame>) -> ! {
    let this_thread = tls::thread_pointer();
    match FAILING_THREAD.compare_exchange(0, this_thread, SeqCst, SeqCst) {
        Ok(_) => {}
        Err(failing) if failing == this_thread => {
            let message = b"\nthe guest failed again while reporting a failure\n";
            console::send(ConsoleSlot::STDERR, message);
            halt(FAILURE);
        }
        Err(_) => {
            wait_for_report();
            FAILING_THREAD.store(this_thread, SeqCst);
        }
    }
    // An error can come only from a formatting trait, and the status says enough then.
    let _ = writeln!(console::stderr(), "{cause}");
    let Some(frame) = frame else { halt(FAILURE) };
    backtrace::send(frame);
    console::send(ConsoleSlot::EXIT, &[FAILURE]);
    machine::stand_still()
}
