//! Starting QEMU.

mod accelerator;
mod hermit_os;
mod ivshmem;
mod monitor;

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow};
use hermit_app_abi::CONSOLE_PORT;

pub use self::accelerator::{Accelerator, check_kvm, cpu_can_virtualise};
pub use self::monitor::Monitor;
use crate::boot::child::Child;
use crate::boot::image::{Image, Kernel};
use crate::boot::memfd;
use crate::boot::ram::{DeviceFds, Ram};

pub const PROGRAM: &str = "qemu-system-x86_64";
pub const HOW_TO_INSTALL: &str = "install QEMU (on Debian: apt install qemu-system-x86)";

/// The smallest machine that has PCI Express.
const MACHINE: &str = "microvm,pcie=on,pic=off,pit=off,rtc=off,isa-serial=off,ioapic2=off,\
                       x-option-roms=off";
/// The order of the messages in `ivshmem` counts on irqfd, which needs the kernel's APIC.
const KVM: &str = "kvm,kernel-irqchip=on";
const TCG: &str = "tcg,thread=multi,tb-size=32";
const SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";

/// A running QEMU's sockets, apart from the console.
pub struct Connections {
    pub monitor: Monitor,
    /// QEMU takes the end of this socket for the end of the device.
    _ivshmem: UnixStream,
}

/// What a virtual machine is made of.
pub struct Vm<'a> {
    pub accelerator: Accelerator,
    pub image: &'a Image,
    pub arguments: &'a [String],
    pub ram: &'a Ram,
    pub device: DeviceFds<'a>,
    /// Takes what the guest writes to the debug port.
    pub port: UnixStream,
    /// Takes what it writes to the serial port, if it has one.
    pub serial: Option<UnixStream>,
}

pub fn spawn(vm: Vm<'_>) -> Result<(Child, Connections)> {
    let Vm { accelerator, image, arguments, ram, device, port, serial } = vm;
    let (monitor, qemu_monitor) = UnixStream::pair()?;
    let (ivshmem, qemu_ivshmem) = UnixStream::pair()?;
    ivshmem::offer(&ivshmem, device, accelerator)
        .context("cannot pass the hypercall device to QEMU")?;
    let monitor = Monitor::new(monitor)?;

    let (accel, cpu) = match (accelerator, image.kernel) {
        (Accelerator::Kvm, _) => (KVM, "host"),
        (Accelerator::Tcg, Kernel::HermitApp) => (TCG, "qemu64"),
        (Accelerator::Tcg, Kernel::HermitOs) => (TCG, hermit_os::CPU),
    };
    let mut command = Command::new(PROGRAM);
    command.stdin(Stdio::null()).stdout(io::stderr());
    command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
    command.args(["-sandbox", SANDBOX]);
    // With room for only one CPU, TCG drops fences and makes locked instructions non-atomic,
    // which the proxy on another core would see.
    command.args(["-accel", accel, "-cpu", cpu, "-smp", "1,maxcpus=2"]);
    let loader = match image.kernel {
        Kernel::HermitApp => {
            command.args(["-machine", MACHINE, "-bios", "qboot.rom"]);
            None
        }
        Kernel::HermitOs => Some(hermit_os::configure(&mut command, image, arguments)?),
    };
    let booted = loader.as_ref().unwrap_or(image);
    command.args(["-kernel", &memfd::path(&booted.file)]);

    command.args(["-m", &format!("{}B", ram.bytes), "-machine", "memory-backend=ram"]);
    let (size, path) = (ram.bytes, memfd::path(&ram.file));
    command.args([
        "-object",
        &format!("memory-backend-file,id=ram,share=on,size={size},mem-path={path}"),
    ]);

    let mut inherited = vec![image.file.as_fd(), booted.file.as_fd(), ram.file.as_fd()];
    let sockets = [("monitor", &qemu_monitor), ("console", &port), ("proxy", &qemu_ivshmem)];
    for (id, socket) in sockets.into_iter().chain(serial.iter().map(|socket| ("serial", socket))) {
        command.args(["-chardev", &format!("socket,id={id},fd={}", socket.as_raw_fd())]);
        inherited.push(socket.as_fd());
    }
    command.args(["-mon", "chardev=monitor,mode=control"]);
    command.args(["-device", &format!("isa-debugcon,chardev=console,iobase={CONSOLE_PORT:#x}")]);
    command.args(["-device", "ivshmem-doorbell,chardev=proxy,vectors=1"]);

    let child = Child::spawn(command, &inherited).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            anyhow!("{PROGRAM} is not on PATH: {HOW_TO_INSTALL}, or use --guest process")
        }
        _ => anyhow!("cannot start {PROGRAM}: {error}"),
    })?;
    Ok((child, Connections { monitor, _ivshmem: ivshmem }))
}
