//! QEMU when it is missing, unfit, stopped or killed.

use std::fs;
use std::path::Path;
use std::process::Command;

use harness::*;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// Answers as a QEMU does that was built with few machines and devices.
const REDUCED_QEMU: &str = r#"case $1 in
    --version) echo 'QEMU emulator version 9.1.0' ;;
    -machine) echo 'q35  Standard PC' ;;
    -device) echo 'name "virtio-net-pci", bus PCI' ;;
    *) echo 'qemu-kvm: unsupported machine type' >&2; exit 1 ;;
esac"#;

fn install_script(path: &Path, script: &str) {
    let source = tempfile::NamedTempFile::new().unwrap();
    fs::write(&source, format!("#!/bin/sh\n{script}\n")).unwrap();
    // A file that this process has written could not be executed while another test is forking.
    run(Command::new("install").arg("-D").args([source.path(), path])).success();
}

/// Runs `univerbs LINE` with `script` in the place of QEMU.
fn with_stand_in(script: &str, line: &str) -> Finished {
    let directory = TempDir::new().unwrap();
    install_script(&directory.path().join("qemu-system-x86_64"), script);
    run(command(line).env("PATH", path_with(directory.path())))
}

#[test]
fn a_missing_qemu_is_named() {
    run(command("lat write -d soft0").env("PATH", "/nonexistent"))
        .fails(1, "apt install qemu-system-x86");
    let doctor = run(command("doctor").env("PATH", "/nonexistent")).fails(1, "");
    assert!(
        doctor.stdout.contains("FAULT    QEMU") && doctor.stdout.contains("remedy: install QEMU")
    );
}

#[test]
fn a_qemu_without_our_devices_is_named() {
    let cause = "is built without microvm and ivshmem-doorbell";
    with_stand_in(REDUCED_QEMU, "run @hello -d soft0").fails(1, cause);
    let doctor = with_stand_in(REDUCED_QEMU, "doctor").fails(1, "");
    assert!(doctor.stdout.contains(cause), "{doctor}");
}

/// It needs no KVM, only the lab's file system, whose changes are thrown away.
#[test]
#[ignore = "needs kvm"]
fn red_hats_qemu_is_found_off_the_path() {
    assert!(in_lab(), "this test writes to /usr/libexec");
    install_script(Path::new("/usr/libexec/qemu-kvm"), REDUCED_QEMU);
    run(command("run @hello -d soft0").env("PATH", "/nonexistent"))
        .fails(1, "/usr/libexec/qemu-kvm is built without microvm");
}

#[test]
fn a_vm_that_crashes() {
    univerbs!("run @runtime-probe -- triple-fault").fails(1, "the VM crashed");
}

/// A KVM that cannot run the guest leaves the VM paused, as `-S` does.
#[test]
fn a_vm_that_stops() {
    with_stand_in(r#"PATH=${PATH#*:} exec qemu-system-x86_64 -S "$@""#, "run @hello")
        .fails(1, "the VM stopped");
}

/// Which of the two happens depends on this machine's /dev/kvm.
#[test]
fn kvm_runs_the_guest_or_says_why_not() {
    let finished = univerbs!("run @hello --accel kvm");
    if finished.stdout != "Hello, unikernel\n" {
        finished.fails(1, "--accel tcg");
    }
}

#[test]
fn a_signal_that_ends_a_guest_is_named() {
    for guest in GUEST_KINDS {
        for (signal, name) in [
            (Signal::TERM, "SIGTERM"),
            (Signal::HUP, "SIGHUP"),
            (Signal::INT, "SIGINT"),
            (Signal::KILL, "SIGKILL"),
        ] {
            let line = command(&format!("run @runtime-probe -d soft0 --guest {guest} -- hang"));
            // If the tests run under `nohup`, the guest would inherit that SIGHUP is ignored.
            let mut env = Command::new("env");
            let mut running =
                spawn(env.arg("--default-signal").arg(binary()).args(line.get_args()));
            running.wait_for("ready");
            kill_process(Pid::from_raw(running.children()[0] as i32).unwrap(), signal).unwrap();
            let finished = running.finish().fails(1, name);
            assert!(!finished.stderr.contains("triple fault"), "{finished}");
        }
    }
}
