//! The image that `univerbs lat` boots.
#![no_std]
#![no_main]

hermit_app::entry!(main);

fn main() -> Result<(), perftest::Failure> {
    let settings = hermit_app::args().next().unwrap_or_default();
    bench_lat::run(settings, &mut |record| hermit_app::stdout().write_bytes(record))
}
