//! The bandwidth benchmarks. This file has the order of a run, which is stock perftest's, and its
//! rows. `traffic` has the loop.
#![no_std]

extern crate alloc;

mod peak;
mod traffic;

use alloc::vec::Vec;

use kernel_verbs::stop_requested;
use perftest::bench::Bench;
use perftest::endpoint::Endpoint;
use perftest::peer::Summary;
use perftest::report::{BandwidthRow, Rates, Record, Window};
use perftest::run::{Run, TrafficLoop};
use perftest::{Kind, Result, Verb, unless_stopped};

use crate::traffic::{BandwidthLoop, Measured};

/// Runs the benchmark that the encoded `settings` describe, and writes its records to `out`.
pub fn run(settings: &str, out: &mut dyn FnMut(&[u8])) -> Result<()> {
    perftest::bench::run(Kind::Bandwidth, settings, out, measure)
}

fn measure(bench: &Bench<'_>, ends: &[Endpoint]) -> Result<()> {
    let settings = &bench.settings;
    let (end, two_sided, passive) = (&ends[0], settings.is_two_sided(), settings.is_passive());
    // In a sweep the ends meet after each size: before their reports for WRITE and READ, and after
    // them for SEND.
    let meets = settings.all_sizes && (two_sided || settings.bidirectional);
    let mut last = Summary { bytes: 0, iterations: 0, rates: Rates::default() };

    // With `--verify` even a passive end has work: it checks what was written.
    for size in settings.sizes().filter(|_| !passive || settings.verify) {
        let mut loops: Vec<_> =
            ends.iter().map(|end| BandwidthLoop::new(bench, end, size)).collect();
        let row = run_size(bench, end, &mut loops)?;
        let Some(mut row) = row.filter(|_| !passive) else { continue };
        last = Summary { bytes: size as u64, iterations: row.window.iterations, rates: row.local };
        bench.check_window(&row.window)?;
        if meets && settings.verb != Verb::Send && !stop_requested() {
            bench.barrier(end)?;
        }
        if let Some(peer) =
            bench.peer.as_ref().filter(|_| settings.bidirectional && !stop_requested())
            && !(two_sided && settings.duration > 0 && peer.is_stock)
        {
            row.remote = peer.exchange_summary(&last, settings.gbits)?.rates;
        }
        bench.report_row(Record::Bandwidth(row));
        if stop_requested() {
            return Ok(());
        } else if meets && settings.verb == Verb::Send {
            bench.barrier(end)?;
        }
    }

    if let Some(peer) = bench.peer.as_ref().filter(|_| !two_sided && !settings.bidirectional) {
        bench.barrier(end)?;
        let Summary { bytes, iterations, rates } = peer.exchange_summary(&last, settings.gbits)?;
        let window = Window {
            bytes,
            iterations,
            seconds: f64::NAN,
            hypercalls: f64::NAN,
            doorbells: f64::NAN,
        };
        if passive {
            bench.check_window(&window)?;
            let row = BandwidthRow { window, local: rates, remote: Rates::default() };
            bench.report([Record::Bandwidth(row)]);
        }
    }
    bench.close(end)
}

fn run_size(
    bench: &Bench<'_>,
    end: &Endpoint,
    loops: &mut [BandwidthLoop<'_>],
) -> Result<Option<BandwidthRow>> {
    let mut run = Run::new(bench, loops[0].longest_pause());
    unless_stopped(run_rounds(bench, end, &mut run, loops))?;
    Ok(row_of(bench, run.finish(loops), loops))
}

fn run_rounds(
    bench: &Bench<'_>,
    end: &Endpoint,
    run: &mut Run<'_, '_>,
    loops: &mut [BandwidthLoop<'_>],
) -> Result<()> {
    let settings = &bench.settings;
    let mut left = if settings.iterations == 0 { u64::MAX } else { settings.iterations };
    if settings.warm_up {
        loops.iter_mut().try_for_each(|traffic| traffic.begin_round(settings.tx_depth.into()))?;
        run.drive(loops, false)?;
    }
    // `--verify` goes in rounds, so that each message is checked before another takes its place.
    let round = if settings.verify { bench.exchange_min(loops[0].verified_round())? } else { left };
    let mut begun = false;
    loop {
        let count = round.min(left);
        loops.iter_mut().try_for_each(|traffic| traffic.begin_round(count))?;
        if settings.verify {
            bench.exchange_min(0)?;
        } else if !begun && (settings.is_two_sided() || settings.bidirectional) {
            bench.barrier(end)?;
        }
        if !core::mem::replace(&mut begun, true) {
            run.begin(loops);
        }
        run.drive(loops, !settings.verify)?;
        while settings.endless && !stop_requested() {
            if let Some(row) = row_of(bench, run.finish(loops), loops) {
                bench.check_window(&row.window)?;
                bench.report([Record::Bandwidth(row)]);
            }
            run.begin(loops);
            run.drive(loops, true)?;
        }
        if !settings.verify || stop_requested() {
            break;
        }
        bench.exchange_min(0)?;
        loops.iter().try_for_each(BandwidthLoop::verify_round)?;
        left = bench.exchange_min(if run.is_over() { 0 } else { left - count })?;
        if left == 0 {
            break;
        }
    }
    Ok(())
}

fn row_of(
    bench: &Bench<'_>,
    window: Option<Window>,
    loops: &[BandwidthLoop<'_>],
) -> Option<BandwidthRow> {
    let (window, settings) = (window?, &bench.settings);
    let rates = |Measured { messages, peak }| {
        rates(messages, window.seconds, peak.filter(|_| settings.peak))
    };
    let mut senders = loops.iter().filter_map(BandwidthLoop::sent);
    let local = senders.next().unwrap_or(loops[0].received());
    let remote = senders.next().or(settings.bidirectional.then(|| loops[0].received()));
    let window =
        Window { bytes: loops[0].format().size as u64, iterations: local.messages, ..window };
    Some(BandwidthRow {
        window,
        local: rates(local),
        remote: remote.map(rates).unwrap_or_default(),
    })
}

/// The whole window is a stretch too, so the peak is never below the average.
fn rates(messages: u64, seconds: f64, peak: Option<f64>) -> Rates {
    let average = if seconds > 0.0 { messages as f64 / seconds } else { 0.0 };
    Rates { peak: peak.map_or(0.0, |peak| peak.max(average)), average }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rates_stay_exact_over_sixty_hours_and_more_than_2_to_the_32_messages() {
        let found = super::rates(216_000 << 20, 60.0 * 3600.0, Some(1.0));
        assert_eq!((found.average, found.peak), (1_048_576.0, 1_048_576.0));
    }
}
