//! One running guest: its process, its console, and its attachment to the proxy.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use hermit_app_abi::ConsoleSlot;
use rustix::net::{RecvFlags, recv};
use univerbs_proxy::DataPath;
use univerbs_proxy::client::{Attachment, Connection, GuestSpec};

use super::child::Child;
use super::qemu::{self, Accelerator, Connections};
use super::ram::{DeviceFds, Ram};
use super::{Audience, Image, Plan, memfd};
use crate::options::{self, Options};

/// How long a guest may go on without its device.
const AFTER_THE_DEVICE: Duration = Duration::from_secs(3);

/// The process goes first when it is dropped, so that it never sees its device vanish.
pub struct Guest {
    child: Child,
    index: usize,
    console: UnixStream,
    qemu: Option<Connections>,
    ram: Ram,
    attachment: Attachment,
    lost_since: Option<Instant>,
}

impl Guest {
    pub fn boot(
        index: usize,
        options: &Options,
        accelerator: Option<Accelerator>,
        image: &Image,
        plan: Plan,
        connection: Connection,
    ) -> Result<Self> {
        let ram = Ram::new(options.memory, image)?;
        let data_path = if options.data_path == options::DataPath::Ring {
            DataPath::RING
        } else {
            DataPath::HYPERCALL
        };
        let spec = GuestSpec {
            name: &plan.name,
            ram: ram.file.as_fd(),
            segments: ram.segments(),
            data_path,
            streams: &plan.streams,
        };
        let attachment = connection.attach(spec).context("cannot attach the guest to the proxy")?;
        let device = DeviceFds {
            mailbox: attachment.mailbox.as_fd(),
            doorbell: attachment.doorbell.as_fd(),
            interrupt: attachment.interrupt.as_fd(),
        };
        ram.write_boot_info(&plan.arguments, device)?;

        let (console, guest_console) = UnixStream::pair()?;
        console.set_nonblocking(true)?;
        let (child, qemu) = match accelerator {
            Some(accelerator) => qemu::spawn(accelerator, image, &ram, device, guest_console)
                .map(|(child, qemu)| (child, Some(qemu)))?,
            None => {
                let mut command = Command::new(memfd::path(&image.file));
                command.stdin(ram.file.try_clone()?).stdout(OwnedFd::from(guest_console));
                let inherited = [device.mailbox, device.doorbell, device.interrupt];
                (
                    Child::spawn(command, &inherited)
                        .context("cannot start the image as a process")?,
                    None,
                )
            }
        };
        Ok(Self { child, index, console, qemu, ram, attachment, lost_since: None })
    }

    /// What [`attend`](Self::attend) waits for.
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let (monitor, proxy) =
            (self.qemu.as_ref().map(|qemu| qemu.monitor.as_fd()), self.attachment.socket.as_fd());
        [self.console.as_fd()]
            .into_iter()
            .chain(monitor)
            .chain(self.lost_since.is_none().then_some(proxy))
    }

    pub fn request_stop(&self) {
        self.attachment.request_stop();
    }

    /// Passes on what has happened, and returns the guest's status once it has ended.
    pub fn attend(&mut self, audience: &mut dyn Audience) -> Result<Option<u8>> {
        let mut numbers = [0; 256];
        let count = match self.console.read(&mut numbers) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            Ok(0) | Err(_) => return Err(self.explain_crash()),
            Ok(count) => count,
        };
        for &number in &numbers[..count] {
            let slot = self.ram.take_slot(number)?;
            let bytes = &slot.bytes[..usize::from(slot.length).min(ConsoleSlot::CAPACITY)];
            match slot.kind {
                ConsoleSlot::STDOUT => audience.stdout(self.index, bytes)?,
                ConsoleSlot::STDERR => audience.stderr(self.index, bytes)?,
                ConsoleSlot::EXIT => return Ok(Some(slot.bytes[0])),
                _ => {}
            }
        }
        if let Some(qemu) = &mut self.qemu {
            qemu.monitor.check()?;
        }
        match self.lost_since {
            Some(since) if since.elapsed() > AFTER_THE_DEVICE => {
                bail!("the device is lost, and the guest did not end by itself")
            }
            None if recv(&self.attachment.socket, &mut [0], RecvFlags::DONTWAIT)
                != Err(rustix::io::Errno::AGAIN) =>
            {
                self.attachment.declare_lost("the proxy has died");
                self.lost_since = Some(Instant::now());
            }
            _ => {}
        }
        Ok(None)
    }

    fn explain_crash(&mut self) -> anyhow::Error {
        // The console closes a moment before the process has a status.
        let began = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && began.elapsed() < Duration::from_secs(2)
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        match (self.child.end(), &self.qemu) {
            (Err(error), _) => error.into(),
            (Ok(status), Some(_)) if status.success() => {
                anyhow::anyhow!(
                    "the VM crashed or was shut down before the guest had finished: a triple fault resets it"
                )
            }
            (Ok(status), Some(_)) => {
                anyhow::anyhow!("QEMU ended before the guest had finished ({status})")
            }
            (Ok(status), None) => {
                anyhow::anyhow!("the guest process ended before it had finished ({status})")
            }
        }
    }
}
