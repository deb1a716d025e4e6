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

use hermit_app_abi::{CONSOLE_PORT, PROXY_PEER};
use kernel_verbs::MAILBOX_BYTES;
use x86_64::instructions::port::Port;

pub use self::paging::scattered;

const IVSHMEM: u32 = 0x1110_1af4;
/// The doorbell's place among the 32-bit registers of BAR 0.
const DOORBELL: usize = 3;

static PLATFORM: LazyLock<Hermit> = LazyLock::new(Hermit::open);

struct Hermit {
    registers: NonNull<u32>,
    mailbox: NonNull<u8>,
}

// SAFETY: both mappings are for good, and any thread may use them.
unsafe impl Sync for Hermit {}
// SAFETY: as for `Sync`.
unsafe impl Send for Hermit {}

impl Hermit {
    fn open() -> Self {
        let device = pci::Function::find(IVSHMEM)
            .expect("there is no hypercall device: boot with `univerbs run`");
        sleep::init();
        device.enable(paging::map_registers(device.bar(1)), sleep::VECTOR);
        Self {
            registers: paging::map_registers(device.bar(0)),
            mailbox: paging::map_memory(device.bar(2), MAILBOX_BYTES),
        }
    }
}

// SAFETY: the mailbox stays mapped, and Hermit never moves a page that is in use.
unsafe impl kernel_verbs::Platform for Hermit {
    fn mailbox(&self) -> NonNull<u8> {
        self.mailbox
    }

    fn ring_doorbell(&self) {
        // SAFETY: the register is mapped, and only wakes the proxy.
        unsafe { self.registers.add(DOORBELL).write_volatile(u32::from(PROXY_PEER) << 16) };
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
