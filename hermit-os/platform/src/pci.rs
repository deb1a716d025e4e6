//! PCI configuration space, through the I/O ports. The firmware has placed the BARs.

use std::ptr::NonNull;

use x86_64::instructions::interrupts::without_interrupts;
use x86_64::instructions::port::Port;

const ADDRESS_PORT: u16 = 0xcf8;
const DATA_PORT: u16 = 0xcfc;

const COMMAND: u8 = 0x04;
const MEMORY_AND_BUS_MASTER: u32 = 0b110;
const BARS: u8 = 0x10;
const WIDE_BAR: u32 = 0b100;
const FIRST_CAPABILITY: u8 = 0x34;
const MSIX_CAPABILITY: u8 = 0x11;
const MSIX_ENABLED: u32 = 1 << 31;
/// The address of a message-signalled interrupt for CPU 0.
const LOCAL_APIC: u32 = 0xfee0_0000;

/// Function 0 of a slot on bus 0.
pub struct Function {
    slot: u32,
}

impl Function {
    pub fn find(device_and_vendor: u32) -> Option<Self> {
        (0..32).map(|slot| Self { slot }).find(|function| function.read(0) == device_and_vendor)
    }

    fn access<T>(&self, offset: u8, access: impl FnOnce(Port<u32>) -> T) -> T {
        without_interrupts(|| {
            // SAFETY: the port only selects a register, and nothing can come between.
            unsafe { Port::new(ADDRESS_PORT).write(1 << 31 | self.slot << 11 | u32::from(offset)) };
            access(Port::new(DATA_PORT))
        })
    }

    fn read(&self, offset: u8) -> u32 {
        // SAFETY: reading a configuration register has no effect.
        self.access(offset, |mut data| unsafe { data.read() })
    }

    fn set_bits(&self, offset: u8, bits: u32) {
        let value = self.read(offset) | bits;
        // SAFETY: the kernel has no driver for this device, which writes only to the APIC.
        self.access(offset, |mut data| unsafe { data.write(value) });
    }

    /// The physical address of a memory BAR.
    pub fn bar(&self, index: u8) -> u64 {
        let low = self.read(BARS + 4 * index);
        let high = if low & WIDE_BAR != 0 { self.read(BARS + 4 * index + 4) } else { 0 };
        u64::from(high) << 32 | u64::from(low & !0xf)
    }

    /// Switches the device on, and routes its first interrupt to `vector`.
    pub fn enable(&self, msix_table: NonNull<u32>, vector: u8) {
        self.set_bits(COMMAND, MEMORY_AND_BUS_MASTER);
        let next = |&offset: &u8| Some((self.read(offset) >> 8) as u8);
        let msix = std::iter::successors(Some(self.read(FIRST_CAPABILITY) as u8), next)
            .take_while(|&offset| offset != 0)
            .find(|&offset| self.read(offset) as u8 == MSIX_CAPABILITY);
        self.set_bits(msix.expect("ivshmem-doorbell has MSI-X"), MSIX_ENABLED);
        // The message's address (two words), its data, and "not masked".
        for (index, word) in [LOCAL_APIC, 0, vector.into(), 0].into_iter().enumerate() {
            // SAFETY: the table is mapped, and has this entry.
            unsafe { msix_table.add(index).write_volatile(word) };
        }
    }
}
