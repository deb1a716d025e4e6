//! `kernel-verbs` for an application on the unpatched Hermit OS 0.11.
//!
//! ```no_run
//! fn main() -> kernel_verbs::Result<()> {
//!     kernel_verbs_hermit::attach()?;
//!     println!("{:?}", kernel_verbs::Context::open()?);
//!     Ok(())
//! }
//! ```
//!
//! The kernel exports no calls for PCI, page tables or interrupts. But its applications run in
//! ring 0, so this crate reaches all three by itself. It builds anywhere, but works only on Hermit.

#![allow(unsafe_code, reason = "every module drives hardware")]

mod futex;
mod idt;
mod paging;
mod pci;
mod processors;
mod sleep;

use std::ptr::NonNull;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use hermit_app_abi::CONSOLE_PORT;
use hermit_app_ivshmem::Ivshmem;
use x86_64::instructions::port::Port;

static PLATFORM: LazyLock<Hermit> = LazyLock::new(Hermit::open);

struct Hermit(Ivshmem);

impl Hermit {
    fn open() -> Self {
        // SAFETY: `LazyLock` makes these the only calls. The kernel has no driver for the device,
        // and `sleep::init` gives the vector its handler.
        let device = unsafe {
            processors::init();
            sleep::init();
            Ivshmem::open(&pci::Pc, sleep::VECTOR)
        };
        Self(device.expect("there is no hypercall device: boot with `univerbs run`"))
    }
}

// SAFETY: the mailbox stays mapped, and Hermit never moves a page that is in use. It gives each
// thread ELF thread-local storage, and the number of processors is fixed before `main`.
unsafe impl kernel_verbs::Platform for Hermit {
    fn mailbox(&self) -> NonNull<u8> {
        self.0.mailbox()
    }

    fn ring_doorbell(&self) {
        self.0.ring_doorbell();
    }

    fn sleep(&self, timeout: Duration) {
        sleep::sleep(timeout);
    }

    fn physical_address(&self, address: usize) -> Option<u64> {
        paging::physical_address(address)
    }

    fn yield_now(&self) {
        processors::collect_woken_threads();
        std::thread::yield_now();
    }

    fn futex_wait(&self, word: &AtomicU32, expected: u32, timeout: Duration) {
        futex::wait(word, expected, timeout);
    }

    fn futex_wake(&self, word: &AtomicU32) {
        futex::wake(word);
    }

    fn interrupt_sleep(&self) -> bool {
        sleep::interrupt();
        true
    }

    fn has_thread_pointer(&self) -> bool {
        true
    }

    fn fence_other_threads(&self) -> bool {
        !processors::are_several()
    }
}

/// Connects `kernel-verbs` to the proxy. Call it once, before any verb.
///
/// # Panics
/// Unless this is Hermit OS, booted by `univerbs run`.
pub fn attach() -> kernel_verbs::Result<()> {
    assert_hermit();
    kernel_verbs::attach(&*PLATFORM)
}

/// Writes bytes to the launcher's standard output unchanged, as Hermit's console does not.
///
/// # Panics
/// Unless this is Hermit OS.
pub fn write_raw(bytes: &[u8]) {
    assert_hermit();
    // SAFETY: the port only passes the byte to the launcher.
    bytes.iter().for_each(|&byte| unsafe { Port::new(CONSOLE_PORT).write(byte) });
}

/// A zeroed, page-aligned buffer whose pages are in falling physical order. It is never freed.
///
/// # Panics
/// Unless this is Hermit OS.
pub fn scattered(bytes: usize) -> &'static mut [u8] {
    assert_hermit();
    paging::scattered(bytes)
}

fn assert_hermit() {
    assert_eq!(std::env::consts::OS, "hermit", "build this program with hermit-os/build");
}
