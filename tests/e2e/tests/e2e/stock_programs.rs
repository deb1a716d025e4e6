//! Debian's own RDMA programs, as processes on soft0.

use harness::*;
use serde_json::Value;

use crate::BENCHMARKS;

/// A proxy, and a network in which its guests meet.
pub struct Site {
    pub service: Service,
    network: PrivateNetwork,
}

impl Site {
    pub fn new() -> Self {
        Self { service: Service::start("-d soft0"), network: PrivateNetwork::default() }
    }

    /// Starts `univerbs LINE` on the proxy. The proxy's flag takes the place of a `+` in the line.
    pub fn start(&self, line: &str) -> Running {
        let line = line.replacen('+', &format!("--proxy {}", self.service.socket), 1);
        // Without this UCX would take shared memory, and libfabric would size its queues for more
        // peers than a test has.
        let variables = [("UCX_TLS", "rc_verbs,ud_verbs,self"), ("FI_UNIVERSE_SIZE", "4")];
        spawn(self.network.enter(&command(&line)).envs(variables))
    }

    fn start_program(&self, line: &str) -> Running {
        self.start(&format!("run --guest process + -- {line}"))
    }

    pub fn wait_until_it_listens(&self, server: &mut Running) {
        eventually("the server listens", || {
            let listeners = self.service.status()["guests"][0]["listeners"].clone();
            self.network.has_tcp_listener() || !listeners[0].is_null() || server.has_ended()
        });
    }

    /// How many sends each guest had posted when it left, once all have.
    fn sends(&self) -> Vec<u64> {
        eventually("the guests have left", || {
            let log = self.service.process.stderr();
            log.matches("attached").count() == log.matches("detached").count()
                && self.service.status()["guests"][0].is_null()
        });
        let sends = |line: &str| serde_json::from_str::<Value>(line).ok()?["sends"].as_u64();
        self.service.process.stderr().lines().filter_map(sends).collect()
    }

    /// Runs both programs to their success, and returns the client. At least `sends` requests must
    /// have gone through the proxy.
    #[track_caller]
    fn pair(&self, server: &str, client: &str, sends: u64) -> Finished {
        let as_process = |line| format!("run --guest process + -- {line}");
        self.pair_of_commands(&as_process(server), &as_process(client), sends)
    }

    /// As [`pair`](Self::pair), with two lines for [`start`](Self::start).
    #[track_caller]
    pub fn pair_of_commands(&self, server: &str, client: &str, sends: u64) -> Finished {
        let before: u64 = self.sends().iter().sum();
        let mut server = self.start(server);
        self.wait_until_it_listens(&mut server);
        let client = self.start(client).finish();
        let of_server = server.stdout() + &server.stderr();
        assert!(client.status.success(), "{client}\n--- the server\n{of_server}");
        server.finish().success();
        eventually("the log has the sends", || self.sends().iter().sum::<u64>() >= before + sends);
        client
    }

    /// As [`pair`](Self::pair), for a program whose client is the same line with a host.
    #[track_caller]
    fn with_itself(&self, line: &str, sends: u64, expected: &str) {
        let client = self.pair(line, &format!("{line} 192.0.2.1"), sends);
        assert!(client.stdout.contains(expected), "{client}");
    }
}

pub fn perftest_programs() -> impl Iterator<Item = String> {
    let name =
        |benchmark: &str| benchmark.split_once(' ').map(|(kind, verb)| format!("ib_{verb}_{kind}"));
    BENCHMARKS.into_iter().filter_map(name)
}

#[test]
fn ibv_devinfo_describes_soft0() {
    let info = univerbs!("run --guest process -d soft0 ibv_devinfo -- -v").success();
    for words in ["hca_id:\tsoft0", "PORT_ACTIVE", "InfiniBand", "fe80:0000"] {
        assert!(info.stdout.contains(words) && info.stderr.is_empty(), "{info}");
    }
}

#[test]
fn the_pingpongs() {
    let site = Site::new();
    for flags in ["", "-e"] {
        for transport in ["rc", "uc", "ud", "srq"] {
            site.with_itself(
                &format!("ibv_{transport}_pingpong -n 50 -c {flags}"),
                100,
                "50 iters",
            );
        }
    }
    site.with_itself("ibv_rc_pingpong -n 50 -c -N", 100, "50 iters");
}

#[test]
fn perftest_by_count() {
    let site = Site::new();
    for program in perftest_programs() {
        // perftest has no events for WRITE.
        for flags in
            ["", "-R", "-e"].iter().filter(|&&flags| flags != "-e" || !program.contains("write"))
        {
            site.with_itself(&format!("{program} -F -n 77 {flags}"), 77, " 77 ");
        }
    }
}

#[test]
fn perftest_by_duration() {
    let site = Site::new();
    for program in perftest_programs() {
        site.with_itself(&format!("{program} -F -D 1"), 2, "#iterations");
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
        let client = site.pair(server, client, sends);
        assert!(client.stdout.contains(expected), "{client}");
    }
}

#[test]
fn qperf_with_its_forking_server() {
    let site = Site::new();
    for (flags, tests) in [
        ("", "rc_bw ud_lat rc_rdma_read_lat ver_rc_compare_swap"),
        ("-cm1", "rc_lat rc_rdma_write_bw"),
    ] {
        let client = site.pair("qperf", &format!("qperf 127.0.0.1 -t 1 {flags} {tests} quit"), 6);
        assert_eq!(client.stdout.matches(" = ").count(), tests.split(' ').count(), "{client}");
    }
}

#[test]
fn libfabric() {
    let site = Site::new();
    for endpoint in ["msg", "dgram"] {
        site.with_itself(
            &format!("fi_pingpong -p verbs -e {endpoint} -I 50 -S 1024 -c"),
            100,
            "=50",
        );
    }
}

#[test]
fn ucx() {
    let site = Site::new();
    for test in ["put_lat -x rc_verbs -d soft0:1", "am_bw -x rc_verbs -d soft0:1", "tag_lat"] {
        site.with_itself(&format!("ucx_perftest -n 100 -w 10 -t {test}"), 100, "Final:");
    }
}

#[test]
fn an_mpi_allreduce_among_four_ranks() {
    let (site, program) = (Site::new(), c_program("mpi_allreduce"));
    let flags = "--allow-run-as-root --oversubscribe --mca pml ucx --mca btl self \
        --mca pml_ucx_tls any --mca pml_ucx_devices any";
    let job = site.start_program(&format!("mpirun -n 4 {flags} {program}")).finish().success();
    assert_eq!(job.stdout.matches("of 4 has the right sums").count(), 4, "{job}");
    assert_eq!(site.sends().iter().filter(|&&sends| sends >= 6).count(), 4);
}

#[test]
fn stock_perftest_pairs_with_our_images() {
    let site = Site::new();
    for (benchmark, program) in BENCHMARKS.iter().zip(perftest_programs()) {
        for we_serve in [true, false] {
            site.sends();
            let start = |is_ours, role| match is_ours {
                true => site.start(&format!("{benchmark} + -n 77 {role}")),
                false => site.start_program(&format!("{program} -F -n 77 {role}")),
            };
            let mut server = start(we_serve, if we_serve { "--server" } else { "" });
            site.wait_until_it_listens(&mut server);
            let client = start(!we_serve, "127.0.0.1").finish().success();
            assert!(client.stdout.contains(" 77 "), "{client}");
            server.finish().success();
        }
    }
}
