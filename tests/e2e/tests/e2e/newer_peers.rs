//! What perftest has changed since 4.5. Debian has no newer one, so the test plays its part.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use harness::*;

const LINE: &str = "bw read -n 50 -s 512 -q 3 --report_gbits -d soft0 --guest process";

/// Starts an end of ours, and goes through the first steps as a stock peer of this `version`.
fn meet(version: &str, we_serve: bool, flags: &str) -> (Running, TcpStream) {
    let (ours, mut stream) = if we_serve {
        let port = free_port();
        let mut server = start!("{LINE} {flags} --server --bind 127.0.0.1 -p {port}");
        server.wait_for("Waiting for a client");
        (server, TcpStream::connect(("127.0.0.1", port)).unwrap())
    } else {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client =
            start!("{LINE} {flags} 127.0.0.1 -p {}", listener.local_addr().unwrap().port());
        (client, listener.accept().unwrap().0)
    };
    for record in [
        format!("{version:\0<16}").as_bytes(),
        &4096_u32.to_be_bytes(),
        &64_u32.to_be_bytes(),
        b"5\0",
    ] {
        swap(&mut stream, record);
    }
    (ours, stream)
}

fn swap(stream: &mut TcpStream, record: &[u8]) -> Vec<u8> {
    let mut answer = vec![0; record.len()];
    stream.write_all(record).and_then(|()| stream.read_exact(&mut answer)).unwrap();
    answer
}

/// What perftest 26.01 states for [`LINE`], up to its device's attributes.
fn parameters(length: usize) -> Vec<u8> {
    let words: [u32; 20] = [0, 0, 4, 1, 0, 0, 0, 0, 0, 512, 0, 50, 0, 3, 5, 0, 0, 0, 0, 0];
    let mut record: Vec<_> = words.into_iter().flat_map(u32::to_be_bytes).collect();
    record.resize(length, 0);
    record
}

fn assert_a_key_follows(stream: &mut TcpStream) {
    let mut key = [0; 59];
    stream.read_exact(&mut key).unwrap();
    assert_eq!((key[4], key[9], key[58]), (b':', b':', 0), "{}", key.escape_ascii());
}

#[test]
fn perftest_26_01_gets_the_parameters_that_it_insists_on() {
    for (we_serve, length) in [(true, 320), (true, 312), (false, 320)] {
        let (_ours, mut stream) = meet("6.28", we_serve, "");
        let stated = swap(&mut stream, &parameters(length));
        assert_eq!(stated[..80], parameters(80));
        assert_eq!(stated[224..228], 128_u32.to_ne_bytes(), "the most outstanding READs");
        assert_a_key_follows(&mut stream);
    }
    let (ours, mut stream) = meet("6.28", true, "-s 1024");
    swap(&mut stream, &parameters(320));
    ours.finish().fails(1, "the two ends differ in -s.");
    let (ours, mut stream) = meet("6.28", false, "");
    swap(&mut stream, &parameters(312));
    ours.finish().fails(1, "perftest 26.01, built without mlx5's headers");
}

#[test]
fn the_flag_that_keeps_a_stock_peer_in_order_is_named() {
    for (version, flags, advice) in [
        ("6.23", "", None),
        ("6.24", "", Some("--no_ddp")),
        ("6.26", "--no_ddp", None),
        ("6.27", "", Some("--no_enhanced_reorder")),
        ("6.29", "", Some("--no_enhanced_reorder")),
    ] {
        let (ours, mut stream) = meet(version, false, flags);
        assert_a_key_follows(&mut stream);
        drop(stream);
        let ours = ours.finish().fails(1, "during set-up");
        let named = ours
            .stderr
            .split_once("mlx5 card, give both ends ")
            .and_then(|(_, rest)| rest.split(':').next());
        assert_eq!(named, advice, "{ours}");
    }
}
