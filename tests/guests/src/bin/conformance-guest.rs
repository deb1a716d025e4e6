//! Runs the conformance suite: all of it, the tests that match the argument, or with
//! `differential FIRST END` the games of those seeds.

#![no_std]
#![no_main]

use hermit_app::memory::{allocations, scattered};

hermit_app::entry!(main);

fn main() -> kernel_verbs::Result<()> {
    let runtime = conformance::Runtime {
        print: |line| hermit_app::println!("{line}"),
        allocations,
        scattered,
    };
    let mut arguments = hermit_app::args();
    match arguments.next().unwrap_or_default() {
        "differential" => {
            let mut seed = || arguments.next().and_then(|seed| seed.parse().ok()).expect("a seed");
            conformance::differential::run(runtime, seed()..seed())?;
        }
        filter => conformance::run(runtime, filter),
    }
    Ok(())
}
