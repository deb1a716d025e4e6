//! The service on a host HCA, where each guest has a worker process.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use harness::*;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::column;
use crate::misbehaviour::Rogue;

fn probe(service: &Service, arguments: &str) -> Running {
    start!("run @verbs-probe --guest process --proxy {} -- {arguments}", service.socket)
}

fn idle_guest(service: &Service) -> Running {
    let mut guest = probe(service, "idle");
    guest.wait_for("ready");
    guest
}

/// What the status says of the guest of `launcher`.
fn status_of(service: &Service, launcher: u32) -> Value {
    let status = service.status();
    let guest = status["guests"].as_array().unwrap().iter().find(|guest| guest["pid"] == launcher);
    guest.cloned().unwrap_or_default()
}

/// A guest that verifies its traffic until it is told to stop.
struct Bystander<'a>(Running, &'a Service);

impl<'a> Bystander<'a> {
    fn start(service: &'a Service) -> Self {
        let flags = "-s 40 -D 1000 -f 0 --verify --json --guest process";
        let bystander = Self(start!("bw send {flags} --proxy {}", service.socket), service);
        bystander.assert_it_goes_on();
        bystander
    }

    fn assert_it_goes_on(&self) {
        let count = || status_of(self.1, self.0.id())["traffic"]["completions"].as_u64();
        let before = count().unwrap_or(0);
        eventually("the bystander's traffic goes on", || count() > Some(before + 100));
    }

    fn assert_all_was_right(self) {
        self.0.signal(Signal::INT);
        assert!(column(&self.0.finish().fails(130, "").json(), "iterations")[0] > 0.0);
    }
}

#[test]
fn a_crash_of_the_provider_reaches_one_guest() {
    let awkward = Awkward::new(&format!("{},crash", Awkward::MLX5));
    let service = Service::on(&awkward, "");
    let bystander = Bystander::start(&service);
    probe(&service, &format!("register {}", Awkward::CRASH_BYTES))
        .finish()
        .fails(1, "the device is lost");
    eventually("the crash is logged", || service.process.stderr().contains("SIGSEGV"));
    bystander.assert_it_goes_on();
    bystander.assert_all_was_right();
    probe(&service, "one-of-each").finish().success();
}

#[test]
fn a_slow_verb_delays_one_guest() {
    let awkward = Awkward::new(&format!("{},slow", Awkward::MLX5));
    let mut service = Service::on(&awkward, "");
    let mut stalled = probe(&service, &format!("register {}", Awkward::SLOW_BYTES));
    service.process.wait_for("awkward0 stalls");
    let bystander = Bystander::start(&service);
    bystander.assert_all_was_right();
    assert!(!stalled.has_ended());
    awkward.resume();
    stalled.finish().success();
}

#[test]
fn a_shutdown_detaches_the_guests_and_does_not_wait_for_a_slow_verb() {
    let awkward = Awkward::new("slow");
    let mut service = Service::on(&awkward, "");
    let idle = idle_guest(&service);
    let stalled = probe(&service, &format!("register {}", Awkward::SLOW_BYTES));
    service.process.wait_for("awkward0 stalls");
    service.process.signal(Signal::TERM);
    service.process.finish().success();
    idle.finish().fails(1, "the device is lost: the proxy has shut down");
    stalled.finish().fails(1, "the device is lost");
    assert!(!Path::new(&service.socket).exists());
}

#[test]
fn workers_end_with_a_service_that_is_killed() {
    let awkward = Awkward::new("");
    let service = Service::on(&awkward, "");
    let guest = idle_guest(&service);
    service.process.signal(Signal::KILL);
    guest.finish().fails(1, "the device is lost");
}

