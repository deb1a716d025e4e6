//! The two JSON layouts: ours for `--json`, and perftest's for `--out_json`.

use perftest::report::{Rates, bandwidth};
use perftest::{Kind, Role, Transport, Verb};
use serde_json::{Value, json};

use crate::results::{Figures, Row, Run, both_directions};
use crate::table::{link_type, switch, time_scale, title};

/// The version of our layout. It rises only if a field changes its meaning or is removed.
pub const FORMAT: u64 = 1;

/// The document of `--json`. A number that is not finite becomes `null`.
pub fn document(run: &Run<'_>, interrupted: bool, error: Option<String>) -> Value {
    let (flags, settings) = (run.flags, &run.settings);
    let some = |number: u64| (number > 0).then_some(number);
    let (reliable, fetches) =
        (settings.transport == Transport::Rc, matches!(settings.verb, Verb::Read | Verb::Atomic));
    let two_guests = flags.guests == Some(2);
    json!({
        "format": FORMAT,
        "univerbs": env!("CARGO_PKG_VERSION"),
        "command": std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect::<Vec<_>>(),
        "test": format!("{}_{}", settings.verb, settings.kind),
        "device": run.device,
        "guest": run.guest.kind,
        "accel": run.guest.accelerator,
        "data_path": run.guest.data_path,
        "settings": {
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
            "bidirectional": settings.bidirectional,
            "events": settings.events,
            "srq": settings.use_srq,
            "multicast": settings.multicast,
            "rdma_cm": settings.rdma_cm,
            "verify": settings.verify,
        },
        "interrupted": interrupted,
        "error": error,
        "results": run.rows.iter().map(|row| result(run, row)).collect::<Vec<_>>(),
    })
}

fn merge(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}

fn result(run: &Run<'_>, row: &Row) -> Value {
    let (window, mut figures) = match row.figures {
        Figures::Latency(row) => (
            row.window,
            json!({
                "t_min_us": row.min * 1e6, "t_typical_us": row.typical * 1e6, "t_avg_us": row.average * 1e6,
                "t_stdev_us": row.deviation * 1e6, "t_p99_us": row.p99 * 1e6, "t_p999_us": row.p999 * 1e6,
                "t_max_us": row.max * 1e6,
            }),
        ),
        Figures::Bandwidth(row) => {
            let speed = |rates: Rates| {
                let [peak, average] = [rates.peak, rates.average]
                    .map(|rate| bandwidth(rate, row.window.bytes, false));
                json!({"bw_peak_mib_s": (peak > 0.0).then_some(peak), "bw_avg_mib_s": average, "msg_rate_mpps": rates.average / 1e6})
            };
            let directions = run
                .flags
                .report_both
                .then(|| json!({"local": speed(row.local), "remote": speed(row.remote)}));
            (row.window, merge(speed(both_directions(&row)), directions.into()))
        }
    };
    if run.settings.list_samples {
        figures["samples_us"] = row.samples.iter().map(|seconds| seconds * 1e6).collect();
    }
    if run.flags.cpu_util {
        figures["cpu_util_percent"] = row.cpu_percent.into();
    }
    let count = |count: f64| count.is_finite().then_some(count as u64);
    let window = json!({
        "bytes": window.bytes, "iterations": window.iterations, "seconds": window.seconds,
        "hypercalls": count(window.hypercalls), "doorbells": count(window.doorbells),
    });
    merge(window, figures)
}

/// perftest's names, in valid JSON. Its `results` is the last row; `all_results` has every one.
pub fn perftest_layout(run: &Run<'_>) -> Value {
    let (settings, scale) = (&run.settings, time_scale(run));
    let result = |row: &Row| match row.figures {
        Figures::Latency(row) => json!({
            "MsgSize": row.window.bytes, "n_iterations": row.window.iterations, "t_min": row.min * scale,
            "t_max": row.max * scale, "t_typical": row.typical * scale, "t_avg": row.average * scale,
            "t_stdev": row.deviation * scale, "percentile_99": row.p99 * scale, "percentile_99.9": row.p999 * scale,
            "tps_average": row.window.iterations as f64 / row.window.seconds,
        }),
        Figures::Bandwidth(row) => {
            let (Rates { peak, average }, bytes) = (both_directions(&row), row.window.bytes);
            json!({
                "MsgSize": bytes, "n_iterations": row.window.iterations, "BW_peak": bandwidth(peak, bytes, settings.gbits),
                "BW_average": bandwidth(average, bytes, settings.gbits), "MsgRate": average / 1e6,
            })
        }
    };
    json!({
        "test_info": {
            "test": title(settings).replace(' ', "_"),
            "Dual_port": "OFF",
            "Device": run.device,
            "Number_of_qps": settings.qps,
            "Transport_type": "IB",
            "Connection_type": settings.transport.to_string(),
            "Using_SRQ": switch(settings.use_srq),
            "TX_depth": settings.tx_depth,
            "RX_depth": (settings.verb == Verb::Send).then_some(settings.rx_depth),
            "CQ_Moderation": (settings.kind == Kind::Bandwidth).then_some(settings.cq_moderation),
            "Mtu": run.connected.map(|connected| connected.mtu),
            "Link_type": run.connected.as_ref().map(link_type),
            "GID_index": run.connected.map(|connected| connected.gid_index),
            "Max_inline_data": settings.inline_size,
            "rdma_cm_QPs": switch(settings.rdma_cm),
        },
        "results": run.rows.last().map(result),
        "all_results": run.rows.iter().map(result).collect::<Vec<_>>(),
    })
}
