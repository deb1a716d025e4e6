//! The file of `--out_json`: perftest's names and layout, in valid JSON.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};
use perftest::report::{Rates, bandwidth};
use perftest::{Kind, Verb};
use serde_json::{Value, json};

use crate::flags::Flags;
use crate::json::merge;
use crate::results::{Figures, Line, Row, Run};
use crate::table::{exchange_method, link_type, switch, time_scale, title};

pub struct OutJson(PathBuf);

impl OutJson {
    /// Fails now, and not after the run, if the file cannot be written. It leaves the file as it is.
    pub fn new(flags: &Flags) -> Result<Option<Self>> {
        let usual = flags.out_json.then(|| "perftest_out.json".into());
        let Some(path) = flags.out_json_file.clone().or(usual) else { return Ok(None) };
        let probe = match fs::metadata(&path) {
            // Opening a pipe and closing it would tell its reader that all has been written.
            Ok(found) if !found.is_file() && !found.is_dir() => Ok(()),
            Ok(_) => File::options().append(true).open(&path).map(drop),
            Err(_) if path.is_symlink() => Ok(()),
            Err(_) => File::create_new(&path).and_then(|_| fs::remove_file(&path)),
        };
        probe.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Some(Self(path)))
    }

    /// Replaces the file, unless there is no result.
    pub fn save(&self, run: &Run<'_>, lines: &[Line<'_>]) -> Result<()> {
        let Some(Line { row: last, .. }) = lines.last() else { return Ok(()) };
        let mut document = json!({"test_info": test_info(run), "results": result(run, last)});
        if let Figures::Bandwidth { local, remote, .. } = last.figures
            && run.flags.report_both
        {
            document["local_results"] = speed(run, last, local);
            document["remote_results"] = speed(run, last, remote);
        }
        let all: Vec<_> =
            lines.iter().map(|line| hidden_from_grep(&result(run, &line.row))).collect();
        let text = format!("{document:#}");
        let text = format!(
            "{},\n  \"all_results\": [{}]\n}}\n",
            text.trim_end_matches("\n}"),
            all.join(", ")
        );
        fs::write(&self.0, text).with_context(|| format!("cannot write {}", self.0.display()))
    }
}

/// perftest's file holds only the last row, and scripts read it by taking each line that has a name
/// such as `BW_average`. Our `all_results` repeats those names, so it writes the last letter of each
/// as an escape: a JSON parser sees the same names, and such a script does not.
fn hidden_from_grep(result: &Value) -> String {
    let field = |(name, value): (&String, &Value)| {
        let (start, last) = name.split_at(name.len() - 1);
        format!("\"{start}\\u{:04x}\": {value}", last.as_bytes()[0])
    };
    let fields: Vec<_> = result.as_object().into_iter().flatten().map(field).collect();
    format!("{{{}}}", fields.join(", "))
}

fn test_info(run: &Run<'_>) -> Value {
    let settings = &run.settings;
    let info = json!({
        "test": title(settings).replace(' ', "_"),
        "Dual_port": "OFF",
        "Device": run.device,
        "Number_of_qps": settings.qps,
        "Transport_type": "IB",
        "Connection_type": settings.transport.to_string(),
        "Using_SRQ": switch(settings.use_srq),
        "TX_depth": settings.tx_depth,
        "RX_depth": settings.is_two_sided().then_some(settings.rx_depth),
        "CQ_Moderation": run.rows.last().filter(|_| settings.kind == Kind::Bandwidth).map(|row| row.cq_moderation),
        "Mtu": run.connected.map(|connected| connected.mtu),
        "Link_type": run.connected.as_ref().map(link_type),
        "GID_index": run.connected.map(|connected| connected.gid_index),
        "Max_inline_data": settings.inline_size,
        "rdma_cm_QPs": switch(settings.rdma_cm),
        "Data_ex_method": exchange_method(settings),
    });
    let fetches = matches!(settings.verb, Verb::Read | Verb::Atomic);
    let occasional = [
        ("Post_List", (settings.post_list > 1).then_some(settings.post_list)),
        ("Outstand_reads", fetches.then_some(settings.outstanding_reads.into())),
        ("TOS", run.flags.tos.map(u32::from)),
    ];
    let occasional =
        occasional.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into())));
    merge(info, Value::Object(occasional.collect()))
}

fn result(run: &Run<'_>, row: &Row) -> Value {
    let (window, scale) = (row.window, time_scale(run));
    let mut result = match row.figures {
        Figures::Latency(row) => json!({
            "MsgSize": window.bytes, "n_iterations": window.iterations, "t_min": row.min * scale,
            "t_max": row.max * scale, "t_typical": row.typical * scale, "t_avg": row.average * scale,
            "t_stdev": row.deviation * scale, "percentile_99": row.p99 * scale, "percentile_99.9": row.p999 * scale,
            "tps_average": window.iterations as f64 / window.seconds,
        }),
        Figures::Bandwidth { total, .. } => speed(run, row, total),
    };
    if run.flags.cpu_util {
        result["CPU_util"] = row.cpu_percent.into();
    }
    result
}

fn speed(run: &Run<'_>, row: &Row, Rates { peak, average }: Rates) -> Value {
    let (bytes, gbits) = (row.window.bytes, run.settings.gbits);
    json!({
        "MsgSize": bytes, "n_iterations": row.window.iterations, "BW_peak": bandwidth(peak, bytes, gbits),
        "BW_average": bandwidth(average, bytes, gbits), "MsgRate": average / 1e6,
    })
}
