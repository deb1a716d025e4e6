//! The data path, beside the machine's own limits and beside UCX. A process guest stands for a KVM
//! guest: both run at the processor's own speed, and neither leaves the guest on the data path.

use std::process::Stdio;
use std::time::Instant;

use harness::{Awkward, command, image, univerbs};

use crate::machine::Guest::{self, Qemu};
use crate::machine::Mode;
use crate::programs::{Row, message_rate, typical, ucx};
use crate::sheet::Sheet;
use crate::sheet::Target::{self, AtLeast, AtMost};
use crate::{bare, ring};

fn floor(sheet: &mut Sheet) -> f64 {
    sheet.measure("the floor, µs", bare::floor)
}

fn ucx_rate(sheet: &mut Sheet, test: &str) -> f64 {
    sheet.measure(&format!("UCX `{test}`, M/s"), || ucx(test, 2, 3_000_000).mpps)
}

/// Enough messages for about half a second, and a multiple of every list.
fn messages(guest: Guest) -> u32 {
    guest.pick(4_000_000, 1_600_000)
}

pub fn latency(sheet: &mut Sheet) {
    let [put, tag] = ["ucp_put_lat", "tag_lat"].map(|test| {
        (test, sheet.measure(&format!("UCX `{test}`, µs"), || ucx(test, 2, 200_000).typical_us))
    });
    for guest in sheet.guests.clone() {
        let floor = floor(sheet);
        for (verb, most, mode, rival) in [
            ("write", guest.pick(1.15, 2.0), Some(Mode::WriteLatency), Some(put)),
            ("read", guest.pick(1.4, 2.2), Some(Mode::ReadLatency), None),
            ("atomic", guest.pick(1.4, 2.2), None, None),
            ("send", guest.pick(1.7, 3.0), Some(Mode::SendLatency), Some(tag)),
        ] {
            let (name, mut p99) = (format!("{guest}: `lat {verb}`"), 0.0);
            let ours = sheet.measure(&format!("{name}, µs"), || {
                let row = Row::of(guest, &format!("lat {verb} -n 150000"));
                p99 = row.get("t_p99_us");
                row.get("t_typical_us")
            });
            sheet.ratio(&format!("{name} / the floor"), ours / floor, AtMost(most));
            if let Some(mode) = mode {
                let name = format!("{guest}: the bare ring's {}", verb.to_uppercase());
                let bare = sheet.measure(&format!("{name}, µs"), || ring::latency(guest, mode));
                sheet.ratio(&format!("{name} / the floor"), bare / floor, AtMost(most));
            }
            if let Some((test, theirs)) = rival {
                sheet.ratio(&format!("{name} / UCX `{test}`"), ours / theirs, Target::None);
            }
            sheet.ratio(&format!("{name}, p99 / typical"), p99 / ours, AtMost(3.0));
        }
    }
}

pub fn rate(sheet: &mut Sheet) {
    let [put, tag] = ["ucp_put_bw", "tag_bw"].map(|test| (test, ucx_rate(sheet, test)));
    for guest in sheet.guests.clone() {
        let ours = |sheet: &mut Sheet, line: &str, messages| {
            let name = format!("{guest}: `bw {line}`");
            let measure = || message_rate(guest, &format!("bw {line} -s 2 -n {messages}"));
            (sheet.measure(&format!("{name}, M/s"), measure), name)
        };
        let bare = |sheet: &mut Sheet, verb: &str, mode| {
            let name = format!("{guest}: the bare ring's {verb}s");
            (sheet.measure(&format!("{name}, M/s"), || ring::rate(guest, mode)), name)
        };
        let compare = |sheet: &mut Sheet, (ours, name): &(f64, String), (test, theirs), target| {
            sheet.ratio(&format!("{name} / UCX `{test}`"), *ours / theirs, target);
        };

        let writes = [
            ours(sheet, "write", messages(guest)),
            ours(sheet, "write -l 16", messages(guest)),
            bare(sheet, "WRITE", Mode::WriteRate),
        ];
        for writes in &writes {
            compare(sheet, writes, put, guest.pick(AtLeast(1.0), Target::None));
            if guest == Qemu {
                compare(sheet, writes, tag, AtLeast(1.0));
            }
        }
        let sends = [ours(sheet, "send", messages(guest) / 2), bare(sheet, "SEND", Mode::SendRate)];
        for sends in &sends {
            compare(sheet, sends, tag, AtLeast(guest.pick(1.5, 0.5)));
        }
        let (two, name) = ours(sheet, "send --guests 2", messages(guest) / 4);
        let least = AtLeast(guest.pick(0.6, 0.7));
        sheet.ratio(&format!("{name} / in one guest"), two / sends[0].0, least);
        compare(sheet, &(two, name), tag, Target::None);
    }
}

