//! Verified traffic, and the report.

use std::time::{Duration, Instant};

use harness::*;
use rustix::process::Signal;

use crate::{BENCHMARKS, column, on_both_devices, remarks};

/// Runs `benchmark` at every size with `--verify`.
pub fn verify_every_size(benchmark: &str, flags: &str) {
    let (all, sizes) = match benchmark.ends_with("atomic") {
        true => ("", vec![8.0]),
        false => ("-a", (1..=21).map(|power| f64::from(1 << power)).collect()),
    };
    let result = univerbs!("{benchmark} {all} -n 5 --verify --json {flags}").success().json();
    assert_eq!(column(&result, "bytes"), sizes);
    assert!(column(&result, "iterations").iter().all(|&count| count == 5.0), "{result}");
}

on_both_devices! {
    fn latency_verifies_at_every_size(device) {
        BENCHMARKS[..4].iter().for_each(|benchmark| verify_every_size(benchmark, &format!("-d {device}")));
    }

    fn bandwidth_verifies_at_every_size(device) {
        BENCHMARKS[4..].iter().for_each(|benchmark| verify_every_size(benchmark, &format!("-d {device}")));
    }

    fn every_transport_and_way_of_waiting_verifies(device) {
        for line in [
            "lat send -c UC", "lat write -c UC", "lat send -c UD -s 1024", "lat send -e", "lat read -e",
            "lat send --use-srq", "bw send -c UD", "bw write -c UC -q 3", "bw send -q 4 --use-srq -e",
            "bw read -q 3 -b", "bw atomic -A CMP_AND_SWAP -q 2", "bw write --data-path hypercall",
            "lat write --write_with_imm -e", "bw write --write_with_imm -b -q 2", "lat send --send_with_imm -c UD",
        ] {
            let size = if line.starts_with("bw") && !line.contains("atomic") { "-s 1500" } else { "" };
            univerbs!("{line} {size} -n 20 --verify -d {device} --guest process").success();
        }
    }
}

#[test]
fn two_guests_verify_at_every_size() {
    BENCHMARKS.iter().for_each(|benchmark| verify_every_size(benchmark, "-d soft0 --guests 2"));
}

#[test]
fn one_corrupted_byte_fails_the_verification() {
    for benchmark in BENCHMARKS {
        let (spy, size) = (Spy::default(), if benchmark.ends_with("atomic") { 8 } else { 5000 });
        spy.record().corrupting = Some(7);
        univerbs!("{benchmark} -s {size} -n 20 --verify --proxy {}", spy.socket)
            .fails(1, "--verify: ");
    }
}

#[test]
fn the_table_has_perftests_heading_and_a_row_for_each_size() {
    let headings = [
        (
            "lat",
            " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec] \n",
            9,
        ),
        (
            "bw",
            " #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]\n",
            5,
        ),
    ];
    for (kind, heading, columns) in headings {
        let table = univerbs!("{kind} write -a -n 5 -F -d soft0").success();
        let rows = table
            .stdout
            .split_once(heading)
            .unwrap()
            .1
            .lines()
            .take_while(|line| !line.starts_with('-'));
        let widths: Vec<_> = rows
            .map(|row| row.split_whitespace().filter(|field| field.parse::<f64>().is_ok()).count())
            .collect();
        assert_eq!(widths, [columns; 21]);
        assert!(remarks(&table).is_empty(), "progress is only for a terminal: {table}");
    }
}

#[test]
fn progress_shows_on_a_terminal() {
    let line = format!("'{}' lat write -D 3 -d soft0 --guest process", binary().display());
    let shown =
        run(std::process::Command::new("script").args(["-qec", &line, "/dev/null"])).success();
    assert!(shown.stdout.contains("running: 1 s of 3"), "{shown}");
}

