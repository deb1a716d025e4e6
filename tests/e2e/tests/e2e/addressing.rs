//! Connecting by address: between our own guests, and with stock programs.

use std::process::Command;

use harness::*;
use rustix::process::Signal;

use crate::peers::{pair_with_stock, wait_for_listener};
use crate::{BENCHMARKS, address_on, on_both_devices};

on_both_devices! {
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
        let play = |count: u32| {
            let port = free_port();
            let mut server = start!("{guest} --cm-listen {address}:{port} -- server {address} {port}");
            server.wait_for("listening");
            (server, start!("{guest} --cm-connect {address}:{port} -- client {address} {port} {count}"))
        };
        // The first connection makes the proxy load librdmacm.
        let (server, client) = play(3);
        assert_eq!(client.finish().success().stdout, "3 pings verified\n");
        server.finish().success();
        let before = service.holdings();

        for kills_the_server in [false, true] {
            let (server, client) = play(u32::MAX);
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
