//! The launcher under a shell's job control and resource limits.

use std::fs::{self, File};
use std::process::Command;
use std::thread;
use std::time::Duration;

use harness::*;
use rustix::process::Signal;

fn is_stopped(process: u32) -> bool {
    fs::read_to_string(format!("/proc/{process}/status")).unwrap().contains("T (stopped)")
}

#[test]
fn guests_stop_with_the_launcher_and_their_clocks_stand_still() {
    for guest in GUEST_KINDS {
        let mut running = start!("run @runtime-probe -d soft0 --guest {guest} -- longest-gap");
        running.wait_for("ready");
        let job = [running.id(), running.children()[0]];
        running.signal(Signal::TSTP);
        eventually("the whole job is stopped", || job.into_iter().all(is_stopped));
        thread::sleep(Duration::from_secs(6));
        running.signal(Signal::CONT);
        eventually("the whole job runs", || !job.into_iter().any(is_stopped));
        running.signal(Signal::INT);
        let finished = running.finish().fails(130, "");
        let seconds: u64 = finished.stdout.lines().last().unwrap().parse().unwrap();
        assert!(seconds < 5, "{finished}");
    }
}

#[test]
fn libc_reads_a_unikernels_clocks_with_no_system_call_also_after_a_stop() {
    for flags in [&[][..], &["-static-pie"]] {
        let program = plain_c_program("unikernel", flags);
        let mut running = start!("run -d soft0 --trace {program} -- clocks");
        running.wait_for("ready");
        running.signal(Signal::TSTP);
        eventually("the launcher is stopped", || is_stopped(running.id()));
        thread::sleep(Duration::from_millis(500));
        running.signal(Signal::CONT);
        running.signal(Signal::INT);
        let finished = running.finish();
        assert_eq!(finished.stdout.matches(" agrees\n").count(), 9, "{finished}");
        // The program makes two calls around each reading, and libc one for each clock of CPU time.
        assert_eq!(finished.stderr.matches(": clock_gettime(").count(), 2 * 9 + 2, "{finished}");
        assert!(!finished.stderr.contains(": gettimeofday("), "{finished}");
    }
}

#[test]
fn a_stop_during_the_attach_does_no_harm() {
    let service = Service::start("-d soft0");
    service.process.signal(Signal::STOP);
    let running = start!("run @hello --guest process --proxy {}", service.socket);
    let call = || fs::read_to_string(format!("/proc/{}/wchan", running.id())).unwrap();
    eventually("it waits for the proxy's answer", || call().contains("wait_for_more_packets"));
    running.signal(Signal::STOP);
    eventually("it is stopped", || is_stopped(running.id()));
    running.signal(Signal::CONT);
    service.process.signal(Signal::CONT);
    running.finish().success();
}

fn with_limit(limit: &str, line: &str) -> Finished {
    run(Command::new("prlimit").arg(limit).arg(binary()).args(command(line).get_args()))
}

#[test]
fn a_limit_on_the_size_of_files_is_named() {
    for bytes in [1 << 16, 1 << 24] {
        with_limit(&format!("--fsize={bytes}"), "lat write -d soft0").fails(1, "`ulimit -f`");
    }
}

#[test]
fn a_limit_on_open_files_is_named_wherever_it_is_met() {
    for guest in GUEST_KINDS {
        let line = format!("lat write -n 5 -d soft0 --guest {guest}");
        let runs = (5..100).map(|files| with_limit(&format!("--nofile={files}"), &line));
        let failures = runs.take_while(|finished| !finished.status.success());
        let named: Vec<_> = failures.map(|finished| finished.fails(1, "`ulimit -n`")).collect();
        assert!((10..90).contains(&named.len()), "{} limits were too low", named.len());
    }
}

#[test]
fn a_failure_keeps_its_status_when_its_message_cannot_be_written() {
    for (line, status) in [
        ("lat write -d mlx9_9", 2),
        ("lat write --no-such-flag", 2),
        ("run @hello --proxy /nonexistent", 1),
        ("run @runtime-probe -d soft0 -- triple-fault", 1),
        ("plot /nonexistent", 2),
    ] {
        let full = File::options().write(true).open("/dev/full").unwrap();
        assert_eq!(command(line).stderr(full).status().unwrap().code(), Some(status), "{line}");
    }
}
