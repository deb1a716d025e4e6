//! Measurements that can be repeated: `--repeat`, `--sizes`, `--csv`, `--pin`, and what the JSON records.

use std::fs;
use std::process::Command;

use harness::*;
use rustix::process::Signal;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde_json::{Value, json};

use crate::column;
use crate::flags::observe;
use crate::peers::pair;

/// The first and the last core that the tests may use.
fn two_cores() -> [usize; 2] {
    let allowed = sched_getaffinity(None).unwrap();
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    assert!(cores.len() > 1, "this test needs two cores");
    [cores[0], cores[cores.len() - 1]]
}

#[test]
fn repeats_give_the_median_and_the_spread_of_fresh_boots() {
    let (record, report) = observe("bw write --sizes 64,1M,4K --repeat 3 -n 10");
    let lengths: Vec<_> = record.sends.iter().step_by(10).map(|send| send.2).collect();
    assert_eq!((lengths, record.qps.len()), ([64, 1 << 20, 4096].repeat(3), 18));
    assert_eq!(column(&report, "bytes"), [64.0, 1048576.0, 4096.0]);
    assert_eq!(column(&report, "cq_moderation"), [10.0, 1.0, 10.0]);
    for (row, name) in report["results"].as_array().unwrap().iter().zip([
        "bw_avg_mib_s",
        "msg_rate_mpps",
        "seconds",
    ]) {
        let mut each = column(&json!({"results": row["repeats"]}), name);
        each.sort_by(f64::total_cmp);
        assert_eq!([&row["lowest"][name], &row[name], &row["highest"][name]], each[..], "{row}");
    }
    let row = observe("lat read --repeat 2 -n 7 -H").1["results"][0].take();
    let each = column(&json!({"results": row["repeats"]}), "t_p99_us");
    assert!((row["t_p99_us"].as_f64().unwrap() / (each[0] + each[1]) - 0.5).abs() < 1e-9, "{row}");
    let samples: Vec<f64> = serde_json::from_value(row["samples_us"].clone()).unwrap();
    assert!(samples.len() == 14 && samples.is_sorted());
}

#[test]
fn the_table_has_one_row_for_each_size_with_the_spread_at_its_end() {
    for (kind, median, columns) in [("lat", 4, 11), ("bw", 3, 7)] {
        let table =
            univerbs!("{kind} write --sizes 4K,64K --repeat 3 -n 20 -d soft0").success().stdout;
        let rows = table
            .split_once("#bytes")
            .unwrap()
            .1
            .lines()
            .skip(1)
            .take_while(|row| !row.starts_with('-'));
        let rows: Vec<Vec<f64>> = rows
            .map(|row| row.split_whitespace().map(|field| field.parse().unwrap()).collect())
            .collect();
        assert_eq!(
            rows.iter().map(|row| (row[0], row.len())).collect::<Vec<_>>(),
            [(4096.0, columns), (65536.0, columns)]
        );
        assert!(
            rows.iter().all(|row| [row[columns - 2], row[median], row[columns - 1]].is_sorted()),
            "{table}"
        );
    }
}

#[test]
fn two_commands_repeat_together() {
    let service = Service::start("-d soft0");
    for way in ["", "-R"] {
        let line = format!("bw send --sizes 8,4K --repeat 3 -n 10 --json {way}");
        for end in pair(&service, &line, &line) {
            assert_eq!(column(&end.finish().success().json(), "boots"), [3.0, 3.0]);
        }
    }
}

#[test]
fn one_ctrl_z_and_one_ctrl_c_reach_all_repeats() {
    let spy = Spy::default();
    let running =
        start!("lat read --repeat 1000 -n 500 --guest process --json --proxy {}", spy.socket);
    eventually("the fourth boot has begun", || spy.record().qps.len() > 6);
    running.signal(Signal::TSTP);
    let status = || fs::read_to_string(format!("/proc/{}/status", running.id())).unwrap();
    eventually("it has stopped", || status().contains("T (stopped)"));
    running.signal(Signal::CONT);
    let before = spy.record().qps.len();
    eventually("it goes on", || spy.record().qps.len() > before + 4);
    running.signal(Signal::INT);
    let row = running.finish().fails(130, "").json()["results"][0].take();
    assert!(row["boots"].as_u64() >= Some(3) && row["lowest"]["iterations"] == 500, "{row}");
}

