//! An end of ours against a remote one: ours again, or stock perftest.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use harness::*;
use rustix::process::Signal;

use crate::BENCHMARKS;

/// Starts a server and a client of ours on one proxy.
fn pair(service: &Service, server: &str, client: &str) -> [Running; 2] {
    let common = format!("-p {} --guest process --proxy {}", free_port(), service.socket);
    let mut server = start!("{server} {common} --server --bind 127.0.0.1");
    server.wait_for("Waiting for a client");
    [server, start!("{client} {common} 127.0.0.1")]
}

#[test]
fn our_server_and_client_run_every_benchmark() {
    let service = Service::start("-d soft0");
    for (benchmark, way) in
        BENCHMARKS.iter().flat_map(|benchmark| [(benchmark, ""), (benchmark, "-R")])
    {
        let line = format!("{benchmark} -n 50 --verify {way}");
        let [_, client] = pair(&service, &line, &line).map(|end| end.finish().success());
        assert!(
            client.stdout.lines().any(|row| row.split_whitespace().nth(1) == Some("50")),
            "{client}"
        );
    }
}

#[test]
fn ends_that_differ_both_name_the_field_and_its_values() {
    let service = Service::start("-d soft0");
    for (other, field, ours, theirs) in [
        ("bw read -n 9", "the verb", "write", "read"),
        ("bw write -n 9 -s 8", "the size (-s, -a)", "65536", "8"),
        ("bw write -n 10", "the iterations (-n)", "9", "10"),
        ("bw write -n 9 -q 2", "the QPs (-q)", "1", "2"),
        ("bw write -n 9 -c UC", "the transport (-c)", "RC", "UC"),
    ] {
        let [server, client] = pair(&service, "bw write -n 9", other);
        server.finish().fails(1, &format!("{field} is {ours} here and {theirs} there"));
        client.finish().fails(1, &format!("{field} is {theirs} here and {ours} there"));
    }
}

#[test]
fn a_peer_that_dies_in_the_traffic_is_named() {
    let service = Service::start("-d soft0");
    for line in [
        "lat write",
        "lat write -R",
        "bw read -R",
        "lat send -e",
        "bw send -c UD -s 8",
        "bw write",
        "lat read",
    ] {
        for victim in 0..2 {
            let line = format!("{line} -n 100000000");
            let mut ends = Vec::from(pair(&service, &line, &line));
            ends[1].wait_for("#bytes");
            ends.remove(victim).signal(Signal::KILL);
            ends.remove(0).finish().fails(1, "the peer");
        }
    }
}

#[test]
fn ends_on_two_private_devices_are_told_to_share_one() {
    let line = format!("lat write -d soft0 --guest process -p {}", free_port());
    let mut server = start!("{line} --server --bind 127.0.0.1");
    server.wait_for("Waiting for a client");
    univerbs!("{line} 127.0.0.1").fails(1, "give both ends --proxy");
    server.finish().fails(1, "give both ends --proxy");
}

#[test]
fn a_peer_that_fails_in_the_set_up_is_named() {
    univerbs!("lat write -d soft0 127.0.0.1 -p {}", free_port()).fails(1, "start its server first");
    for (answer, cause) in
        [(&b""[..], "during set-up"), (b"HTTP/1.1 400 Bad Request", "no perftest")]
    {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client =
            start!("lat write -d soft0 127.0.0.1 -p {}", listener.local_addr().unwrap().port());
        let (mut stream, _) = listener.accept().unwrap();
        stream.read_exact(&mut [0; 16]).and_then(|()| stream.write_all(answer)).unwrap();
        drop(stream);
        client.finish().fails(1, cause);
    }
}

/// Runs `benchmark` between a QEMU guest and the stock program, and gives our end, then theirs.
fn against_stock(benchmark: &str, flags: &str, we_serve: bool) -> [Finished; 2] {
    let ((kind, verb), port) = (benchmark.split_once(' ').unwrap(), free_port());
    let common = format!("-d rxe0 -F -u 18 -p {port} {flags}");
    let common = if flags.contains("-c U") { common.replace("-u 18", "") } else { common };
    let mut stock = Command::new(format!("ib_{verb}_{kind}"));
    stock.args(common.split_whitespace());
    let ends = if we_serve {
        let mut ours = start!("{benchmark} {common} --server --bind 192.0.2.1");
        ours.wait_for("Waiting for a client");
        [ours, spawn(stock.arg("192.0.2.1"))]
    } else {
        let theirs = spawn(&mut stock);
        wait_for_listener(port);
        [start!("{benchmark} {common} 192.0.2.1"), theirs]
    };
    ends.map(Running::finish)
}

/// Waits until a TCP socket or an RDMA connection manager listens on `port`.
pub fn wait_for_listener(port: u16) {
    eventually("the stock server listens", || {
        has_tcp_listener(port)
            || run(Command::new("rdma").args(["resource", "show", "cm_id"]))
                .stdout
                .contains(&format!(":{port} "))
    });
}

pub fn pair_with_stock(benchmark: &str, flags: &str, we_serve: bool) {
    let [ours, theirs] = against_stock(benchmark, flags, we_serve);
    let client = if we_serve { &theirs } else { &ours };
    let has_row =
        client.stdout.split("#bytes").nth(1).is_some_and(|table| table.lines().count() > 2);
    assert!(ours.status.success() && theirs.status.success() && has_row, "{ours}\n{theirs}");
}

#[test]
#[ignore = "needs rxe"]
fn stock_clients_on_rxe() {
    BENCHMARKS.iter().for_each(|benchmark| pair_with_stock(benchmark, "-n 20", true));
}

#[test]
#[ignore = "needs rxe"]
fn stock_servers_on_rxe() {
    BENCHMARKS.iter().for_each(|benchmark| pair_with_stock(benchmark, "-n 20", false));
}

#[test]
#[ignore = "needs rxe"]
fn stock_peers_with_other_flags_on_rxe() {
    for (benchmark, flags) in [
        ("lat send", "-c UD -n 20"),
        ("bw write", "-c UC -s 512 -n 20"),
        ("bw write", "-b -s 512 -n 20"),
        ("bw send", "-b -q 2 -s 512 -n 20"),
        ("bw read", "-s 512 -D 2"),
    ] {
        [true, false].into_iter().for_each(|we_serve| pair_with_stock(benchmark, flags, we_serve));
    }
}

#[test]
#[ignore = "needs rxe"]
fn a_stock_sweep_on_rxe_is_refused_where_it_would_pass_our_largest_size() {
    let [ours, _] = against_stock("bw write", "-a -n 5", true);
    ours.fails(1, "-a goes on to 2^23");
}

#[test]
#[ignore = "needs rxe"]
fn a_routable_gid_of_rxe_is_chosen_and_shown() {
    let table = univerbs!("lat write -n 5 -d rxe0 --guest process").success().stdout;
    assert!(
        table.contains("GID index       : 1") && table.contains("255:255:192:00:02:01"),
        "{table}"
    );
}
