//! Runs the conformance suite: all of it, the tests that match the argument, or with
//! `differential FIRST END` the sequences of those seeds. `--port=N FIRST COUNT` is for `univerbs doctor`.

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
        first if let Some(port) = first.strip_prefix("--port=") => {
            let mut number =
                || arguments.next().and_then(|word| word.parse().ok()).expect("a number");
            conformance::run_on_port(runtime, port.parse().expect("a port"), number(), number());
        }
        filter => conformance::run(runtime, filter),
    }
    Ok(())
}
