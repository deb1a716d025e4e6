//! Linux programs as unikernels: loading them, their system calls, and how they end.

use std::collections::BTreeSet;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::process::Command;

use harness::*;
use kernel_verbs_abi::command::Hello;
use kernel_verbs_abi::sleep::{Activity, Sleeper};
use kernel_verbs_abi::{Handle, VERSION};
use rustix::net::{self, AddressFamily, SocketType};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::granting;

pub fn probe() -> String {
    plain_c_program("unikernel", &[])
}

/// Runs the checker on Linux and as a unikernel, and compares them. Returns the unikernel's run.
#[track_caller]
fn same_as_on_linux(program: &str, flags: &str) -> Finished {
    // A port that is bound and does not listen refuses connections, and nobody else can take it.
    let dead = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::bind(&dead, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let dead = SocketAddr::try_from(net::getsockname(&dead).unwrap()).unwrap();
    let run_alone = |command: &mut Command, port: u16| {
        let directory = TempDir::new().unwrap();
        run(command.args([port, dead.port()].map(|port| port.to_string())).current_dir(&directory))
    };

    let native = run_alone(&mut Command::new(program), free_port()).success();
    assert!(native.stdout.ends_with("done\n") && !native.stdout.contains("IS FALSE"), "{native}");
    let own = SocketAddr::new(dead.ip(), free_port());
    let grants = format!("--dir-rw . --listen {own} --connect {own} --connect {dead}");
    let line = format!("run -d soft0 {flags} {grants} {program} --");
    let guest = run_alone(&mut command(&line), own.port()).success();
    for (on_linux, in_the_guest) in native.stdout.lines().zip(guest.stdout.lines()) {
        assert_eq!(in_the_guest, on_linux);
    }
    assert_eq!(guest.stdout.len(), native.stdout.len());
    guest
}

/// The names of the system calls in the lines of `--trace`.
fn traced_calls(trace: &str) -> impl Iterator<Item = &str> {
    let calls = trace.lines().filter_map(|line| line.strip_prefix("trace: thread "));
    calls.filter_map(|line| line.split_once(": ")?.1.split('(').next())
}

/// The names that follow `__NR_` in the source under `directory`.
fn calls_named_in(directory: &Path) -> BTreeSet<String> {
    let found = run(Command::new("grep").args(["-rhoP", r"__NR_\K\w+"]).arg(directory));
    found.success().stdout.lines().map(String::from).collect()
}

#[test]
fn every_served_call_is_checked_and_does_as_on_linux() {
    let program = plain_c_program("system_calls", &[]);
    let checker = same_as_on_linux(&program, "--cpus 2 --trace");
    let unserved = univerbs!("run -d soft0 --trace {} -- unserved", probe());
    let trace = checker.stderr + &unserved.stderr;
    let made: BTreeSet<_> = traced_calls(&trace).collect();
    let served = calls_named_in(&workspace().join("hermit-app/linux/src"));
    let missed: Vec<_> = served.iter().filter(|name| !made.contains(name.as_str())).collect();
    // Three never return, so the trace lacks them. The others bound a range that is only refused.
    assert_eq!(missed, ["exit", "exit_group", "fremovexattr", "rt_sigreturn", "setxattr"]);
}

#[test]
fn a_static_program_on_one_processor_does_as_on_linux() {
    same_as_on_linux(&plain_c_program("system_calls", &["-static"]), "");
}

#[test]
#[ignore = "needs kvm"]
fn the_calls_do_as_on_linux_under_kvm() {
    same_as_on_linux(&plain_c_program("system_calls", &[]), "--cpus 2 --accel kvm");
}

#[test]
fn a_program_of_any_linkage_runs_and_is_told_of_what_is_not_served() {
    for flags in [&[][..], &["-no-pie"], &["-static-pie"]] {
        let program = plain_c_program("unikernel", flags);
        let finished = univerbs!("run -d soft0 {program} -- unserved").success();
        assert_eq!(finished.stdout.matches(": ENOSYS\n").count(), 6, "{finished}");
        assert_eq!(finished.stderr.matches("called fork").count(), 1, "{finished}");
        assert!(finished.stderr.ends_with("run it with --guest process\n"), "{finished}");
    }
}

#[test]
fn threads_see_changes_of_memory_and_take_signals_on_any_processor() {
    for cpus in [1, 2, 4] {
        univerbs!("run -d soft0 --cpus {cpus} {} -- threads", probe()).success();
    }
}

#[test]
fn a_crash_names_its_signal_its_address_and_its_library() {
    let program = probe();
    for (case, status, words) in [
        ("write-nowhere", 139, &["SIGSEGV", &program, "cannot write to 0x1234"][..]),
        ("crash-in-libc", 139, &["SIGSEGV", "/libc.so.6 at offset 0x", "cannot read 0x12"]),
        ("read-the-kernel", 139, &["cannot read 0x200000"]),
        ("overflow", 139, &["the stack has overflowed"]),
        ("exhaust", 137, &["raise --memory"]),
        ("abort", 134, &["SIGABRT"]),
        ("trap", 132, &["SIGILL", "an invalid instruction"]),
    ] {
        let finished = univerbs!("run -d soft0 --memory 64M {program} -- {case}");
        words.iter().fold(finished, |finished, cause| finished.fails(status, cause));
    }
    univerbs!("run -d soft0 false").fails(1, "");
    univerbs!("run -d soft0 --memory 8M true").fails(2, "too little memory");
}

#[test]
fn ctrl_c_is_a_signal_for_the_program() {
    let mut program = start!("run -d soft0 {} -- spin", probe());
    program.wait_for("spinning");
    program.signal(Signal::INT);
    // The launcher itself would die of the signal, and then have no status.
    program.finish().fails(130, "");
}

#[test]
fn a_socket_that_is_not_granted_is_refused_with_its_flag() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, other) = (listener.local_addr().unwrap(), free_port());
    let grants = format!("--listen 127.0.0.1:{other} --connect 127.0.0.1:{other}");
    let finished = univerbs!("run -d soft0 {grants} {} -- sockets {}", probe(), address.port());
    assert_eq!(finished.stdout.matches(": EACCES\n").count(), 2, "{finished}");
    finished.fails(0, &format!("--connect {address}\n")).fails(0, &format!("--listen {address}\n"));
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
fn a_damaged_program_is_refused_with_its_cause() {
    const PT_LOAD: u32 = 1;
    const PT_INTERP: u32 = 3;
    let (original, directory) = (fs::read(probe()).unwrap(), TempDir::new().unwrap());
    let word = |at: usize| u32::from_le_bytes(*original[at..].first_chunk().unwrap());
    let headers = |kind| (64..).step_by(56).filter(move |&at| word(at) == kind);
    let (segment, interpreter) =
        (headers(PT_LOAD).nth(1).unwrap(), headers(PT_INTERP).next().unwrap());
    let changed =
        |at: usize, bytes: &[u8]| [&original[..at], bytes, &original[at + bytes.len()..]].concat();
    let far = (1_u64 << 50).to_le_bytes();

    for (bytes, cause) in [
        (original[..30].to_vec(), "the file ends before"),
        (original[..5000].to_vec(), "the file ends before"),
        (changed(18, &[183]), "not for x86-64"),
        (changed(54, &[9]), "headers have the wrong size"),
        (changed(16, &[1]), "of type 1, and not a program"),
        (changed(24, &far), "its entry point is not in its code"),
        (changed(segment + 8, &far), "ends before the end of a segment"),
        (changed(segment + 16, &far), "beyond the address space"),
        (changed(segment + 16, &[0; 8]), "segments overlap"),
        (changed(segment + 40, &1_u64.to_le_bytes()), "larger in the file than in memory"),
        (
            changed(word(interpreter + 8) as usize, b"/no\0"),
            "interpreter is /no, and it does not exist",
        ),
        (b"#!/bin/sh\n".into(), "it is a script"),
    ] {
        let path = directory.path().join("damaged");
        fs::write(&path, bytes).unwrap();
        univerbs!("run -d soft0 {}", path.display()).fails(2, cause);
    }
}