/// The inodes of the guests' RAM files that `process` has mapped or open.
fn ram_files(process: u32) -> BTreeSet<u64> {
    let maps = fs::read_to_string(format!("/proc/{process}/maps")).unwrap();
    let mapped = maps.lines().filter(|line| line.contains("/memfd:ram"));
    let mapped = mapped.map(|line| line.split_whitespace().nth(4).unwrap().parse().unwrap());
    let open = fs::read_dir(format!("/proc/{process}/fd")).unwrap().filter_map(|entry| {
        let path = entry.ok()?.path();
        let is_ram = fs::read_link(&path).ok()?.to_str()?.contains("/memfd:ram");
        is_ram.then(|| fs::metadata(path).unwrap().ino())
    });
    mapped.chain(open).collect()
}

fn assert_each_guest_has_a_confined_worker_of_its_own(service: Service) {
    let guests = [(); 2].map(|()| Rogue::new(&service.socket));
    let status = service.status();
    let workers =
        [0, 1].map(|index| status["guests"][index]["worker_pid"].as_u64().unwrap() as u32);
    for (worker, Rogue { guest, .. }) in workers.into_iter().zip(&guests) {
        assert_eq!(ram_files(worker), [guest.ram.metadata().unwrap().ino()].into());
        // The supervisor's filter is inherited, and the worker adds a narrower one.
        let filters = |process: u32| {
            let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
            let count = status.lines().find_map(|line| line.strip_prefix("Seccomp_filters:"));
            count.unwrap().trim().parse::<u32>().unwrap()
        };
        assert_eq!(filters(worker), filters(std::process::id()) + 2);
    }
    assert_eq!(ram_files(service.process.id()), [].into());
    assert_eq!(status["guests"][1]["objects"]["qp"], 1);

    let bystander = Bystander::start(&service);
    kill_process(Pid::from_raw(workers[0] as i32).unwrap(), Signal::KILL).unwrap();
    eventually("its guest is gone", || service.status()["guests"][0]["id"] == 2);
    bystander.assert_it_goes_on();
    bystander.assert_all_was_right();
}

#[test]
fn a_worker_maps_its_own_guests_ram_and_no_other() {
    assert_each_guest_has_a_confined_worker_of_its_own(Service::on(&Awkward::new(""), ""));
}

#[test]
#[ignore = "needs rxe"]
fn a_worker_on_rxe_maps_its_own_guests_ram_and_no_other() {
    assert_each_guest_has_a_confined_worker_of_its_own(Service::start("-d rxe0"));
}

#[test]
fn a_worker_keeps_the_quotas() {
    let awkward = Awkward::new("");
    let service = Service::on(&awkward, "--max-registered-bytes 1M");
    probe(&service, "register 1048577").finish().fails(1, "--max-registered-bytes");
    probe(&service, "register 4096").finish().success();
}

#[test]
fn a_region_that_cannot_be_deregistered_does_not_keep_the_guests_ram() {
    let awkward = Awkward::new("stuck");
    let service = Service::on(&awkward, "");
    let before = service.holdings();
    probe(&service, &format!("register {}", Awkward::STUCK_BYTES)).finish().success();
    assert_eq!(service.holdings(), before);
}

const GONE: &str = "awkward0 is gone from the host";

#[test]
fn an_idle_service_says_that_its_device_is_gone() {
    let awkward = Awkward::new("removal");
    let service = Service::on(&awkward, "");
    assert_eq!(service.status()["device_gone"], false);
    awkward.remove();
    eventually("the status says so", || service.status()["device_gone"] == true);
    let status = univerbs!("proxy --socket {} --status", service.socket).success();
    assert!(status.stdout.contains("the device is gone"), "{status}");
    probe(&service, "idle").finish().fails(1, GONE);
}

#[test]
fn sleeping_and_busy_guests_are_told_that_their_device_is_gone() {
    let awkward = Awkward::new("removal");
    let service = Service::on(&awkward, "");
    let (idle, Bystander(busy, _)) = (idle_guest(&service), Bystander::start(&service));
    awkward.remove();
    for guest in [idle, busy] {
        guest.finish().fails(1, GONE);
    }
    eventually("no worker is left to spin", || service.process.children().is_empty());
}
