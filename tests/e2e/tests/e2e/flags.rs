//! The effect of each of perftest's flags, as the device or the report shows it.

use std::collections::BTreeSet;

use harness::*;
use serde_json::Value;
use univerbs_device::*;

use crate::column;

/// Runs a benchmark, and gives what it asked of the device beside its report.
pub fn observe(line: &str) -> (Record, Value) {
    let spy = Spy::default();
    let report = univerbs!("{line} --guest process --json --proxy {}", spy.socket).success().json();
    (std::mem::take(&mut spy.record()), report)
}

fn asked(line: &str) -> Record {
    observe(line).0
}

/// The attributes of the first change that sets `field`.
fn set(line: &str, field: QpAttrMask) -> QpAttr {
    asked(&format!("{line} -n 5")).changes.iter().find(|(_, mask)| mask.contains(field)).unwrap().0
}

fn count(record: &Record, flag: SendFlags) -> usize {
    record.sends.iter().filter(|(_, request, _)| request.flags.contains(flag)).count()
}

fn senders(record: &Record) -> Vec<u32> {
    record.sends.iter().map(|send| send.0.0).collect::<BTreeSet<_>>().into_iter().collect()
}

fn printed(line: &str) -> String {
    univerbs!("{line} -d soft0 --guest process").success().stdout
}

#[test]
fn the_defaults_are_perftests() {
    for (line, messages, size, depth) in [
        ("lat write", 2000, 2, 1),
        ("lat read", 1000, 2, 1),
        ("lat atomic", 1000, 8, 1),
        ("bw write", 5000, 65536, 128),
        ("bw send", 1000, 65536, 128),
    ] {
        let record = asked(line);
        assert_eq!(
            (record.sends.len(), record.sends[0].2, record.qps[0].capacity.max_send_wr),
            (messages, size, depth),
            "{line}"
        );
    }
    let attr = set("bw write", QpAttrMask::TIMEOUT);
    assert_eq!((attr.timeout, attr.retry_count, attr.rnr_retry), (14, 7, 7));
}

#[test]
fn sizes_are_read_as_people_write_them() {
    for (text, bytes) in [
        ("4k", 4096),
        ("64KB", 65536),
        ("2M", 2 << 20),
        ("8M", 8 << 20),
        ("0x1000", 4096),
        ("1", 1),
    ] {
        let lengths: Vec<_> =
            asked(&format!("bw write -n 7 -s {text}")).sends.iter().map(|send| send.2).collect();
        assert_eq!(lengths, [bytes; 7]);
    }
}

#[test]
fn path_flags_reach_the_queue_pair() {
    use QpAttrMask as Mask;
    assert_eq!(set("lat send -m 512", Mask::PATH_MTU).path_mtu, Mtu::B512);
    assert_eq!(set("lat send -S 5", Mask::ADDRESS).address.sl, 5);
    assert_eq!(set("lat send -u 20", Mask::TIMEOUT).timeout, 20);
    assert_eq!(set("lat send --retry_count 3", Mask::RETRY_COUNT).retry_count, 3);
    assert_eq!(set("lat send --pkey_index 1", Mask::PKEY_INDEX).pkey_index, 1);
    assert_eq!(set("lat send -i 1", Mask::PORT).port, 1);
    assert_eq!(set("bw read -o 3", Mask::MAX_RD_ATOMIC).max_rd_atomic, 3);
    let [by_lid, by_gid] =
        ["lat send", "lat send -x 0 --tclass 96"].map(|line| set(line, Mask::ADDRESS).address);
    assert_eq!((by_lid.is_global, by_gid.is_global, by_gid.traffic_class), (0, 1, 96));
    assert_eq!(asked("lat send -c UD -S 4 -n 5").addresses[0].sl, 4);
}

