//! The PCI driver of the hypercall device, QEMU's `ivshmem-doorbell`.
//!
//! The device has three BARs: its registers, its MSI-X table, and the memory that holds the
//! mailbox. A kernel says how to reach them by implementing [`Bus`].

#![no_std]
#![allow(unsafe_code, reason = "it drives hardware")]

use core::ptr::NonNull;

use hermit_app_abi::PROXY_PEER;
use pci_types::capability::PciCapability;
use pci_types::{CommandRegister, EndpointHeader, PciHeader};
pub use pci_types::{ConfigRegionAccess, PciAddress};

const VENDOR_AND_DEVICE: (u16, u16) = (0x1af4, 0x1110);
const SLOTS: u8 = 32;
/// The doorbell's index among the 32-bit registers.
const DOORBELL: usize = 3;
/// The address of a message-signalled interrupt for processor 0.
const MSI_ADDRESS: u32 = 0xfee0_0000;

/// What a kernel supplies to the driver, beside the configuration space of PCI bus 0.
///
/// # Safety
/// The mappings are writable, show the physical addresses that were asked for, and are never
/// removed. Nothing else lies at the addresses in [`BARS`](Self::BARS).
pub unsafe trait Bus: ConfigRegionAccess {
    /// Where to place the three BARs, on a machine whose firmware does not place them.
    const BARS: Option<[usize; 3]>;

    /// Maps the page of registers at a physical `address`, uncached.
    fn map_registers(&self, address: usize) -> NonNull<u32>;

    /// Maps `bytes` of the device's memory at a physical `address`, cached.
    fn map_memory(&self, address: usize, bytes: usize) -> NonNull<u8>;
}

/// The device, switched on.
pub struct Ivshmem {
    registers: NonNull<u32>,
    memory: NonNull<u8>,
}

// SAFETY: `Bus` promises that both mappings stay, and they belong to no thread.
unsafe impl Send for Ivshmem {}
// SAFETY: the only access is one write to the doorbell, which any number of threads may make.
unsafe impl Sync for Ivshmem {}

impl Ivshmem {
    /// Finds the device and sends its interrupt to `vector` of processor 0. Gives `None` if the
    /// machine has no such device.
    ///
    /// # Safety
    /// Nothing else drives the device, and `vector` has a handler.
    pub unsafe fn open<B: Bus>(bus: &B, vector: u8) -> Option<Self> {
        let header = (0..SLOTS)
            .map(|slot| PciHeader::new(PciAddress::new(0, 0, slot, 0)))
            .find(|header| header.id(bus) == VENDOR_AND_DEVICE)?;
        let mut function = EndpointHeader::from_header(header, bus)?;

        // Reading a BAR's size moves the BAR for a moment, so the device must not answer meanwhile.
        function.update_command(bus, |_| CommandRegister::empty());
        for (index, address) in (0..).zip(B::BARS.into_iter().flatten()) {
            // SAFETY: `Bus` promises that nothing else lies at the address.
            unsafe { function.write_bar(index, bus, address) }.ok()?;
        }
        let bar = |index| function.bar(index, bus).map(|bar| bar.unwrap_mem());
        let ((registers, _), (msix_table, _), (memory, bytes)) = (bar(0)?, bar(1)?, bar(2)?);
        function.update_command(bus, |_| {
            CommandRegister::MEMORY_ENABLE | CommandRegister::BUS_MASTER_ENABLE
        });

        let mut msix = function.capabilities(bus).find_map(|capability| match capability {
            PciCapability::MsiX(msix) => Some(msix),
            _ => None,
        })?;
        msix.set_enabled(true, bus);
        let entry = bus.map_registers(msix_table);
        // An entry is the message's address (two words), its data, and a mask.
        for (index, word) in [MSI_ADDRESS, 0, vector.into(), 0].into_iter().enumerate() {
            // SAFETY: the table's first entry starts the page that `bus` has just mapped.
            unsafe { entry.add(index).write_volatile(word) };
        }
        let (registers, memory) = (bus.map_registers(registers), bus.map_memory(memory, bytes));
        Some(Self { registers, memory })
    }

    /// The memory that the guest shares with the proxy.
    pub fn mailbox(&self) -> NonNull<u8> {
        self.memory
    }

    /// Wakes the proxy.
    pub fn ring_doorbell(&self) {
        self.ring(PROXY_PEER);
    }

    /// The register that [`ring`](Self::ring) writes.
    pub fn doorbell(&self) -> NonNull<u32> {
        // SAFETY: `open` mapped the page of registers, and this is one of them.
        unsafe { self.registers.add(DOORBELL) }
    }

    /// Signals vector 0 of `peer`.
    pub fn ring(&self, peer: u16) {
        // SAFETY: `open` mapped the register, and writing it only signals the peer that it names.
        unsafe { self.doorbell().write_volatile(u32::from(peer) << 16) };
    }
}
