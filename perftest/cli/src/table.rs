//! perftest's header and columns, down to the tabs, so that scripts that parse them keep working.

use perftest::report::{Connected, LatencyRow, Rates, Window, bandwidth};
use perftest::{Key, Kind, Settings, Verb};
use univerbs_device::LinkLayer;

use crate::results::{Figures, Line, Row, Run};
use crate::values::Figure;

const RULE: &str =
    "---------------------------------------------------------------------------------------\n";

pub fn title(settings: &Settings) -> String {
    let verb = match settings.verb {
        Verb::Send => "Send".into(),
        Verb::Write => "RDMA_Write".into(),
        Verb::Read => "RDMA_Read".into(),
        Verb::Atomic => format!("Atomic {}", settings.atomic),
    };
    let immediate = if settings.immediate { "_imm" } else { "" };
    let both = if settings.bidirectional { " Bidirectional" } else { "" };
    let kind = if settings.kind == Kind::Latency { "Latency" } else { "BW" };
    format!(
        "{verb}{immediate}{both}{} {kind} Test",
        if settings.multicast { " Multicast" } else { "" }
    )
}

pub fn switch(on: bool) -> &'static str {
    if on { "ON" } else { "OFF" }
}

pub fn link_type(connected: &Connected) -> &'static str {
    if connected.link_layer == LinkLayer::ETHERNET { "Ethernet" } else { "IB" }
}

pub fn exchange_method(settings: &Settings) -> &'static str {
    if settings.has_cm_control() { "rdma_cm" } else { "Ethernet" }
}

pub fn header(run: &Run<'_>, connected: &Connected) -> String {
    if run.flags.output.is_some() {
        return String::new();
    }
    let settings = &run.settings;
    let (fetches, is_bandwidth) =
        (matches!(settings.verb, Verb::Read | Verb::Atomic), settings.kind == Kind::Bandwidth);
    let mut moderations: Vec<_> = run.moderations.iter().map(u32::to_string).collect();
    if moderations.iter().all(|moderation| *moderation == moderations[0]) {
        moderations.truncate(1);
    }
    let repeat = run.flags.repeat;
    let lines = [
        (true, "Dual-port       ", format!("OFF\t\tDevice         : {}", run.device)),
        (true, "Number of qps   ", format!("{}\t\tTransport type : IB", settings.qps)),
        (
            true,
            "Connection type ",
            format!("{}\t\tUsing SRQ      : {}", settings.transport, switch(settings.use_srq)),
        ),
        (true, "PCIe relax order", "OFF".into()),
        (true, "ibv_wr* API     ", "OFF".into()),
        (true, "TX depth        ", settings.tx_depth.to_string()),
        (settings.post_list > 1, "Post List       ", settings.post_list.to_string()),
        (settings.is_two_sided(), "RX depth        ", settings.rx_depth.to_string()),
        (is_bandwidth, "CQ Moderation   ", moderations.join(", ")),
        (true, "Mtu             ", format!("{}[B]", connected.mtu)),
        (true, "Link type       ", link_type(connected).into()),
        (connected.uses_gid != 0, "GID index       ", connected.gid_index.to_string()),
        (!fetches, "Max inline data ", format!("{}[B]", settings.inline_size)),
        (fetches, "Outstand reads  ", settings.outstanding_reads.to_string()),
        (true, "rdma_cm QPs\t ", switch(settings.rdma_cm).into()),
        (true, "Data ex. method ", exchange_method(settings).into()),
        (settings.has_tos, "TOS             ", settings.tos.to_string()),
        (true, "Guest           ", run.guest.summary.clone()),
        (settings.verify, "Verify          ", "ON".into()),
        (repeat > 1, "Repeats         ", format!("{repeat} boots; each figure is their median")),
    ];
    let mut text = format!("{RULE}                    {}\n", title(settings));
    text.extend(
        lines.iter().filter(|line| line.0).map(|(_, name, value)| format!(" {name}: {value}\n")),
    );
    text += RULE;
    for (side, name) in ["local", "remote"].into_iter().enumerate() {
        text.extend(
            run.addresses.iter().map(|keys| address(name, &keys[side], settings, connected)),
        );
    }
    text + RULE + &columns(run)
}

fn address(side: &str, key: &Key, settings: &Settings, connected: &Connected) -> String {
    let Key { lid, qpn, psn, rkey, address, outstanding_reads, gid } = *key;
    let lid = if lid == 0 { "0000".into() } else { format!("{lid:#04x}") };
    let mut text = format!(" {side} address: LID {lid} QPN {qpn:#06x} PSN {psn:#06x}");
    if settings.verb == Verb::Read {
        text += &format!(" OUT {outstanding_reads:#04x}");
    }
    if matches!(settings.verb, Verb::Write | Verb::Read) || settings.verify {
        text += &format!(" RKey {rkey:#08x} VAddr {address:#016x}");
    }
    if connected.uses_gid != 0 {
        text += &format!("\n GID: {}", gid.0.map(|byte| format!("{byte:02}")).join(":"));
    }
    text + "\n"
}

