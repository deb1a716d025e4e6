//! Reading a guest's memory by its virtual addresses.

use std::fs::File;
use std::os::unix::fs::FileExt;

use hermit_app_abi::{HIGH_RAM_ADDRESS, LOW_RAM_BYTES};

// The parts of an entry in an x86-64 page table.
const PRESENT: u64 = 1;
const LARGE_PAGE: u64 = 1 << 7;
const ADDRESS: u64 = 0x000f_ffff_ffff_f000;

pub enum Memory<'a> {
    /// The process's `mem` in `/proc`.
    Process(File),
    Vm {
        ram: &'a File,
        page_table: u64,
    },
}

fn read_word(file: &File, offset: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| u64::from_le_bytes(bytes))
}

fn read_physical(ram: &File, address: u64) -> Option<u64> {
    let high = address.checked_sub(HIGH_RAM_ADDRESS);
    read_word(ram, high.map_or(address, |offset| LOW_RAM_BYTES + offset))
}

impl Memory<'_> {
    /// The aligned word at `address`.
    pub fn word(&self, address: u64) -> Option<u64> {
        match *self {
            Self::Process(ref file) => read_word(file, address),
            Self::Vm { ram, page_table } => {
                let mut entry = page_table;
                for shift in [39, 30, 21, 12] {
                    entry = read_physical(ram, (entry & ADDRESS) + 8 * (address >> shift & 511))?;
                    if entry & PRESENT == 0 {
                        break;
                    } else if shift == 12 || entry & LARGE_PAGE != 0 {
                        let within = (1 << shift) - 1;
                        return read_physical(ram, entry & ADDRESS & !within | address & within);
                    }
                }
                None
            }
        }
    }
}
