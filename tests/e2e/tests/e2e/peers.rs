//! An end of ours against a remote one: ours again, or stock perftest.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use harness::*;
use rustix::process::Signal;

use crate::BENCHMARKS;

/// Starts a server and a client of ours on one proxy.
pub fn pair(service: &Service, server: &str, client: &str) -> [Running; 2] {
    let common = format!("-p {} --guest process --proxy {}", free_port(), service.socket);
    let mut server = start!("{server} {common} --server --bind 127.0.0.1");
    server.wait_for("Waiting for a client");
    [server, start!("{client} {common} 127.0.0.1")]
}

#[test]
fn our_server_and_client_run_every_benchmark() {
    let service = Service::start("-d soft0");
    for (benchmark, way) in
        BENCHMARKS.iter().flat_map(|benchmark| ["", "-R", "-z"].map(|way| (benchmark, way)))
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
fn our_server_and_client_pair_in_the_rarer_ways() {
    let service = Service::start("-d soft0");
    for line in [
        "lat send -R -c UD",
        "bw send -R -c UD -q 2 -b",
        "bw send -R -c UD --reversed",
        "bw write -z -c UC",
        "bw write --write_with_imm -a -b",
        "lat write --write_with_imm",
    ] {
        let line = format!("{line} -n 20 --verify");
        let sourced = format!("{line} --bind_source_ip 127.0.0.1");
        for end in pair(&service, &line, &sourced) {
            let end = end.finish().success();
            let counts = end.stdout.lines().filter_map(|row| row.split_whitespace().nth(1));
            assert!(counts.into_iter().any(|count| ["20", "40"].contains(&count)), "{end}");
        }
    }
}

#[test]
fn a_client_connects_from_the_address_that_it_is_given() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let _client =
        start!("lat write -d soft0 --guest process --bind_source_ip 127.0.0.7 127.0.0.1 -p {port}");
    assert_eq!(listener.accept().unwrap().1.ip().to_string(), "127.0.0.7");
}

#[test]
fn the_server_of_an_endless_run_says_that_its_client_has_left() {
    let service = Service::start("-d soft0");
    for line in ["bw write", "bw write -R", "bw send", "bw read -b"] {
        let line = format!("{line} --run_infinitely");
        let [server, mut client] = pair(&service, &line, &line);
        client.wait_for("#bytes");
        client.signal(Signal::INT);
        client.finish().fails(130, "");
        server.finish().fails(0, "The client has left");
    }
}

/// It used to wait for a minute, and to take the next client's request for this one's.
#[test]
fn a_server_notices_a_client_that_dies_between_its_connections() {
    let (service, line) =
        (Service::start("-d soft0"), "bw write -R -q 2000 -s 8 -t 1 -n 100000000");
    // About every other kill falls into a handshake instead, and is reported as its failure.
    let named = (0..100).any(|_| {
        let [server, client] = pair(&service, line, line);
        let guests = || service.status()["guests"].as_array().unwrap().clone();
        eventually("they are connecting", || {
            guests().iter().any(|guest| guest["objects"]["qp"].as_u64() > Some(5))
        });
        client.signal(Signal::KILL);
        let server = server.finish().fails(1, "the peer");
        assert!(!server.stderr.contains("has not connected for"), "{server}");
        service.holdings();
        server.stderr.contains("during set-up")
    });
    assert!(named, "no kill fell between two connections");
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
        ("bw write -n 9 --write_with_imm", "immediate data", "off", "on"),
        ("bw write -n 9 --repeat 3", "(--repeat, --sizes)", "0", "2"),
    ] {
        let [server, client] = pair(&service, "bw write -n 9", other);
        server.finish().fails(1, &format!("{field} is {ours} here and {theirs} there"));
        client.finish().fails(1, &format!("{field} is {theirs} here and {ours} there"));
    }
}