fn time_unit(run: &Run<'_>) -> &'static str {
    if run.flags.report_cycles { "cycles" } else { "usec" }
}

/// How many of the report's unit make a second.
pub fn time_scale(run: &Run<'_>) -> f64 {
    run.connected
        .filter(|_| run.flags.report_cycles)
        .map_or(1e6, |connected| connected.ticks_per_second as f64)
}

fn columns(run: &Run<'_>) -> String {
    let (unit, rate) = (time_unit(run), if run.settings.gbits { "Gb" } else { "MB" });
    let tail = format!("t_stdev[{unit}]   99% percentile[{unit}]   99.9% percentile[{unit}] ");
    let spread = format!("t_min[{unit}]    t_max[{unit}]  t_typical[{unit}]");
    let columns = match (run.settings.kind, run.settings.duration) {
        (Kind::Bandwidth, _) => format!(
            " #bytes     #iterations    BW peak[{rate}/sec]    BW average[{rate}/sec]   MsgRate[Mpps]"
        ),
        (Kind::Latency, 0) => format!(" #bytes #iterations    {spread}    t_avg[{unit}]    {tail}"),
        // perftest's four columns come first.
        (Kind::Latency, _) => format!(
            " #bytes        #iterations       t_avg[{unit}]    tps average    {spread}    {tail}"
        ),
    };
    let cpu = if run.flags.cpu_util { "    CPU_Util[%]" } else { "" };
    let spread = match run.settings.kind {
        _ if run.flags.repeat == 1 => String::new(),
        Kind::Latency => format!("    lowest t_typical[{unit}]    highest t_typical[{unit}]"),
        Kind::Bandwidth => format!("    lowest average[{rate}/sec]    highest average[{rate}/sec]"),
    };
    format!("{columns}{cpu}{spread}\n")
}

pub fn line(run: &Run<'_>, line: &Line<'_>) -> String {
    let row = &line.row;
    let counters = run.flags.report_counters.iter().zip(&row.counters);
    let counters: String = counters.map(|(name, change)| format!("\t{name}={change}\n")).collect();
    let text = match (row.figures, run.flags.output) {
        (Figures::Latency(figures), Some(_)) => {
            format!("{:.6}\n", figures.average * time_scale(run))
        }
        (Figures::Bandwidth { total, .. }, Some(Figure::MessageRate)) => {
            format!("{:.6}\n", total.average / 1e6)
        }
        (Figures::Bandwidth { total, .. }, Some(_)) => {
            format!("{:.6}\n", bandwidth(total.average, row.window.bytes, run.settings.gbits))
        }
        (Figures::Latency(figures), None) => {
            let tail = last_columns(run, line, 0);
            samples(run, &row.samples) + &latency(run, &row.window, &figures) + &tail
        }
        (Figures::Bandwidth { total, local, remote }, None) => {
            let part = |direction, rates| {
                speed(run, &row.window, rates) + &last_columns(run, line, direction)
            };
            let mut text = part(0, total);
            for (direction, side, rates) in [(1, "Local", local), (2, "Remote", remote)] {
                if run.flags.report_both {
                    text += &format!(
                        "{RULE}\n {side} results: \n{RULE}{}{}",
                        columns(run),
                        part(direction, rates)
                    );
                }
            }
            text
        }
    };
    text + &counters
}

/// The columns of `--cpu_util` and `--repeat`. A bandwidth's `direction` is 0 for the sum, 1 for
/// the local one and 2 for the remote one.
fn last_columns(run: &Run<'_>, line: &Line<'_>, direction: usize) -> String {
    let mut text = String::new();
    if run.flags.cpu_util {
        text += &format!("\t    {:<3.2}", line.row.cpu_percent);
    }
    let main_figure = |row: &Row| match row.figures {
        Figures::Latency(figures) => format!("{:.2}", figures.typical * time_scale(run)),
        Figures::Bandwidth { total, local, remote } => {
            let rate = [total, local, remote][direction].average;
            let average = bandwidth(rate, row.window.bytes, run.settings.gbits);
            format!("{average:.*}", places(run, average))
        }
    };
    if let Some(repeats) = &line.repeats {
        text += &format!(
            "\t\t{:<24}   {}",
            main_figure(&repeats.lowest),
            main_figure(&repeats.highest)
        );
    }
    text + "\n"
}

fn samples(run: &Run<'_>, samples: &[f64]) -> String {
    if samples.is_empty() {
        return String::new();
    }
    let lines = (1..)
        .zip(samples)
        .map(|(number, seconds)| format!("{number}, {:.4}\n", seconds * time_scale(run)));
    format!("#, {}\n{}{RULE}{}", time_unit(run), lines.collect::<String>(), columns(run))
}

fn latency(run: &Run<'_>, window: &Window, row: &LatencyRow) -> String {
    let [min, max, typical, average, deviation, p99, p999] =
        [row.min, row.max, row.typical, row.average, row.deviation, row.p99, row.p999]
            .map(|seconds| format!("{:<7.2}", seconds * time_scale(run)));
    let (bytes, iterations) = (window.bytes, window.iterations);
    let (spread, tail) = (
        format!("{min}        {max}      {typical}  \t"),
        format!("\t{deviation}\t\t{p99} \t\t{p999}"),
    );
    if run.settings.duration == 0 {
        format!(" {bytes:<7} {iterations}          {spread}       {average}     {tail}")
    } else {
        let rate = iterations as f64 / window.seconds;
        format!(
            " {bytes:<7}       {iterations}            {average}        {rate:<7.2}     {spread}{tail}"
        )
    }
}

/// Two places would show a slow run in Gbit/s as nothing.
fn places(run: &Run<'_>, bandwidth: f64) -> usize {
    if run.settings.gbits && bandwidth < 0.1 { 6 } else { 2 }
}

fn speed(run: &Run<'_>, &Window { bytes, iterations, .. }: &Window, rates: Rates) -> String {
    let [peak, average] =
        [rates.peak, rates.average].map(|rate| bandwidth(rate, bytes, run.settings.gbits));
    let places = places(run, average);
    format!(
        " {bytes:<7}    {iterations:<10}       {peak:<7.places$}            {average:<7.places$}\t\t   {:<7.6}",
        rates.average / 1e6
    )
}

pub fn footer(run: &Run<'_>) -> String {
    if run.connected.is_some() && run.flags.output.is_none() { RULE.into() } else { String::new() }
}
