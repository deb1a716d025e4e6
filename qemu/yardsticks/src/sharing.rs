//! One proxy for many: fairness, and how time and memory grow.

use std::time::Instant;

use harness::{Running, Service, eventually, start};

use crate::machine::Guest::Qemu;
use crate::programs::Row;
use crate::sheet::Sheet;
use crate::sheet::Target::AtMost;

/// The proxy's resident memory without the guests' RAM, in MiB.
fn resident(service: &Service) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", service.process.id())).unwrap();
    let own =
        status.lines().filter(|line| line.starts_with("RssAnon") || line.starts_with("RssFile"));
    own.map(|line| line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0).sum()
}

fn start_traffic(service: &Service, line: &str) -> Running {
    let mut running =
        start!("{line} --run_infinitely -D 1000 --accel tcg --proxy {}", service.socket);
    running.wait_for("#bytes");
    running
}

pub fn fairness(sheet: &mut Sheet) {
    for (flood, flags) in [
        ("its ring", "-s 2 -l 64 -t 1024"),
        ("its doorbell", "-s 2 --data-path hypercall"),
        ("copies of 2 MiB", "-s 2M"),
    ] {
        let service = Service::start("-d soft0");
        let _flooder = start_traffic(&service, &format!("bw write {flags}"));
        let quiet = Row::of(
            Qemu,
            &format!("lat read -n 3000 --latency_gap 100 --proxy {}", service.socket),
        );
        sheet.figure(
            &format!("a quiet `lat read` beside a guest that floods {flood}, µs"),
            quiet.get("t_typical_us"),
        );
        sheet.figure(&format!("the same, p99 ({flood})"), quiet.get("t_p99_us"));
        sheet.ratio("the proxy's resident memory / 20 MiB", resident(&service) / 20.0, AtMost(1.0));
    }
}

/// Runs `count` copies of `line` at once. Gives the seconds, and the most MiB that the proxy gained.
fn cost(count: usize, line: &str) -> [f64; 2] {
    let service = Service::start("-d soft0");
    let (before, began, mut most) = (resident(&service), Instant::now(), 0.0_f64);
    let mut all: Vec<_> = (0..count)
        .map(|_| start!("{line} --verify --accel tcg --proxy {}", service.socket))
        .collect();
    eventually("all have ended", || {
        most = most.max(resident(&service) - before);
        all.iter_mut().all(Running::has_ended)
    });
    let seconds = began.elapsed().as_secs_f64();
    all.into_iter().for_each(|running| drop(running.finish().success()));
    [seconds, most]
}

pub fn growth(sheet: &mut Sheet) {
    let guests = |count| cost(count, "bw send -s 4000 -n 5000 --memory 32M");
    let qps = |count: usize| cost(1, &format!("bw write -s 64 -n 20 -q {}", count / 2));
    for (unit, few, many, measure) in
        [("guests", 3, 32, &guests as &dyn Fn(usize) -> [f64; 2]), ("QPs", 1638, 16384, &qps)]
    {
        let (small, large) = (measure(few), measure(many));
        for (index, (what, scale)) in
            [("time", "s"), ("the proxy's added memory", "MiB")].into_iter().enumerate()
        {
            sheet.figure(&format!("{what} with {many} {unit}, {scale}"), large[index]);
            let work = (many as f64 / few as f64 * 10.0).round() / 10.0;
            sheet.ratio(
                &format!("{what}: {many} {unit} / {few}"),
                large[index] / small[index],
                AtMost(work),
            );
        }
    }
}
