//! Our libibverbs and librdmacm, and `univerbs run` with a Linux program as a process.

use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::{fs, io};

use harness::*;
use rustix::process::Signal;

const PROCESS: &str = "run --guest process -d soft0";

#[track_caller]
fn all_pass(program: Finished) -> Finished {
    assert!(program.stdout.ends_with("all passed\n"), "{program}");
    program.success()
}

fn shell(script: &str) -> Command {
    let mut command = command(&format!("{PROCESS} sh -- -c"));
    command.arg(script);
    command
}

#[test]
fn the_verbs_keep_their_promises() {
    all_pass(univerbs!("{PROCESS} {}", c_program("verbs")));
}

#[test]
#[ignore = "needs rxe"]
fn the_verbs_keep_the_same_promises_as_the_stock_ones_on_rxe() {
    let (program, rereg) = (c_program("verbs"), "a_changed_region_keeps_its_keys");
    all_pass(run(Command::new(&program).arg(rereg)));
    let windows = "a_type_1_window_moves_with_each_bind";
    all_pass(univerbs!("run --guest process -d rxe0 {program} -- {rereg} {windows}"));
}

#[test]
fn the_static_library_needs_no_other() {
    let program = c_program_on_static_library("verbs");
    let libraries = run(Command::new("ldd").arg(&program)).success().stdout;
    assert!(!libraries.contains("ibverbs") && !libraries.contains("rdmacm"), "{libraries}");
    all_pass(run(&mut shell(&format!("unset LD_PRELOAD LD_LIBRARY_PATH; exec {program}"))));
}

#[test]
fn registering_loses_no_byte() {
    let program = all_pass(univerbs!("{PROCESS} {}", c_program("memory")));
    for reason in ["is in a shared mapping", "is read-only"] {
        assert!(program.stderr.contains(reason), "{program}");
    }
}

#[test]
fn streams_and_statuses_pass_through() {
    let (input, mut feed) = io::pipe().unwrap();
    io::Write::write_all(&mut feed, b"in\xff").unwrap();
    drop(feed);
    let mut cat = shell("cat; echo err >&2; exit 42");
    let output = cat.stdin(input).stdout(Stdio::piped()).output().unwrap();
    assert_eq!((&*output.stdout, &*output.stderr), (&b"in\xff"[..], &b"err\n"[..]));
    assert_eq!(output.status.code(), Some(42));

    run(&mut shell("kill -SEGV $$")).fails(139, "sh was killed by SIGSEGV");
    let flags = "--listen 127.0.0.1:1 --connect 127.0.0.1:1";
    assert_eq!(univerbs!("{PROCESS} {flags} -- echo -n word").success().stdout, "word");
}

#[test]
fn signals_pass_through() {
    for (signal, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::USR1, "USR1")] {
        let script = format!("trap 'exit 7' {name}; echo ready; while :; do sleep 0.01; done");
        let mut program = spawn(&mut shell(&script));
        program.wait_for("ready");
        program.signal(signal);
        program.finish().fails(7, "");
    }
}

#[test]
fn a_program_that_cannot_start_is_named() {
    let script = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    fs::write(&script, "#!/bin/sh\nibv_devices\n").unwrap();
    univerbs!("{PROCESS} {}", script.display()).fails(2, "Permission denied");
    fs::set_permissions(&script, PermissionsExt::from_mode(0o700)).unwrap();
    assert!(univerbs!("{PROCESS} {}", script.display()).success().stdout.contains("soft0"));
    univerbs!("{PROCESS} no-such-program").fails(2, "no-such-program");
}

#[test]
fn a_program_ends_when_its_proxy_dies() {
    for wait in ["", "-e"] {
        let (service, network) = (Service::start("-d soft0"), PrivateNetwork::default());
        let start = |host| {
            let socket = &service.socket;
            let program = format!("ibv_rc_pingpong -- -n 2000000000 {wait} {host}");
            let line = format!("run --guest process --proxy {socket} {program}");
            spawn(&mut network.enter(&command(&line)))
        };
        let server = start("");
        eventually("the server listens", || network.has_tcp_listener());
        let client = start("127.0.0.1");
        eventually("traffic flows", || {
            service.status()["guests"][1]["traffic"]["sends"].as_u64() > Some(1)
        });
        service.process.signal(Signal::KILL);
        for end in [server, client] {
            end.finish().fails(1, "the proxy has died");
        }
    }
}
