//! What `qemu/compare` runs. Each round measures a yardstick and the product one after the other,
//! and ratios are taken within the round. `bare` shares no code with the product.
#![allow(clippy::print_stdout, clippy::print_stderr, reason = "a tool for developers")]

mod bare;
mod guests;
mod programs;
mod report;
mod rxe;
mod sharing;
mod speed;

use std::process::Command;

use clap::Parser;
use clap::builder::PossibleValuesParser;

use crate::report::Sheet;

type Section = (&'static str, fn(&mut Sheet));

const SECTIONS: &[Section] = &[
    ("latency", speed::latency),
    ("hypercalls", speed::hypercalls),
    ("bandwidth", speed::bandwidth),
    ("cores", speed::scarce_cores),
    ("overheads", speed::overheads),
    ("fairness", sharing::fairness),
    ("growth", sharing::growth),
    ("hermit-os", guests::hermit_os),
    ("ipoib", guests::ipoib),
    ("rxe", rxe::against_stock),
];

/// Measures univerbs beside its yardsticks, under TCG, and prints Markdown tables
#[derive(Parser)]
#[command(name = "qemu/compare")]
struct Flags {
    /// How often each measurement is taken
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// What to measure [default: all]
    #[arg(value_parser = PossibleValuesParser::new(SECTIONS.iter().map(|section| section.0)))]
    sections: Vec<String>,
}

fn main() {
    let Flags { rounds, sections } = Flags::parse();
    if !harness::in_lab() {
        harness::build_everything();
    }
    let wanted =
        |section: &&Section| sections.is_empty() || sections.iter().any(|name| name == section.0);
    for &(name, measure) in SECTIONS.iter().filter(wanted) {
        if name == "rxe" && !harness::in_lab() {
            let mut lab = Command::new(harness::workspace().join("qemu/lab/run"));
            lab.args(["--timeout", "86400", "env", "UNIVERBS_TESTS_IN_LAB=1"])
                .arg(std::env::current_exe().unwrap());
            assert!(lab.args([name, "--rounds", &rounds.to_string()]).status().unwrap().success());
            continue;
        }
        let mut sheet = Sheet::default();
        println!("\n### {name}");
        (0..rounds).for_each(|_| measure(&mut sheet));
        sheet.print();
    }
}
