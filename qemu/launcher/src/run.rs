//! `univerbs run`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, value_parser};
use hermit_app_abi::MAX_CPUS;
use univerbs_proxy::Grant;

use crate::boot::{self, Image, OutputSink, Plan};
use crate::gdb::Gdb;
use crate::grants::{Address, parse_address};
use crate::host::Host;
use crate::job::{self, Membership};
use crate::options::{GuestKind, Options};
use crate::program::{self, Program};
use crate::usage::Usage;
use crate::{files, sockets, trace};

#[derive(Args)]
pub struct Flags {
    /// An image built on hermit-app or Hermit OS, or a Linux program
    #[arg(required_unless_present = "arguments")]
    program: Option<PathBuf>,

    /// The program's arguments. If no program comes before the `--`, the first of these is it
    #[arg(last = true)]
    arguments: Vec<OsString>,

    /// The guest's processors, up to 64
    #[arg(long, value_name = "N", default_value = "1")]
    #[arg(value_parser = value_parser!(u8).range(1..=i64::from(MAX_CPUS)))]
    cpus: u8,

    /// Grant the guest a listening TCP socket. These are an image's first streams, from 0
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Vec<String>,

    /// Grant the guest a TCP connection. An image has these streams after the listening ones
    #[arg(long, value_name = "HOST:PORT")]
    connect: Vec<String>,
    /// Let the guest's connection manager listen at this address, on this port or any
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = parse_address)]
    cm_listen: Vec<Address>,
    /// Let the guest's connection manager connect to this host, on this port or any
    #[arg(long, value_name = "HOST[:PORT]", value_parser = parse_address)]
    cm_connect: Vec<Address>,

    /// Stop the guest at its start, and print the command that attaches gdb
    #[arg(long)]
    gdb: bool,

    #[command(flatten)]
    job: job::Flags,
    #[command(flatten)]
    files: files::Flags,
    #[command(flatten)]
    options: Options,
}

struct Terminal;

impl OutputSink for Terminal {
    fn stdout(&mut self, _guest: usize, bytes: &[u8]) -> Result<()> {
        let mut out = io::stdout().lock();
        Ok(out.write_all(bytes).and_then(|()| out.flush())?)
    }
}

/// What the command line names, once it has been found.
struct Run<'a> {
    flags: &'a Flags,
    /// As the user has written it.
    name: &'a Path,
    path: &'a Path,
    job: Option<Membership>,
}

impl Run<'_> {
    fn grants(&self) -> Result<Vec<Grant>> {
        let listening = self.flags.cm_listen.iter().map(|address| address.grant(true));
        let connecting = self.flags.cm_connect.iter().map(|address| address.grant(false));
        let of_job = self.job.iter().flat_map(|job| job.grants.clone()).map(Ok);
        listening.chain(connecting).chain(of_job).collect()
    }

    fn gdb(&self) -> Result<Option<Gdb>> {
        self.flags.gdb.then(|| Gdb::new(self.path)).transpose()
    }

    /// A guest with the arguments, processors and directories that the flags give, and no sockets.
    fn plan(&self, first_arguments: &[&OsStr]) -> Result<Plan> {
        let text = |argument: &OsStr| {
            let refusal =
                || Usage(format!("a unikernel takes arguments in UTF-8, unlike {argument:?}"));
            argument.to_str().map(String::from).ok_or_else(refusal)
        };
        let arguments =
            first_arguments.iter().copied().chain(self.flags.arguments.iter().map(AsRef::as_ref));
        let mut name = self.name.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if let Some(job) = &self.job {
            name = format!("[{}] {name}", job.rank.number);
        }
        Ok(Plan {
            name,
            arguments: arguments.map(text).collect::<Result<_, _>>()?,
            cpus: self.flags.cpus,
            streams: Vec::new(),
            grants: self.grants()?,
            files: self.flags.files.grants()?,
            rank: self.job.as_ref().map(|job| job.rank),
            gdb: self.gdb()?,
        })
    }

    fn boot(self, host: Host, image: &Image, mut plan: Plan) -> Result<u8> {
        plan.streams.extend(self.job.map(|job| job.stream));
        boot::run(&self.flags.options, host, image, vec![plan], &mut Terminal)
    }

    fn boot_image(self, host: Host, image: &Image) -> Result<u8> {
        let (Flags { listen, connect, .. }, mut plan) = (self.flags, self.plan(&[])?);
        let listeners = listen.iter().map(|address| sockets::listen(address, address));
        let connections = connect.iter().map(|address| sockets::connect(address, address));
        plan.streams = listeners.chain(connections).collect::<Result<_>>()?;
        self.boot(host, image, plan)
    }

    /// Boots the image that loads a Linux program. The program opens its sockets by their
    /// addresses, so the file server has them, and not the proxy.
    fn boot_program(self, host: Host) -> Result<u8> {
        let mut plan = self.plan(&[self.path.as_os_str(), self.name.as_os_str()])?;
        plan.files.add_program(self.path, program::library()?)?;
        plan.files.add_sockets(&self.flags.listen, &self.flags.connect, &plan.grants)?;
        if self.flags.options.trace {
            plan.files.set_variable(trace::VARIABLE, "1")?;
        }
        if let Some(job) = &self.job {
            plan.files.add_job(&job.name);
            job.variables().iter().try_for_each(|it| plan.files.set_variable(&it.0, &it.1))?;
        }
        self.boot(host, &Image::linux_layer()?, plan)
    }

    fn run_program(self, host: Host) -> Result<u8> {
        let (grants, gdb) = (self.grants()?, self.gdb()?);
        let Self { flags, name, path, job } = self;
        let mut variables = flags.files.variables();
        variables.extend(job.iter().flat_map(Membership::variables));
        let (arguments, job) = (&flags.arguments, job.map(|job| (job.rank, job.stream)));
        let program = Program { path, name, arguments, variables, grants, job, gdb };
        program::run(&flags.options, host, program)
    }
}

/// A bare name that is no file here is looked for on the `PATH`.
fn find(name: &Path) -> PathBuf {
    if name.parent() != Some("".as_ref()) {
        return name.into();
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = [".".into()].into_iter().chain(env::split_paths(&path));
    let mut places = directories.map(|directory| directory.join(name));
    places.find(|place| place.is_file()).unwrap_or_else(|| name.into())
}

pub fn main(mut flags: Flags) -> Result<u8> {
    let name = &flags.program.take().unwrap_or_else(|| flags.arguments.remove(0).into());
    let path = &find(name);
    let image = (!Image::is_linux_program(path)).then(|| Image::open(path)).transpose()?;
    if let Some(size) = flags.job.guests_to_launch() {
        return job::launch(size, &flags.options);
    }
    flags.job.adjust(&mut flags.options);
    if flags.job.is_later_rank() {
        flags.listen.clear();
    }

    let host = Host::find(&flags.options)?;
    let job = flags.job.join(host.description.device.name())?;
    let run = Run { flags: &flags, name, path, job };
    match (image, flags.options.guest) {
        (Some(image), _) => run.boot_image(host, &image),
        (None, GuestKind::Qemu) => run.boot_program(host),
        (None, GuestKind::Process) => run.run_program(host),
    }
}
