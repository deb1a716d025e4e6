//! rdma-core's own Python tests, on soft0.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use harness::*;

/// On Soft-RoCE, 86 pass, and 10 more once they have an address.
const PASSING_ON_RXE: usize = 96;

#[test]
fn rdma_cores_tests_pass_or_skip_for_a_documented_reason() {
    let root = run(&mut Command::new(workspace().join("tests/unpack-pyverbs"))).success().stdout;
    let directory = format!("{}/usr/share/doc/rdma-core/tests", root.trim_end());
    let modules = fs::read_dir(&directory).unwrap().filter_map(|entry| {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let names_a_vendor = ["mlx5", "efa", "cuda"].iter().any(|vendor| name.contains(vendor));
        let module = name.strip_suffix(".py").filter(|name| name.starts_with("test_"))?;
        (!names_a_vendor).then(|| format!("tests.{module}"))
    });

    // The tests of rdma_cm take their address from the interface that sysfs names for the device.
    let network = PrivateNetwork::default();
    let sysfs =
        "mount -t tmpfs class /sys/class; mkdir -p /sys/class/infiniband/soft0/device/net/lo";
    run(&mut network.enter(Command::new("sh").args(["-ec", sysfs]))).success();

    let mut python = command("run --guest process -d soft0 -- /usr/bin/python3 -B");
    python.arg(format!("{directory}/run_tests.py")).args(["--dev", "soft0", "-v"]).args(modules);
    python.env("PYTHONPATH", format!("{}/usr/lib/python3/dist-packages", root.trim_end()));
    let report = run(&mut network.enter(&python)).success().stderr;

    let passed = report.lines().filter(|line| line.ends_with("... ok") || *line == "ok").count();
    assert!(passed >= PASSING_ON_RXE, "{passed} passed:\n{report}");
    let manual = fs::read_to_string(workspace().join("docs/linux-programs.md")).unwrap();
    let reasons = report.lines().filter_map(|line| Some(line.split_once("skipped '")?.1));
    let documented: Vec<_> =
        manual.rsplit("\n## ").next().unwrap().split('"').skip(1).step_by(2).collect();
    let is_undocumented = |reason: &&str| !documented.iter().any(|words| reason.contains(words));
    assert_eq!(reasons.filter(is_undocumented).collect::<BTreeSet<_>>(), BTreeSet::new());
}
