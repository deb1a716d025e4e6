//! `univerbs proxy`.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use harness::*;
use rustix::process::Signal;
use serde_json::Value;

use crate::misbehaviour::Rogue;
use crate::{column, on_both_devices};

fn idle_guest(service: &Service) -> Running {
    let mut guest = start!("run @verbs-probe --proxy {} -- idle", service.socket);
    guest.wait_for("ready");
    guest
}

#[test]
fn the_socket_is_private_and_replaces_only_a_stale_one() {
    let service = Service::start("-d soft0");
    let socket = &service.socket;
    assert_eq!(fs::metadata(socket).unwrap().permissions().mode() & 0o777, 0o600);
    univerbs!("proxy --socket {socket} -d soft0").fails(1, "another program is serving there");
    service.process.signal(Signal::KILL);
    service.process.finish();
    let mut successor = start!("proxy --socket {socket} -d soft0 --socket-mode 660");
    successor.wait_for("serving");
    assert_eq!(fs::metadata(socket).unwrap().permissions().mode() & 0o777, 0o660);
    let file = tempfile::NamedTempFile::new().unwrap();
    univerbs!("proxy --socket {} -d soft0", file.path().display()).fails(1, "is no socket");
}

#[test]
fn sigterm_detaches_the_guests_and_exits_0() {
    let service = Service::start("-d soft0");
    let guest = idle_guest(&service);
    service.process.signal(Signal::TERM);
    service.process.finish().success();
    guest.finish().fails(1, "the device is lost: the proxy has shut down");
    assert!(!Path::new(&service.socket).exists());
}

#[test]
fn guests_of_a_killed_proxy_report_a_lost_device() {
    let service = Service::start("-d soft0");
    let mut guests = vec![idle_guest(&service)];
    for line in ["lat write", "bw send --guest process", "lat read --data-path hypercall"] {
        guests.push(start!("{line} -n 100000000 --proxy {}", service.socket));
        guests.last_mut().unwrap().wait_for("#bytes");
    }
    let grants = "--cm-listen 127.0.0.1 --cm-connect 127.0.0.1";
    guests.push(start!("run @verbs-probe {grants} --proxy {} -- outlive", service.socket));
    guests.last_mut().unwrap().wait_for("ready");
    service.process.signal(Signal::KILL);
    for guest in guests {
        guest.finish().fails(1, "the device is lost: the proxy has died");
    }
}

#[test]
fn each_quota_is_named() {
    for (quota, value, line) in [
        ("objects", "6", "run @verbs-probe PROXY -- one-of-each"),
        ("depth", "8", "run @verbs-probe PROXY -- idle"),
        ("queue-bytes", "5K", "run @verbs-probe PROXY -- idle"),
        ("registered-bytes", "1M", "run @verbs-probe PROXY -- register 1048577"),
        ("mappings", "3", "run @verbs-probe PROXY -- scattered 16384"),
    ] {
        let service = Service::start(&format!("-d soft0 --max-{quota} {value}"));
        let line = line.replace("PROXY", &format!("--guest process --proxy {}", service.socket));
        univerbs!("{line}").fails(1, "EDQUOT").fails(1, &format!("--max-{quota}"));
    }
}

#[test]
fn the_status_lists_guests_and_no_guest_can_forge_or_flood_the_log() {
    let service = Service::start("-d soft0");
    let _guest = idle_guest(&service);
    let listed = &service.status()["guests"][0];
    assert!(
        listed["name"] == "verbs-probe"
            && listed["objects"]["qp"] == 1
            && listed["traffic"]["receives"] == 1,
        "{listed}"
    );
    assert!(
        univerbs!("proxy --socket {} --status", service.socket).success().stdout.contains("1 qp")
    );

    let mut forger = RawGuest::attach(&service.socket, "x\"}\n{\"message\":\"forged\"}\x1b[2J");
    let hello = kernel_verbs_abi::command::Hello::default();
    (0..1000).for_each(|_| _ = forger.call(Default::default(), &hello, &[]).unwrap_err());
    let log = service.process.stderr();
    let messages: Vec<_> = log
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["message"].take())
        .collect();
    assert_eq!(messages, ["serving", "attached", "attached"]);
}

