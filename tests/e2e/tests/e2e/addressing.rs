//! Connecting by address: between our own guests, and with stock programs.

use std::process::Command;

use harness::*;
use rustix::process::Signal;

use crate::peers::{pair_with_stock, wait_for_listener};
use crate::{BENCHMARKS, address_on, on_both_devices};

/// The outcomes of calls on identifiers, which `cm-probe.rs` lists.
fn outcomes(flags: &str, calls: &str) -> String {
    let printed =
        univerbs!("run @cm-probe --guest process {flags} -- raw {calls}").success().stdout;
    printed.lines().collect::<Vec<_>>().join(" ")
}

on_both_devices! {
    fn two_guests_pair_as_udaddy_and_ucmatose_do(device) {
        let (service, address) = (Service::start(&format!("-d {device}")), address_on(device));
        let guest = format!("run @cm-probe --guest process --proxy {}", service.socket);
        for program in ["udaddy", "ucmatose"] {
            let port = free_port();
            let mut server = start!("{guest} --cm-listen {address}:{port} -- {program} server {address} {port}");
            server.wait_for("listening");
            let client = univerbs!("{guest} --cm-connect {address}:{port} -- {program} client {address} {port}");
            assert_eq!(client.success().stdout, "done\n");
            assert_eq!(server.finish().success().stdout, "listening\ndone\n");
        }
    }

    fn two_guests_meet_in_a_multicast_group(device) {
        let (service, address) = (Service::start(&format!("-d {device}")), address_on(device));
        let guest = format!("run @cm-probe --guest process --proxy {} --cm-listen {address} --cm-connect 239.1.2.5", service.socket);
        let mut receiver = start!("{guest} -- mckey receive 239.1.2.5 {address}");
        receiver.wait_for("joined");
        let sender = univerbs!("{guest} -- mckey send 239.1.2.5 {address}").success();
        assert_eq!(receiver.finish().success().stdout, sender.stdout);
    }

    fn no_order_of_calls_hurts_the_proxy(device) {
        let (service, address) = (Service::start(&format!("-d {device}")), address_on(device));
        let grants = format!("--cm-listen {address} --cm-connect {address} --cm-connect 239.1.2.7");
        let kinds = univerbs!("run @cm-probe --guest process --proxy {} {grants} -- random {address} 239.1.2.7 60", service.socket).success().stdout;
        for kind in ["UNREACHABLE", "REJECTED", "ESTABLISHED", "DISCONNECTED", "MULTICAST_JOIN"] {
            assert!(kinds.contains(kind), "no round got as far as {kind}: {kinds}");
        }
        assert_eq!(service.holdings()[2], 0);
    }

    fn identifiers_and_groups_count_against_the_quota(device) {
        let (service, address) = (Service::start(&format!("-d {device} --max-objects 4")), address_on(device));
        let flags = format!("--proxy {} --cm-listen {address} --cm-connect 239.0.0.1 --cm-connect 239.0.0.2", service.socket);
        // The context is one object.
        let fill = format!("tcp udp bind={address}:0 join=239.0.0.1");
        let calls = format!("{fill} join=239.0.0.2 tcp leave=239.0.0.1 join=239.0.0.2 drop {fill} tcp");
        assert_eq!(outcomes(&flags, &calls), "ok ok ok ok EDQUOT EDQUOT ok ok ok ok ok ok ok EDQUOT");
        assert_eq!(service.holdings()[2], 0);
    }

    fn benchmarks_connect_through_the_connection_manager(device) {
        for line in ["lat write", "bw read -q 3 -s 512", "bw send -q 2 -s 512 --guests 2"] {
            let place = format!("-d {device} --bind {} -p {}", address_on(device), free_port());
            let report = univerbs!("{line} -R -n 20 -u 18 --verify --json --guest process {place}").success().json();
            assert_eq!(report["settings"]["rdma_cm"], true);
        }
    }

    fn a_killed_peer_is_noticed_and_leaves_nothing(device) {
        let (service, address) = (Service::start(&format!("-d {device}")), address_on(device));
        let guest = format!("run @rping --guest process --proxy {}", service.socket);
        let start_pair = |count: u32| {
            let port = free_port();
            let mut server = start!("{guest} --cm-listen {address}:{port} -- server {address} {port}");
            server.wait_for("listening");
            (server, start!("{guest} --cm-connect {address}:{port} -- client {address} {port} {count}"))
        };
        // The first connection makes the proxy load librdmacm.
        let (server, client) = start_pair(3);
        assert_eq!(client.finish().success().stdout, "3 pings verified\n");
        server.finish().success();
        let before = service.holdings();

        for kills_the_server in [false, true] {
            let (server, client) = start_pair(u32::MAX);
            eventually("they ping", || service.status()["guests"][0]["traffic"]["sends"].as_u64() > Some(4));
            if kills_the_server {
                server.signal(Signal::KILL);
                client.finish().fails(1, "the peer");
            } else {
                client.signal(Signal::KILL);
                server.finish().success();
            }
            service.holdings();
        }
        univerbs!("{guest} --cm-connect {address} -- client {address} {} 1", free_port()).fails(1, "nothing listens");
        assert_eq!(service.holdings(), before);
    }
}

