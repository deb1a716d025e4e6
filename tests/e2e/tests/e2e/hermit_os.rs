//! The same library inside Hermit OS.

use harness::*;

use crate::benchmarks::verify_every_size;
use crate::conformance::assert_all_passed;
use crate::{BENCHMARKS, granting, on_both_devices};

on_both_devices! {
    fn the_conformance_suite_passes(device) {
        assert_all_passed(univerbs!("run {} {}", hermit_os_image("conformance"), granting(device)));
    }

    fn latency_verifies_at_every_size(device) {
        let flags = format!("-d {device} --image {}", hermit_os_image("latency"));
        let count = if device == "soft0" { 4 } else { 1 };
        BENCHMARKS[..count].iter().for_each(|benchmark| verify_every_size(benchmark, &flags));
    }
}

/// Without a spin, every wait is a sleep. With 4 GiB, the heap crosses the PCI hole.
#[test]
fn threads_share_the_device() {
    for flags in ["", "--spin 0", "--memory 4G", "--cpus 3"] {
        let finished = univerbs!("run {} -d soft0 {flags}", hermit_os_image("threads")).success();
        assert_eq!(finished.stdout, "3 threads drew 300 different tickets on soft0\n");
    }
}

#[track_caller]
fn assert_uses_processors(cpus: u32, flags: &str) {
    let image = hermit_os_image("processors");
    let finished = univerbs!("run {image} -d soft0 --cpus {cpus} {flags}").success();
    assert_eq!(finished.stdout, format!("threads ran on {cpus} of {cpus} processors\n"));
}

#[test]
fn threads_run_and_sleep_on_every_processor() {
    for (cpus, flags) in [(1, "--spin 0"), (2, ""), (3, "--spin 0")] {
        assert_uses_processors(cpus, flags);
    }
}

/// Under KVM the kernel uses the x2APIC, which is reached in another way.
#[test]
#[ignore = "needs kvm"]
fn threads_run_and_sleep_on_every_processor_under_kvm() {
    assert_uses_processors(2, "--accel kvm --spin 0");
}

#[test]
fn arguments_failures_and_refusals_come_through() {
    let (image, awkward) = (hermit_os_image("conformance"), "it's a,b \"c\"");
    let failed = run(command(&format!("run {image} -d soft0 --")).arg(awkward));
    assert!(
        !failed.status.success() && failed.stdout.contains(&format!("no test matches {awkward:?}")),
        "{failed}"
    );
    univerbs!("run {image} --guest process").fails(2, "needs QEMU");
    univerbs!("run {image} --memory 16M").fails(2, "too little memory");
    univerbs!("run {image} -- {}", "x".repeat(5000)).fails(2, "the limit is");
}
