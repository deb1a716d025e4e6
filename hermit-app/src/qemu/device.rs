//! The hypercall device, `ivshmem-doorbell`: finding it on the PCI bus, placing its BARs and
//! routing its MSI-X vector.

use core::ptr::NonNull;

use hermit_app_abi::{LARGE_PAGE_BYTES, LOW_RAM_BYTES, PROXY_PEER};

use super::{apic, paging};

/// Where `microvm` puts the configuration space of bus 0.
const CONFIGURATION_SPACE: u64 = 0xe000_0000;
const DEVICE_AND_VENDOR: u32 = 0x1110_1af4;

// The firmware places no BAR, so the start of the PCI hole is free.
const REGISTERS: u64 = LOW_RAM_BYTES;
const DOORBELL: u64 = REGISTERS + 12;
const MSIX_TABLE: u64 = REGISTERS + 0x1000;
const MAILBOX: u64 = REGISTERS + LARGE_PAGE_BYTES;

// Offsets and bits in a function's configuration space.
const COMMAND: u64 = 0x04;
const MEMORY_AND_BUS_MASTER: u32 = 0b110;
const BARS: u64 = 0x10;
const FIRST_CAPABILITY: u64 = 0x34;
const MSIX_CAPABILITY: u8 = 0x11;
const MSIX_ENABLED: u32 = 1 << 31;

fn read(address: u64) -> u32 {
    // SAFETY: this module passes only addresses of registers that `open` has mapped.
    unsafe { (address as *const u32).read_volatile() }
}

fn write(address: u64, value: u32) {
    // SAFETY: as in `read`. The device writes to no memory but the APIC's.
    unsafe { (address as *mut u32).write_volatile(value) };
}

fn write_all(start: u64, values: [u32; 4]) {
    for (address, value) in (start..).step_by(4).zip(values) {
        write(address, value);
    }
}

/// Enables the device and returns its shared memory.
pub(super) fn open() -> NonNull<u8> {
    paging::map_device(CONFIGURATION_SPACE, paging::REGISTERS);
    paging::map_device(REGISTERS, paging::REGISTERS);
    paging::map_device(MAILBOX, paging::SHARED_MEMORY);

    let function = (0..32)
        .map(|slot| CONFIGURATION_SPACE + (slot << 15))
        .find(|&function| read(function) == DEVICE_AND_VENDOR)
        .expect("the machine has an ivshmem-doorbell device");
    write_all(function + BARS, [REGISTERS as u32, MSIX_TABLE as u32, MAILBOX as u32, 0]);
    write(function + COMMAND, MEMORY_AND_BUS_MASTER);

    let msix = capability(function, MSIX_CAPABILITY).expect("ivshmem-doorbell has MSI-X");
    write(msix, read(msix) | MSIX_ENABLED);
    // The message's address (two words), its data, and "not masked".
    write_all(MSIX_TABLE, [apic::BASE, 0, apic::PROXY_VECTOR.into(), 0]);

    const { NonNull::new(MAILBOX as *mut u8).unwrap() }
}

fn capability(function: u64, wanted: u8) -> Option<u64> {
    let mut offset = read(function + FIRST_CAPABILITY) as u8;
    while offset != 0 {
        let address = function + u64::from(offset);
        let [id, next, ..] = read(address).to_le_bytes();
        if id == wanted {
            return Some(address);
        }
        offset = next;
    }
    None
}

pub(super) fn ring_doorbell() {
    write(DOORBELL, u32::from(PROXY_PEER) << 16);
}
