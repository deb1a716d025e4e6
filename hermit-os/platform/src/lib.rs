//! `kernel-verbs` for an application on the unpatched Hermit OS 0.11, with one processor.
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
//! ring 0, so this crate reaches all three by itself. It builds for any system, and works only there.

#![allow(unsafe_code, reason = "every module drives hardware")]

mod paging;
mod pci;
mod sleep;

use std::ptr::NonNull;
use std::sync::LazyLock;
use std::time::Duration;

use hermit_app_abi::CONSOLE_PORT;
use hermit_app_ivshmem::Ivshmem;
use x86_64::instructions::port::Port;

pub use self::paging::scattered;

static PLATFORM: LazyLock<Hermit> = LazyLock::new(Hermit::open);

struct Hermit(Ivshmem);

impl Hermit {
    fn open() -> Self {
        sleep::init();
        // SAFETY: `LazyLock` makes this the only driver, and `init` gave the vector its handler.
        let device = unsafe { Ivshmem::open(&pci::Pc, sleep::VECTOR) };
        Self(device.expect("there is no hypercall device: boot with `univerbs run`"))
    }
}

// SAFETY: the mailbox stays mapped, and Hermit never moves a page that is in use.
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
        std::thread::yield_now();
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

fn assert_hermit() {
    assert_eq!(std::env::consts::OS, "hermit", "build this program with hermit-os/build");
}