#[test]
fn a_guest_reaches_only_what_it_was_granted() {
    for grant in ["", "--cm-connect localhost:8", "--cm-connect 127.0.0.2", "--cm-listen localhost"]
    {
        univerbs!("run @rping -d soft0 --guest process {grant} -- client localhost 7 1")
            .fails(1, "was not granted");
    }
    univerbs!("run @rping -d soft0 --cm-connect localhost:7 -- client localhost 7 1")
        .fails(1, "nothing listens");
}

#[test]
fn each_address_that_is_bound_resolved_or_joined_needs_its_grant() {
    let (listen, connect) = ("--cm-listen 127.0.0.1:7", "--cm-connect 127.0.0.1:7");
    for (grants, calls, expected) in [
        (
            "",
            "bind=0.0.0.0:0 bind=127.0.0.1:0 listen resolve=127.0.0.1:0",
            "EACCES EACCES EACCES EACCES",
        ),
        (listen, "bind=127.0.0.1:8 bind=127.0.0.2:7 bind=0.0.0.0:7", "EACCES EACCES EACCES"),
        (listen, "bind=[::ffff:127.0.0.1]:7 resolve=127.0.0.1:7", "EACCES EACCES"),
        (listen, "bind=127.0.0.1:7 listen", "ok ok"),
        // Port 0 makes a source, and is no way to listen at a port that was not granted.
        (listen, "bind=127.0.0.1:0 listen", "ok EACCES"),
        (connect, "bind=0.0.0.0:0 listen resolve=127.0.0.1:7", "ok EACCES ok"),
        (
            connect,
            "bind=127.0.0.1:0 resolve=127.0.0.1:8 resolve=127.0.0.2:7",
            "EACCES EACCES EACCES",
        ),
        (connect, "resolve=127.0.0.1:0 join=239.0.0.1", "ok EACCES"),
        ("--cm-listen 0.0.0.0", "listen", "ok"),
        ("--cm-listen 239.0.0.1", "bind=239.0.0.1:0 join=239.0.0.1", "ok EACCES"),
        (
            "--cm-connect 239.0.0.1",
            "resolve=239.0.0.1:0 join=239.0.0.2 join=239.0.0.1",
            "ok EACCES ok",
        ),
    ] {
        let found = outcomes(&format!("-d soft0 {grants}"), &format!("udp {calls}"));
        assert_eq!(found, format!("ok {expected}"), "{grants} -- {calls}");
    }
}

#[test]
fn one_guest_cannot_use_up_the_ports_of_soft0() {
    let service = Service::start("-d soft0");
    let flags = format!("--proxy {} --cm-listen 127.0.0.1 --cm-connect 127.0.0.1", service.socket);
    let mut hoarder = start!("run @cm-probe --guest process {flags} -- raw hoard=127.0.0.1:0 hold");
    hoarder.wait_for("holding 250");
    assert_eq!(outcomes(&flags, "tcp bind=127.0.0.1:0 listen"), "ok ok ok");
    // A guest gets its share back, and a client needs none of it.
    let calls = "hoard=127.0.0.1:0 tcp resolve=127.0.0.1:7 drop tcp bind=127.0.0.1:0";
    assert_eq!(outcomes(&flags, calls), "EADDRNOTAVAIL ok ok ok ok ok");
}

