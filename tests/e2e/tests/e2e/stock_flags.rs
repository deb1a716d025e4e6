//! Command lines that were written for stock perftest.

use std::process::Command;

use harness::*;

use crate::flags::observe;
use crate::{BENCHMARKS, column, remarks};

/// Flags of perftest 4.5, with values on both sides of its limits.
const CHOICES: &[(&str, &[&str])] = &[
    ("-s", &["1", "8", "0x40", "4K", "0"]),
    ("-n", &["4", "5", "48", "0x60", "1000"]),
    ("-D", &["0", "1", "2", "9"]),
    ("-f", &["0", "1", "3"]),
    ("-q", &["0", "1", "2", "7"]),
    ("-t", &["1", "3", "16", "15000", "15001"]),
    ("-r", &["1", "2", "7", "600", "16385"]),
    ("-l", &["1", "2", "3", "16"]),
    ("-Q", &["1", "2", "3", "100", "1025"]),
    ("-I", &["0", "1", "912", "1025"]),
    ("-o", &["0", "1", "200"]),
    ("-c", &["RC", "UC", "UD", "TCP"]),
    ("-m", &["4096", "1000"]),
    ("-x", &["0", "65"]),
    ("-S", &["0", "15", "16"]),
    ("-T", &["41", "0x60", "256"]),
    ("-u", &["18"]),
    ("-p", &["18000"]),
    ("-i", &["0", "1"]),
    ("-A", &["CMP_AND_SWAP", "SWAP"]),
    ("-M", &["255:1:0:0:0:2:201:133:0:0:0:0:0:0:0:1"]),
    ("-X", &["0"]),
    ("-w", &["0", "10", "-1"]),
    ("-y", &["0.5"]),
    ("--output", &["latency", "bandwidth", "message_rate"]),
    ("--rate_limit", &["10", "2.5", "11", "0"]),
    ("--rate_limit_type", &["SW", "HW", "PP"]),
    ("--rate_units", &["M", "g", "p"]),
    ("--burst_size", &["0", "10"]),
    ("--latency_gap", &["0", "5"]),
    ("--recv_post_list", &["1", "4"]),
    ("--pkey_index", &["0", "9"]),
    ("--retry_count", &["3"]),
    ("--tclass", &["96"]),
    ("--dlid", &["5"]),
    ("--flow_label", &["5"]),
    ("--inline_recv", &["64"]),
    ("--wait_destroy", &["1"]),
    ("--force-link", &["IB"]),
];
const SWITCHES: &str = "-a -b -e -g -z -R -F -N -C -H -U --run_infinitely --report_gbits --report-both --use-srq \
    --reversed --cpu_util --mr_per_qp --perform_warm_up --ipv6 --use_hugepages --use_old_post_send \
    --dont_xchg_versions --disable_pcie_relaxed --odp";

struct Line(String);

impl Line {
    fn has(&self, words: &str) -> bool {
        format!(" {} ", self.0).contains(&format!(" {words} "))
    }
}

