//! The `univerbs` command as users run it. One program, so that the lab boots once for all of it.

mod benchmarks;
mod boundary;
mod conformance;
mod data_path;
mod examples;
mod failures;
mod flags;
mod fuzz;
mod misbehaviour;
mod peers;
mod plot;
mod refusals;
mod runtime;
mod service;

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
