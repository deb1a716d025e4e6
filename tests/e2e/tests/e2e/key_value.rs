//! The key-value server and its clients.

use harness::*;
use rustix::process::Signal;

use crate::events::port_of;
use crate::{address_on, on_both_devices};

struct Cluster {
    server: Running,
    /// The flags of a client, and the server's address.
    client_arguments: String,
    _service: Service,
}

impl Cluster {
    fn start(device: &str, flags: &str, handshake_seconds: u32) -> Self {
        let (service, address) =
            (Service::start(&format!("-d {device} --spin 0")), address_on(device));
        let proxy = format!("--proxy {}", service.socket);
        let mut server = start!(
            "run @key-value-server {proxy} {flags} --cm-listen {address} -- {address} 0 {handshake_seconds}"
        );
        let port = port_of(&mut server);
        let client_arguments =
            format!("{proxy} --guest process --cm-connect {address} -- {address} {port}");
        Self { server, client_arguments, _service: service }
    }

    fn client(&self, commands: &str) -> Running {
        start!("run @key-value-client {} {commands}", self.client_arguments)
    }

    fn stalled_client(&self) -> Running {
        let mut client =
            start!("run @event-probe {}", self.client_arguments.replace(" -- ", " -- stall "));
        client.wait_for("stalled");
        client
    }
}

on_both_devices! {
    fn eight_clients_of_which_one_stalls_and_one_is_killed(device) {
        let (guest, rounds) = if device == "soft0" { ("qemu", 500) } else { ("process", 50) };
        // A worker that waited for the stalled client would keep its next client out for good.
        let cluster = Cluster::start(device, &format!("--cpus 4 --guest {guest}"), 3600);
        let _stalled = cluster.stalled_client();
        let mut victim = cluster.client(&format!("put victim alive get victim check v {}", u32::MAX));
        victim.wait_for("alive");
        let names = ["a", "b", "c", "d", "e", "f"];
        let clients = names.map(|name| {
            let mut client = cluster.client(&format!("get {name} check {name} {rounds}"));
            // A busy lab cannot attach six guests at once within the launcher's time limit.
            if in_lab() {
                client.wait_for("not found");
            }
            (name, client)
        });
        assert!(!victim.has_ended(), "{}", victim.finish());
        victim.signal(Signal::KILL);
        for (name, client) in clients {
            assert_eq!(client.finish().success().stdout, format!("{name}: not found\n{rounds} rounds checked\n"));
        }
        eventually("seven have left", || cluster.server.stdout().matches("has left").count() == 7);

        let (mut commands, mut expected) = ("get victim get nobody".to_owned(), "victim: alive\nnobody: not found\n".to_owned());
        for (name, round) in names.iter().flat_map(|name| (rounds - 10..rounds).map(move |round| (name, round))) {
            let (key, word) = (format!("{name}.{}", round % 10), format!("{name}={round};"));
            commands += &format!(" get {key}");
            expected += &format!("{key}: {}\n", word.repeat(92 / word.len()));
        }
        assert_eq!(cluster.client(&commands).finish().success().stdout, expected);

        cluster.server.signal(Signal::INT);
        let finished = cluster.server.finish();
        let stored = finished.stdout.lines().filter_map(|line| line.strip_prefix("worker ")?.split(' ').nth(2)?.parse().ok());
        let stored: Vec<u32> = stored.collect();
        assert!(stored.len() == 4 && stored.iter().all(|&count| count >= 2 * rounds), "{finished}");
    }
}

#[test]
fn a_handshake_that_takes_too_long_is_dropped() {
    let mut cluster = Cluster::start("soft0", "--guest process", 1);
    let _stalled = cluster.stalled_client();
    cluster.server.wait_for("was dropped: the deadline passed");
}

#[test]
fn a_full_worker_rejects_clients_until_others_have_left() {
    let cluster = Cluster::start("soft0", "--guest process", 3600);
    let arguments = cluster.client_arguments.replace(" -- ", " -- hold ");
    let mut crowd = start!("run @event-probe {arguments} 256");
    crowd.wait_for("connected");
    cluster.client("get key").finish().fails(1, "rejected");
    crowd.signal(Signal::KILL);
    eventually("all have left", || cluster.server.stdout().matches("has left").count() == 256);
    assert_eq!(cluster.client("put key 1 get key").finish().success().stdout, "key: 1\n");
    cluster.client(&format!("get {}", "k".repeat(33))).finish().fails(1, "too long");
}
