//! `univerbs proxy`.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;
use rustix::fs::{FlockOperation, Mode, flock};
use rustix::net::SocketAddrUnix;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};
use signal_hook::consts::{SIGINT, SIGTERM};
use univerbs_proxy::client::Connection;
use univerbs_proxy::{Config, Proxy, Quotas, Status};

use crate::options::parse_size;
use crate::{devices, host, sandbox};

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

    /// How long guests and proxy spin before they sleep [default: by the number of free cores]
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
        print_status(&mut out, &status)
    }?)
}

fn serve(path: &Path, flags: &Serving) -> Result<()> {
    tracing_subscriber::fmt()
        .json()
        .flatten_event(true)
        .with_target(false)
        .with_writer(io::stderr)
        .init();
    // Each guest takes several descriptors, and its memory is pinned in this process's name.
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
    let (stop, stopper) = UnixStream::pair()?;
    for signal in [SIGINT, SIGTERM] {
        signal_hook::low_level::pipe::register(signal, stopper.try_clone()?)?;
    }

    let device = devices::open(flags.device.as_deref())?;
    let attr = device.describe();
    let quotas = Quotas {
        objects: flags.max_objects,
        depth: flags.max_depth,
        queue_bytes: flags.max_queue_bytes,
        registered_bytes: flags.max_registered_bytes,
        mappings: flags.max_mappings,
        ..Quotas::default()
    };
    let mut proxy = Proxy::new(
        device,
        Config { quotas, spin: flags.spin.map(|spin| Duration::from_micros(spin.into())) },
    )?;
    proxy.listen(
        claim(path, flags.socket_mode)
            .with_context(|| format!("cannot serve at {}", path.display()))?,
    )?;
    let identity = || fs::symlink_metadata(path).map(|file| (file.dev(), file.ino())).ok();
    let ours = identity();

    let outcome = sandbox::confine_this_thread(&[libc::SYS_unlink]).and_then(|()| {
        tracing::info!(device = attr.name(), socket = %path.display(), "serving");
        Ok(proxy.run(stop.as_fd())?)
    });
    // A successor may have taken the path while the guests were being detached.
    if identity() == ours {
        let _ = fs::remove_file(path);
    }
    tracing::info!("stopped");
    outcome
}

/// Listens at `path`, in place of a stale socket but of nothing else.
fn claim(path: &Path, mode: u32) -> Result<OwnedFd> {
    // Two proxies that start together must not both find the socket stale.
    let directory =
        fs::File::open(path.parent().filter(|parent| *parent != "").unwrap_or(".".as_ref()))?;
    for _ in 0..100 {
        if flock(&directory, FlockOperation::NonBlockingLockExclusive).is_ok() {
            break;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    if let Ok(file) = fs::symlink_metadata(path) {
        match Connection::open(path) {
            _ if !file.file_type().is_socket() => {
                bail!("it exists and is no socket: remove it, or pick another path")
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                fs::remove_file(path)?
            }
            _ => bail!("another program is serving there: stop it, or pick another path"),
        }
    }
    let listener = univerbs_proxy::new_socket()?;
    umask(Mode::from_raw_mode(0o177));
    rustix::net::bind(&listener, &SocketAddrUnix::new(path)?)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    rustix::net::listen(&listener, 256)?;
    Ok(listener)
}

fn print_status(out: &mut impl Write, status: &Status) -> io::Result<()> {
    writeln!(
        out,
        "{}: {} guests, {} objects",
        status.device,
        status.guests.len(),
        status.device_objects
    )?;
    for guest in &status.guests {
        let objects: Vec<_> =
            guest.objects.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
        let traffic = guest.traffic;
        writeln!(out, "guest {} {:?}, launcher {}", guest.id, guest.name, guest.pid)?;
        writeln!(
            out,
            "  objects: {}",
            if objects.is_empty() { "none".into() } else { objects.join(", ") }
        )?;
        writeln!(
            out,
            "  memory:  {} bytes registered, {} in queues, {} mappings",
            guest.registered_bytes, guest.queue_bytes, guest.mappings
        )?;
        writeln!(
            out,
            "  traffic: {} sends of {} bytes, {} receives, {} completions, {} hypercalls",
            traffic.sends,
            traffic.send_bytes,
            traffic.receives,
            traffic.completions,
            traffic.hypercalls
        )?;
    }
    Ok(())
}
