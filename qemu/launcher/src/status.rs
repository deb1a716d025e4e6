//! `univerbs proxy --status`, as text.

use std::io::{self, Write};

use univerbs_proxy::{QpStatus, Status};

pub fn print(out: &mut impl Write, status: &Status) -> io::Result<()> {
    writeln!(
        out,
        "{}: {} guests, {} objects",
        status.device,
        status.guests.len(),
        status.device_objects
    )?;
    if status.device_gone {
        writeln!(out, "the device is gone from the host: once it is back, start the proxy again")?;
    }
    if status.dropped_log_lines > 0 {
        writeln!(out, "{} lines could not be written to the log", status.dropped_log_lines)?;
    }
    for guest in &status.guests {
        let objects: Vec<_> =
            guest.objects.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
        let traffic = guest.traffic;
        writeln!(out, "guest {} {:?}, launcher {}", guest.id, guest.name, guest.pid)?;
        if let Some(pid) = guest.worker_pid {
            let state = if guest.stale { ", stuck in a verb: these figures are old" } else { "" };
            writeln!(out, "  worker:  {pid}{state}")?;
        }
        writeln!(
            out,
            "  objects: {}",
            if objects.is_empty() { "none".into() } else { objects.join(", ") }
        )?;
        guest.listeners.iter().try_for_each(|address| writeln!(out, "  listens: {address}"))?;
        writeln!(
            out,
            "  memory:  {} bytes registered, {} in queues, {} mappings",
            guest.registered_bytes, guest.queue_bytes, guest.mappings
        )?;
        writeln!(
            out,
            "  traffic: {} sends of {} bytes, {} receives, {} completions, {} hypercalls",
            traffic.sends,
            traffic.send_bytes,
            traffic.receives,
            traffic.completions,
            traffic.hypercalls
        )?;
        guest.qps.iter().try_for_each(|qp| print_qp(out, qp))?;
    }
    Ok(())
}

fn print_qp(out: &mut impl Write, qp: &QpStatus) -> io::Result<()> {
    let QpStatus { number, transport, state, sends, receives, .. } = qp;
    write!(out, "  QP {number:#x}: {transport} in {state}")?;
    if let (Some(number), Some(address)) = (qp.peer_number, &qp.peer_address) {
        write!(out, ", to QP {number:#x} at {address}")?;
    }
    let counts = [
        (qp.retries, "retries"),
        (qp.rnr_waits, "RNR waits"),
        (qp.drops, "drops"),
        (Some(qp.errors), "errors"),
    ];
    let counts: Vec<_> =
        counts.iter().filter_map(|&(count, name)| Some(format!("{} {name}", count?))).collect();
    writeln!(out, "; {sends} sends and {receives} receives outstanding; {}", counts.join(", "))?;
    qp.waits_for.iter().try_for_each(|cause| writeln!(out, "    {cause}"))
}
