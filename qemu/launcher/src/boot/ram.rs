//! A guest's RAM file, and the launcher's side of the boot protocol in it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use hermit_app_abi::{
    ARGUMENTS, BOOT_INFO, BootInfo, ConsoleSlot, LARGE_PAGE_BYTES, LOW_RAM_BYTES,
    MAX_ARGUMENT_BYTES, physical_address,
};
use rustix::fs::{SealFlags, fcntl_add_seals};
use univerbs_proxy::Segment;
use zerocopy::{FromZeros, IntoBytes};

use super::image::Image;
use crate::memfd;
use crate::usage::Usage;

/// The descriptors of the hypercall device, which the proxy makes for each guest.
#[derive(Clone, Copy)]
pub struct DeviceFds<'a> {
    pub mailbox: BorrowedFd<'a>,
    pub doorbell: BorrowedFd<'a>,
    pub interrupt: BorrowedFd<'a>,
    /// A second doorbell, which is the launcher's own.
    pub file_server: BorrowedFd<'a>,
}

pub struct Ram {
    pub file: File,
    pub bytes: u64,
}

/// A file of `bytes`, with the seals that the proxy demands.
pub fn ram_file(bytes: u64) -> Result<File> {
    let create = || -> io::Result<File> {
        let file = memfd::create("guest-ram")?;
        file.set_len(bytes)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    };
    create().context("cannot create the guest's RAM")
}

impl Ram {
    pub fn new(bytes: u64, image: &Image) -> Result<Self> {
        let needed = image.least_memory.next_multiple_of(LARGE_PAGE_BYTES);
        if bytes < needed {
            let (given, needed) = (bytes >> 20, needed >> 20);
            let message = format!(
                "too little memory: --memory is {given}M, and this image needs {needed}M to start"
            );
            return Err(Usage(message).into());
        }
        Ok(Self { file: ram_file(bytes)?, bytes })
    }

    /// Where the file lies in guest-physical memory: one part below the PCI hole, the rest above.
    pub fn segments(&self) -> Vec<Segment> {
        let parts = [0..self.bytes.min(LOW_RAM_BYTES), LOW_RAM_BYTES..self.bytes];
        let segment = |part: Range<u64>| Segment {
            address: physical_address(part.start),
            offset: part.start,
            length: part.end - part.start,
        };
        parts.into_iter().filter(|part| !part.is_empty()).map(segment).collect()
    }

    pub fn write_boot_info(
        &self,
        arguments: &[String],
        cpus: u8,
        device: DeviceFds<'_>,
    ) -> Result<()> {
        let text: String = arguments.iter().flat_map(|argument| [argument, "\0"]).collect();
        if text.len() as u64 > MAX_ARGUMENT_BYTES {
            let message = format!(
                "the guest's arguments take {} bytes; the limit is {MAX_ARGUMENT_BYTES}",
                text.len()
            );
            return Err(Usage(message).into());
        }
        let info = BootInfo {
            magic: BootInfo::MAGIC,
            ram_bytes: self.bytes,
            argument_bytes: text.len() as u32,
            mailbox_fd: device.mailbox.as_raw_fd(),
            doorbell_fd: device.doorbell.as_raw_fd(),
            interrupt_fd: device.interrupt.as_raw_fd(),
            cpus: cpus.into(),
        };
        self.file.write_all_at(text.as_bytes(), ARGUMENTS)?;
        Ok(self.file.write_all_at(info.as_bytes(), BOOT_INFO)?)
    }

    /// Copies a console slot and hands it back to the guest.
    pub fn take_slot(&self, number: u8) -> io::Result<ConsoleSlot> {
        let mut slot = ConsoleSlot::new_zeroed();
        self.file.read_exact_at(slot.as_mut_bytes(), ConsoleSlot::offset(number))?;
        self.file.write_all_at(&[ConsoleSlot::FREE], ConsoleSlot::offset(number))?;
        Ok(slot)
    }
}
