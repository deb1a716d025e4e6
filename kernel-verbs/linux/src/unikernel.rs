//! A program that runs as a unikernel, on `hermit-app/linux`.
//!
//! All its memory lies in the guest's RAM already, so pinning copies nothing. The mailbox and the
//! doorbell are mapped into the program. `hermit_app_abi::linux` specifies the rest.
#![allow(unsafe_code)]

use std::ffi::c_long;
use std::io;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use hermit_app_abi::linux::{
    AT_DOORBELL, AT_MAILBOX, END_SLEEP, PHYSICAL_ADDRESS, PIN, SLEEP, UNPIN,
};
use kernel_verbs::{Errno, PinKind, Platform};

use crate::platform::Linux;

/// The address that an entry of the auxiliary vector holds, if there is one.
fn auxiliary(entry: u64) -> Option<NonNull<u8>> {
    // SAFETY: the function takes any number, and gives zero for one that the kernel did not pass.
    NonNull::new(ptr::with_exposed_provenance_mut(unsafe { libc::getauxval(entry) } as usize))
}

/// Attaches to the proxy, unless that is done. Gives `None` if this is no unikernel.
///
/// The runtime has attached once before, to calibrate its clock, and has not used the mailbox since.
pub(crate) fn attach() -> Option<io::Result<()>> {
    static IS_ATTACHED: Mutex<bool> = Mutex::new(false);

    let (mailbox, doorbell) = (auxiliary(AT_MAILBOX)?, auxiliary(AT_DOORBELL)?.cast());
    let mut is_attached = IS_ATTACHED.lock().unwrap_or_else(PoisonError::into_inner);
    if *is_attached {
        return Some(Ok(()));
    }
    let outcome = kernel_verbs::attach(Box::leak(Box::new(Unikernel { mailbox, doorbell })));
    *is_attached = outcome.is_ok();
    Some(outcome.map_err(io::Error::other))
}

struct Unikernel {
    mailbox: NonNull<u8>,
    doorbell: NonNull<u32>,
}

// SAFETY: both mappings last as long as the program, and any thread may write the doorbell.
unsafe impl Sync for Unikernel {}

impl Unikernel {
    fn call(&self, number: u32, [first, second, third]: [usize; 3]) -> io::Result<u64> {
        // SAFETY: `attach` has seen that the kernel is `hermit-app/linux`. None of its calls for the
        // device changes the program's memory or its mappings.
        let result = unsafe { libc::syscall(c_long::from(number), first, second, third) };
        u64::try_from(result).map_err(|_| io::Error::last_os_error())
    }
}

// SAFETY: the program cannot unmap the mailbox, and the system-call layer leaves it alone. That
// layer moves no frame, and reuses none that is pinned. Threads are as they are on Linux.
unsafe impl Platform for Unikernel {
    fn mailbox(&self) -> NonNull<u8> {
        self.mailbox
    }

    fn ring_doorbell(&self) {
        // SAFETY: the register is mapped for good, and writing zero only wakes the proxy.
        unsafe { self.doorbell.write_volatile(0) };
    }

    fn sleep(&self, timeout: Duration) {
        // Every error is an early return.
        let _ = self.call(SLEEP, [timeout.as_nanos().try_into().unwrap_or(usize::MAX), 0, 0]);
    }

    fn physical_address(&self, address: usize) -> Option<u64> {
        self.call(PHYSICAL_ADDRESS, [address, 0, 0]).ok()
    }

    unsafe fn pin(&self, pages: Range<usize>, kind: PinKind) -> Result<u64, (Errno, String)> {
        let (Range { start, end }, writes) = (pages, kind != PinKind::Read);
        self.call(PIN, [start, end - start, writes.into()]).map_err(|error| {
            if error.kind() == io::ErrorKind::OutOfMemory {
                return (Errno::ENOMEM, "the guest is out of memory: raise --memory".into());
            }
            let usable = if writes { "writable" } else { "readable" };
            (Errno::EFAULT, format!("not all of {start:#x} to {end:#x} is mapped and {usable}"))
        })
    }

    unsafe fn unpin(&self, handle: u64) {
        let _ = self.call(UNPIN, [handle as usize, 0, 0]);
    }

    fn interrupt_sleep(&self) -> bool {
        self.call(END_SLEEP, [0; 3]).is_ok()
    }

    fn yield_now(&self) {
        Linux.yield_now();
    }

    fn futex_wait(&self, word: &AtomicU32, expected: u32, timeout: Duration) {
        Linux.futex_wait(word, expected, timeout);
    }

    fn futex_wake(&self, word: &AtomicU32) {
        Linux.futex_wake(word);
    }

    fn has_thread_pointer(&self) -> bool {
        Linux.has_thread_pointer()
    }

    fn fence_other_threads(&self) -> bool {
        Linux.fence_other_threads()
    }
}