#[test]
fn json_is_strict_in_every_mode_and_can_repeat_the_run() {
    let directory = tempfile::tempdir().unwrap();
    let saved = directory.path().join("a\"quote\\.json");
    for mode in [
        "lat write -H -n 5",
        "bw send -b --report-both",
        "bw read -N --guests 2",
        "lat atomic -D 1",
    ] {
        let first =
            univerbs!("{mode} -d soft0 --guest process --json --out_json_file {}", saved.display())
                .success()
                .json();
        let words = first["command"].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
        let again = run(command("").args(words)).success().json();
        assert_eq!((&first["format"], &first["settings"]), (&1.into(), &again["settings"]));
        let perftests: serde_json::Value =
            serde_json::from_slice(&std::fs::read(&saved).unwrap()).unwrap();
        assert_eq!(perftests["results"]["MsgSize"], first["results"][0]["bytes"]);
    }
}

#[test]
fn a_timed_latency_run_has_the_whole_distribution() {
    let result = univerbs!("lat write -D 1 -d soft0 --json").success().json();
    let figures = ["t_min_us", "t_typical_us", "t_p99_us", "t_p999_us", "t_max_us"]
        .map(|name| column(&result, name)[0]);
    assert!(figures[0] > 0.0 && figures.is_sorted(), "{result}");
}

/// The samples of a run follow each other without a gap. So they add up to at least a stall that the
/// test causes in the device, and to at most the time that the command took. A slow machine cannot
/// break either bound. On a quick one the stall is nearly all of the run, and a factor of two shows.
#[test]
fn latencies_add_up_to_between_a_known_stall_and_the_whole_run() {
    const STALL: Duration = Duration::from_millis(400);
    for (verb, trips) in [("write", 2.0), ("send", 2.0), ("read", 1.0), ("atomic", 1.0)] {
        let (spy, command) = (Spy::default(), &mut command(&format!("lat {verb} -n 100000000")));
        command.args(["--guest", "process", "--json", "--proxy", &spy.socket]);
        let (began, running) = (Instant::now(), spawn(command));
        let wait_for_sends =
            |count| eventually("there is traffic", || spy.record().sends.len() > count);
        wait_for_sends(10);
        // The device takes this lock in every post.
        let record = spy.record();
        let sends = record.sends.len();
        std::thread::sleep(STALL);
        drop(record);
        wait_for_sends(sends + 10);
        running.signal(Signal::INT);
        let result = running.finish().fails(130, "").json();

        let [mean, iterations, window] =
            ["t_avg_us", "iterations", "seconds"].map(|name| column(&result, name)[0]);
        // Ctrl-C may come before the post that would end the last sample.
        let [least, most] = [iterations - 1.0, iterations].map(|count| mean / 1e6 * trips * count);
        // The guest's clock is calibrated to 0.25%.
        assert!(most >= STALL.as_secs_f64() * 0.99, "{result}");
        assert!(
            least <= window * 1.001 && window <= began.elapsed().as_secs_f64() * 1.01,
            "{result}"
        );
    }
}

#[test]
fn ctrl_c_prints_what_was_measured() {
    let service = Service::start("-d soft0");
    for line in ["lat write -n 100000000", "bw write --run_infinitely -D 1000"] {
        let running = start!("{line} --json --proxy {}", service.socket);
        eventually("there is traffic", || {
            service.status()["guests"][0]["traffic"]["sends"].as_u64() > Some(1000)
        });
        running.signal(Signal::INT);
        let result = running.finish().fails(130, "").json();
        assert!(
            result["interrupted"] == true && column(&result, "iterations")[0] > 0.0,
            "{result}"
        );
        service.holdings();
    }
}

#[test]
fn ud_stops_at_the_mtu() {
    univerbs!("lat send -c UD -m 1024 -s 1024 -d soft0").success();
    univerbs!("lat send -c UD -m 1024 -s 1025 -d soft0").fails(2, "over the MTU of 1024");
    let all =
        univerbs!("bw send -c UD -m 1024 -a -d soft0 --json").fails(0, "-a stops at the MTU, 1024");
    assert_eq!(column(&all.json(), "bytes").last(), Some(&1024.0));
}

#[test]
fn runs_that_have_hung_other_benchmarks_finish() {
    for verb in ["send", "write"] {
        for flags in ["-s 64 -e -q 8 -l 64 -n 6400", "-s 8 -I 64 -n 101 -Q 100"] {
            univerbs!("bw {verb} {flags} --guests 2 -d soft0").success();
        }
    }
}