#[test]
fn the_c_library_keeps_its_promises_in_a_unikernel() {
    let finished = univerbs!("run {} --cpus 2 {}", granting("soft0"), c_program("verbs")).success();
    assert!(finished.stdout.ends_with("all passed\n"), "{finished}");
}

#[test]
fn memory_is_registered_in_place_and_traffic_needs_no_call() {
    let line = format!("run -d soft0 --memory 128M {}", c_program("pinning"));
    assert!(univerbs!("{line}").success().stdout.ends_with("all passed\n"));

    let others = "any_memory_is_registered_in_place a_region_keeps_its_frames_and_no_others \
        frames_are_free_after_the_last_region";
    // With `--trace` the guest would wait for its requests to be printed.
    let trace = univerbs!("{line} --env UNIVERBS_TRACE=1 -- {others}").success().stderr;
    let (_, rest) = trace.split_once("before-traffic").unwrap();
    let during = rest.split_once("after-traffic").unwrap().0.rsplit_once('\n').unwrap().0;
    // The library yields when the device keeps it waiting for long, as on a loaded machine.
    let of_the_program = during.lines().filter(|line| line.starts_with("trace: thread 2:"));
    let calls: Vec<_> =
        of_the_program.flat_map(traced_calls).filter(|&it| it != "sched_yield").collect();
    assert_eq!(calls, [""; 0]);
}

/// The runtime greets the proxy, and then the program's library does.
#[test]
fn a_second_library_in_a_guest_is_woken_from_its_first_sleep() {
    let service = Service::start("-d soft0");
    let mut guest = RawGuest::attach(&service.socket, "twice");
    for greetings in 1..=2 {
        Sleeper::new().announce(guest.mailbox.guest_sleep(), Activity::CALL);
        let hello = Hello { version: VERSION.into(), probe_address: 0, probe_value: 0 };
        guest.call(Handle::NONE, &hello, &[]).unwrap();
        eventually("the proxy interrupts", || {
            service.status()["guests"][0]["traffic"]["interrupts"] == greetings
        });
    }
}

#[test]
fn an_image_links_nothing_of_the_linux_layer() {
    binary();
    let hello = image("hello");
    let symbols = |path: &Path| run(Command::new("nm").arg(path)).success().stdout;
    let (hello, layer) =
        (symbols(hello.as_ref()), symbols(&Path::new(&hello).with_file_name("hermit-app-linux")));
    for module in ["user_entry", "file_server"] {
        assert!(layer.contains(module) && !hello.contains(module), "{module}");
    }
}

#[test]
#[ignore = "needs kvm"]
fn no_interrupt_is_slept_through_under_kvm() {
    let program = plain_c_program("tcp_rounds", &[]);
    let guests = [(); 3].map(|()| {
        let port = free_port();
        let grants = format!("--listen 127.0.0.1:{port} --connect 127.0.0.1:{port}");
        start!("run -d soft0 --cpus 2 --accel kvm {grants} {program} -- {port}")
    });
    guests.into_iter().for_each(|guest| _ = guest.finish().success());
}
