//! `univerbs lat` and `univerbs bw`: boots the guests of a benchmark. `perftest_cli` has the flags
//! and the report.

mod plan;
mod threads;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use perftest::{Kind, Role, Settings};
use perftest_cli::{Benchmark, GuestInfo, INTERRUPTED, Report, Target};

use self::plan::Planner;
use self::threads::Threads;
use crate::boot::{self, Image, OutputSink};
use crate::host::{self, Host};
use crate::options::Options;
use crate::pin::{Cores, Pin};
use crate::signals;
use crate::usage::{Usage, refuse};

/// The image, its stack and its page tables.
const BEFORE_THE_HEAP: u64 = 8 << 20;

#[derive(Args)]
#[group(skip)]
pub struct Flags {
    #[command(flatten)]
    perftest: perftest_cli::Flags,
    /// Boot this image in place of the embedded one: the same benchmark on another kernel
    #[arg(long, value_name = "FILE", help_heading = "Guest options")]
    image: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

pub fn main(kind: Kind, flags: &Flags) -> Result<u8> {
    let report_failure = |error: &_| perftest_cli::report_failure(kind, &flags.perftest, error);
    let (options, host, benchmark, image) = prepare(kind, flags).inspect_err(report_failure)?;
    let (ends, device) = (ends(benchmark.boots[0], &benchmark), host.description.device.name());
    let mut report = guest_info(&options, &benchmark)
        .and_then(|guest| Report::new(&benchmark, ends[reporter(&ends)], device, guest))
        .inspect_err(report_failure)?;
    let outcome = boot_all(&options, host, &benchmark, &image, &mut report);
    report.finish(outcome)
}

/// Does all that can be done before the first boot.
fn prepare(kind: Kind, flags: &Flags) -> Result<(Options, Host, Benchmark, Image)> {
    let options = Options { pin: pin(flags)?, ..flags.options.clone() };
    let host = Host::find(&options)?;
    let description = &host.description;
    let is_soft = description.device.name() == univerbs_soft_hca::NAME;
    let target = Target { description, is_soft, is_shared: options.proxy.is_some() };
    let benchmark = perftest_cli::settle(kind, &flags.perftest, &target)?;
    for &settings in &benchmark.boots {
        check_memory(&ends(settings, &benchmark), &options, &host)?;
    }
    let image = match &flags.image {
        Some(path) => Image::open(path)?,
        None => Image::embedded(&format!("bench-{kind}"))?,
    };
    Ok((options, host, benchmark, image))
}

/// `--pin`, or what perftest's own flags for placing a program come to.
fn pin(Flags { perftest: flags, options, .. }: &Flags) -> Result<Option<Pin>> {
    let parse =
        |flag, list: &str| list.parse::<Cores>().map_err(|cause| Usage(format!("{flag}: {cause}")));
    Ok(match (&options.pin, &flags.pin_cores, flags.numa_node) {
        (pin, None, None) => pin.clone(),
        (Some(_), ..) => {
            refuse!("--pin places the threads already: drop --pin_cores and --numa_node")
        }
        (None, Some(list), _) => {
            Some(Pin { guests: Some(parse("--pin_cores", list)?), proxy: None })
        }
        (None, None, Some(node)) => {
            let Ok(list) =
                std::fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist"))
            else {
                refuse!("--numa_node {node}: this machine has no such node");
            };
            let cores = parse("--numa_node", list.trim())?;
            Some(Pin { proxy: options.proxy.is_none().then(|| cores.clone()), guests: Some(cores) })
        }
    })
}

/// The settings of each guest of a boot.
fn ends(settings: Settings, benchmark: &Benchmark) -> Vec<Settings> {
    let server =
        (benchmark.flags.guests == Some(2)).then_some(Settings { role: Role::Server, ..settings });
    [settings].into_iter().chain(server).collect()
}

/// Of two guests, the one that starts the traffic gives the report.
fn reporter(ends: &[Settings]) -> usize {
    ends.iter().position(Settings::starts_traffic).unwrap_or(0)
}

/// Makes each boot with a fresh proxy, until one fails or is interrupted.
fn boot_all(
    options: &Options,
    host: Host,
    benchmark: &Benchmark,
    image: &Image,
    report: &mut Report<'_>,
) -> Result<u8> {
    let device = host.description.device.name().to_owned();
    let options = &Options { device: Some(device.clone()), ..options.clone() };
    let (mut planner, mut host) = (Planner::new(&benchmark.flags, &device), Some(host));
    for &settings in &benchmark.boots {
        let ends = ends(settings, benchmark);
        let (plans, reporter) = (planner.plan(&ends), reporter(&ends));
        if signals::has_come() {
            return Ok(INTERRUPTED);
        }
        let (plans, host) = (plans?, host.take().map_or_else(|| Host::find(options), Ok)?);
        report.begin_boot(ends[reporter])?;
        // With the connection manager it is the guest that listens, and it says when.
        if !settings.has_cm_control() {
            report.announce_server();
        }
        let threads = Threads::new(options.proxy.as_deref());
        let status =
            boot::run(options, host, image, plans, &mut Output { report, reporter, threads })?;
        report.end_boot(status)?;
        if status != 0 {
            return Ok(status);
        }
    }
    Ok(0)
}

fn guest_info(options: &Options, benchmark: &Benchmark) -> Result<GuestInfo> {
    fn name_of(choice: impl ValueEnum) -> String {
        choice.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }
    // If there is no such accelerator, booting fails with the reason.
    let accelerator = boot::accelerator(options).ok().flatten();
    let accelerator = accelerator.map(|accelerator| format!("{accelerator:?}").to_lowercase());
    let machine = accelerator.as_ref().map_or("process".into(), |name| format!("QEMU ({name})"));
    let data_path = name_of(options.data_path);
    let summary = format!("{machine}, {data_path} data path");
    // Only a document shows these, and they take a moment to find out.
    let is_recorded = benchmark.flags.json || benchmark.flags.csv;
    let qemu =
        (is_recorded && accelerator.is_some()).then(boot::qemu::version).and_then(Result::ok);
    let spin = match options.proxy.as_ref().filter(|_| is_recorded) {
        Some(service) => {
            host::connect(service)?.status().context("cannot ask the proxy for its spin")?.spin_us
        }
        None => options.spin.map(u64::from),
    };
    let (kind, is_pinned) = (name_of(options.guest), options.pin.is_some());
    Ok(GuestInfo { kind, accelerator, data_path, summary, qemu, spin, is_pinned })
}

/// Passes the guests' output to the report.
struct Output<'a, 'b> {
    report: &'a mut Report<'b>,
    /// The guest whose records count.
    reporter: usize,
    threads: Threads<'a>,
}

impl Output<'_, '_> {
    fn observe_threads(&mut self) {
        if let Some(placement) = self.report.is_measuring().then(|| self.threads.look()).flatten() {
            self.report.observe(placement);
        }
    }
}

impl OutputSink for Output<'_, '_> {
    fn started(&mut self, process: u32) {
        self.threads.add_guest(process);
    }

