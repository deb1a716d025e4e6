//! Bad usage is refused by name, with status 2, before any boot.

use harness::*;

#[test]
fn bad_usage_is_refused_before_qemu_is_needed() {
    let sizes = ["4294967297", "0", "-1", "2147483649", "1.5", "x"]
        .map(|size| format!("lat write -s {size}"));
    let others = [
        ("bw write -s 2M -q 16384", "too little guest memory"),
        ("lat write -n 4", "--iters"),
        ("bw write -t 15001", "--tx-depth"),
        ("lat send -S 16", "--sl"),
        ("lat write -i 2", "-i 2"),
        ("lat write -x 3", "-x 3"),
        ("lat write -D 4 -f 2", "-f 2"),
        ("lat write -c UD", "only send"),
        ("lat read -c UC", "only send and write"),
        ("lat atomic -a", "8 bytes"),
        ("lat write -e", "-e is not"),
        ("lat write -b", "-b is not"),
        ("bw write -H", "-H is not"),
        ("bw write --use-srq", "--use-srq"),
        ("bw read -I 8", "-I is"),
        ("bw write -o 2", "-o is"),
        ("bw write -l 7", "multiple of -l 7"),
        ("bw write --rate_limit 11", "--rate_limit_type SW"),
        ("lat write -s 1G", "too little guest memory"),
        ("bw write -a -D 2", "--sizes"),
        ("bw write --sizes 4K,8,4096", "4096 twice"),
        ("bw write -T 4", "-T needs -R"),
        ("bw read --write_with_imm", "only for write"),
        ("bw send -g -M 1:2:3", "multicast GID"),
        ("bw write --pin 0-9999:0", "no list of cores"),
        ("bw write --pin 1023:0", "no core 1023"),
        ("bw write --numa_node 999", "no such node"),
        ("bw write --guest process --accel tcg", "--accel"),
        ("bw write -R -c UC", "-R is only for RC"),
        ("bw write -R --server", "--proxy"),
        ("bw write --bind 127.0.0.1", "--bind needs"),
        ("bw write -c XRC", "XRC is unsupported"),
        ("bw write -c DC", "DC is unsupported"),
        ("bw write --use_cuda=0", "--use_cuda is not available"),
        ("bw send -E 00:11:22:33:44:55", "raw Ethernet"),
        ("bw write --no-such-flag", "--no-such-flag"),
    ];
    for (line, cause) in sizes.iter().map(|line| (&**line, "2^31")).chain(others) {
        let refused =
            run(command(&format!("{line} -d soft0")).env("PATH", "/nonexistent")).fails(2, cause);
        assert_eq!(refused.stdout, "");
    }
}

#[test]
fn a_limit_that_a_quota_has_set_is_named_by_its_flag() {
    let service =
        Service::start("-d soft0 --max-depth 64 --max-objects 100 --max-registered-bytes 8M");
    let guest = format!("--guest process --proxy {}", service.socket);
    for (line, cause) in [
        ("bw write -t 65", "(-t) comes to 65, and the proxy's --max-depth allows 64"),
        ("lat send -r 66", "(-r) comes to 66, and the proxy's --max-depth allows 64"),
        ("bw write -q 51", "(-q) comes to 102, and the proxy's --max-objects allows 100"),
        ("bw write -s 2M -q 5", "the proxy's --max-registered-bytes allows 8388608"),
    ] {
        univerbs!("{line} {guest}").fails(2, cause);
    }
    let settings = univerbs!("bw send -s 8 --json {guest}").success().json()["settings"].take();
    assert_eq!([&settings["tx_depth"], &settings["rx_depth"]], [64, 64], "defaults give way");
}

#[test]
fn the_help_is_grouped_and_has_examples() {
    for (kind, foreign) in [("lat", "--bidirectional"), ("bw", "--latency_gap")] {
        let help = univerbs!("{kind} --help").success().stdout;
        assert!(
            ["Work:", "Queues:", "Report:", "Examples:"].iter().all(|part| help.contains(part))
                && !help.contains(foreign),
            "{help}"
        );
    }
}
