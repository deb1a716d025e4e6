//! A run ends with all its rows, each measured over the window that was asked for, or says why not.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use harness::*;
use rustix::process::{Pid, Signal, kill_process};

use crate::column;
use crate::peers::pair;

fn wait_for_traffic(service: &Service) {
    eventually("there is traffic", || {
        service.status()["guests"][0]["traffic"]["sends"].as_u64() > Some(0)
    });
}

#[test]
fn a_margin_without_a_duration_hides_no_row() {
    let finished =
        univerbs!("bw write -n 5000 -f 2 -w 99999999 -d soft0 --json").fails(1, "below --limit_bw");
    assert_eq!(column(&finished.json(), "iterations"), [5000.0]);
}

#[test]
fn an_image_that_gives_no_rows_has_failed() {
    univerbs!("lat write -d soft0 --guest process --image @hello")
        .fails(1, "the image does not report");
}

#[test]
fn a_window_in_which_nothing_completes_is_no_result() {
    // The first burst is due after 128 seconds.
    univerbs!(
        "bw write -D 1 --rate_limit 1 --rate_units p --rate_limit_type SW -d soft0 --guest process"
    )
    .fails(1, "no message completed");
}

/// One step used to fill the whole queue, and a thousand steps came between two looks at the clock.
#[test]
fn the_clock_and_ctrl_c_are_heeded_at_any_depth() {
    let service = Service::start("-d soft0");
    let line =
        format!("bw write -s 2 -t 15000 --data-path hypercall --json --proxy {}", service.socket);
    let timed = univerbs!("{line} -D 1").success().json();
    assert!((1.0..2.0).contains(&column(&timed, "seconds")[0]), "{timed}");
    service.holdings();
    let running = start!("{line} -n 100000000");
    eventually("the queue has been filled twice", || {
        service.status()["guests"][0]["traffic"]["sends"].as_u64() > Some(30_000)
    });
    running.signal(Signal::INT);
    assert!(column(&running.finish().fails(130, "").json(), "iterations")[0] > 0.0);
}

#[test]
fn a_paused_guest_gives_no_figure() {
    let service = Service::start("-d soft0");
    let paused = |flags: &str| {
        let running = start!(
            "bw write {flags} --rate_limit 1000 --rate_units p --rate_limit_type SW --json --proxy {}",
            service.socket
        );
        wait_for_traffic(&service);
        let guest = Pid::from_raw(running.children()[0] as i32).unwrap();
        kill_process(guest, Signal::STOP).unwrap();
        sleep(Duration::from_millis(2100));
        kill_process(guest, Signal::CONT).unwrap();
        let finished = running.finish();
        service.holdings();
        finished
    };
    let counted = paused("-n 100000000").fails(1, "the guest was paused for");
    assert!(column(&counted.json(), "bytes").is_empty());
    // On a slow machine the pause may come after this window, which is the second second.
    let timed = paused("-D 3 -f 1");
    if timed.status.success() {
        assert!(column(&timed.json(), "msg_rate_mpps")[0] < 0.0012, "{timed}");
    } else {
        timed.fails(1, "the guest was paused for");
    }
}

#[test]
fn a_stalled_device_is_mentioned() {
    let service = Service::start("-d soft0");
    let running = start!("bw write -n 100000000 --guest process --proxy {}", service.socket);
    wait_for_traffic(&service);
    service.process.signal(Signal::STOP);
    sleep(Duration::from_secs(3));
    service.process.signal(Signal::CONT);
    running.signal(Signal::INT);
    running.finish().fails(130, "warning: no message completed for");
}

#[test]
fn a_port_that_goes_down_fails_the_run() {
    for line in ["bw write -D 2 --rate_limit 0.1", "lat read -D 2 --latency_gap 100"] {
        let (spy, limiter) =
            (Spy::default(), if line.starts_with("bw") { "--rate_limit_type SW" } else { "" });
        let running = start!("{line} {limiter} --guest process --json --proxy {}", spy.socket);
        eventually("there is traffic", || !spy.record().sends.is_empty());
        spy.record().losing_port = true;
        let report = running.finish().fails(1, "port 1 of soft0 went down").json();
        assert!(column(&report, "bytes").is_empty(), "{report}");
    }
}

#[test]
fn every_failure_has_a_document_and_spares_the_old_file() {
    let directory = tempfile::tempdir().unwrap();
    let (old, new) = (directory.path().join("old.json"), directory.path().join("new.json"));
    fs::write(&old, "yesterday's").unwrap();
    let whole = univerbs!("lat write -n 5 -d soft0 --guest process --json").success().json();
    for (flags, status, cause) in [
        (format!("-d soft0 127.0.0.1 -p {}", free_port()), 1, "start its server first"),
        (format!("--proxy {}/none", directory.path().display()), 1, "no proxy answers"),
        ("-d soft0 -c UD".into(), 2, "carries only send"),
    ] {
        for file in [&old, &new] {
            let report = univerbs!("lat write {flags} --json --out_json_file {}", file.display())
                .fails(status, cause)
                .json();
            assert!(
                report["error"].as_str().unwrap().contains(cause) && report["test"] == "write_lat",
                "{report}"
            );
            assert!(report.as_object().unwrap().keys().eq(whole.as_object().unwrap().keys()));
        }
        assert_eq!(
            (fs::read_to_string(&old).unwrap(), new.exists()),
            ("yesterday's".into(), false)
        );
    }
    univerbs!("lat write -d soft0 --out_json_file {}/none/x", directory.path().display())
        .fails(1, "cannot write");
}

#[test]
fn out_json_names_each_figure_once() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let saved = |flags: &str| {
        univerbs!(
            "bw write -n 5 {flags} -d soft0 --guest process --out_json_file {}",
            file.path().display()
        )
        .success();
        let text = fs::read_to_string(&file).unwrap();
        (
            text.matches("BW_average").count(),
            serde_json::from_str::<serde_json::Value>(&text).unwrap(),
        )
    };
    let (count, sweep) = saved("-a");
    assert_eq!((count, &sweep["all_results"][20]), (1, &sweep["results"]));
    let (count, both) = saved("-b --report-both");
    let [sum, local, remote] = ["results", "local_results", "remote_results"]
        .map(|part| both[part]["BW_average"].as_f64().unwrap());
    assert!(count == 3 && ((local + remote) / sum - 1.0).abs() < 1e-9, "{both}");
}

#[test]
fn a_passive_server_has_a_figure_under_cpu_util_too() {
    let line = "bw write -D 1 --cpu_util";
    for end in pair(&Service::start("-d soft0"), line, line) {
        let end = end.finish().success();
        let row = end.stdout.split_once("CPU_Util[%]").unwrap().1.split_whitespace();
        assert_eq!(
            row.map_while(|field| field.parse::<f64>().ok().filter(|figure| figure.is_finite()))
                .count(),
            6,
            "{end}"
        );
    }
}