    fn stdout(&mut self, guest: usize, bytes: &[u8]) -> Result<()> {
        if guest == self.reporter && self.report.read_records(bytes)? {
            self.observe_threads();
        }
        Ok(())
    }

    fn stderr(&mut self, _guest: usize, bytes: &[u8]) -> Result<()> {
        self.report.relay_stderr(bytes);
        Ok(())
    }

    fn text(&mut self, guest: usize, bytes: &[u8]) -> Result<()> {
        self.stderr(guest, bytes)
    }

    fn tick(&mut self) {
        self.observe_threads();
        self.report.show_progress();
    }
}

fn check_memory(ends: &[Settings], options: &Options, host: &Host) -> Result<()> {
    let Settings { size, qps, .. } = ends[0];
    let needed = ends.iter().map(Settings::heap_bytes).max().unwrap_or(0) + BEFORE_THE_HEAP;
    if needed > options.memory {
        let (needed, given, most) =
            (needed.div_ceil(1 << 20), options.memory >> 20, hermit_app_abi::MAX_RAM_BYTES >> 20);
        refuse!(
            "too little guest memory: {qps} QPs with messages of {size} bytes need {needed}M, and --memory is {given}M. \
             Raise it, to {most}M at most, or lower -s, -q, -t or -r"
        );
    }
    let locked: u64 = ends.iter().map(Settings::registered_bytes).sum();
    if let Some(limit) =
        host::locked_memory_limit().filter(|&limit| host.locks_memory && locked > limit)
    {
        let (locked, limit, remedy) = (locked >> 10, limit >> 10, host::HOW_TO_LOCK_MORE);
        bail!(
            "too little locked memory: the run registers {locked} KiB, and the limit is {limit} KiB. Lower -s, or {remedy}"
        );
    }
    Ok(())
}
