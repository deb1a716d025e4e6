//! The latency benchmarks, for `univerbs lat --image`.
#![allow(clippy::print_stderr, reason = "this is a guest")]

use std::process::ExitCode;

fn main() -> ExitCode {
    let settings = std::env::args().nth(1).unwrap_or_default();
    let measure = |()| bench_lat::run(&settings, &mut kernel_verbs_hermit::write_raw);
    match kernel_verbs_hermit::attach().map_err(Into::into).and_then(measure) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("error: {failure}");
            ExitCode::FAILURE
        }
    }
}
