//! `univerbs run`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, value_parser};
use hermit_app_abi::MAX_CPUS;

use crate::boot::{self, Image, OutputSink, Plan};
use crate::grants::{Address, parse_address};
use crate::host::Host;
use crate::options::Options;
use crate::sockets;

#[derive(Args)]
pub struct Flags {
    /// An ELF file built on hermit-app, or on Hermit OS
    image: PathBuf,

    /// What the guest's `args()` gives
    #[arg(last = true)]
    arguments: Vec<String>,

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

pub fn main(flags: Flags) -> Result<u8> {
    let (image, host) = (Image::open(&flags.image)?, Host::find(&flags.options)?);
    let listeners = flags.listen.iter().map(|address| sockets::listen(address, address));
    let streams =
        listeners.chain(flags.connect.iter().map(|address| sockets::connect(address, address)));
    let listening = flags.cm_listen.iter().map(|address| address.grant(true));
    let grants = listening.chain(flags.cm_connect.iter().map(|address| address.grant(false)));
    let name = flags.image.file_name().unwrap_or_default().to_string_lossy().into();
    let plan = Plan {
        name,
        arguments: flags.arguments,
        cpus: flags.cpus,
        streams: streams.collect::<Result<_>>()?,
        grants: grants.collect::<Result<_>>()?,
    };
    boot::run(&flags.options, host, &image, vec![plan], &mut Terminal)
}
