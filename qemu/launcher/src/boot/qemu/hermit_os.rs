//! The machine that Hermit OS needs: a PC, on which our loader starts the image.

use std::process::Command;

use anyhow::Result;
use hermit_app_abi::LOW_RAM_BYTES;

use crate::boot::image::Image;
use crate::memfd;
use crate::usage::refuse;

/// The kernel needs FSGSBASE.
pub const CPU: &str = "qemu64,+fsgsbase,+rdtscp";
/// The firmware keeps one page for the kernel's command line.
const MAX_COMMAND_LINE_BYTES: usize = 4000;

/// Adds the machine's options, and returns the loader, which QEMU is to boot.
pub fn configure(command: &mut Command, image: &Image, arguments: &[String]) -> Result<Image> {
    // The kernel splits its command line as a shell would.
    let line = format!("-- {}", shell_words::join(arguments));
    if line.len() > MAX_COMMAND_LINE_BYTES {
        refuse!(
            "the guest's arguments take {} bytes; the limit is {MAX_COMMAND_LINE_BYTES}",
            line.len()
        );
    }
    command.args(["-machine", &format!("pc,max-ram-below-4g={LOW_RAM_BYTES}")]);
    command.args(["-initrd", &memfd::path(&image.file), "-append", &line]);
    command.args(["-serial", "chardev:serial", "-device", "isa-debug-exit,iobase=0xf4,iosize=4"]);
    Image::hermit_os_loader()
}
