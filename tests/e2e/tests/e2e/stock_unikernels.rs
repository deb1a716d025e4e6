//! Debian's own RDMA programs as unikernels: with each other on soft0, and on rxe with the same
//! binaries running natively.

use std::process::Command;

use harness::*;
use rustix::process::Signal;

use crate::peers::wait_for_listener;
use crate::stock_programs::{Site, perftest_programs};

/// The port of perftest and the pingpongs. Each site has a network of its own.
const ADDRESS: &str = "127.0.0.1:18515";
/// The grants of a server, which listens at any address, and of its client.
const BY_CM: [&str; 2] = ["--cm-listen 0.0.0.0", "--cm-connect 127.0.0.1"];

/// The lines of a server and its client, which differs only by naming a host.
fn ends(flags: &str, program: &str) -> [String; 2] {
    let grants = match program.contains(" -R") {
        true => BY_CM.map(String::from),
        false => ["--listen", "--connect"].map(|flag| format!("{flag} {ADDRESS}")),
    };
    [
        format!("run + {} {flags} -- {program}", grants[0]),
        format!("run + {} {flags} -- {program} 127.0.0.1", grants[1]),
    ]
}

#[track_caller]
fn with_itself(site: &Site, program: &str, sends: u64, expected: &str) {
    let [server, client] = ends("", program);
    let client = site.pair_of_commands(&server, &client, sends);
    assert!(client.stdout.contains(expected) && !client.stdout.contains("inf"), "{client}");
}

#[test]
fn ibv_devinfo_says_what_it_says_as_a_process() {
    let [unikernel, process] = ["qemu", "process"]
        .map(|guest| univerbs!("run --guest {guest} -d soft0 ibv_devinfo -- -v").success());
    assert!(unikernel.stdout.contains("hca_id:\tsoft0") && unikernel.stderr.is_empty());
    assert_eq!(unikernel.stdout, process.stdout);
}

#[test]
fn the_pingpongs() {
    let site = Site::new();
    for program in ["rc_pingpong", "uc_pingpong", "ud_pingpong", "srq_pingpong", "rc_pingpong -e"] {
        with_itself(&site, &format!("ibv_{program} -n 50 -c"), 100, "50 iters");
    }
}

#[test]
fn perftest_by_count() {
    let site = Site::new();
    for program in perftest_programs() {
        with_itself(&site, &format!("{program} -F -n 77"), 77, " 77 ");
    }
}

#[test]
fn perftest_through_the_connection_manager_and_with_events() {
    let site = Site::new();
    for program in perftest_programs() {
        // perftest has no events for WRITE.
        let events = if program.contains("write") { "" } else { "-e" };
        with_itself(&site, &format!("{program} -F -n 77 -R {events}"), 77, " 77 ");
    }
}

/// An alarm ends these. `ib_write_lat` is in a loop that makes no call when it comes.
#[test]
fn perftest_by_duration() {
    let site = Site::new();
    for program in perftest_programs() {
        with_itself(&site, &format!("{program} -F -D 1 --cpu_util"), 2, "#iterations");
    }
}

/// A second thread prints the rows, while the first keeps the guest's one processor busy.
#[test]
fn perftest_until_ctrl_c() {
    for program in perftest_programs().filter(|program| program.ends_with("bw")) {
        let site = Site::new();
        let [server, client] = ends("", &format!("{program} -F -D 1 --run_infinitely"));
        let mut server = site.start(&server);
        site.wait_until_it_listens(&mut server);
        let mut client = site.start(&client);
        eventually("it prints two rows", || {
            let table = client.stdout().split_once("MsgRate").map(|(_, it)| it.lines().count());
            table > Some(2) || client.has_ended()
        });
        assert!(!client.has_ended(), "{}", client.finish());
        for end in [server, client] {
            end.signal(Signal::INT);
            // The second may notice first that its peer has gone.
            let end = end.finish();
            assert!(matches!(end.status.code(), Some(130 | 1)), "{end}");
        }
    }
}

