//! `univerbs lat` and `univerbs bw`: boots the guests of a benchmark. `perftest_cli` has the flags
//! and the report.

mod plan;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use perftest::{Kind, Role, Settings};
use perftest_cli::{GuestInfo, Report, Target};

use crate::boot::{self, Image, OutputSink};
use crate::host::{self, Host};
use crate::options::Options;
use crate::usage::refuse;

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

pub fn main(kind: Kind, Flags { perftest: flags, image, options }: &Flags) -> Result<u8> {
    let host = Host::find(options)?;
    let (description, device) = (&host.description, host.description.device.name());
    let is_soft = device == univerbs_soft_hca::NAME;
    let target = Target { description, is_soft, is_shared: options.proxy.is_some() };
    let settings = perftest_cli::settle(kind, flags, &target)?;
    let roles: &[Role] = match (flags.server, &flags.host, flags.guests) {
        (true, ..) => &[Role::Server],
        (_, Some(_), _) => &[Role::Client],
        (.., Some(2)) => &[Role::Client, Role::Server],
        _ => &[Role::Both],
    };
    let ends: Vec<_> = roles.iter().map(|&role| Settings { role, ..settings }).collect();
    check_memory(&ends, options, &host)?;
    let image = match image {
        Some(path) => Image::open(path)?,
        None => Image::embedded(&format!("bench-{kind}"))?,
    };

    // Of two guests, the one that starts the traffic gives the report.
    let reporter = ends.iter().position(Settings::starts_traffic).unwrap_or(0);
    let mut report = Report::new(flags, ends[reporter], device, guest_info(options))?;
    let plans = plan::plan(&ends, flags, device)?;
    // With -R it is the guest that listens, and it says when.
    if !flags.rdma_cm {
        report.announce_server();
    }
    let outcome =
        boot::run(options, host, &image, plans, &mut Output { report: &mut report, reporter });
    report.finish(outcome)
}

fn guest_info(options: &Options) -> GuestInfo {
    fn name_of(choice: impl ValueEnum) -> String {
        choice.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }
    // If there is no such accelerator, booting fails with the reason.
    let accelerator = boot::accelerator(options).ok().flatten();
    let accelerator = accelerator.map(|accelerator| format!("{accelerator:?}").to_lowercase());
    let machine = accelerator.as_ref().map_or("process".into(), |name| format!("QEMU ({name})"));
    let data_path = name_of(options.data_path);
    let summary = format!("{machine}, {data_path} data path");
    GuestInfo { kind: name_of(options.guest), accelerator, data_path, summary }
}

/// Passes the guests' output to the report.
struct Output<'a, 'b> {
    report: &'a mut Report<'b>,
    /// The guest whose records count.
    reporter: usize,
}

impl OutputSink for Output<'_, '_> {
    fn stdout(&mut self, guest: usize, bytes: &[u8]) -> Result<()> {
        if guest == self.reporter { self.report.read_records(bytes) } else { Ok(()) }
    }

    fn stderr(&mut self, _guest: usize, bytes: &[u8]) -> Result<()> {
        self.report.relay_stderr(bytes);
        Ok(())
    }

    fn text(&mut self, guest: usize, bytes: &[u8]) -> Result<()> {
        self.stderr(guest, bytes)
    }

    fn tick(&mut self) {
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