#[test]
fn the_rarer_path_flags_reach_the_queue_pair() {
    let addresses = |line: &str| -> Vec<AddressAttr> {
        let changes = asked(&format!("{line} -n 5")).changes.into_iter();
        changes
            .filter(|(_, mask)| mask.contains(QpAttrMask::ADDRESS))
            .map(|(attr, _)| attr.address)
            .collect()
    };
    let labels = addresses("bw write -x 0 -q 3 --flow_label 7,0x10")
        .into_iter()
        .map(|address| address.flow_label);
    assert_eq!(labels.collect::<Vec<_>>(), [7, 16, 7, 7, 16, 7]);
    assert!(addresses("bw write -R -T 0x29").iter().all(|address| address.traffic_class == 41));
    assert_eq!(addresses("bw write -c UC --dlid 0x77")[0].dlid, 0x77);
    for gid in ["255:1:0:0:0:2:201:133:0:0:0:0:0:0:0:0x09", "ff01:0:2:c985::9"] {
        let joined = asked(&format!("lat send -g -n 5 -M {gid}")).multicast_gids;
        let joined: Vec<_> =
            joined.into_iter().map(|gid| std::net::Ipv6Addr::from(gid).to_string()).collect();
        assert_eq!(joined, ["ff01:0:2:c985::a", "ff01:0:2:c985::9"]);
    }
}

#[test]
fn immediate_data_takes_a_receive_for_each_message() {
    for (line, opcode, messages) in [
        ("lat write --write_with_imm", Opcode::WRITE_WITH_IMMEDIATE, 18),
        ("bw write --write_with_imm -l 3", Opcode::WRITE_WITH_IMMEDIATE, 9),
        ("bw send --send_with_imm", Opcode::SEND_WITH_IMMEDIATE, 9),
    ] {
        let record = asked(&format!("{line} -n 9"));
        assert!(record.sends.iter().all(|send| send.1.opcode == opcode), "{line}");
        assert_eq!((record.sends.len(), record.receives), (messages, messages), "{line}");
    }
}

#[test]
fn lat_send_replaces_its_receive_before_it_replies() {
    // Each end begins with two. On this path the device sees each post as it is made.
    let record = asked("lat send -n 20 -r 2 --data-path hypercall");
    assert_eq!(record.receives_before[..4], [4, 5, 6, 7]);
}

#[test]
fn queue_flags_shape_the_queues() {
    assert_eq!(asked("lat send -c uc -n 5").qps[0].transport, QpType::UC);
    let record = asked("bw send -s 8 -n 100 -t 20 -r 30 -q 3");
    assert_eq!((record.qps[0].capacity.max_send_wr, record.qps[3].capacity.max_recv_wr), (20, 30));
    assert_eq!((senders(&record).len(), record.sends.len(), record.receives), (3, 300, 300));
    let record = asked("bw send -s 8 -n 100 --use-srq");
    assert_eq!((record.receives, record.shared_receives), (0, 100));
    assert_eq!(
        ["", "--mr_per_qp"].map(|flag| asked(&format!("bw write -n 5 -q 3 {flag}")).regions.len()),
        [2, 6]
    );
    let record = asked("lat send -g -n 5");
    assert!(record.multicast_gids.len() == 2 && record.addresses[0].dgid.is_multicast());
}

#[test]
fn posting_flags_shape_the_requests() {
    assert_eq!(count(&asked("bw write -s 8 -n 100 -Q 10"), SendFlags::SIGNALLED), 10);
    assert_eq!(
        [63, 64].map(|most| count(
            &asked(&format!("bw write -s 64 -n 9 -I {most}")),
            SendFlags::INLINE
        )),
        [0, 9]
    );
    assert_eq!(asked("bw write -s 8 -n 64 -l 8 -t 8").shortest_list, Some(8));
    assert_eq!(asked("bw write -s 8 -n 100 -t 20 --perform_warm_up").sends.len(), 120);
    assert_eq!(asked("lat atomic -n 5 -A CMP_AND_SWAP").sends[0].1.opcode, Opcode::COMPARE_SWAP);
    assert_eq!(senders(&asked("bw write -n 5 -b")).len(), 2);
}

