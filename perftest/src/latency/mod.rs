//! Latency: the order of a run, and its rows.

mod player;

use alloc::vec::Vec;

use core::time::Duration;

use kernel_verbs::stop_requested;
use kernel_verbs::time::ticks_per_second;

use self::player::Player;
use crate::Verb;
use crate::bench::Bench;
use crate::end::End;
use crate::failure::{Result, unless_stopped};

use crate::report::{LatencyRow, Record, Window};
use crate::run::Run;
use crate::statistics::Samples;

pub(crate) fn measure(bench: &Bench<'_>, ends: &[End]) -> Result<()> {
    let settings = &bench.settings;
    let passive = !ends.iter().any(|end| settings.initiates(end.is_client));
    let mut samples = Samples::new(if passive { 1 } else { settings.iterations });
    for size in settings.sizes().filter(|_| !passive) {
        let (alone, mut spare) = (ends.len() == 1, Some(&mut samples));
        let mut players: Vec<_> = (ends.iter().filter(|end| settings.initiates(end.is_client)))
            .map(|end| {
                let samples = spare.take_if(|_| alone || settings.speaks_first(end.is_client));
                Player::new(bench, end, size, samples)
            })
            .collect::<Result<_>>()?;
        if settings.verb == Verb::Send {
            bench.barrier(&ends[0])?;
        } else if settings.verb == Verb::Write {
            bench.agree(0)?;
        }

        let mut run = Run::new(bench, Duration::from_micros(settings.latency_gap_us.into()));
        run.begin(&mut players);
        unless_stopped(run.drive(&mut players, true))?;
        let window = run.finish(&mut players);
        let iterations = players.iter().map(|player| player.counted).max().unwrap_or(0);
        if let Some(window) = window {
            report(bench, Window { bytes: size as u64, iterations, ..window }, &mut samples);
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
    let ways = if settings.is_ping_pong() { 2.0 } else { 1.0 };
    let seconds = |ticks: f64| ticks / ways / ticks_per_second() as f64;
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
    bench.report([Record::Latency(LatencyRow {
        window,
        min,
        max,
        typical,
        average,
        deviation,
        p99,
        p999,
    })]);
}
