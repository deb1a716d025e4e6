//! The PCI bus of a PC, whose firmware has placed the BARs.

use std::ptr::NonNull;

use hermit_app_ivshmem::{Bus, ConfigRegionAccess, PciAddress};
use x86_64::instructions::port::Port;

use crate::paging;

const ADDRESS_PORT: u16 = 0xcf8;
const DATA_PORT: u16 = 0xcfc;

/// The kernel uses the two ports only while it boots, and `attach` uses them on one thread. So
/// nothing comes between selecting a register and accessing it.
pub struct Pc;

/// Selects a configuration register, and gives the port that shows it.
fn select(function: PciAddress, offset: u16) -> Port<u32> {
    let address = 1 << 31 | u32::from(function.device()) << 11 | u32::from(offset);
    // SAFETY: the port only selects a register.
    unsafe { Port::new(ADDRESS_PORT).write(address) };
    Port::new(DATA_PORT)
}

impl ConfigRegionAccess for Pc {
    unsafe fn read(&self, function: PciAddress, offset: u16) -> u32 {
        // SAFETY: reading a configuration register has no effect.
        unsafe { select(function, offset).read() }
    }

    unsafe fn write(&self, function: PciAddress, offset: u16, value: u32) {
        // SAFETY: the caller answers for the register and the value.
        unsafe { select(function, offset).write(value) };
    }
}

// SAFETY: `paging` maps the given addresses, writable, and never removes a mapping.
unsafe impl Bus for Pc {
    const BARS: Option<[usize; 3]> = None;

    fn map_registers(&self, address: usize) -> NonNull<u32> {
        paging::map_registers(address as u64)
    }

    fn map_memory(&self, address: usize, bytes: usize) -> NonNull<u8> {
        paging::map_memory(address as u64, bytes)
    }
}
