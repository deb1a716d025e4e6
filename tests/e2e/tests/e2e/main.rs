//! The `univerbs` command as users run it. One program, so that the lab boots once for all of it.

mod addressing;
mod benchmarks;
mod boundary;
mod c_library;
mod charts;
mod conformance;
mod data_path;
mod debugging;
mod diagnosis;
mod events;
mod examples;
mod failures;
mod files;
mod flags;
mod fuzz;
mod hermit_os;
mod installation;
mod ipoib;
mod job_control;
mod jobs;
mod key_value;
mod kvm;
mod manual;
mod misbehaviour;
mod newer_peers;
mod newer_qemu;
mod paths;
mod peers;
mod plot;
mod providers;
mod pyverbs;
mod qemu;
mod refusals;
mod released;
mod repeats;
mod runtime;
mod service;
mod service_log;
mod sharing;
mod stock_flags;
mod stock_programs;
mod stock_unikernels;
mod system_calls;
mod threads;
mod turns;
mod whole_results;
mod workers;

use serde_json::Value;

const BENCHMARKS: [&str; 8] = [
    "lat send",
    "lat write",
    "lat read",
    "lat atomic",
    "bw send",
    "bw write",
    "bw read",
    "bw atomic",
];

/// The field `name` of each row of a `--json` document.
fn column(document: &Value, name: &str) -> Vec<f64> {
    let rows = document["results"].as_array().expect("a list of rows");
    rows.iter()
        .map(|row| row[name].as_f64().unwrap_or_else(|| panic!("no {name} in {row}")))
        .collect()
}

/// Standard error, without the note that depends on where Linux has put the threads.
fn remarks(finished: &harness::Finished) -> Vec<&str> {
    finished.stderr.lines().filter(|line| !line.contains("guest and proxy shared core")).collect()
}

/// An IP address at which guests on `device` reach each other.
fn address_on(device: &str) -> &'static str {
    if device == "rxe0" { "192.0.2.1" } else { "127.0.0.1" }
}

/// The flags that put a guest on `device`, and let it connect to itself.
fn granting(device: &str) -> String {
    format!(
        "-d {device} --cm-listen {0} --cm-connect {0} --cm-listen :: --cm-connect 239.1.2.3",
        address_on(device)
    )
}

/// Declares a test for soft0, and its twin for rxe.
macro_rules! on_both_devices {
    ($(fn $name:ident($device:ident) $body:block)*) => {$(
        fn $name($device: &str) $body

        mod $name {
            #[test]
            fn soft0() {
                super::$name("soft0");
            }

            #[test]
            #[ignore = "needs rxe"]
            fn rxe() {
                super::$name("rxe0");
            }
        }
    )*};
}
use on_both_devices;
