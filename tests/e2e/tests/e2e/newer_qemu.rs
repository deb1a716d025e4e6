//! QEMU 10 or later. The other tests use whichever QEMU the distribution has.

use std::process::Command;

use harness::*;

use crate::conformance::assert_all_passed;
use crate::{BENCHMARKS, granting};

fn on_newer_qemu(line: &str) -> Finished {
    let directory = run(&mut Command::new(workspace().join("qemu/newer-qemu"))).success().stdout;
    run(command(line).env("PATH", path_with(directory.trim_end().as_ref())))
}

#[test]
fn the_conformance_suite_passes() {
    let doctor = on_newer_qemu("doctor").success();
    let version = doctor.stdout.split_once("QEMU emulator version ").unwrap().1;
    assert!(version.split('.').next().unwrap().parse::<u32>().unwrap() >= 10, "{doctor}");
    assert_all_passed(on_newer_qemu(&format!("run @conformance-guest {}", granting("soft0"))));
}

#[test]
fn every_benchmark_verifies_its_traffic() {
    for benchmark in BENCHMARKS {
        let finished = on_newer_qemu(&format!("{benchmark} -d soft0 -n 50 --verify --spin 0"));
        let finished = finished.success();
        assert!(crate::remarks(&finished).is_empty(), "QEMU has something to say: {finished}");
    }
}

#[test]
fn a_linux_program_boots() {
    let finished = on_newer_qemu("run -d soft0 ibv_devinfo").success();
    assert!(finished.stdout.contains("PORT_ACTIVE") && finished.stderr.is_empty(), "{finished}");
}

#[test]
fn hermit_os_runs_threads() {
    let finished = on_newer_qemu(&format!("run {} -d soft0", hermit_os_image("threads"))).success();
    assert_eq!(finished.stdout, "3 threads drew 300 different tickets on soft0\n");
}
