//! hermit-app's threads, on one processor and on several. The checks are in `thread-probe`.

use std::fs;
use std::time::Duration;

use harness::*;

/// A process guest, and virtual machines with one processor and with more than CI has cores.
const MACHINES: [&str; 3] = ["--guest process --cpus 2", "--cpus 1", "--cpus 4"];

const LIFETIME: &str = "join locals reuse";
const LOCKS: &str = "mutex condvar timeouts heap";
const PREEMPTION: &str = "preemption registers";

#[track_caller]
fn assert_pass(flags: &str, checks: &str) {
    let finished = univerbs!("run @thread-probe -d soft0 {flags} -- {checks}").success();
    let passed: String = checks.split(' ').map(|check| format!("{check} passed\n")).collect();
    assert_eq!(finished.stdout, passed);
}

#[test]
fn threads_start_end_and_have_their_own_storage() {
    MACHINES.iter().for_each(|machine| assert_pass(machine, LIFETIME));
}

#[test]
fn locks_exclude_and_wake() {
    MACHINES.iter().for_each(|machine| assert_pass(machine, LOCKS));
}

#[test]
fn threads_that_never_block_are_preempted_and_keep_their_registers() {
    MACHINES.iter().for_each(|machine| assert_pass(machine, PREEMPTION));
}

#[test]
fn every_thread_can_sleep_for_its_completions() {
    MACHINES.iter().for_each(|machine| assert_pass(&format!("{machine} --spin 0"), "sleepers"));
}

#[test]
fn too_many_threads_or_too_large_a_stack_give_errors() {
    assert_pass("--guest process --memory 512M", "limits");
    assert_pass("--cpus 2 --memory 512M", "limits");
}

#[test]
fn every_processor_up_to_64_runs_a_thread() {
    for cpus in [1, 3, 64] {
        let finished = univerbs!("run @thread-probe --cpus {cpus} -- count processors").success();
        assert_eq!(
            finished.stdout,
            format!("{cpus} processors\ncount passed\nprocessors passed\n")
        );
    }
    for cpus in [0, 65] {
        univerbs!("run @thread-probe --cpus {cpus}").fails(2, "1..=64");
    }
}

#[test]
fn the_lines_of_different_threads_do_not_mix() {
    let line = |index| format!("{index:-<300}{index:->300}");
    let expected: Vec<_> = (0..8).flat_map(|index| vec![line(index); 50]).collect();
    for machine in MACHINES {
        let finished = univerbs!("run @thread-probe {machine} -- print").success();
        let mut lines: Vec<_> = finished.stdout.lines().collect();
        assert_eq!(lines.pop(), Some("print passed"));
        lines.sort_unstable();
        assert!(lines == expected, "{finished}");
    }
}

#[test]
fn any_thread_can_end_the_guest_while_the_others_spin() {
    for machine in MACHINES {
        for (failure, cause) in [
            ("panic", "the answer is 42"),
            ("panic-everywhere", "the answer is 42"),
            ("panic-in-print", "in the midst of it"),
            ("overflow-stack", "stack overflow in a thread"),
            ("write-null", "accessing 0x0"),
        ] {
            let failed = univerbs!("run @thread-probe {machine} -- {failure}").fails(1, cause);
            assert_eq!(failed.stderr.matches(cause).count(), 1, "{failed}");
        }
        univerbs!("run @thread-probe {machine} -- exit").fails(42, "");
        assert_pass(machine, "return-from-main");
    }
}

/// Whether any thread of a process is running or could run. Load on the host does not hide that.
fn has_runnable_thread(process: u32) -> bool {
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten();
    threads
        .filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok())
        .any(|status| status.contains("State:\tR"))
}

#[test]
fn threads_that_wait_for_a_mutex_use_no_processor() {
    for machine in MACHINES {
        let mut running = start!("run @thread-probe {machine} -- blocked");
        running.wait_for("ready");
        let [guest] = running.children()[..] else { panic!("there is one guest") };
        let stays_asleep = |_| {
            std::thread::sleep(Duration::from_millis(10));
            !has_runnable_thread(guest)
        };
        eventually("the guest sleeps", || (0..20).all(stays_asleep));
        assert!(!running.has_ended());
    }
}

#[test]
#[ignore = "needs kvm"]
fn threads_work_under_kvm() {
    let checks = format!("processors join locals {LOCKS} {PREEMPTION} sleepers");
    assert_pass("--accel kvm --cpus 4 --spin 0", &checks);
    univerbs!("run @thread-probe -d soft0 --accel kvm --cpus 2 -- overflow-stack")
        .fails(1, "stack overflow in a thread");
}
