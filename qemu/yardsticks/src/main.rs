//! What `qemu/compare` runs. Each round measures a yardstick and the product one after the other,
//! and ratios are taken within the round. A round goes through all sections, which spreads the
//! samples of each in time. `machine`, `bare` and `ring` share no code with the product.
#![allow(clippy::print_stdout, clippy::print_stderr, reason = "a tool for developers")]

mod bare;
mod guests;
mod machine;
mod programs;
mod ring;
mod rxe;
mod sharing;
mod sheet;
mod speed;
mod spinning;
mod statistics;
mod steady;
mod stock;

use std::process::Command;
use std::time::{Duration, Instant};

use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Parser, ValueEnum};

use crate::machine::Guest;
use crate::sheet::Sheet;

const DEFAULT_ROUNDS: u16 = 7;
const DEFAULT_TIME: Duration = Duration::from_secs(6 * 60);

struct Section {
    name: &'static str,
    about: &'static str,
    measure: fn(&mut Sheet),
}

const fn section(name: &'static str, measure: fn(&mut Sheet), about: &'static str) -> Section {
    Section { name, about, measure }
}

const USUAL: &[Section] = &[
    section("latency", speed::latency, "2 bytes, beside the floor, the bare ring and UCX"),
    section("rate", speed::rate, "2 bytes, in one guest and in two, beside the bare ring and UCX"),
    section("host-hca", speed::host_hca, "our own cost on a provider that completes at once"),
    section("spinning", spinning::measure, "pinned, and beside busy processes"),
    section("bandwidth", speed::bandwidth, "2 MiB, beside memcpy and UCX"),
    section("overheads", speed::overheads, "the safe API, idle QPs, start-up and sizes"),
];
const FURTHER: &[Section] = &[
    section("hypercalls", speed::hypercalls, "--data-path hypercall beside the rings"),
    section("cores", spinning::scarce_cores, "fewer cores than busy threads"),
    section("fairness", sharing::fairness, "a quiet guest beside one that floods"),
    section("growth", sharing::growth, "time and memory with many guests and QPs"),
    section("stock", stock::beside_our_benchmarks, "stock perftest beside our own benchmarks"),
    section("hermit-os", guests::hermit_os, "Hermit OS beside hermit-app"),
    section("ipoib", guests::ipoib, "TCP over IPoIB"),
];
const IN_THE_LAB: &[Section] = &[
    section("control-path", rxe::control_path, "registering and connecting, beside native rxe"),
    section("rxe", rxe::against_stock, "our client beside stock perftest's"),
    section("stock-in-lab", stock::beside_rxe, "stock perftest on soft0 and on rxe"),
];

/// Measures univerbs beside its yardsticks, and prints Markdown tables. Keep the machine idle
#[derive(Parser)]
#[command(name = "qemu/compare")]
struct Flags {
    /// How often each measurement is taken [default: 7, or as many as fit in 6 minutes]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// Measure only this kind of guest, in the sections that have both. QEMU runs under TCG
    #[arg(long, value_enum)]
    guest: Option<Guest>,
    /// Measure small messages only while the floor is about this many µs [default: its usual value]
    #[arg(long, value_name = "MICROSECONDS")]
    floor: Option<f64>,
    /// What to measure. The last three run in the lab [default: from latency to overheads]
    #[arg(value_name = "SECTION", value_parser = section_names())]
    sections: Vec<String>,
}

fn section_names() -> PossibleValuesParser {
    let all = USUAL.iter().chain(FURTHER).chain(IN_THE_LAB);
    PossibleValuesParser::new(
        all.map(|section| PossibleValue::new(section.name).help(section.about)),
    )
}

fn main() {
    let flags = Flags::parse();
    let named = |section: &&Section| flags.sections.iter().any(|name| name == section.name);
    if harness::in_lab() {
        return measure(&IN_THE_LAB.iter().filter(named).collect::<Vec<_>>(), &flags);
    }
    harness::build_everything();
    if flags.sections.is_empty() {
        return measure(&USUAL.iter().collect::<Vec<_>>(), &flags);
    }
    measure(&USUAL.iter().chain(FURTHER).filter(named).collect::<Vec<_>>(), &flags);
    if IN_THE_LAB.iter().any(|section| named(&section)) {
        rxe::build_native_program();
        let mut lab = Command::new(harness::workspace().join("qemu/lab/run"));
        lab.args(["--timeout", "86400", "env", "UNIVERBS_TESTS_IN_LAB=1"]);
        lab.arg(std::env::current_exe().unwrap()).args(std::env::args_os().skip(1));
        assert!(lab.status().unwrap().success());
    }
}

fn measure(sections: &[&Section], flags: &Flags) {
    let guests = flags.guest.as_ref().map_or(Guest::value_variants(), std::slice::from_ref);
    let mut sheets: Vec<_> = sections.iter().map(|_| Sheet::new(guests, flags.floor)).collect();
    let began = Instant::now();
    for round in 1..=flags.rounds.unwrap_or(DEFAULT_ROUNDS).into() {
        for (section, sheet) in sections.iter().zip(&mut sheets) {
            eprintln!("{:4} s: round {round}, {}", began.elapsed().as_secs(), section.name);
            (section.measure)(sheet);
        }
        if flags.rounds.is_none() && began.elapsed() * (round + 1) / round > DEFAULT_TIME {
            break;
        }
    }
    for (section, sheet) in sections.iter().zip(&sheets) {
        println!("\n### {}", section.name);
        sheet.print();
    }
}