/// Where the parsers differ: the words of perftest's refusal, and the lines that univerbs takes all
/// the same. It never refuses one of these lines that perftest takes.
type Exception = (&'static str, fn(&Line) -> bool);
const EXCEPTIONS: &[Exception] = &[
    // Later versions of perftest take these.
    ("Multiple QPs only available on bw tests", |line| line.has("-q 1")),
    ("rx depth can be only 1", |line| line.has("write")),
    ("ODP does not support", |_| true),
    ("iterations must be a multiple of", |line| line.has("--run_infinitely")),
    // univerbs can do these, and its first release took them.
    ("Events feature not available on WRITE", |line| line.has("bw") && !line.has("-X")),
    ("Duration mode doesn't work with events", |_| true),
    ("run_infinitely does not support", |_| true),
    ("run_infinitely mode is not supported in SEND Bidirectional", |_| true),
    ("SW Rate limiter cann't be executed", |line| line.has("bw")),
    ("Inline feature not available", |line| line.has("-I 0")),
    // The shared queue is as deep as the messages of all QPs, and not of one.
    ("SRQ depth should be greater than number of QPs", |line| line.has("-n 5")),
];

/// Neither program gets further than its parser: one finds no device, and the other no QEMU.
#[test]
fn both_parsers_agree_on_random_command_lines() {
    let (mut dice, mut counts, mut wrong) = (fastrand::Rng::with_seed(18), [0; 2], Vec::new());
    for _ in 0..2500 {
        let (benchmark, mut flags) = (dice.choice(BENCHMARKS).unwrap(), String::new());
        let odds = dice.u8(8..30);
        for (flag, values) in CHOICES {
            if dice.u8(..odds) == 0 {
                flags += &format!(" {flag} {}", dice.choice(*values).unwrap());
            }
        }
        flags.extend(
            SWITCHES.split(' ').filter(|_| dice.u8(..odds) == 0).map(|flag| format!(" {flag}")),
        );

        let (kind, verb) = benchmark.split_once(' ').unwrap();
        let mut stock = Command::new(format!("ib_{verb}_{kind}"));
        let theirs =
            stock.args(["-d", "no-such-device"]).args(flags.split_whitespace()).output().unwrap();
        let said = String::from_utf8([theirs.stdout, theirs.stderr].concat()).unwrap();
        let they_take = ["Did not detect devices", "no-such-device not found"]
            .iter()
            .any(|words| said.contains(words));
        let line = Line(format!("{benchmark}{flags}"));
        let ours =
            command(&format!("{} -d soft0", line.0)).env("PATH", "/nonexistent").output().unwrap();
        let we_said = String::from_utf8(ours.stderr).unwrap();
        let we_take = ours.status.code() != Some(2);
        assert_eq!(we_take, we_said.contains("is not on PATH"), "{}: {we_said}", line.0);

        let is_excepted =
            EXCEPTIONS.iter().any(|(words, applies)| said.contains(words) && applies(&line));
        if they_take != we_take && !(we_take && is_excepted) {
            wrong.push(format!(
                "{}\n  perftest: {}\n  univerbs: {}",
                line.0,
                said.trim(),
                we_said.trim()
            ));
        }
        counts[usize::from(they_take)] += 1;
    }
    assert!(wrong.is_empty(), "{} lines differ:\n{}", wrong.len(), wrong.join("\n"));
    assert!(counts.iter().all(|&count| count > 500), "refused and taken: {counts:?}");
}

/// Every long flag of perftest from 4.5 to 26.04 that the random lines lack. `=` stands for a value.
#[test]
fn every_other_flag_runs_or_is_refused_by_name() {
    const RUN: &str = "no_lock use-null-mr use_ooo no_ddp no_enhanced_reorder disable_dynamic_polling disable_numa \
        data_validation data_validation_debug write_with_imm ipv6-addr payload_file_path=x congest_type=DCQCN \
        cqe_poll=16 tph_mem=vm cpu_id=0 ph=1 pin_cores=0 numa_node=0 bind_source_ip=127.0.0.1 report-counters=x";
    const REFUSED: &str = "use_cuda= use_cuda_bus_id= use_cuda_dmabuf use_cuda_pcie_mapping use_data_direct \
        cuda_mem_type= use_rocm= use_rocm_dmabuf use_neuron= use_neuron_dmabuf use_hl= use_mlu= use_mlu_dmabuf \
        use_opencl= opencl_platform_id= use_ib_dm_dmabuf= gpu_touch= mmap= mmap-offset= hop_limit= source_mac= \
        dest_mac= dest_ip= source_ip= dest_port= source_port= ethertype= client mac_fwd use_rss remote_mac= \
        local_mac= remote_ip= local_ip= remote_port= local_port= tcp typical_pkt_size= raw_ipv6 promiscuous sniffer \
        raw_mcast flows= flows_burst= reply_every= vlan_en vlan_pcp= log_dci_streams= log_active_dci_streams= \
        unsolicited_write aes_xts encrypt_on_tx sig_before aes_block_size= kek_path= credentials_path= \
        data_enc_keys_number= data_enc_key_app_path= sig_offload dualport report-per-port connectionless";
    let line = "bw write -n 5 -d soft0 --guest process";
    for flag in RUN.split(' ') {
        univerbs!("{line} --{flag}").success();
    }
    for flag in REFUSED.split(' ') {
        let name = flag.trim_end_matches('=');
        univerbs!("{line} --{}", flag.replace('=', " 1"))
            .fails(2, &format!("--{name} is not available: "));
    }
}

#[test]
fn lines_from_vendors_guides_run_with_a_note_for_each_flag_that_does_nothing() {
    for (line, bytes, ignored) in [
        (
            "bw write -R -T 41 -s 65536 -F -x 0 -m 4096 --report_gbits -q 16 -D 1",
            "65536",
            &["-x", "-m"][..],
        ),
        ("bw write -s 8388608 -b -D 2 -q 3", "8388608", &[]),
        ("bw write -n 10 -R -s 2048 -D 1", "2048", &["-n"]),
        ("bw read -zR -D 1", "65536", &[]),
        ("lat send -n 10000 -i 1 -F --report_gbits", "2", &["--report_gbits"]),
        ("lat send --duration=1 -H", "2", &["-H"]),
        ("bw write -n 5 --cpu_util", "65536", &["--cpu_util"]),
    ] {
        let finished = univerbs!("{line} -d soft0 --guest process -F").success();
        let notes = remarks(&finished).into_iter().filter_map(|note| note.strip_prefix("note: "));
        let named: Vec<_> =
            notes.filter_map(|note| Some(note.split_once(" is ignored: ")?.0)).collect();
        assert_eq!(named, ignored, "{finished}");
        assert!(
            finished.stdout.contains(&format!("\n {bytes} "))
                && !finished.stdout.contains("CPU_Util"),
            "{finished}"
        );
    }
}

#[test]
fn values_are_overridden_as_perftest_overrides_them() {
    for (flags, setting, value, note) in [
        ("write -t 64", "tx_depth", 20, "-t 64 is lowered to 20"),
        ("write -t 4 -Q 8", "cq_moderation", 4, "-Q 8 is lowered to 4"),
        ("write -t 4 -l 10", "tx_depth", 10, "-t 4 is raised to 10"),
        ("send -r 7", "rx_depth", 8, "-r 7 is changed to 8"),
        ("send -r 600", "rx_depth", 20, "-r 600 is changed to 20"),
        ("read -o 200", "outstanding_reads", 128, "-o 200 is changed to 128"),
        ("write -m 1000", "mtu", 4096, "-m 1000 is ignored"),
        ("write --pkey_index 9", "pkey_index", 0, "--pkey_index 9 is changed to 0"),
        ("write -R -S 3", "sl", 0, "-S is ignored"),
        ("write --rate_limit 10", "burst_size", 20, "is changed to SW"),
    ] {
        let report =
            univerbs!("bw {flags} -n 20 -d soft0 --guest process --json").fails(0, note).json();
        assert_eq!(report["settings"][setting], value, "{flags}");
    }
    assert_eq!(observe("bw send -g -c RC -n 5").1["settings"]["connection"], "UD");
    assert_eq!(column(&observe("lat write -a -s 4 -n 5").1, "bytes").len(), 21);
}