#[test]
fn the_examples_of_librdmacm() {
    let site = Site::new();
    for (server, client, sends, expected) in [
        ("rping -s -C 5 -V", "rping -c -a 127.0.0.1 -C 5 -V -v", 20, "rdma-ping-4"),
        ("rdma_server", "rdma_client", 2, "rdma_client: end 0"),
        ("ucmatose -c 3", "ucmatose -c 3 -s 127.0.0.1", 60, "return status 0"),
        ("udaddy -c 3", "udaddy -c 3 -s 127.0.0.1", 60, "return status 0"),
    ] {
        let server = format!("run + {} -- {server}", BY_CM[0]);
        let client = format!("run + {} --cpus 2 -- {client}", BY_CM[1]);
        let client = site.pair_of_commands(&server, &client, sends);
        assert!(client.stdout.contains(expected), "{client}");
    }
}

#[test]
fn libfabric() {
    let site = Site::new();
    for endpoint in ["msg", "dgram"] {
        let flags =
            "--cm-listen 127.0.0.1 --cm-connect 127.0.0.1 --env FI_VERBS_DGRAM_USE_NAME_SERVER=0";
        let [server, client] =
            ends(flags, &format!("fi_pingpong -p verbs -e {endpoint} -I 50 -S 1024 -c"));
        let (server, client) = (server + " -B 18515", client + " -P 18515");
        let client = site.pair_of_commands(&server, &client, 100);
        assert!(client.stdout.contains("=50") && client.stderr.is_empty(), "{client}");
    }
}

#[test]
fn ucx() {
    let site = Site::new();
    for test in ["put_lat -x rc_verbs -d soft0:1", "tag_lat"] {
        let program = format!("ucx_perftest -p 18515 -n 100 -w 10 -t {test}");
        let [server, client] = ends("--env UCX_TLS=rc_verbs,ud_verbs,self", &program);
        let client = site.pair_of_commands(&server, &client, 100);
        assert!(client.stdout.contains("Final:") && !client.stdout.contains("ERROR"), "{client}");
    }
}

/// Runs a server and its client on rxe, one as a unikernel and one natively. `PORT` in their lines
/// stands for a free one.
#[track_caller]
fn against_native(flags: &str, lines: [&str; 2], unikernel_serves: bool, expected: &str) {
    let port = free_port();
    let [server, client] = lines.map(|line| line.replace("PORT", &port.to_string()));
    let by_cm = server.starts_with("rping");
    let start = |line: &str, is_unikernel: bool, verb: &str| {
        let grant = format!("--{}{verb} 192.0.2.1:{port}", if by_cm { "cm-" } else { "" });
        let words: Vec<_> = line.split(' ').collect();
        match is_unikernel {
            true => start!("run -d rxe0 {flags} {grant} -- {line}"),
            false => spawn(Command::new(words[0]).args(&words[1..])),
        }
    };
    let server = start(&server, unikernel_serves, "listen");
    wait_for_listener(port);
    let client = start(&client, !unikernel_serves, "connect").finish();
    assert!(client.stdout.contains(expected), "{client}\n--- the server\n{}", server.stderr());
    client.success();
    server.finish().success();
}

fn perftest_against_native(flags: &str, program: &str, unikernel_serves: bool) {
    let server = format!("{program} -d rxe0 -F -u 18 -n 21 -p PORT");
    against_native(flags, [&server, &format!("{server} 192.0.2.1")], unikernel_serves, " 21 ");
}

#[test]
#[ignore = "needs rxe"]
fn perftest_pairs_with_a_native_one_on_rxe() {
    perftest_against_native("--accel tcg", "ib_send_lat", true);
}

/// In the lab a program starts several times faster under KVM than under TCG.
#[test]
#[ignore = "needs kvm"]
fn perftest_and_rping_pair_with_native_ones_on_rxe_in_both_roles() {
    for unikernel_serves in [true, false] {
        perftest_against_native("--accel kvm", "ib_write_bw", unikernel_serves);
        let rping = ["-s", "-c"].map(|role| format!("rping {role} -a 192.0.2.1 -p PORT -C 3 -Vv"));
        against_native("--accel kvm", [&rping[0], &rping[1]], unikernel_serves, "rdma-ping-2");
    }
}