#[test]
fn a_client_whose_sends_cannot_fail_stops_when_its_server_dies() {
    for line in ["bw send -c UD", "bw write -c UC"] {
        let (service, line) = (Service::start("-d soft0"), format!("{line} -s 8 -n 100000000"));
        let [server, client] = pair(&service, &line, &line);
        eventually("the traffic runs", || {
            let status = service.status();
            let mut guests = status["guests"].as_array().unwrap().iter();
            guests.any(|guest| guest["traffic"]["sends"].as_u64() > Some(10_000))
        });
        server.signal(Signal::KILL);
        client.finish().fails(1, "the peer closed the connection during the traffic");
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

/// Runs `benchmark` between a `guest` of ours and the stock program, and gives our end, then theirs.
fn against_stock(benchmark: &str, flags: &str, we_serve: bool, guest: &str) -> [Finished; 2] {
    let ((kind, verb), port) = (benchmark.split_once(' ').unwrap(), free_port());
    let common = format!("-d rxe0 -F -u 18 -p {port} {flags}");
    let common = if flags.contains("-c U") { common.replace("-u 18", "") } else { common };
    let mut stock = Command::new(format!("ib_{verb}_{kind}"));
    stock.args(common.split_whitespace());
    let ends = if we_serve {
        let mut ours = start!("{benchmark} {common} --guest {guest} --server --bind 192.0.2.1");
        ours.wait_for("Waiting for a client");
        [ours, spawn(stock.arg("192.0.2.1"))]
    } else {
        let theirs = spawn(&mut stock);
        wait_for_listener(port);
        [start!("{benchmark} {common} --guest {guest} 192.0.2.1"), theirs]
    };
    ends.map(Running::finish)
}

/// Waits until a TCP socket or an RDMA connection manager listens on `port`.
pub fn wait_for_listener(port: u16) {
    eventually("the stock server listens", || {
        has_tcp_listener(port)
            || run(Command::new("rdma").args(["resource", "show", "cm_id"]))
                .stdout
                .lines()
                .any(|id| id.contains("state LISTEN") && id.contains(&format!(":{port} ")))
    });
}

pub fn pair_with_stock(benchmark: &str, flags: &str, we_serve: bool) {
    assert_paired(against_stock(benchmark, flags, we_serve, "qemu"), we_serve);
}

fn assert_paired([ours, theirs]: [Finished; 2], we_serve: bool) {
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
fn stock_peers_through_the_connection_manager_on_rxe() {
    for (benchmark, flags) in [
        ("lat read", "-z -n 20"),
        ("lat send", "-R -c UD -n 20"),
        ("bw write", "-R -T 41 -x 0 -m 1024 -S 1 -s 512 -n 20"),
    ] {
        for we_serve in [true, false] {
            assert_paired(against_stock(benchmark, flags, we_serve, "process"), we_serve);
        }
    }
}

#[test]
#[ignore = "needs rxe"]
fn a_sweep_against_a_stock_peer_on_rxe_goes_on_to_its_largest_size() {
    for end in against_stock("bw write", "-a -n 5", true, "process") {
        let end = end.success();
        assert!(end.stdout.contains("\n 8388608 "), "{end}");
    }
}

#[test]
#[ignore = "needs rxe"]
fn the_counters_of_rxe_are_reported() {
    let (common, counter) = ("-d rxe0 --guest process --json -W", "hw_counters/rdma_recvs");
    for (line, rows, sends) in [("bw send -n 5 -a", 21, 5), ("lat send -n 5 --repeat 2", 1, 10)] {
        let report = univerbs!("{line} {common} {counter}").success().json();
        let results = report["results"].as_array().unwrap();
        assert_eq!(results.len(), rows, "{report}");
        // Other tests use the port too, so the count may be higher.
        let mut counted = 0;
        for (row, number) in results.iter().zip(1..) {
            counted += row["counters"][counter].as_u64().unwrap();
            assert!(counted >= number * sends, "row {number} of {report}");
        }
    }
    univerbs!("bw write {common} hw_counters/none").fails(1, "cannot read the counter");
}

#[test]
#[ignore = "needs rxe"]
fn a_routable_gid_of_rxe_is_chosen_and_shown() {
    let table = univerbs!("lat write -n 5 -d rxe0 --guest process").success().stdout;
    assert!(
        table.contains("GID index       : 1") && table.contains("255:255:192:00:02:01"),
        "{table}"
    );
    let table = univerbs!("lat write -n 5 -d rxe0 --guest process --ipv6").stdout;
    assert!(table.contains("GID: 254:128:"), "{table}");
}
