//! The latency benchmarks. This file has the order of a run, which is stock perftest's, and its
//! rows. `traffic` has the loop.
#![no_std]

extern crate alloc;

mod statistics;
mod traffic;

use alloc::vec::Vec;
use core::time::Duration;

use kernel_verbs::stop_requested;
use kernel_verbs::time::ticks_per_second;
use perftest::bench::Bench;
use perftest::endpoint::Endpoint;
use perftest::report::{LatencyRow, Record, Window};
use perftest::run::Run;
use perftest::{Kind, Result, Verb, unless_stopped};

use crate::statistics::Samples;
use crate::traffic::LatencyLoop;

/// Runs the benchmark that the encoded `settings` describe, and writes its records to `out`.
pub fn run(settings: &str, out: &mut dyn FnMut(&[u8])) -> Result<()> {
    perftest::bench::run(Kind::Latency, settings, out, measure)
}

fn measure(bench: &Bench<'_>, ends: &[Endpoint]) -> Result<()> {
    let settings = &bench.settings;
    let passive = settings.is_passive();
    let mut samples = if passive {
        Samples::new(1, 1)
    } else {
        Samples::new(settings.iterations, settings.kept_samples())
    };
    for size in settings.sizes().filter(|_| !passive) {
        let (alone, mut spare) = (ends.len() == 1, Some(&mut samples));
        let mut loops: Vec<_> = (ends.iter().filter(|end| settings.initiates(end.is_client)))
            .map(|end| {
                let samples = spare.take_if(|_| alone || settings.posts_first(end.is_client));
                LatencyLoop::new(bench, end, size, samples)
            })
            .collect::<Result<_>>()?;
        if settings.is_two_sided() {
            bench.barrier(&ends[0])?;
        } else if settings.verb == Verb::Write {
            bench.exchange_min(0)?;
        }

        let mut run = Run::new(bench, Duration::from_micros(settings.latency_gap_us.into()));
        run.begin(&mut loops);
        unless_stopped(run.drive(&mut loops, true))?;
        let window = run.finish(&mut loops);
        let iterations = loops.iter().map(|traffic| traffic.counted).max().unwrap_or(0);
        if let Some(window) = window {
            let window = Window { bytes: size as u64, iterations, ..window };
            bench.check_window(&window)?;
            report(bench, window, &mut samples);
        }
        if stop_requested() {
            return Ok(());
        }
    }
    // Stock write_lat just exits.
    if settings.verb == Verb::Write && bench.has_stock_peer() {
        Ok(())
    } else {
        bench.close(&ends[0])
    }
}

fn report(bench: &Bench<'_>, window: Window, samples: &mut Samples) {
    let settings = &bench.settings;
    let trips = if settings.is_ping_pong() { 2.0 } else { 1.0 };
    let seconds = |ticks: f64| ticks / trips / ticks_per_second() as f64;
    let list = |samples: &Samples| {
        bench.report(samples.kept().iter().map(|&ticks| Record::Sample(seconds(ticks as f64))))
    };
    if settings.unsorted {
        list(samples);
    }
    let Some(found) = samples.distribution() else { return };
    if settings.list_samples && !settings.unsorted {
        list(samples);
    }
    let [min, max, typical, average, deviation, p99, p999] = [
        found.min,
        found.max,
        found.typical,
        found.average,
        found.deviation,
        found.p99,
        found.p999,
    ]
    .map(seconds);
    bench.report_row(Record::Latency(LatencyRow {
        window,
        min,
        max,
        typical,
        average,
        deviation,
        p99,
        p999,
    }));
}
