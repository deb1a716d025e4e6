//! Threads that share verbs objects. The checks are in the image `sharing-probe`.

use harness::*;
use rustix::process::Signal;

const TRAFFIC: &str = "own-queues post-and-poll one-qp take-turns one-srq futures";
const CONTROL: &str = "resize reset drop";

fn passes(flags: &str, rounds: u32, checks: &str) {
    let finished = univerbs!("run @sharing-probe {flags} -- {rounds} {checks}").success();
    let expected: String = checks.split(' ').map(|check| format!("{check} passed\n")).collect();
    assert_eq!(finished.stdout, expected);
}

/// With `--spin 0`, every wait of the guest and of the proxy is a sleep.
fn stress(flags: &str, rounds: u32) {
    passes(&format!("{flags} --cpus 4 --spin 0"), rounds, &format!("{TRAFFIC} {CONTROL}"));
}

#[test]
fn four_processors_lose_no_wake_up_and_no_completion_under_tcg() {
    stress("-d soft0 --accel tcg", 1000);
}

#[test]
#[ignore = "needs kvm"]
fn four_processors_lose_no_wake_up_and_no_completion_under_kvm() {
    stress("-d soft0 --accel kvm", 32);
}

/// It has enough rounds for a lock to pass its bias from one thread to another.
#[test]
fn a_process_loses_no_wake_up_and_no_completion() {
    stress("-d soft0 --guest process", 5000);
}

#[test]
#[ignore = "needs rxe"]
fn a_process_loses_no_wake_up_and_no_completion_on_rxe() {
    stress("-d rxe0 --guest process", 100);
}

/// There a thread can be preempted while it holds a lock that the next one needs.
#[test]
fn threads_share_queues_on_one_processor() {
    passes("-d soft0 --cpus 1 --spin 0", 300, &format!("{TRAFFIC} {CONTROL}"));
}

/// Posts leave out the fence only while the proxy spins for at least 100 µs.
#[test]
fn threads_share_queues_while_the_proxy_spins() {
    passes("-d soft0 --guest process --cpus 4 --spin 150", 1000, TRAFFIC);
}

#[test]
fn threads_share_queues_on_the_hypercall_path() {
    passes("-d soft0 --guest process --cpus 4 --spin 0 --data-path hypercall", 100, TRAFFIC);
}

#[test]
fn each_thread_opens_one_ring() {
    for guest in GUEST_KINDS {
        passes(&format!("-d soft0 --guest {guest} --cpus 2 --spin 0"), 20, "rings");
    }
}

#[test]
fn posts_and_polls_go_on_while_another_thread_waits_for_a_hypercall() {
    for guest in GUEST_KINDS {
        let service = Service::start("-d soft0");
        let socket = &service.socket;
        let mut running =
            start!("run @sharing-probe --proxy {socket} --guest {guest} -- 0 slow-call");
        running.wait_for("ready");
        service.process.signal(Signal::STOP);
        running.wait_for("posted");
        service.process.signal(Signal::CONT);
        running.finish().success();
    }
}