#[test]
fn csv_has_the_figures_and_the_settings_on_every_line() {
    let table =
        univerbs!("bw write --sizes 64,4K --repeat 2 -q 3 -n 10 -d soft0 --guest process --csv")
            .success()
            .stdout;
    let mut reader = csv::Reader::from_reader(table.as_bytes());
    let names = reader.headers().unwrap().clone();
    let rows: Vec<_> = reader.records().map(Result::unwrap).collect();
    let column = |name| {
        rows.iter()
            .map(|row| &row[names.iter().position(|found| found == name).unwrap()])
            .collect::<Vec<_>>()
    };
    assert_eq!(
        ["test", "bytes", "iterations", "qps", "device"].map(column),
        [["write_bw"; 2], ["64", "4096"], ["30"; 2], ["3"; 2], ["soft0"; 2]]
    );
    let figures = ["lowest_bw_avg_mib_s", "bw_avg_mib_s", "highest_bw_avg_mib_s"]
        .map(|name| column(name)[1].parse::<f64>().unwrap());
    assert!(figures[0] > 0.0 && figures.is_sorted(), "{table}");
}

#[test]
fn the_json_records_the_machine_and_the_spin() {
    let output = |program: &str, arguments: &[&str]| {
        run(Command::new(program).args(arguments)).success().stdout
    };
    let now = || output("date", &["--utc", "+%FT%TZ"]).trim().to_owned();
    let (before, report, after) =
        (now(), univerbs!("lat write -n 5 -d soft0 --json").success().json(), now());
    let text = |pointer| report.pointer(pointer).and_then(Value::as_str).unwrap();
    assert!([&before, text("/date"), &after].is_sorted(), "{report}");
    assert_eq!(text("/host/kernel"), output("uname", &["-r"]).trim());
    assert!(
        output("qemu-system-x86_64", &["--version"])
            .starts_with(&format!("{}\n", text("/host/qemu")))
    );
    assert!(
        fs::read_to_string("/proc/cpuinfo")
            .unwrap()
            .contains(&format!("model name\t: {}", text("/host/cpu")))
    );
    assert_eq!(report["spin"], json!({"policy": "adaptive", "microseconds": null}));

    let service = Service::start("-d soft0 --spin 30");
    for flags in ["-d soft0 --spin 30".into(), format!("--proxy {}", service.socket)] {
        let report = univerbs!("lat write -n 5 --guest process --json {flags}").success().json();
        assert_eq!(report["spin"], json!({"policy": "fixed", "microseconds": 30}));
    }
}

#[test]
fn a_benchmark_is_placed_and_says_if_a_core_was_shared() {
    let [one, other] = two_cores();
    for (guest, proxy) in GUEST_KINDS.into_iter().flat_map(|guest| [(guest, one), (guest, other)]) {
        let finished =
            univerbs!("lat write -n 50 -d soft0 --guest {guest} --pin {one}:{proxy} --json")
                .success();
        let expected = json!({"pinned": true, "guest_cores": one.to_string(), "proxy_cores": proxy.to_string(), "shared_core": proxy == one});
        assert_eq!(finished.json()["placement"], expected);
        assert_eq!(
            finished.stderr.contains(&format!("shared core {one}")),
            proxy == one,
            "{finished}"
        );
    }
    let service = Service::start("-d soft0");
    run(Command::new("taskset").args([
        "-apc",
        &other.to_string(),
        &service.process.id().to_string(),
    ]))
    .success();
    let line = format!("lat write -n 50 --guest process --proxy {} --pin {other}", service.socket);
    univerbs!("{line}").fails(0, &format!("shared core {other}"));
    univerbs!("{line}:{one}").fails(2, "--pin cannot move a proxy service");
}

#[test]
fn each_guest_and_the_proxy_get_their_cores() {
    let [one, other] = two_cores();
    let cores_of = |thread: &str| {
        let status = fs::read_to_string(format!("/proc/{thread}/status")).unwrap();
        status
            .split_once("Cpus_allowed_list:\t")
            .unwrap()
            .1
            .lines()
            .next()
            .unwrap()
            .parse::<usize>()
            .ok()
    };
    for (line, ready, guests) in [
        (
            format!("run @runtime-probe -d soft0 --pin {other}:{one} -- longest-gap"),
            "ready",
            vec![other],
        ),
        (
            format!("lat read -n 100000000 --guests 2 -d soft0 --pin {one},{other}:{one}"),
            "#bytes",
            vec![one, other],
        ),
    ] {
        let mut running = start!("{line}");
        running.wait_for(ready);
        let mut found: Vec<_> =
            running.children().iter().map(|child| cores_of(&child.to_string()).unwrap()).collect();
        found.sort_unstable();
        assert_eq!(found, guests);
        let threads = fs::read_dir(format!("/proc/{}/task", running.id())).unwrap().flatten();
        let mut proxies = threads
            .filter(|thread| fs::read_to_string(thread.path().join("comm")).unwrap() == "proxy\n");
        assert_eq!(cores_of(proxies.next().unwrap().file_name().to_str().unwrap()), Some(one));
        assert_eq!(cores_of(&running.id().to_string()), None, "the launcher has moved back");
    }
    let status =
        univerbs!("run cat -d soft0 --guest process --pin {other}:{one} -- /proc/self/status")
            .success()
            .stdout;
    assert!(status.contains(&format!("Cpus_allowed_list:\t{other}\n")), "{status}");
}