#[test]
fn reversed_makes_the_server_send() {
    for (flag, client_sends) in [("", true), ("--reversed", false)] {
        let (port, line) = (free_port(), format!("bw write -n 5 -d soft0 --guest process {flag}"));
        let spy = Spy::default();
        let mut server =
            start!("{line} --proxy {} --server --bind 127.0.0.1 -p {port}", spy.socket);
        server.wait_for("Waiting for a client");
        let client =
            univerbs!("{line} --proxy {} 127.0.0.1 -p {port} --json", spy.socket).success().json();
        server.finish().success();
        // A passive end only repeats its peer's figures, and has no window of its own.
        assert_eq!(client["results"][0]["seconds"].is_number(), client_sends);
    }
}

#[test]
fn events_put_the_guest_to_sleep_where_it_would_spin() {
    let service = Service::start("-d soft0 --spin 1000000");
    let interrupts = |flag| {
        let _running =
            start!("lat read -s 1M -n 100000000 {flag} --guest process --proxy {}", service.socket);
        let traffic = || service.status()["guests"][0]["traffic"].clone();
        eventually("there is traffic", || traffic()["sends"].as_u64() > Some(100));
        traffic()["interrupts"].as_u64().unwrap()
    };
    let polling = interrupts("");
    service.holdings();
    assert!(polling < 5 && interrupts("-e") > 20);
}

#[test]
fn a_duration_is_measured_without_its_margins() {
    let (record, report) = observe("lat read -D 3 -f 1 --latency_gap 10000 --cpu_util");
    // The pauses put a ceiling on the count, however fast the machine is.
    let (counted, all) = (column(&report, "iterations")[0], record.sends.len());
    assert!(
        all <= 305 && counted < all as f64 && (0.5..2.0).contains(&column(&report, "seconds")[0]),
        "{report}"
    );
    assert!((0.0..=100.0).contains(&column(&report, "cpu_util_percent")[0]));
}

#[test]
fn an_endless_run_gives_a_row_for_each_period() {
    let mut running =
        start!("bw write --run_infinitely -D 1 -d soft0 --guest process --output message_rate");
    eventually("two rows are out", || running.stdout().lines().count() >= 2);
    running.wait_for(".");
}

#[test]
fn a_rate_limit_holds_in_each_unit() {
    // Each is 1000 messages of 1024 bytes a second.
    for limit in ["1000 --rate_units p", "0.9765625 --rate_units M", "0.008192"] {
        let report = observe(&format!(
            "bw write -s 1024 -n 100 --rate_limit {limit} --rate_limit_type SW --burst_size 10"
        ))
        .1;
        assert!(
            column(&report, "seconds")[0] >= 0.099 && report["settings"]["burst_size"] == 10,
            "{report}"
        );
    }
}

#[test]
fn a_result_below_its_limit_fails_the_run() {
    for flag in ["--limit_bw", "--limit_msgrate"] {
        printed(&format!("bw write -n 5 {flag} 0.0000001"));
        univerbs!("bw write -n 5 -d soft0 --guest process {flag} 1e12")
            .fails(1, &format!("below {flag}"));
    }
}

