//! Starting QEMU, and finding out why it has ended.

mod accelerator;
mod hermit_os;
mod installation;
mod ivshmem;
mod messages;
mod monitor;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, anyhow};
use hermit_app_abi::CONSOLE_PORT;
use signal_hook::low_level::signal_name;

pub use self::accelerator::{Accelerator, check_kvm, cpu_can_virtualise};
pub use self::installation::{HOW_TO_INSTALL, check_installation, version};
use self::messages::Messages;
use self::monitor::Monitor;
use crate::boot::child::Child;
use crate::boot::image::{Image, Kernel};
use crate::boot::ram::{DeviceFds, Ram};
use crate::memfd;

/// The smallest machine that has PCI Express.
const MACHINE: &str = "microvm,pcie=on,pic=off,pit=off,rtc=off,isa-serial=off,ioapic2=off,\
                       x-option-roms=off";
/// The order of the messages in `ivshmem` counts on irqfd, which needs the kernel's APIC.
const KVM: &str = "kvm,kernel-irqchip=on";
const TCG: &str = "tcg,thread=multi,tb-size=32";
/// The host's libraries may use any instruction that TCG has. But TCG runs `rep movsb` slowly, so
/// glibc must not choose it for `memcpy`.
const LINUX_CPU: &str = "max,erms=off,fsrm=off";
const SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";

/// The launcher's connections to a running QEMU, apart from the guest's console.
pub struct Qemu {
    program: PathBuf,
    accelerator: Accelerator,
    monitor: Monitor,
    messages: Messages,
    /// It stays open, because QEMU takes the end of this socket for the end of the device.
    _ivshmem: UnixStream,
}

impl Qemu {
    /// The descriptors that become readable when [`poll`](Self::poll) has work to do.
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.messages.source().into_iter().chain([self.monitor.as_fd()])
    }

    /// Passes on QEMU's messages, and fails if the VM has stopped.
    pub fn poll(&mut self) -> Result<()> {
        let state = self.monitor.check();
        self.messages.relay();
        state
    }

    /// Sends every processor an NMI.
    pub fn inject_nmi(&self) {
        self.monitor.inject_nmi();
    }

    /// Whether the VM is stopped and its time stamp counter is not. TCG stops that too.
    pub fn loses_time(&self) -> bool {
        self.monitor.is_stopped && self.accelerator == Accelerator::Kvm
    }

    /// Says why QEMU has ended with `status` while the guest was still running.
    pub fn explain_exit(&mut self, status: ExitStatus) -> anyhow::Error {
        self.messages.relay();
        if let Some(signal) = self.messages.fatal_signal() {
            let name = signal_name(signal).unwrap_or("a signal");
            return anyhow!("QEMU was ended by {name} before the guest had finished");
        }
        if status.success() {
            return anyhow!(
                "the VM crashed or was shut down before the guest had finished: a triple fault resets it"
            );
        }
        let failure = format!("QEMU ended before the guest had finished ({status})");
        let Some(reason) = self.messages.last_line() else { return anyhow!(failure) };
        match installation::check_features(&self.program) {
            Err(error) => unusable(error),
            Ok(())
                if self.accelerator == Accelerator::Kvm
                    && reason.to_lowercase().contains("kvm") =>
            {
                anyhow!("{failure}: {reason}; if KVM does not work here, use --accel tcg")
            }
            Ok(()) => anyhow!("{failure}: {reason}"),
        }
    }
}

fn unusable(cause: anyhow::Error) -> anyhow::Error {
    anyhow!("{cause:#}: {HOW_TO_INSTALL}, or use --guest process")
}

/// What a virtual machine is made of.
pub struct Vm<'a> {
    pub accelerator: Accelerator,
    pub image: &'a Image,
    pub arguments: &'a [String],
    pub cpus: u8,
    pub ram: &'a Ram,
    pub device: DeviceFds<'a>,
    /// Takes what the guest writes to the debug port.
    pub port: UnixStream,
    /// Takes what it writes to the serial port, if it has one.
    pub serial: Option<UnixStream>,
    /// With this, the VM does not start until gdb has connected here.
    pub gdb: Option<UnixListener>,
}

pub fn spawn(vm: Vm<'_>) -> Result<(Child, Qemu)> {
    let Vm { accelerator, image, arguments, cpus, ram, device, port, serial, gdb } = vm;
    let program = installation::find().map_err(unusable)?;
    let (messages, qemu_messages) = UnixStream::pair()?;
    let (monitor, qemu_monitor) = UnixStream::pair()?;
    let (ivshmem, qemu_ivshmem) = UnixStream::pair()?;
    ivshmem::offer(&ivshmem, device, accelerator)
        .context("cannot pass the hypercall device to QEMU")?;
    let (monitor, messages) = (Monitor::new(monitor, gdb.is_some())?, Messages::new(messages)?);

    let (accel, cpu) = match (accelerator, image.kernel) {
        (Accelerator::Kvm, _) => (KVM, "host"),
        (Accelerator::Tcg, Kernel::HermitApp) => (TCG, "qemu64"),
        (Accelerator::Tcg, Kernel::LinuxLayer) => (TCG, LINUX_CPU),
        (Accelerator::Tcg, Kernel::HermitOs) => (TCG, hermit_os::CPU),
    };
    let mut command = Command::new(&program);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(OwnedFd::from(qemu_messages));
    command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
    command.args(["-sandbox", SANDBOX]);
    // With room for only one CPU, TCG drops fences and makes locked instructions non-atomic,
    // which the proxy on another core would see.
    let smp = format!("{cpus},maxcpus={}", cpus.max(2));
    command.args(["-accel", accel, "-cpu", cpu, "-smp", &smp]);
    let loader = match image.kernel {
        Kernel::HermitApp | Kernel::LinuxLayer => {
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
    if let Some(listener) = &gdb {
        let chardev = format!("socket,id=gdb,fd={},server=on,wait=off", listener.as_raw_fd());
        command.args(["-S", "-chardev", &chardev, "-gdb", "chardev:gdb"]);
        inherited.push(listener.as_fd());
    }
    command.args(["-mon", "chardev=monitor,mode=control"]);
    command.args(["-device", &format!("isa-debugcon,chardev=console,iobase={CONSOLE_PORT:#x}")]);
    command.args(["-device", "ivshmem-doorbell,chardev=proxy,vectors=1"]);

    let child = Child::spawn(command, &inherited)
        .with_context(|| format!("cannot start {}", program.display()))?;
    Ok((child, Qemu { program, accelerator, monitor, messages, _ivshmem: ivshmem }))
}
