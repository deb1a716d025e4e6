//! The hypercall device on `microvm`'s PCI bus.

use core::ptr::NonNull;

use hermit_app_abi::files::SERVER_PEER;
use hermit_app_abi::{LARGE_PAGE_BYTES, LOW_RAM_BYTES};
use hermit_app_ivshmem::{Bus, ConfigRegionAccess, Ivshmem, PciAddress};
use spin::Once;

use super::{apic, paging};

/// Where `microvm` puts the configuration space of bus 0.
const CONFIGURATION_SPACE: usize = 0xe000_0000;
/// The firmware places no BAR, so the start of the PCI hole is free.
const REGISTERS: usize = LOW_RAM_BYTES as usize;
const MAILBOX: usize = REGISTERS + LARGE_PAGE_BYTES as usize;

static DEVICE: Once<Ivshmem> = Once::new();

/// Its existence shows that the configuration space and the BARs' addresses are mapped.
struct Microvm(());

impl Microvm {
    fn new() -> Self {
        paging::map_device(CONFIGURATION_SPACE, paging::REGISTERS);
        paging::map_device(REGISTERS, paging::REGISTERS);
        paging::map_device(MAILBOX, paging::SHARED_MEMORY);
        Self(())
    }

    fn register(&self, function: PciAddress, offset: u16) -> *mut u32 {
        (CONFIGURATION_SPACE + (usize::from(function.device()) << 15) + usize::from(offset)) as _
    }
}

impl ConfigRegionAccess for Microvm {
    unsafe fn read(&self, function: PciAddress, offset: u16) -> u32 {
        // SAFETY: `new` mapped the registers of every slot, and the caller names a valid one.
        unsafe { self.register(function, offset).read_volatile() }
    }

    unsafe fn write(&self, function: PciAddress, offset: u16, value: u32) {
        // SAFETY: `new` mapped the registers of every slot, and the caller answers for the value.
        unsafe { self.register(function, offset).write_volatile(value) };
    }
}

// SAFETY: `new` mapped the large pages around all three BARs at their physical addresses, for good.
unsafe impl Bus for Microvm {
    const BARS: Option<[usize; 3]> = Some([REGISTERS, REGISTERS + 0x1000, MAILBOX]);

    fn map_registers(&self, address: usize) -> NonNull<u32> {
        NonNull::new(address as *mut u32).expect("the BAR has been placed")
    }

    fn map_memory(&self, address: usize, _bytes: usize) -> NonNull<u8> {
        self.map_registers(address).cast()
    }
}

pub(crate) fn open_device() -> NonNull<u8> {
    // SAFETY: `Once` makes this the device's only driver, and `apic` handles the vector.
    let open = || unsafe { Ivshmem::open(&Microvm::new(), apic::PROXY_VECTOR) };
    DEVICE.call_once(|| open().expect("the machine has an ivshmem-doorbell device")).mailbox()
}

/// The addresses of the mailbox and of the doorbell register. Each lies in a large page of its own.
pub fn device_addresses() -> (usize, usize) {
    let device = DEVICE.wait();
    (device.mailbox().addr().get(), device.doorbell().addr().get())
}

pub(crate) fn ring_doorbell() {
    DEVICE.wait().ring_doorbell();
}

pub(crate) fn ring_file_server() {
    DEVICE.wait().ring(SERVER_PEER);
}
