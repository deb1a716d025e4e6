//! One running guest: its process, its console, and its attachment to the proxy.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use hermit_app_abi::linux::PROGRAM_ADDRESS;
use hermit_app_abi::{FRAME_SIGNAL, Frame, IMAGE};
use rustix::net::{RecvFlags, recv};
use univerbs_proxy::client::{Attachment, Connection, GuestSpec};
use univerbs_proxy::{Grant, Rank};

use super::backtrace::{self, Memory};
use super::child::{Child, read_time_stamp, trap_at_start};
use super::console::{Console, State};
use super::image::{Image, Kernel};
use super::job_control::{Job, Member};
use super::output::OutputSink;
use super::qemu::{self, Accelerator, Qemu, Vm};
use super::ram::{DeviceFds, Ram};
use crate::files;
use crate::gdb::{self, Gdb, Start};
use crate::memfd;
use crate::options::Options;
use crate::trace::Trace;
use crate::usage::refuse;

/// How long a guest has to end by itself once its device is lost.
const LOST_DEVICE_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_BACKTRACES: usize = 128;

/// One guest that is to be booted.
#[derive(Default)]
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
    /// Its place in a job, whose stream is the last.
    pub rank: Option<Rank>,
    pub gdb: Option<Gdb>,
}

/// A guest that the proxy knows, and that has not started.
pub struct Attached {
    pub attachment: Attachment,
    ram: Ram,
    arguments: Vec<String>,
    cpus: u8,
    files: files::Server,
    trace: Option<Trace>,
    gdb: Option<Gdb>,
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
    gdb: Option<Gdb>,
    /// How many more backtraces it may ask for.
    backtraces_left: usize,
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
            rank: plan.rank,
        };
        let attachment = connection.attach(spec).context("cannot attach the guest to the proxy")?;
        let files = files::Server::new(plan.files)?;
        let Plan { arguments, cpus, gdb, .. } = plan;
        Ok(Self { attachment, ram, arguments, cpus, files, trace, gdb })
    }

    pub fn boot(
        self,
        index: usize,
        accelerator: Option<Accelerator>,
        image: &Image,
        job: &Job,
    ) -> Result<Guest> {
        let Self { attachment, ram, arguments, cpus, files, trace, gdb } = self;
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
                    gdb: gdb.as_ref().map(Gdb::listen).transpose()?,
                };
                qemu::spawn(vm).map(|(child, qemu)| (child, Some(qemu)))?
            }
            None if image.kernel == Kernel::HermitOs => {
                refuse!("an image of Hermit OS needs QEMU: drop --guest process")
            }
            None => {
                let mut command = Command::new(memfd::path(&image.file));
                command.stdin(ram.file.try_clone()?).stdout(OwnedFd::from(guest_port));
                if gdb.is_some() {
                    trap_at_start(&mut command);
                }
                let DeviceFds { mailbox, doorbell, interrupt, file_server } = device;
                let child = Child::spawn(command, &[mailbox, doorbell, interrupt, file_server]);
                (child.context("cannot start the image as a process")?, None)
            }
        };
        if let Some(gdb) = &gdb {
            invite(gdb, &child, accelerator.and(Some(image.kernel)))?;
        }
        let console = Console::new(index, port, serial)?;
        let member = Arc::new(Member { child, attachment });
        members.push(Arc::downgrade(&member));
        Ok(Guest {
            member,
            console,
            qemu,
            ram,
            files,
            _trace: trace,
            gdb,
            backtraces_left: MAX_BACKTRACES,
            lost_since: None,
        })
    }
}

/// `kernel` is that of a VM.
fn invite(gdb: &Gdb, child: &Child, kernel: Option<Kernel>) -> Result<()> {
    match kernel {
        Some(Kernel::HermitApp) => gdb.invite_to_vm(Start::HermitApp),
        Some(Kernel::LinuxLayer) => gdb.invite_to_vm(Start::Entry(PROGRAM_ADDRESS)),
        // Our loader puts it where hermit-app's images are.
        Some(Kernel::HermitOs) => gdb.invite_to_vm(Start::Entry(IMAGE)),
        None => {
            child.hand_over_to_debugger()?;
            gdb.invite_to_process(child.id())
        }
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

    /// Makes the threads of a hermit-app image say where they are. It cannot go on after that.
    pub fn request_backtraces(&self) {
        match &self.qemu {
            Some(qemu) => qemu.inject_nmi(),
            None => self.member.child.signal_threads(FRAME_SIGNAL),
        }
    }

    fn backtrace(&self, image: &Image, frame: Frame) -> Result<String> {
        let memory = match self.qemu {
            Some(_) => Memory::Vm { ram: &self.ram.file, page_table: frame.page_table },
            None => Memory::Process(File::open(format!("/proc/{}/mem", self.process_id()))?),
        };
        backtrace::describe(&image.file, &memory, frame)
    }

    fn print_backtraces(&mut self, image: &Image, output: &mut dyn OutputSink) -> Result<()> {
        for frame in std::mem::take(&mut self.console.frames).into_iter().take(self.backtraces_left)
        {
            self.backtraces_left -= 1;
            let text = self.backtrace(image, frame);
            let text = text.unwrap_or_else(|error| format!("no backtrace: {error:#}\n"));
            output.stderr(self.console.guest, text.as_bytes())?;
        }
        Ok(())
    }

    /// Keeps the guest's clock from running while gdb has stopped it.
    fn hold_clock(&mut self) {
        let Some(gdb) = &mut self.gdb else { return };
        let is_stopped = match &self.qemu {
            Some(qemu) => qemu.loses_time(),
            None => gdb::has_stopped(self.member.child.id()),
        };
        self.member.attachment.add_stopped_ticks(gdb.stopped_ticks(is_stopped, read_time_stamp()));
    }

    /// Passes on the guest's output, checks on QEMU and the proxy, and returns the guest's exit
    /// status once it has ended. It does not wait.
    pub fn poll(&mut self, image: &Image, output: &mut dyn OutputSink) -> Result<Option<u8>> {
        let state = self.console.relay(&self.ram, output)?;
        self.print_backtraces(image, output)?;
        match state {
            State::Running => {}
            State::Exited(status) => return Ok(Some(status)),
            State::Gone => return Err(self.explain_crash()),
        }
        if let Some(qemu) = &mut self.qemu {
            qemu.poll()?;
        }
        self.hold_clock();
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