/// `qemu/compare` measures by how much the quiet guest is slowed.
#[test]
fn a_flood_does_not_starve_a_quiet_guest() {
    let service = Service::start("-d soft0");
    for length in [1, 8 << 20] {
        let flooder = Rogue::new(&service.socket);
        let quiet = thread::spawn({
            let line =
                format!("lat send -n 200 --verify --guest process --proxy {}", service.socket);
            move || univerbs!("{line}").success()
        });
        let mut outstanding = 0;
        while !quiet.is_finished() {
            if outstanding < 500 {
                flooder.context.stage(flooder.write(), flooder.context.sge(length));
                flooder.context.ring.publish();
                outstanding += 1;
            }
            flooder.guest.ring_doorbell();
            outstanding -= usize::from(flooder.context.completions.take().is_some());
        }
        quiet.join().unwrap();
        assert!(!flooder.guest.mailbox.is_lost());
    }
}

on_both_devices! {
    fn the_proxy_and_qemu_are_confined(device) {
        let service = Service::start(&format!("-d {device}"));
        let guest = idle_guest(&service);
        for process in [service.process.id(), guest.children()[0]] {
            assert!(fs::read_to_string(format!("/proc/{process}/status")).unwrap().contains("Seccomp:\t2"));
        }
    }

    fn the_queues_of_a_host_hca_count_as_mappings(device) {
        let service = Service::start(&format!("-d {device} --max-mappings 100"));
        let made = univerbs!("run @verbs-probe --guest process --proxy {} -- queue-pairs 50", service.socket);
        if device == "soft0" {
            made.success();
        } else {
            assert_eq!(made.fails(1, "--max-mappings").stdout, "50\n");
        }
    }

    fn a_window_that_was_bound_twice_leaves_nothing(device) {
        let service = Service::start(&format!("-d {device}"));
        let before = service.holdings();
        univerbs!("run @verbs-probe --guest process --proxy {} -- bind-twice", service.socket).success();
        assert_eq!(service.holdings(), before);
    }

    fn guests_killed_at_random_moments_leave_nothing(device) {
        let (service, mut dice) = (Service::start(&format!("-d {device}")), fastrand::Rng::with_seed(8));
        let before = service.holdings();
        let (kills, longest) = if device == "soft0" { (180, 60) } else { (20, 700) };
        for kill in 0..kills {
            let (guest, longest) = if device == "soft0" && kill % 6 == 0 { ("qemu", 300) } else { ("process", longest) };
            let attached = || service.process.stderr().matches("\"attached\"").count();
            let (earlier, _killed) = (attached(), start!("run @verbs-probe --guest {guest} --proxy {} -- churn", service.socket));
            // However slow the machine, half of them get as far as the device.
            if kill % 2 == 1 {
                eventually("it has attached", || attached() > earlier);
            }
            thread::sleep(Duration::from_micros(dice.u64(..longest * 1000)));
        }
        assert_eq!(service.holdings(), before);
        assert!(service.process.stderr().matches("detached").count() > kills / 4, "most were killed before they attached");
    }
}

#[test]
fn thirty_two_guests_verify_their_traffic_at_once() {
    let service = Service::start("-d soft0");
    let line = format!(
        "bw send -s 4000 -D 1000 -f 0 --verify --guests 2 --memory 32M --json --proxy {}",
        service.socket
    );
    let pairs: Vec<_> = (0..16).map(|_| start!("{line}")).collect();
    let is_busy = |guest: &&Value| guest["traffic"]["completions"].as_u64() > Some(20);
    eventually("all have traffic", || {
        service.status()["guests"].as_array().unwrap().iter().filter(is_busy).count() == 32
    });
    for pair in pairs {
        pair.signal(Signal::INT);
        assert!(column(&pair.finish().fails(130, "").json(), "iterations")[0] > 0.0);
    }
}

#[test]
fn one_guest_uses_16384_queue_pairs() {
    let service = Service::start("-d soft0");
    let report =
        univerbs!("bw write -q 8192 -s 64 -n 5 --verify --json --proxy {}", service.socket)
            .success()
            .json();
    assert_eq!(column(&report, "iterations"), [5.0 * 8192.0]);
}
