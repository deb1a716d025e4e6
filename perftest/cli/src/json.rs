//! The document of `--json`.

use clap::ValueEnum;
use perftest::report::{Rates, bandwidth};
use perftest::{Kind, Role, Transport, Verb};
use serde_json::{Value, json};

use crate::flags::Flags;
use crate::machine::Machine;
use crate::results::{Figures, Line, Repeats, Row, Run};

/// The version of our layout. It rises only if a field changes its meaning or is removed.
pub const FORMAT: u64 = 1;

/// The document of a command that has failed before its settings were known.
pub fn failure(kind: Kind, flags: &Flags, error: String) -> Value {
    merge(outline(kind, flags, &Machine::read(), None), json!({"error": error}))
}

/// Every field of a document, with `null` in those that only a run can fill.
fn outline(kind: Kind, flags: &Flags, machine: &Machine, qemu: Option<&str>) -> Value {
    let Machine { date, cpu, cores, kernel, governor } = machine;
    let verb = flags.verb.to_possible_value();
    json!({
        "format": FORMAT,
        "univerbs": env!("CARGO_PKG_VERSION"),
        "command": std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect::<Vec<_>>(),
        "date": date,
        "host": {"cpu": cpu, "cores": cores, "kernel": kernel, "governor": governor, "qemu": qemu},
        "test": verb.map(|verb| format!("{}_{kind}", verb.get_name())),
        "device": null, "guest": null, "accel": null, "data_path": null,
        "placement": null, "spin": null, "settings": null,
        "interrupted": false,
        "error": null,
        "results": [],
    })
}

/// A number that is not finite becomes `null`.
pub fn document(
    run: &Run<'_>,
    lines: &[Line<'_>],
    interrupted: bool,
    error: Option<String>,
) -> Value {
    let (guest, placement) = (&run.guest, run.placement.as_ref());
    let filled = json!({
        "device": run.device,
        "guest": guest.kind,
        "accel": guest.accelerator,
        "data_path": guest.data_path,
        "placement": {
            "pinned": guest.is_pinned,
            "guest_cores": placement.map(|placement| &placement.guest_cores),
            "proxy_cores": placement.map(|placement| &placement.proxy_cores),
            "shared_core": placement.map(|placement| placement.shared_core.is_some()),
        },
        "spin": {"policy": if guest.spin.is_some() { "fixed" } else { "adaptive" }, "microseconds": guest.spin},
        "settings": settings(run),
        "interrupted": interrupted,
        "error": error,
        "results": lines.iter().map(|line| result(run, line)).collect::<Vec<_>>(),
    });
    merge(outline(run.settings.kind, run.flags, &run.machine, guest.qemu.as_deref()), filled)
}

fn settings(run: &Run<'_>) -> Value {
    let (flags, settings) = (run.flags, &run.settings);
    let some = |number: u64| (number > 0).then_some(number);
    let (reliable, fetches) =
        (settings.transport == Transport::Rc, matches!(settings.verb, Verb::Read | Verb::Atomic));
    let two_guests = flags.guests == Some(2);
    let queues_and_path = json!({
        "role": if two_guests { Role::Both } else { settings.role }.to_string(),
        "guests": if two_guests { 2 } else { 1 },
        "stock_peer": run.connected.map(|connected| connected.stock_peer != 0),
        "connection": settings.transport.to_string(),
        "mtu": run.connected.map_or(settings.mtu, |connected| connected.mtu),
        "qps": settings.qps,
        "tx_depth": settings.tx_depth,
        "rx_depth": some(settings.rx_depth.into()),
        "post_list": settings.post_list,
        "cq_moderation": settings.cq_moderation,
        "inline_size": settings.inline_size,
        "outstanding_reads": fetches.then_some(settings.outstanding_reads),
        "atomic_type": (settings.verb == Verb::Atomic).then(|| settings.atomic.to_string()),
        "iterations": some(settings.iterations),
        "duration": some(settings.duration.into()),
        "margin": (settings.duration > 0).then_some(settings.margin),
        "ib_port": settings.port,
        "gid_index": run.connected.filter(|connected| connected.uses_gid != 0).map(|connected| connected.gid_index),
        "pkey_index": settings.pkey_index,
        "sl": run.connected.map_or(settings.sl, |connected| connected.sl),
        "tclass": settings.traffic_class,
        "qp_timeout": reliable.then_some(settings.qp_timeout),
        "retry_count": reliable.then_some(settings.retry_count),
        "burst_size": some(settings.burst_size.into()),
    });
    let switches = json!({
        "bidirectional": settings.bidirectional,
        "events": settings.events,
        "srq": settings.use_srq,
        "multicast": settings.multicast,
        "rdma_cm": settings.rdma_cm,
        "verify": settings.verify,
        "comm_rdma_cm": settings.comm_rdma_cm,
        "immediate": settings.immediate,
        "tos": flags.tos,
        "mgid": flags.mgid,
        "repeat": flags.repeat,
    });
    merge(queues_and_path, switches)
}

/// `object` with the fields of `more`, unless that is `null`.
pub fn merge(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}

fn result(run: &Run<'_>, Line { row, repeats }: &Line<'_>) -> Value {
    let mut result = merge(json!({"bytes": row.window.bytes}), figures(run, row));
    result["cq_moderation"] = row.cq_moderation.into();
    if run.settings.list_samples {
        result["samples_us"] = row.samples.iter().map(|seconds| seconds * 1e6).collect();
    }
    let spread = repeats.as_ref().map(|Repeats { lowest, highest, rows }| {
        json!({
            "boots": rows.len(), "lowest": figures(run, lowest), "highest": figures(run, highest),
            "repeats": rows.iter().map(|row| figures(run, row)).collect::<Vec<_>>(),
        })
    });
    merge(result, spread.into())
}

fn figures(run: &Run<'_>, row: &Row) -> Value {
    let (window, count) = (row.window, |count: f64| count.is_finite().then_some(count as u64));
    let mut figures = match row.figures {
        Figures::Latency(row) => json!({
            "t_min_us": row.min * 1e6, "t_typical_us": row.typical * 1e6, "t_avg_us": row.average * 1e6,
            "t_stdev_us": row.deviation * 1e6, "t_p99_us": row.p99 * 1e6, "t_p999_us": row.p999 * 1e6,
            "t_max_us": row.max * 1e6,
        }),
        Figures::Bandwidth { total, local, remote } => {
            let speed = |rates: Rates| {
                let [peak, average] =
                    [rates.peak, rates.average].map(|rate| bandwidth(rate, window.bytes, false));
                json!({"bw_peak_mib_s": (peak > 0.0).then_some(peak), "bw_avg_mib_s": average, "msg_rate_mpps": rates.average / 1e6})
            };
            let directions = run
                .flags
                .report_both
                .then(|| json!({"local": speed(local), "remote": speed(remote)}));
            merge(speed(total), directions.into())
        }
    };
    if run.flags.cpu_util {
        figures["cpu_util_percent"] = row.cpu_percent.into();
    }
    for (name, &change) in run.flags.report_counters.iter().zip(&row.counters) {
        figures["counters"][name] = count(change).into();
    }
    let window = json!({
        "iterations": window.iterations, "seconds": window.seconds,
        "hypercalls": count(window.hypercalls), "doorbells": count(window.doorbells),
    });
    merge(window, figures)
}