#[test]
fn report_flags_shape_the_report() {
    let peaks = ["", "-N"].map(|flag| {
        observe(&format!("bw write -n 5 {flag}")).1["results"][0]["bw_peak_mib_s"].is_number()
    });
    assert_eq!(peaks, [true, false]);
    for (flag, sorted) in [("-H", true), ("-U", false)] {
        let samples: Vec<f64> = serde_json::from_value(
            observe(&format!("lat read -n 200 {flag}")).1["results"][0]["samples_us"].take(),
        )
        .unwrap();
        assert_eq!((samples.len(), samples.is_sorted()), (200, sorted));
        assert!(printed(&format!("lat read -n 200 {flag}")).contains("\n200, "));
    }
    assert!(printed("lat read -C").contains("t_typical[cycles]"));
    assert!(printed("bw write -b --report-both").contains("Remote results"));
    for line in
        ["lat read --output latency", "bw read --output bandwidth", "bw read --output message_rate"]
    {
        assert!(printed(line).trim().parse::<f64>().unwrap() > 0.0);
    }
    let table = printed("bw write -s 1M -n 50 --report_gbits");
    let row: Vec<f64> = table
        .split("MsgRate[Mpps]")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .map_while(|field| field.parse().ok())
        .collect();
    assert!(
        table.contains("BW average[Gb/sec]")
            && (row[3] / (row[4] * row[0] * 8e-3) - 1.0).abs() < 0.05,
        "{table}"
    );
    let directory = tempfile::tempdir().unwrap();
    run(command("bw write -n 5 -d soft0 --out_json").current_dir(&directory)).success();
    assert!(directory.path().join("perftest_out.json").exists());
}

/// Each combination is refused with a reason, or does exactly the work that it asks for.
#[test]
fn random_flags_are_refused_or_obeyed() {
    const CHOICES: &[(&str, &[&str])] = &[
        ("-s", &["1", "2", "63", "220", "4096", "4097", "70000", "0"]),
        ("-q", &["1", "2", "7", "0"]),
        ("-t", &["1", "2", "3", "16", "15001"]),
        ("-r", &["1", "2", "7", "600"]),
        ("-l", &["1", "2", "3", "16"]),
        ("-Q", &["1", "2", "3", "100"]),
        ("-I", &["0", "1", "912", "1025"]),
        ("-o", &["1", "128", "129"]),
        ("-c", &["RC", "UC", "UD", "XRC"]),
        ("-m", &["256", "4096", "1000"]),
        ("-b", &[""]),
        ("-e", &[""]),
        ("-g", &[""]),
        ("-R", &[""]),
        ("-z", &[""]),
        ("--write_with_imm", &[""]),
        ("--use-srq", &[""]),
        ("--reversed", &[""]),
        ("--mr_per_qp", &[""]),
        ("--verify", &[""]),
        ("--guests", &["2"]),
        ("--data-path", &["hypercall"]),
    ];
    let (spy, mut dice, mut obeyed) = (Spy::default(), fastrand::Rng::with_seed(1), 0);
    for _ in 0..500 {
        let (benchmark, iterations) =
            (dice.choice(crate::BENCHMARKS).unwrap(), dice.choice([5, 6, 48, 144, 601]).unwrap());
        let mut line = format!("{benchmark} -n {iterations}");
        for (flag, values) in CHOICES {
            if dice.u8(..7) == 0 {
                line += &format!(" {flag} {}", dice.choice(*values).unwrap());
            }
        }
        let finished = univerbs!("{line} --json --guest process --proxy {}", spy.socket);
        if finished.status.code() == Some(2) {
            finished.fails(2, "error: ");
            continue;
        }
        let (report, record) = (finished.success().json(), std::mem::take(&mut *spy.record()));
        let value = |flag| {
            line.split(' ')
                .skip_while(|word| *word != flag)
                .nth(1)
                .map(|word| word.parse::<usize>().unwrap())
        };
        let messages = iterations * value("-q").unwrap_or(1);
        let both_ways = line.contains(" -b") || ["lat send", "lat write"].contains(&benchmark);
        assert_eq!(column(&report, "iterations"), [messages as f64], "{line}");
        // Two guests that connect by address also talk through queue pairs of their own.
        if (line.contains("-R") || line.contains("-z")) && line.contains("--guests") {
            continue;
        }
        assert_eq!(record.sends.len(), messages << usize::from(both_ways), "{line}");
        assert!(
            record.sends.iter().all(|send| value("-s").is_none_or(|size| size == send.2)),
            "{line}"
        );
        obeyed += 1;
    }
    assert!(obeyed > 100, "only {obeyed} ran");
}
