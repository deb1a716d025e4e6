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
    for flags in ["", "--spin 0", "--memory 4G"] {
        let finished = univerbs!("run {} -d soft0 {flags}", hermit_os_image("threads")).success();
        assert_eq!(finished.stdout, "3 threads drew 300 different tickets on soft0\n");
    }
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
