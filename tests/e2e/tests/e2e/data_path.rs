//! Exits, sleep and wake-ups.

use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use harness::*;

use crate::{column, on_both_devices};

/// `--spin` stands in for two idle cores, which a test cannot count on.
#[test]
fn the_ring_path_never_leaves_the_guest_and_the_hypercall_path_always_does() {
    let counters = |path| {
        let result =
            univerbs!("lat write -d soft0 -n 300 --spin 1000000 --data-path {path} --json")
                .success()
                .json();
        ["hypercalls", "doorbells"].map(|name| column(&result, name)[0])
    };
    let ([hypercalls, doorbells], exits) = (counters("ring"), counters("hypercall"));
    assert!(hypercalls == 0.0 && doorbells < 3.0, "{hypercalls} hypercalls, {doorbells} doorbells");
    assert!(exits.iter().all(|&count| count >= 4.0 * 300.0), "{exits:?}");
}

/// A side that spun there would keep the other waiting for a scheduler slice.
#[test]
fn on_one_core_each_post_wakes_the_proxy() {
    let core =
        (0..).find(|&core| rustix::thread::sched_getaffinity(None).unwrap().is_set(core)).unwrap();
    let mut pinned = Command::new("taskset");
    pinned
        .args(["-c", &core.to_string()])
        .arg(binary())
        .args("lat write -d soft0 --json".split(' '));
    assert!(column(&run(&mut pinned).success().json(), "doorbells")[0] > 500.0);
}

#[test]
fn no_wake_up_is_lost_when_both_sides_sleep_at_once() {
    for spin in [0, 3] {
        let rung = univerbs!("run @verbs-probe -d soft0 --spin {spin} -- wake-ups 30000").success();
        // With a spin, how often the proxy sleeps depends on the machine.
        let sleeps = rung.stdout.trim().parse::<u32>().unwrap();
        assert!(spin > 0 || sleeps > 1000, "the proxy hardly slept: {rung}");
    }
}

/// With room for only one CPU, TCG would drop the `lock` prefix, and the fences along with it.
#[test]
fn the_guests_atomics_are_atomic_towards_the_host() {
    univerbs!("run @verbs-probe -d soft0 -- atomics 30000").success();
}

#[test]
fn addresses_follow_the_ports_demand_for_a_grh_and_the_senders_header() {
    univerbs!("run @verbs-probe -d soft0 --guest process -- addresses").success();
}

pub fn processor_ticks(process: u32) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    stat.rsplit(") ")
        .next()
        .unwrap()
        .split(' ')
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<u64>().unwrap())
        .sum()
}

on_both_devices! {
    fn a_waiting_guest_and_its_proxy_use_no_processor(device) {
        // Under emulation the timer of a nested VM alone costs some.
        let guest = if device == "soft0" { "qemu" } else { "process" };
        let mut running = start!("run @verbs-probe -d {device} --guest {guest} -- idle");
        running.wait_for("ready");
        thread::sleep(Duration::from_millis(200));
        let used = || [running.id(), running.children()[0]].map(processor_ticks).iter().sum::<u64>();
        let before = used();
        thread::sleep(Duration::from_secs(2));
        assert!(used() - before < 10, "{} of 200 ticks", used() - before);
    }

    fn memory_across_the_pci_hole_and_above_four_gibibytes(device) {
        univerbs!("run @verbs-probe -d {device} --memory 4G -- high-memory").success();
    }
}
