//! `univerbs lat` and `univerbs bw`: `flags` become settings by the `rules`, and the guests'
//! records become a `table` or `json` by way of the `report`.

mod flags;
mod json;
mod lacking;
mod plan;
mod report;
mod rules;
mod table;

use anyhow::{Result, bail};
use perftest::{Kind, MAX_SIZE, Role, Settings};

pub use self::flags::{BANDWIDTH_EXAMPLES, Flags, LATENCY_EXAMPLES, hide_for};
pub use self::json::FORMAT;
use self::report::Report;
use crate::boot::{self, Image};
use crate::host::{self, Host};
use crate::refuse;

/// The image, its stack and its page tables.
const BEFORE_THE_HEAP: u64 = 8 << 20;

pub fn main(kind: Kind, flags: &Flags) -> Result<u8> {
    let host = Host::find(&flags.options)?;
    let settings = rules::settle(kind, flags, &host.description)?;
    let roles: &[Role] = match (flags.server, &flags.host, flags.guests) {
        (true, ..) => &[Role::Server],
        (_, Some(_), _) => &[Role::Client],
        (.., Some(2)) => &[Role::Client, Role::Server],
        _ => &[Role::Both],
    };
    let ends: Vec<_> = roles.iter().map(|&role| Settings { role, ..settings }).collect();
    check_memory(&ends, flags, &host)?;
    let image = match &flags.image {
        Some(path) => Image::open(path)?,
        None => Image::embedded(&format!("bench-{kind}"))?,
    };

    // Of two guests, the one that starts the traffic gives the report.
    let reporter = ends.iter().position(Settings::leads).unwrap_or(0);
    let mut report = Report::new(flags, ends[reporter], reporter, host.description.device.name())?;
    if flags.all && settings.size < MAX_SIZE {
        eprintln!(
            "note: -a stops at the MTU, {} bytes, since a UD message is one packet",
            settings.size
        );
    }
    let governor = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor");
    if let Some(warning) = frequency_warning(governor.ok().as_deref(), flags.cpu_freq) {
        eprintln!("{warning}");
    }
    let plans = plan::plan(&ends, flags, host.description.device.name())?;
    let outcome = boot::run(&flags.options, host, &image, plans, &mut report);
    report.finish(outcome)
}

fn check_memory(ends: &[Settings], flags: &Flags, host: &Host) -> Result<()> {
    let Settings { size, qps, .. } = ends[0];
    let needed = ends.iter().map(Settings::heap_bytes).max().unwrap_or(0) + BEFORE_THE_HEAP;
    if needed > flags.options.memory {
        let (needed, given, most) = (
            needed.div_ceil(1 << 20),
            flags.options.memory >> 20,
            hermit_app_abi::MAX_RAM_BYTES >> 20,
        );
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

/// Our clock does not depend on the frequency, but the results do.
fn frequency_warning(governor: Option<&str>, silenced: bool) -> Option<String> {
    let governor =
        governor.map(str::trim).filter(|&governor| !silenced && governor != "performance")?;
    Some(format!("warning: the CPU governor is {governor}, so results may vary; -F silences this"))
}

#[cfg(test)]
mod tests {
    use super::frequency_warning;

    #[test]
    fn a_changing_frequency_is_mentioned_unless_silenced() {
        assert!(frequency_warning(Some("ondemand\n"), false).unwrap().contains("is ondemand,"));
        let quiet = [(Some("ondemand\n"), true), (Some("performance\n"), false), (None, false)];
        assert_eq!(
            quiet.map(|(governor, silenced)| frequency_warning(governor, silenced)),
            [None, None, None]
        );
    }
}
