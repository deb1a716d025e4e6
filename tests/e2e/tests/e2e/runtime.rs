//! hermit-app, in both kinds of guest.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use harness::*;
use rustix::process::Signal;

use crate::on_both_devices;

#[test]
fn arguments_arrive_as_they_were_typed() {
    let words = ["", "two words", "a,b=c", "\"quoted\"", "--flag", "größe\n"];
    for guest in GUEST_KINDS {
        let echoed =
            run(command(&format!("run @runtime-probe --guest {guest} -- echo")).args(words));
        assert_eq!(echoed.success().stdout, words.join("\0") + "\0");
    }
}

#[test]
fn the_status_and_both_streams_come_through_whole() {
    for guest in GUEST_KINDS {
        univerbs!("run @runtime-probe --guest {guest} -- exit 42").fails(42, "");
        let counted = univerbs!("run @runtime-probe --guest {guest} -- count").success();
        let lines = |on_stderr| {
            (0..5000)
                .filter(|number| (number % 3 == 0) == on_stderr)
                .map(|number| format!("{number}\n"))
                .collect::<String>()
        };
        assert!(counted.stdout == lines(false) && counted.stderr == lines(true));
    }
}

#[test]
fn the_heap_and_the_memory_functions_work_up_to_six_gibibytes() {
    for guest in GUEST_KINDS {
        for (request, memory) in [("copies", "32M"), ("heap", "32M"), ("six-gib", "6G")] {
            univerbs!("run @runtime-probe --guest {guest} --memory {memory} -- {request}")
                .success();
        }
    }
}

on_both_devices! {
    fn statics_stacks_and_code_can_be_registered(device) {
        for guest in GUEST_KINDS {
            univerbs!("run @runtime-probe -d {device} --guest {guest} -- register").success();
        }
    }
}

#[test]
fn a_c_object_has_its_constructors_destructors_and_thread_local_variables() {
    for guest in GUEST_KINDS {
        let finished = univerbs!("run @c-probe --guest {guest} --cpus 2").success();
        assert_eq!(finished.stdout, "1\n2\n3\nmain\n4\n5\n");
    }
}

#[test]
fn every_failure_prints_its_cause_and_gives_status_1() {
    for guest in GUEST_KINDS {
        for (failure, cause) in [
            ("panic", "the answer is 42"),
            ("panic-twice", "failed again"),
            ("overflow-stack", "stack overflow"),
            ("exhaust-heap", "raise --memory"),
            ("write-null", "accessing 0x0"),
            ("write-code", "page fault"),
            ("write-non-canonical", "general protection fault"),
            ("invalid-instruction", "invalid instruction"),
            ("divide-by-zero", "division error"),
        ] {
            univerbs!("run @runtime-probe --guest {guest} -- {failure}").fails(1, cause);
        }
    }
}

#[test]
fn the_clock_is_within_two_percent_of_the_hosts() {
    for guest in GUEST_KINDS {
        let mut child = command(&format!("run @runtime-probe --guest {guest} -- clock"))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let began = Instant::now();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let readings: Vec<(f64, f64)> = lines
            .map(|line| (line.unwrap().parse().unwrap(), began.elapsed().as_secs_f64()))
            .collect();
        assert!(child.wait().unwrap().success());
        // A line can only be late, so the promptest of each third is the truest.
        let promptest = |part: &[(f64, f64)]| {
            *part.iter().min_by(|a, b| (a.1 - a.0).total_cmp(&(b.1 - b.0))).unwrap()
        };
        let (first, last) = (promptest(&readings[..50]), promptest(&readings[100..]));
        let rate = (last.0 - first.0) / (last.1 - first.1);
        assert!((rate - 1.0).abs() < 0.02, "{guest}: the guest's second is {rate} of the host's");
    }
}

#[test]
fn no_signal_leaves_a_guest_or_a_file_behind() {
    let user = OrdinaryUser::default();
    let (program, probe) = (user.install(binary()), user.install(image("runtime-probe")));
    for (request, signal) in
        [("wait-for-stop", Signal::INT), ("hang", Signal::TERM), ("hang", Signal::KILL)]
    {
        let mut running =
            spawn(user.command(&program).arg("run").arg(&probe).args(["--", request]));
        running.wait_for("ready");
        let [qemu] = running.children()[..] else { panic!("there is one QEMU") };
        running.signal(signal);
        let finished = running.finish();
        assert_eq!(finished.stdout.contains("stopped in order"), signal == Signal::INT);
        assert_eq!(finished.status.code(), (signal == Signal::INT).then_some(130));
        eventually("QEMU has ended", || !Path::new(&format!("/proc/{qemu}/exe")).exists());
        assert_eq!(user.home().read_dir().unwrap().count(), 2);
    }
}
