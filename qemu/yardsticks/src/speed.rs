//! The data path on soft0, beside the machine's own limits.

use std::process::{Command, Stdio};
use std::time::Instant;

use harness::{Service, command, image, spawn, univerbs};

use crate::bare;
use crate::programs::{Row, message_rate, on_one_core, typical, ucx};
use crate::report::Sheet;
use crate::report::Target::{self, AtLeast, AtMost};

const WRITE_LATENCY: &str = "lat write -n 200000";

pub fn latency(sheet: &mut Sheet) {
    for (verb, most) in [("write", 2.5), ("send", 3.0), ("read", 3.0), ("atomic", 3.0)] {
        let floor = sheet.figure("the floor, µs", bare::floor());
        let row = Row::of(&format!("lat {verb} -n 200000"));
        let typical = sheet.figure(&format!("`lat {verb}`, µs"), row.get("t_typical_us"));
        sheet.ratio(&format!("`lat {verb}` / the floor"), typical / floor, AtMost(most));
        sheet.ratio(
            &format!("`lat {verb}`: p99 / typical"),
            row.get("t_p99_us") / typical,
            AtMost(3.0),
        );
        if verb == "write" {
            sheet
                .figure("`lat write`: doorbells in 1,000 iterations", row.get("doorbells") / 200.0);
        }
    }
    sheet.figure(
        "`lat write --guest process`, µs",
        typical(&format!("{WRITE_LATENCY} --guest process")),
    );
    sheet.figure("UCX `tag_lat`, µs", ucx("tag_lat", 8, 200_000).typical_us);
}

pub fn hypercalls(sheet: &mut Sheet) {
    let slow = typical("lat write -n 20000 --data-path hypercall");
    let slow = sheet.figure("`lat write` by hypercall, µs", slow);
    sheet.ratio("latency: by hypercall / by ring", slow / typical(WRITE_LATENCY), AtLeast(3.0));
    let slow = message_rate("bw write -s 2 -n 100000 --data-path hypercall");
    let slow = sheet.figure("`bw write -s 2` by hypercall, M/s", slow);
    let fast = sheet.figure("`bw write -s 2`, M/s", message_rate("bw write -s 2 -n 2000000"));
    sheet.ratio("message rate: by ring / by hypercall", fast / slow, AtLeast(3.0));
}

pub fn bandwidth(sheet: &mut Sheet) {
    let theirs = sheet.figure("UCX `tag_bw` at 8 B, M/s", ucx("tag_bw", 8, 2_000_000).mpps);
    let ours =
        sheet.figure("`bw write -s 2 -l 16`, M/s", message_rate("bw write -s 2 -l 16 -n 3200000"));
    sheet.ratio("`bw write -s 2 -l 16` / UCX `tag_bw`", ours / theirs, AtLeast(1.0));

    let native = message_rate("bw write -s 2 -l 16 -n 3200000 --guest process");
    sheet.ratio("the same from a process guest", native / theirs, Target::None);
    let [tagged, _] = ["tag_bw", "ucp_put_bw"].map(|test| {
        sheet.figure(
            &format!("UCX `{test}` at 2 MiB, MiB/s"),
            ucx(test, 2 << 20, 2000).mib_per_second,
        )
    });
    for verb in ["send", "write", "read"] {
        let memcpy = sheet.figure("`memcpy` of 2 MiB, MiB/s", bare::memcpy());
        let ours = Row::of(&format!("bw {verb} -s 2M -n 5000")).get("bw_avg_mib_s");
        sheet.figure(&format!("`bw {verb}` at 2 MiB, MiB/s"), ours);
        sheet.ratio(&format!("`bw {verb}` at 2 MiB / `memcpy`"), ours / memcpy, AtLeast(0.9));
        sheet.ratio(&format!("`bw {verb}` at 2 MiB / UCX `tag_bw`"), ours / tagged, AtLeast(1.3));
    }
}

pub fn scarce_cores(sheet: &mut Sheet) {
    let doorbell = sheet.figure("a doorbell on one core, µs", on_one_core(bare::doorbell));
    let two = sheet.figure("`lat write --guests 2`, µs", typical("lat write -n 10000 --guests 2"));
    sheet.ratio("`lat write --guests 2` / the doorbell", two / doorbell, AtMost(4.0));
    let service = Service::start("-d soft0");
    let humble =
        Row::of_humble(&format!("lat write -n 10000 --guests 2 --proxy {}", service.socket));
    sheet.ratio(
        "the same with the guests under `chrt --idle`",
        humble.get("t_typical_us") / doorbell,
        Target::None,
    );
    let pinned =
        sheet.figure("`lat write` on one core, µs", on_one_core(|| typical("lat write -n 10000")));
    sheet.ratio("`lat write` on one core / the doorbell", pinned / doorbell, Target::None);

    let _neighbour = spawn(Command::new("sh").args(["-c", "while :; do :; done"]));
    let row = Row::of("lat write -D 2 -f 0");
    sheet.figure("`lat write` beside a busy process, µs", row.get("t_typical_us"));
    sheet.figure("the same, mean", row.get("t_avg_us"));
}

pub fn overheads(sheet: &mut Sheet) {
    let printed = univerbs!("run @api-cost -d soft0 --accel tcg").success().stdout;
    let ratios: Vec<f64> = printed.split_whitespace().map(|ratio| ratio.parse().unwrap()).collect();
    sheet.ratio("a WRITE and its completion: safe API / raw layer", ratios[0], AtMost(1.05));
    sheet.ratio("the same: with 1,000 idle QPs and CQs / without", ratios[1], AtMost(1.1));

    let empty = sheet.figure("an empty image, start to exit, ms", bare::empty_image());
    let began = Instant::now();
    let status = command("lat write -n 5 -d soft0 --accel tcg").stdout(Stdio::null()).status();
    assert!(status.unwrap().success());
    let ours =
        sheet.figure("`lat write -n 5`, start to exit, ms", began.elapsed().as_secs_f64() * 1e3);
    sheet.ratio("`lat write -n 5` / an empty image", ours / empty, AtMost(1.5));

    for name in ["bench-lat", "bench-bw"] {
        let bytes =
            std::fs::metadata(std::path::Path::new(&image("api-cost")).with_file_name(name))
                .unwrap()
                .len();
        sheet.ratio(
            &format!("the image {name} / 1 MiB"),
            bytes as f64 / f64::from(1 << 20),
            AtMost(1.0),
        );
    }
}