/// The provider completes a request inside the post, so all that remains is what we add to an HCA's
/// own time. The targets are for a guest that is not emulated.
pub fn host_hca(sheet: &mut Sheet) {
    let provider = Awkward::new("instant");
    let (put, floor) = (ucx_rate(sheet, "ucp_put_bw"), floor(sheet));
    for guest in sheet.guests.clone() {
        let row = |line: &str| {
            Row::of_command(guest, provider.command(&format!("{line} -d {}", Awkward::DEVICE)))
        };
        let name = format!("{guest}: from a post to its completion");
        let added = sheet
            .measure(&format!("{name}, µs"), || row("lat read -n 150000").get("t_typical_us"));
        let most = guest.pick(AtMost(1.3), Target::None);
        sheet.ratio(&format!("{name} / the floor"), added / floor, most);
        for line in ["bw write", "bw write -l 16"] {
            let rate = sheet.measure(&format!("{guest}: `{line}`, M/s"), || {
                row(&format!("{line} -s 2 -n {}", messages(guest) / 2)).get("msg_rate_mpps")
            });
            let least = guest.pick(AtLeast(1.0), Target::None);
            sheet.ratio(&format!("{guest}: `{line}` / UCX `ucp_put_bw`"), rate / put, least);
        }
    }
}

pub fn bandwidth(sheet: &mut Sheet) {
    const COPIES: u32 = 5000;
    let [put, tag] = ["ucp_put_bw", "tag_bw"].map(|test| {
        let theirs = ucx(test, 2 << 20, COPIES).mib_per_second;
        (test, sheet.figure(&format!("UCX `{test}`, MiB/s"), theirs))
    });
    for guest in sheet.guests.clone() {
        for (line, rival) in [
            ("write", Some(put)),
            ("read", None),
            ("send", Some(tag)),
            ("write --guests 2", None),
            ("send --guests 2", None),
        ] {
            let name = format!("{guest}: `bw {line}`");
            let memcpy = sheet.figure("`memcpy`, MiB/s", bare::memcpy(COPIES));
            let ours = Row::of(guest, &format!("bw {line} -s 2M -n {COPIES}")).get("bw_avg_mib_s");
            sheet.figure(&format!("{name}, MiB/s"), ours);
            sheet.ratio(&format!("{name} / `memcpy`"), ours / memcpy, AtLeast(0.95));
            if let Some((test, theirs)) = rival {
                sheet.ratio(&format!("{name} / UCX `{test}`"), ours / theirs, Target::None);
            }
        }
    }
}

pub fn hypercalls(sheet: &mut Sheet) {
    let slow = sheet.measure("`lat write` by hypercall, µs", || {
        typical(Qemu, "lat write -n 20000 --data-path hypercall")
    });
    let fast = sheet.measure("`lat write`, µs", || typical(Qemu, "lat write -n 200000"));
    sheet.ratio("latency: by hypercall / by ring", slow / fast, AtLeast(3.0));
    let slow = sheet.measure("`bw write -s 2` by hypercall, M/s", || {
        message_rate(Qemu, "bw write -s 2 -n 100000 --data-path hypercall")
    });
    let fast =
        sheet.measure("`bw write -s 2`, M/s", || message_rate(Qemu, "bw write -s 2 -n 2000000"));
    sheet.ratio("message rate: by ring / by hypercall", fast / slow, AtLeast(3.0));
    let doorbells = Row::of(Qemu, "lat write -n 200000").get("doorbells");
    sheet.figure("`lat write` by ring: doorbells in 200,000 iterations", doorbells);
}

pub fn overheads(sheet: &mut Sheet) {
    for guest in sheet.guests.clone() {
        let printed = univerbs!("run @api-cost -d soft0 {}", guest.flags()).success().stdout;
        let mut ratios = printed.split_whitespace().map(|ratio| ratio.parse::<f64>().unwrap());
        for (name, most) in
            [("the safe API / the raw layer", 1.05), ("with 1,000 idle QPs and CQs / without", 1.1)]
        {
            sheet.ratio(&format!("{guest}: {name}"), ratios.next().unwrap(), AtMost(most));
        }
    }

    let empty = sheet.figure("an empty image, start to exit, ms", bare::empty_image());
    let began = Instant::now();
    let status = command("lat write -n 5 -d soft0 --accel tcg").stdout(Stdio::null()).status();
    assert!(status.unwrap().success());
    let ours =
        sheet.figure("`lat write -n 5`, start to exit, ms", began.elapsed().as_secs_f64() * 1e3);
    sheet.ratio("`lat write -n 5` / an empty image", ours / empty, AtMost(1.5));

    for name in ["bench-lat", "bench-bw"] {
        let path = std::path::Path::new(&image("api-cost")).with_file_name(name);
        let mebibytes = path.metadata().unwrap().len() as f64 / f64::from(1 << 20);
        sheet.ratio(&format!("the image {name} / 1 MiB"), mebibytes, AtMost(1.0));
    }
}
