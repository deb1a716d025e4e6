//! `univerbs proxy`.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use univerbs_proxy::service::{self, Service};
use univerbs_proxy::{Config, Quotas};

use crate::options::parse_size;
use crate::{devices, host, status};

#[derive(Args)]
pub struct Flags {
    /// The Unix socket that `lat`, `bw` and `run` name with --proxy
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,

    /// Do not serve: list the guests of the proxy at the socket, with their objects and traffic
    #[arg(long, conflicts_with = "Serving")]
    status: bool,

    /// Print the status as one JSON document
    #[arg(long, requires = "status")]
    json: bool,

    #[command(flatten)]
    serving: Serving,
}

#[derive(Args)]
struct Serving {
    /// The RDMA device [default: the first active host HCA, else soft0]
    #[arg(short = 'd', long = "ib-dev", value_name = "NAME")]
    device: Option<String>,

    /// The socket's permissions; 660 lets its group attach guests
    #[arg(long, value_name = "OCTAL", default_value = "600", value_parser = parse_mode)]
    socket_mode: u32,

    /// How long guests and proxy spin before they sleep [default: while it pays]
    #[arg(long, value_name = "MICROSECONDS")]
    spin: Option<u32>,

    /// Objects of all kinds
    #[arg(long, value_name = "COUNT", default_value_t = Quotas::default().objects, help_heading = QUOTAS)]
    max_objects: u64,

    /// Entries in one send or receive queue
    #[arg(long, value_name = "COUNT", default_value_t = Quotas::default().depth, help_heading = QUOTAS)]
    max_depth: u32,

    /// The host memory that all queues, completion queues too, need when full
    #[arg(long, value_name = "SIZE", default_value_t = Quotas::default().queue_bytes, value_parser = parse_size, help_heading = QUOTAS)]
    max_queue_bytes: u64,

    /// Registered memory, such as 4G
    #[arg(long, value_name = "SIZE", default_value_t = Quotas::default().registered_bytes, value_parser = parse_size, help_heading = QUOTAS)]
    max_registered_bytes: u64,

    /// Pieces of physically scattered memory, and queues of a host HCA
    #[arg(long, value_name = "COUNT", default_value_t = Quotas::default().mappings, help_heading = QUOTAS)]
    max_mappings: u64,

    /// Memberships of QPs in multicast groups
    #[arg(long, value_name = "COUNT", default_value_t = Quotas::default().groups, help_heading = QUOTAS)]
    max_groups: u64,

    /// Be the worker process of the guest with this number. Only the service itself says so.
    #[arg(long, hide = true)]
    worker: Option<u64>,
}

const QUOTAS: &str = "Quotas of each guest";

fn parse_mode(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text, 8)
        .ok()
        .filter(|&mode| mode <= 0o777)
        .ok_or("expected octal permissions such as 660")
}

pub fn main(flags: &Flags) -> Result<()> {
    if !flags.status {
        return serve(&flags.socket, &flags.serving);
    }
    let status =
        host::connect(&flags.socket)?.status().context("cannot ask the proxy for its status")?;
    let mut out = io::stdout().lock();
    Ok(if flags.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&status)?)
    } else {
        status::print(&mut out, &status)
    }?)
}

fn serve(socket: &Path, flags: &Serving) -> Result<()> {
    let quotas = Quotas {
        objects: flags.max_objects,
        depth: flags.max_depth,
        queue_bytes: flags.max_queue_bytes,
        registered_bytes: flags.max_registered_bytes,
        mappings: flags.max_mappings,
        groups: flags.max_groups,
    };
    let config = Config { quotas, spin: flags.spin.map(|spin| Duration::from_micros(spin.into())) };
    let open = || devices::open(flags.device.as_deref());
    if let Some(serial) = flags.worker {
        let open = || open().map_err(|error| io::Error::other(format!("{error:#}")));
        return Ok(service::work(serial, config, open)?);
    }
    let device = open()?;
    let name = device.describe().name().to_owned();
    let worker = |serial| {
        // This path leads to the running program even after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("univerbs")
            .args(std::env::args_os().skip(1))
            .arg(format!("--worker={serial}"));
        command.args(flags.device.is_none().then(|| format!("--ib-dev={name}")));
        command
    };
    // soft0 copies between guests, so it needs all of them in one process.
    let worker = (name != univerbs_soft_hca::NAME).then_some(&worker as _);
    Service { socket, mode: flags.socket_mode, config, worker }
        .serve(device)
        .with_context(|| format!("cannot serve at {}", socket.display()))
}
