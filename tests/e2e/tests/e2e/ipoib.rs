//! IP over InfiniBand, between two QEMU guests.

use std::process::Command;

use harness::*;
use rustix::process::Signal;

use crate::on_both_devices;

fn frames_over_rc(client: &Finished) -> u32 {
    let count = client.stdout.split(" over RC").next().and_then(|start| start.rsplit(' ').next());
    count.unwrap().parse().unwrap()
}

on_both_devices! {
    fn ping_udp_and_tcp_in_each_mode_and_in_mixed_modes(device) {
        let service = Service::start(&format!("-d {device}"));
        let guest = format!("run @ip-peer --proxy {} --", service.socket);
        for server_mode in ["datagram", "connected"] {
            let mut server = start!("{guest} {server_mode} 10.0.0.1/24");
            server.wait_for("\n");
            // rxe does not loop multicast back, so there the client is told where the server is.
            let (place, mebibytes, echoes) = match device {
                "soft0" => (String::new(), 8, 4),
                _ => (server.stdout().replace("ready at", ""), 1, 2),
            };
            // Each client comes back at the same address, with new queue pairs.
            let clients: &[_] = if device == "soft0" { &["connected", "datagram", "connected"] } else { &["connected", "datagram"] };
            for &client_mode in clients {
                let client = univerbs!("{guest} {client_mode} 10.0.0.2/24 10.0.0.1 {mebibytes} {place}").success();
                let counts = ["ping: ", "UDP: ", "the right CRC"].map(|line| client.stdout.matches(line).count());
                assert_eq!(counts, [2, echoes, 1], "{client}");
                let both_connect = [server_mode, client_mode] == ["connected"; 2];
                assert_eq!(frames_over_rc(&client) > 0, both_connect, "{client}");
                // With an MTU of 65,520 a MiB is 17 frames; over UD it would be over 500.
                assert!(frames_over_rc(&client) < 100 * mebibytes, "{client}");
            }
            server.signal(Signal::INT);
            server.finish().fails(130, "");
        }
    }
}

#[test]
fn a_late_neighbour_is_found_and_two_floods_pass_each_other() {
    univerbs!("run @ipoib-probe -d soft0 --guest process").success();
}

/// Each line has the IP MTU of datagram mode, and the longest frame with its 4-byte header.
#[test]
fn datagrams_keep_to_the_mtu_of_the_broadcast_group() {
    let printed = univerbs!("run @ipoib-probe -d soft0 --guest process -- mtu").success().stdout;
    assert_eq!(printed, "2044 2048\n508 512\n4092 4096\n");
}

#[test]
fn tshark_decodes_the_capture() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let status = command("run @capture -d soft0").stdout(file.reopen().unwrap()).status();
    assert!(status.unwrap().success());
    let mut tshark = Command::new("tshark");
    tshark.args(
        "-n -T fields -E separator=/s -e frame.protocols -e ipoib.dgid -e arp.hw.type -e ip.dst -r"
            .split(' '),
    );
    let decoded = run(tshark.arg(file.path())).success().stdout;
    let lines: Vec<_> =
        decoded.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(
        lines,
        [
            "ipoib:arp ff12:401b:ffff::ffff:ffff 32",
            "ipoib:arp fe80::275:7662:0:4 32",
            "ipoib:ip:udp:data fe80::275:7662:0:4 10.0.0.2",
            "ipoib:ip:udp:data fe80::275:7662:0:4 10.0.0.1",
        ]
    );
}
