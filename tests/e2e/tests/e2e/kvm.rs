//! Guests under Linux's KVM, where doorbells and interrupts bypass QEMU (ioeventfd and irqfd) and
//! the kernel supplies the APIC.

use std::process::Command;
use std::thread;

use harness::*;

use crate::conformance::assert_all_passed;
use crate::{BENCHMARKS, column, granting};

#[test]
#[ignore = "needs kvm"]
fn the_conformance_suite_passes() {
    assert_all_passed(univerbs!("run @conformance-guest {} --accel kvm", granting("soft0")));
}

/// The provider copies a message this small to the receive's address, as mlx5's does.
#[test]
#[ignore = "needs kvm"]
fn every_benchmark_verifies_its_traffic_on_a_provider_like_mlx5() {
    let provider = Awkward::new(Awkward::MLX5);
    for benchmark in BENCHMARKS {
        let line = format!("{benchmark} -s 8 -n 100 --verify --accel kvm --json");
        let report = run(&mut provider.command(&line)).success().json();
        assert!(report["accel"] == "kvm" && report["device"] == Awkward::DEVICE, "{report}");
        assert_eq!(column(&report, "iterations"), [100.0]);
    }
}

#[test]
#[ignore = "needs kvm"]
fn no_wake_up_is_lost_when_both_sides_sleep_at_once() {
    let finished =
        univerbs!("run @verbs-probe -d soft0 --accel kvm --spin 0 -- wake-ups 3000").success();
    let doorbells: u32 = finished.stdout.trim().parse().unwrap();
    assert!(doorbells > 100, "the proxy hardly slept: {finished}");
}

#[test]
#[ignore = "needs kvm"]
fn hermit_os_runs_threads() {
    let finished = univerbs!("run {} -d soft0 --accel kvm", hermit_os_image("threads")).success();
    assert_eq!(finished.stdout, "3 threads drew 300 different tickets on soft0\n");
}

/// Races between QEMU's start and the guest's show only now and then, and only on busy cores. So
/// more guests boot at once than the lab has cores. `UNIVERBS_KVM_BOOTS` asks for more boots.
#[test]
#[ignore = "needs kvm"]
fn every_boot_succeeds_under_load() {
    const AT_ONCE: usize = 4;
    let boots = std::env::var("UNIVERBS_KVM_BOOTS")
        .map_or(AT_ONCE, |count| count.parse().expect("UNIVERBS_KVM_BOOTS is a number"));
    let boot = |number| {
        let finished = univerbs!("run @hello -d soft0 --accel kvm --spin 0 -- {number}").success();
        assert_eq!((finished.stdout, &*finished.stderr), (format!("Hello, {number}\n"), ""));
    };
    thread::scope(|scope| {
        for first in 0..AT_ONCE {
            scope.spawn(move || (first..boots).step_by(AT_ONCE).for_each(boot));
        }
    });
}

/// Runs `univerbs LINE` in a mount namespace of its own, in which `replacement` covers `file`.
fn with_file_covered(file: &str, replacement: &str, line: &str) -> Finished {
    let mut shell = Command::new("unshare");
    shell.args(["--mount", "sh", "-ec", r#"mount --bind "$1" "$2"; shift 2; exec "$@""#, "sh"]);
    run(shell.args([replacement, file]).arg(binary()).args(command(line).get_args()))
}

#[test]
#[ignore = "needs kvm"]
fn kvm_is_the_default_unless_the_processor_cannot_virtualise() {
    assert!(univerbs!("doctor").stdout.contains("ok       accelerator: KVM"));
    let doctor = with_file_covered("/proc/cpuinfo", "/dev/null", "doctor");
    assert!(doctor.stdout.contains("under TCG, since the CPU has neither vmx nor svm"), "{doctor}");
    let result = with_file_covered("/proc/cpuinfo", "/dev/null", "lat write -d soft0 -n 5 --json");
    assert_eq!(result.success().json()["accel"], "tcg");
}

#[test]
#[ignore = "needs kvm"]
fn a_kvm_that_opens_and_does_not_work_is_named() {
    with_file_covered("/dev/kvm", "/dev/null", "run @hello -d soft0").fails(1, "use --accel tcg");
}