#[test]
#[ignore = "needs rxe"]
fn an_address_of_another_device_leads_nowhere_on_rxe() {
    let flags = "-d rxe1 --cm-listen 192.0.2.1 --cm-connect 192.0.2.1";
    let found = outcomes(flags, "tcp bind=192.0.2.1:0 resolve=192.0.2.1:7");
    assert_eq!(found, "ok EADDRNOTAVAIL EADDRNOTAVAIL");
}

#[test]
#[ignore = "needs rxe"]
fn stock_udaddy_and_ucmatose_on_rxe_in_both_roles() {
    let ours = "run @cm-probe -d rxe0 --guest process --cm-listen 192.0.2.1 --cm-connect 192.0.2.1";
    for program in ["udaddy", "ucmatose"] {
        // The port of udaddy is fixed, and its `-p` is the port space.
        let next_port = || if program == "udaddy" { 7174 } else { free_port() };
        let stock = |flag: &str, port: u16| {
            let port_flags =
                ["-p".into(), port.to_string()].into_iter().filter(|_| program != "udaddy");
            spawn(Command::new(program).args([flag, "192.0.2.1"]).args(port_flags))
        };
        let port = next_port();
        let mut server = start!("{ours} -- {program} server 192.0.2.1 {port}");
        server.wait_for("listening");
        let client = stock("-s", port).finish().success();
        assert!(client.stdout.contains("data transfers complete"), "{client}");
        server.finish().success();

        let port = next_port();
        let server = stock("-b", port);
        wait_for_listener(port);
        univerbs!("{ours} -- {program} client 192.0.2.1 {port}").success();
        let server = server.finish().success();
        assert!(server.stdout.contains("data transfers complete"), "{server}");
    }
}

#[test]
#[ignore = "needs rxe"]
fn stock_mckey_on_rxe_in_both_roles() {
    let ours = "run @cm-probe -d rxe0 --guest process --cm-listen 192.0.2.1 --cm-connect 239.1.2.6";
    // Without `stdbuf` its lines would come only at its end.
    let stock = |role: &str| {
        let arguments = format!("-oL mckey -m 239.1.2.6 -b 192.0.2.1 {role}");
        spawn(Command::new("stdbuf").args(arguments.split_whitespace()))
    };
    let mut receiver = start!("{ours} -- mckey receive 239.1.2.6 192.0.2.1");
    receiver.wait_for("joined");
    stock("-s").finish().success();
    receiver.finish().success();

    let mut receiver = stock("");
    receiver.wait_for("joined dgid");
    univerbs!("{ours} -- mckey send 239.1.2.6 192.0.2.1").success();
    let receiver = receiver.finish().success();
    assert!(receiver.stdout.contains("data transfers complete"), "{receiver}");
}

#[test]
#[ignore = "needs rxe"]
fn stock_clients_connect_by_address_on_rxe() {
    BENCHMARKS.iter().for_each(|benchmark| pair_with_stock(benchmark, "-R -n 20", true));
}

#[test]
#[ignore = "needs rxe"]
fn stock_servers_are_connected_by_address_on_rxe() {
    BENCHMARKS.iter().for_each(|benchmark| pair_with_stock(benchmark, "-R -n 20", false));
}

#[test]
#[ignore = "needs rxe"]
fn stock_rping_on_rxe_in_both_roles() {
    let stock = |role: &str, port: u16| {
        spawn(Command::new("rping").args(format!("{role} -V -a 192.0.2.1 -p {port}").split(' ')))
    };

    let port = free_port();
    let mut ours = start!("run @rping -d rxe0 --cm-listen 192.0.2.1 -- server 192.0.2.1 {port}");
    ours.wait_for("listening");
    let theirs = stock("-c -v -C 5", port).finish().success();
    assert_eq!(theirs.stdout.matches("ping data: rdma-ping-").count(), 5, "{theirs}");
    ours.finish().success();

    let port = free_port();
    let theirs = stock("-s -v", port);
    wait_for_listener(port);
    let ours = univerbs!("run @rping -d rxe0 --cm-connect 192.0.2.1 -- client 192.0.2.1 {port} 5");
    assert_eq!(ours.success().stdout, "5 pings verified\n");
    assert!(theirs.finish().success().stdout.contains("server ping data: rdma-ping-4: ABC"));
}
