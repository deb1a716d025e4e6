//! The event loop: wait sets, futures, and a server that sleeps on everything at once.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::thread;
use std::time::Duration;

use harness::*;
use rustix::process::Signal;

use crate::data_path::processor_ticks;
use crate::{address_on, on_both_devices};

/// The port that `server` has got, which is the number in its first line.
pub fn port_of(server: &mut Running) -> u16 {
    server.wait_for("\n");
    let printed = server.stdout();
    printed.split(' ').find_map(|word| word.trim().parse().ok()).expect("the line has the port")
}

/// With `--spin 0` every wait sleeps. A VM inside the lab's would take minutes.
fn settings(device: &str) -> &'static [&'static str] {
    let all = &["--guest process --spin 0", "--guest process", "--spin 0"];
    if device == "soft0" { all } else { &all[..1] }
}

on_both_devices! {
    fn futures_work_with_other_crates(device) {
        for flags in settings(device) {
            let printed = univerbs!("run @event-probe -d {device} {flags} -- futures").success();
            assert_eq!(printed.stdout, "passed\n".repeat(11));
        }
    }

    fn a_wait_set_names_what_is_ready(device) {
        for flags in settings(device) {
            let printed = univerbs!("run @event-probe -d {device} {flags} -- wait-sets").success();
            assert_eq!(printed.stdout, "passed\n".repeat(5));
        }
    }

    fn an_idle_server_makes_no_hypercall_and_uses_no_processor(device) {
        // Under emulation the timer of a nested VM alone costs some, and each connection is slow.
        let (guest, count) = if device == "soft0" { ("qemu", 1000) } else { ("process", 100) };
        let (service, address) = (Service::start(&format!("-d {device}")), address_on(device));
        let probe = format!("run @event-probe --proxy {}", service.socket);
        for style in ["tasks", "wait-set"] {
            let mut server = start!("{probe} --guest {guest} --cm-listen {address} -- serve {style} {address} {count}");
            let (port, control) = (port_of(&mut server), free_port());
            let grants = format!("--cm-connect {address} --listen 127.0.0.1:{control}");
            let _clients = start!("{probe} --guest process {grants} -- drop-one {address} {port} {count}");
            server.wait_for("idle");

            thread::sleep(Duration::from_millis(200));
            let processes = [&server, &service.process].map(|parent| [vec![parent.id()], parent.children()].concat());
            let used = || processes.concat().into_iter().map(processor_ticks).sum::<u64>();
            let before = used();
            thread::sleep(Duration::from_secs(2));
            assert!(used() - before < 5, "{} of 200 ticks", used() - before);

            // The only hypercall since it became idle fetches this event, so nothing was scanned.
            TcpStream::connect(("127.0.0.1", control)).unwrap();
            server.wait_for("hypercalls");
            server.signal(Signal::INT);
            let expected = format!("idle\n{} left after 1 hypercalls\nstopped\n", count / 2);
            let finished = server.finish();
            assert!(finished.stdout.ends_with(&expected), "{finished}");
        }
    }
}

#[test]
fn futures_work_on_the_hypercall_path() {
    univerbs!("run @event-probe -d soft0 --guest process --data-path hypercall -- futures")
        .success();
}

#[test]
fn streams_wake_for_a_peer_for_bytes_and_for_room() {
    // More than the sockets hold, so that the guest's writes must wait.
    let sent: Vec<u8> = (0..12 << 20).map(|index: u32| (index % 251) as u8).collect();
    for style in ["tasks", "wait-set"] {
        let port = free_port();
        let mut guest = start!(
            "run @event-probe -d soft0 --guest process --listen 127.0.0.1:{port} -- echo {style}"
        );
        guest.wait_for("ready");
        for message in [&sent[..5], &sent] {
            let (stream, mut echo) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), Vec::new());
            stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
            stream.set_write_timeout(Some(Duration::from_secs(120))).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| {
                    (&stream).write_all(message).and(stream.shutdown(Shutdown::Write)).unwrap()
                });
                thread::sleep(Duration::from_millis(500));
                (&stream).read_to_end(&mut echo).unwrap();
            });
            assert!(echo == message, "{} of {} bytes", echo.len(), message.len());
        }
        guest.signal(Signal::INT);
        assert_eq!(guest.finish().stdout, "ready\nstopped\n");
    }
}

#[test]
fn every_future_fails_when_the_proxy_dies() {
    let service = Service::start("-d soft0");
    let mut guest = start!("run @event-probe --proxy {} -- until-lost", service.socket);
    guest.wait_for("ready");
    service.process.signal(Signal::KILL);
    assert_eq!(guest.finish().stdout, "ready\n4 lost\n");
}

/// Otherwise each wait would spin until its thread is preempted. Load only lowers the count.
#[test]
fn a_spinning_wait_yields_to_the_other_threads_of_its_processor() {
    let printed =
        univerbs!("run @event-probe -d soft0 --cpus 1 --spin 60000000 -- take-turns").success();
    assert!(printed.stdout.trim().parse::<u32>().unwrap() < 20_000, "{printed}");
}

/// With `--spin 0` every wait sleeps.
fn threads_lose_no_wake_up(flags: &str, rounds: u64) {
    let printed =
        univerbs!("run @event-probe -d soft0 --spin 0 {flags} -- threads {rounds}").success();
    assert_eq!(printed.stdout, format!("{:?}\n", [8 * rounds; 3]));
}

#[test]
fn threads_that_sleep_in_every_way_lose_no_wake_up() {
    for flags in ["--cpus 1", "--cpus 4", "--cpus 4 --guest process"] {
        threads_lose_no_wake_up(flags, 500);
    }
}

#[test]
#[ignore = "needs kvm"]
fn threads_that_sleep_in_every_way_lose_no_wake_up_under_kvm() {
    threads_lose_no_wake_up("--cpus 4 --accel kvm", 50);
}
