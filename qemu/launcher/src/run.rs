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
use crate::grants::{Address, parse_address};
use crate::host::Host;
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

impl Flags {
    fn grants(&self) -> Result<Vec<Grant>> {
        let listening = self.cm_listen.iter().map(|address| address.grant(true));
        listening.chain(self.cm_connect.iter().map(|address| address.grant(false))).collect()
    }

    /// A guest with the arguments, processors and directories that the flags give, and no sockets.
    fn plan(&self, name: &Path, first_arguments: &[&OsStr]) -> Result<Plan> {
        let text = |argument: &OsStr| {
            let refusal =
                || Usage(format!("a unikernel takes arguments in UTF-8, unlike {argument:?}"));
            argument.to_str().map(String::from).ok_or_else(refusal)
        };
        let arguments =
            first_arguments.iter().copied().chain(self.arguments.iter().map(AsRef::as_ref));
        Ok(Plan {
            name: name.file_name().unwrap_or_default().to_string_lossy().into(),
            arguments: arguments.map(text).collect::<Result<_, _>>()?,
            cpus: self.cpus,
            streams: Vec::new(),
            grants: self.grants()?,
            files: self.files.grants()?,
        })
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
    if !Image::is_linux_program(path) {
        return boot_image(&flags, name, Image::open(path)?);
    } else if flags.options.guest == GuestKind::Qemu {
        return boot_program(&flags, name, path);
    }
    let (grants, variables) = (flags.grants()?, flags.files.variables());
    let program = Program { path, name, arguments: &flags.arguments, variables, grants };
    program::run(&flags.options, Host::find(&flags.options)?, program)
}

fn boot_image(flags: &Flags, name: &Path, image: Image) -> Result<u8> {
    let (host, mut plan) = (Host::find(&flags.options)?, flags.plan(name, &[])?);
    let listeners = flags.listen.iter().map(|address| sockets::listen(address, address));
    let connections = flags.connect.iter().map(|address| sockets::connect(address, address));
    plan.streams = listeners.chain(connections).collect::<Result<_>>()?;
    boot::run(&flags.options, host, &image, vec![plan], &mut Terminal)
}

/// Boots the image that loads a Linux program. The program opens its sockets by their addresses,
/// so the file server has them, and not the proxy.
fn boot_program(flags: &Flags, name: &Path, path: &Path) -> Result<u8> {
    let (image, host) = (Image::linux_layer()?, Host::find(&flags.options)?);
    let mut plan = flags.plan(name, &[path.as_os_str(), name.as_os_str()])?;
    plan.files.add_program(path, program::library()?)?;
    if flags.options.trace {
        plan.files.set_variable(trace::VARIABLE, "1")?;
    }
    plan.files.add_sockets(&flags.listen, &flags.connect, &plan.grants)?;
    boot::run(&flags.options, host, &image, vec![plan], &mut Terminal)
}
