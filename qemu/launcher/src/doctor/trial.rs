//! `univerbs doctor --test`. Each run is a command of its own, so that a provider's crash becomes a
//! line of the report.

use std::io::{self, Write};
use std::net::Ipv6Addr;
use std::os::fd::AsRawFd;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, process, thread};

use anyhow::{Context, Result, bail};
use univerbs_device::{Description, Device, DeviceAttr, GuestId, PortState};

use crate::boot::Image;
use crate::devices;
use crate::memfd;
use crate::options::GuestKind;

/// The guests' own time limits are shorter, so only a provider that hangs reaches this.
const TIME_LIMIT: Duration = Duration::from_secs(600);
/// A failing test may wait for half a minute, and this many show that the device does not work.
const MAX_FAILURES: usize = 10;
/// Small messages and large ones take different ways through a provider.
const BENCHMARKS: [&str; 4] = [
    "lat send --verify -s 2 -n 100",
    "lat read --verify -s 8 -n 100",
    "bw write --verify -s 65536 -n 200",
    "bw send --verify -s 4096 -n 200",
];

/// The end of one run of `univerbs`.
struct Outcome {
    status: ExitStatus,
    stdout: String,
    stderr: String,
}

struct Trial {
    /// The flags that choose the device and the kind of guest.
    flags: Vec<String>,
    port: u8,
    /// The flags that let the suite connect to itself.
    grants: Vec<String>,
}

/// Prints the report, and returns whether everything passed.
pub fn report(device: Option<&str>, guest: GuestKind) -> Result<bool> {
    let mut device = devices::open(device)?;
    let Description { device: attr, ports, .. } = Description::of(&mut *device)?;
    let (name, mut out) = (attr.name(), io::stdout().lock());
    let guest = if guest == GuestKind::Process { "process" } else { "qemu" };
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let (version, kernel) = (env!("CARGO_PKG_VERSION"), kernel.trim());
    writeln!(out, "\nuniverbs {version} on Linux {kernel}, with --guest {guest}")?;
    let DeviceAttr { vendor_id, vendor_part_id, .. } = attr;
    let firmware = attr.firmware();
    writeln!(out, "{name}: vendor {vendor_id:#x}, part {vendor_part_id}, firmware {firmware}")?;
    let Some((number, port)) = (1..).zip(ports).find(|(_, port)| port.state == PortState::ACTIVE)
    else {
        bail!("{name} has no active port: bring one up, or choose another device with -d");
    };
    writeln!(out, "port {number}: {}, MTU {}\n", port.link_layer, port.active_mtu.bytes())?;

    let flags = ["-d", name, "--guest", guest].map(String::from).into();
    let trial =
        Trial { flags, port: number, grants: grants(&mut *device, number, port.gid_table_len)? };
    let mut failures = trial.run_suite(&mut out)?;
    for line in BENCHMARKS {
        let port = ["-i".into(), trial.port.to_string()];
        let outcome = trial.run(line.split(' ').map(String::from).chain(port), &[])?;
        if outcome.status.success() {
            writeln!(out, "ok       {line}")?;
        } else {
            failures += 1;
            outcome.print(&mut out, line)?;
        }
    }
    match failures {
        0 => writeln!(out, "\nAll tests passed on {name}.")?,
        _ => {
            writeln!(out, "\n{failures} failed on {name}. Put all of this output in a bug report.")?
        }
    }
    Ok(failures == 0)
}

/// The suite uses the port's own IPv4 address, or else the loopback one, and one multicast group.
fn grants(device: &mut dyn Device, port: u8, gids: u32) -> Result<Vec<String>> {
    let context = device.open(GuestId(0))?;
    let own = (0..gids.min(256)).filter_map(|index| {
        Ipv6Addr::from(device.query_gid(context, port, index).ok()?.gid).to_ipv4_mapped()
    });
    let mut grants = vec!["--cm-listen=::".into(), "--cm-connect=239.1.2.3".into()];
    for address in own.chain([[127, 0, 0, 1].into()]) {
        grants.extend([format!("--cm-listen={address}"), format!("--cm-connect={address}")]);
    }
    device.close(context);
    Ok(grants)
}

impl Trial {
    /// Returns the number of failures.
    fn run_suite(&self, out: &mut impl Write) -> Result<usize> {
        let image = Image::embedded("conformance-guest")?;
        let path = format!("/proc/{}/fd/{}", process::id(), image.file.as_raw_fd());
        let run = |arguments: &[String]| {
            let command = ["run".into(), path.clone()].into_iter().chain(self.grants.clone());
            self.run(command, &[&["--".into()], arguments].concat())
        };
        let run_tests = |first: usize, count: usize| {
            run(&[format!("--port={}", self.port), first.to_string(), count.to_string()])
        };
        let list = run(&["--list".into()])?;
        if !list.status.success() {
            list.print(out, "conformance: its start")?;
            return Ok(1);
        }
        let names: Vec<_> = list.stdout.lines().collect();
        let (all, total) = (run_tests(0, names.len())?, names.len());
        if all.status.success() {
            writeln!(out, "ok       conformance: {total} of {total} tests passed")?;
            return Ok(0);
        }

        // The guest prints each test's name as it starts, but a crash can lose the last names. So
        // from there on each test gets a guest of its own.
        let (first, mut failures) = (all.stdout.lines().count().saturating_sub(1), 0);
        for (index, name) in names.iter().enumerate().skip(first) {
            let outcome = run_tests(index, 1)?;
            if !outcome.status.success() {
                failures += 1;
                outcome.print(out, &format!("conformance: {name}"))?;
            }
            if failures == MAX_FAILURES {
                writeln!(out, "         conformance: given up after {} tests", index + 1)?;
                return Ok(failures);
            }
        }
        if failures == 0 {
            all.print(out, "conformance: all tests in one guest, though each passes alone")?;
            return Ok(1);
        }
        writeln!(out, "         conformance: {} of {total} tests passed", total - failures)?;
        Ok(failures)
    }

    fn run(&self, command: impl Iterator<Item = String>, last: &[String]) -> Result<Outcome> {
        let [stdout, stderr] = [memfd::create("stdout")?, memfd::create("stderr")?];
        let mut child = Command::new(env::current_exe()?)
            .args(command)
            .args(&self.flags)
            .args(last)
            .stdin(Stdio::null())
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .spawn()
            .context("cannot start a test")?;
        let deadline = Instant::now() + TIME_LIMIT;
        while child.try_wait()?.is_none() {
            if Instant::now() > deadline {
                child.kill()?;
            }
            thread::sleep(Duration::from_millis(20));
        }
        let read =
            |file| fs::read(memfd::path(file)).map(|bytes| String::from_utf8_lossy(&bytes).into());
        Ok(Outcome { status: child.wait()?, stdout: read(&stdout)?, stderr: read(&stderr)? })
    }
}

impl Outcome {
    fn print(&self, out: &mut impl Write, what: &str) -> io::Result<()> {
        writeln!(out, "FAULT    {what} ({})", self.status)?;
        self.stderr.lines().try_for_each(|line| writeln!(out, "         {line}"))
    }
}
