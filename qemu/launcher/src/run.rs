//! `univerbs run`.

use std::env;
use std::ffi::OsString;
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
use crate::sockets;
use crate::usage::{Usage, refuse};

#[derive(Args)]
pub struct Flags {
    /// An image built on hermit-app or Hermit OS, or with --guest process a Linux program
    #[arg(required_unless_present = "arguments")]
    program: Option<PathBuf>,

    /// The program's arguments. If no program comes before the `--`, the first of these is it
    #[arg(last = true)]
    arguments: Vec<OsString>,

    /// The guest's processors, up to 64
    #[arg(long, value_name = "N", default_value = "1")]
    #[arg(value_parser = value_parser!(u8).range(1..=i64::from(MAX_CPUS)))]
    cpus: u8,

    /// Grant the guest a listening TCP socket. These are its first streams, from 0
    #[arg(long, value_name = "ADDRESS:PORT")]
    listen: Vec<String>,

    /// Grant the guest a TCP connection. These streams follow the listening ones
    #[arg(long, value_name = "HOST:PORT")]
    connect: Vec<String>,
    /// Let the guest's connection manager listen at this address, on this port or any
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = parse_address)]
    cm_listen: Vec<Address>,
    /// Let the guest's connection manager connect to this host, on this port or any
    #[arg(long, value_name = "HOST[:PORT]", value_parser = parse_address)]
    cm_connect: Vec<Address>,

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
        return boot(&flags, name, Image::open(path)?);
    } else if flags.options.guest != GuestKind::Process {
        refuse!(
            "{} is not an image built on hermit-app or Hermit OS: to run a Linux program, give \
             --guest process",
            name.display()
        );
    }
    let program = Program { path, name, arguments: &flags.arguments, grants: flags.grants()? };
    program::run(&flags.options, Host::find(&flags.options)?, program)
}

fn boot(flags: &Flags, name: &Path, image: Image) -> Result<u8> {
    let host = Host::find(&flags.options)?;
    let listeners = flags.listen.iter().map(|address| sockets::listen(address, address));
    let streams =
        listeners.chain(flags.connect.iter().map(|address| sockets::connect(address, address)));
    let text = |argument: &OsString| {
        let refusal = || Usage(format!("an image takes arguments in UTF-8, unlike {argument:?}"));
        argument.to_str().map(String::from).ok_or_else(refusal)
    };
    let plan = Plan {
        name: name.file_name().unwrap_or_default().to_string_lossy().into(),
        arguments: flags.arguments.iter().map(text).collect::<Result<_, _>>()?,
        cpus: flags.cpus,
        streams: streams.collect::<Result<_>>()?,
        grants: flags.grants()?,
    };
    boot::run(&flags.options, host, &image, vec![plan], &mut Terminal)
}
