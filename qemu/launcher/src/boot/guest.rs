//! One running guest: its process, its console, and its attachment to the proxy.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::net::{RecvFlags, recv};
use univerbs_proxy::Grant;
use univerbs_proxy::client::{Attachment, Connection, GuestSpec};

use super::child::Child;
use super::console::{Console, State};
use super::image::{Image, Kernel};
use super::job_control::{Job, Member};
use super::output::OutputSink;
use super::qemu::{self, Accelerator, Qemu, Vm};
use super::ram::{DeviceFds, Ram};
use crate::files;
use crate::memfd;
use crate::options::Options;
use crate::trace::Trace;
use crate::usage::refuse;

/// How long a guest has to end by itself once its device is lost.
const LOST_DEVICE_TIMEOUT: Duration = Duration::from_secs(3);

/// One guest that is to be booted.
pub struct Plan {
    /// What the proxy's log and status call it.
    pub name: String,
    pub arguments: Vec<String>,
    pub cpus: u8,
    /// The sockets that it may use.
    pub streams: Vec<OwnedFd>,
    /// The addresses that its connection manager may use.
    pub grants: Vec<Grant>,
    /// What its file server gives it.
    pub files: files::Grants,
}

/// A guest that the proxy knows, and that has not started.
pub struct Attached {
    pub attachment: Attachment,
    ram: Ram,
    arguments: Vec<String>,
    cpus: u8,
    files: files::Server,
    trace: Option<Trace>,
}

/// A guest that has started. `member` is the first field, so its process is killed before the rest
/// is closed.
pub struct Guest {
    member: Arc<Member>,
    console: Console,
    qemu: Option<Qemu>,
    ram: Ram,
    files: files::Server,
    _trace: Option<Trace>,
    lost_since: Option<Instant>,
}

impl Attached {
    pub fn new(
        options: &Options,
        image: &Image,
        plan: Plan,
        connection: Connection,
    ) -> Result<Self> {
        if image.kernel == Kernel::HermitOs && plan.files.has_flags() {
            refuse!(
                "an image of Hermit OS gets no files or variables: drop --dir, --dir-rw and --env"
            )
        }
        let ram = Ram::new(options.memory, image)?;
        let (trace, trace_socket) = options.trace.then(Trace::start).transpose()?.unzip();
        let spec = GuestSpec {
            name: &plan.name,
            ram: ram.file.as_fd(),
            segments: ram.segments(),
            data_path: options.data_path.into(),
            streams: &plan.streams,
            grants: plan.grants,
            any_address: false,
            trace: trace_socket,
        };
        let attachment = connection.attach(spec).context("cannot attach the guest to the proxy")?;
        let files = files::Server::new(plan.files)?;
        Ok(Self { attachment, ram, arguments: plan.arguments, cpus: plan.cpus, files, trace })
    }

    pub fn boot(
        self,
        index: usize,
        accelerator: Option<Accelerator>,
        image: &Image,
        job: &Job,
    ) -> Result<Guest> {
        let Self { attachment, ram, arguments, cpus, files, trace } = self;
        let device = DeviceFds {
            mailbox: attachment.mailbox.as_fd(),
            doorbell: attachment.doorbell.as_fd(),
            interrupt: attachment.interrupt.as_fd(),
            file_server: files.doorbell(),
        };
        let (port, guest_port) = UnixStream::pair()?;
        let (serial, guest_serial) = match image.kernel {
            Kernel::HermitApp | Kernel::LinuxLayer => {
                files.write_setup(&ram.file)?;
                ram.write_boot_info(&arguments, cpus, device).map(|()| None)?
            }
            Kernel::HermitOs => Some(UnixStream::pair()?),
        }
        .unzip();

        let mut members = job.members();
        let (child, qemu) = match accelerator {
            Some(accelerator) => {
                let vm = Vm {
                    accelerator,
                    image,
                    arguments: &arguments,
                    cpus,
                    ram: &ram,
                    device,
                    port: guest_port,
                    serial: guest_serial,
                };
                qemu::spawn(vm).map(|(child, qemu)| (child, Some(qemu)))?
            }
            None if image.kernel == Kernel::HermitOs => {
                refuse!("an image of Hermit OS needs QEMU: drop --guest process")
            }
            None => {
                let mut command = Command::new(memfd::path(&image.file));
                command.stdin(ram.file.try_clone()?).stdout(OwnedFd::from(guest_port));
                let DeviceFds { mailbox, doorbell, interrupt, file_server } = device;
                let child = Child::spawn(command, &[mailbox, doorbell, interrupt, file_server]);
                (child.context("cannot start the image as a process")?, None)
            }
        };
        let console = Console::new(index, port, serial)?;
        let member = Arc::new(Member { child, attachment });
        members.push(Arc::downgrade(&member));
        Ok(Guest { member, console, qemu, ram, files, _trace: trace, lost_since: None })
    }
}

impl Guest {
    /// The descriptors that become readable when [`poll`](Self::poll) has work to do.
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let proxy = self.lost_since.is_none().then(|| self.member.attachment.socket());
        let qemu = self.qemu.iter().flat_map(Qemu::sources);
        self.console.sources().chain(qemu).chain(self.files.source()).chain(proxy)
    }

    pub fn process_id(&self) -> u32 {
        self.member.child.id()
    }

    pub fn request_stop(&self) {
        self.member.attachment.request_stop();
    }

    /// Passes on the guest's output, checks on QEMU and the proxy, and returns the guest's exit
    /// status once it has ended. It does not wait.
    pub fn poll(&mut self, output: &mut dyn OutputSink) -> Result<Option<u8>> {
        match self.console.relay(&self.ram, output)? {
            State::Running => {}
            State::Exited(status) => return Ok(Some(status)),
            State::Gone => return Err(self.explain_crash()),
        }
        if let Some(qemu) = &mut self.qemu {
            qemu.poll()?;
        }
        let interrupt = self.qemu.is_some().then_some(&self.member.attachment.interrupt);
        self.files.poll(&self.ram.file, interrupt)?;
        match self.lost_since {
            Some(since) if since.elapsed() > LOST_DEVICE_TIMEOUT => {
                bail!("the device is lost, and the guest did not end by itself")
            }
            None if recv(self.member.attachment.socket(), &mut [0], RecvFlags::DONTWAIT)
                != Err(rustix::io::Errno::AGAIN) =>
            {
                self.member.attachment.declare_lost("the proxy has died");
                self.lost_since = Some(Instant::now());
            }
            _ => {}
        }
        Ok(None)
    }

    fn explain_crash(&mut self) -> anyhow::Error {
        // The console closes a moment before the process has a status.
        let began = Instant::now();
        while matches!(self.member.child.try_wait(), Ok(None))
            && began.elapsed() < Duration::from_secs(2)
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        match (self.member.child.end(), &mut self.qemu) {
            (Err(error), _) => error.into(),
            (Ok(status), Some(qemu)) => qemu.explain_exit(status),
            (Ok(status), None) => {
                anyhow::anyhow!("the guest process ended before it had finished ({status})")
            }
        }
    }
}
