//! From flags to the settings in effect. Defaults adapt to the other flags and to the device.

use anyhow::Result;
use perftest::{AtomicKind, Kind, LAST_SIZE, Role, Settings, Transport, Verb};
use univerbs_device::rates::RATES;
use univerbs_device::{DeviceAttr, DeviceFeatures, LinkLayer, PortAttr};

use crate::error::refuse;
use crate::flags::Flags;
use crate::overrides::{self, Notes};
use crate::refusals::{self, DEFAULT_DURATION};
use crate::stderr;
use crate::target::{Target, active_port, check_limits};
use crate::values::{self, AtomicType, Limiter, RateUnit};

const DEFAULT_PORT: u16 = 18515;

/// What a command is to do.
pub struct Benchmark {
    /// The flags that take effect.
    pub flags: Flags,
    /// The settings of each boot, in order. Of two guests, these are the client's.
    pub boots: Vec<Settings>,
}

/// The benchmark that `flags` ask for. It tells the user of each flag that is not used as given.
pub fn settle(kind: Kind, flags: &Flags, target: &Target<'_>) -> Result<Benchmark> {
    refusals::check(kind, flags)?;
    let (mut flags, port) = (flags.clone(), active_port(target.description, flags.ib_port)?);
    let mut notes = overrides::apply(kind, &mut flags, target, port);
    let sizes = match &flags.sizes[..] {
        [] => vec![flags.size],
        sizes => sizes.iter().copied().map(Some).collect(),
    };
    let settle_boot = |size| settle_boot(kind, size, &flags, target, port, &mut notes);
    // The sizes take turns, so that the repeats of each are spread over the whole run.
    let mut boots =
        sizes.into_iter().map(settle_boot).collect::<Result<Vec<_>>>()?.repeat(flags.repeat.into());
    for (further, settings) in boots.iter_mut().rev().enumerate() {
        settings.further_boots = further.try_into().unwrap_or(u16::MAX);
    }
    boots[1..].iter_mut().for_each(|settings| settings.awaits_server = true);
    notes.0.iter().for_each(stderr::note);
    Ok(Benchmark { flags, boots })
}

fn settle_boot(
    kind: Kind,
    size: Option<u32>,
    flags: &Flags,
    target: &Target<'_>,
    port: &PortAttr,
    notes: &mut Notes,
) -> Result<Settings> {
    let verb = match flags.verb {
        values::Verb::Send => Verb::Send,
        values::Verb::Write => Verb::Write,
        values::Verb::Read => Verb::Read,
        values::Verb::Atomic => Verb::Atomic,
    };
    let (device, transport) = (&target.description.device, flags.transport());
    if let Some(index) = flags.gid_index.filter(|&index| u32::from(index) >= port.gid_table_len) {
        refuse!(
            "-x {index}: the GID table of {} has {} entries; see `univerbs devices`",
            device.name(),
            port.gid_table_len
        );
    }
    let mtu = flags.mtu.unwrap_or(port.active_mtu.bytes());
    let duration =
        flags.duration.unwrap_or(if flags.run_infinitely { DEFAULT_DURATION } else { 0 });
    let mut settings = Settings {
        iterations: flags.iterations(kind).unwrap_or(0),
        byte_rate: 0.0,
        message_rate: 0.0,
        size: 0,
        duration,
        margin: flags.margin.unwrap_or(if flags.run_infinitely { 0 } else { duration / 4 }),
        qps: flags.qp.unwrap_or(1),
        tx_depth: 0,
        rx_depth: 0,
        post_list: flags.post_list.unwrap_or(1),
        cq_moderation: 0,
        inline_size: flags
            .inline_size
            .unwrap_or_else(|| default_inline(kind, verb, transport, target)),
        mtu,
        burst_size: 0,
        latency_gap_us: flags.latency_gap.unwrap_or(0),
        pkey_index: flags.pkey_index.unwrap_or(0),
        kind,
        verb,
        transport,
        atomic: if flags.atomic_type == Some(AtomicType::CmpAndSwap) {
            AtomicKind::CompareSwap
        } else {
            AtomicKind::FetchAdd
        },
        role: match flags.server {
            true => Role::Server,
            false if flags.host.is_some() || flags.guests == Some(2) => Role::Client,
            false => Role::Both,
        },
        port: flags.ib_port,
        has_gid_index: flags.gid_index.is_some()
            || flags.mcg && port.link_layer == LinkLayer::INFINIBAND,
        gid_index: flags.gid_index.unwrap_or(0),
        has_sl: flags.sl.is_some(),
        sl: flags.sl.unwrap_or(0),
        qp_timeout: flags.qp_timeout.unwrap_or(14),
        retry_count: flags.retry_count.unwrap_or(7),
        traffic_class: flags.tclass.unwrap_or(0),
        static_rate: 0,
        outstanding_reads: settle_reads(verb, flags, device, notes)?,
        all_sizes: flags.all,
        bidirectional: flags.bidirectional,
        events: flags.events,
        use_srq: flags.use_srq,
        multicast: flags.mcg,
        reversed: flags.reversed,
        endless: flags.run_infinitely,
        peak: !flags.no_peak,
        gbits: flags.report_gbits,
        warm_up: flags.perform_warm_up,
        mr_per_qp: flags.mr_per_qp,
        verify: flags.verify,
        list_samples: flags.report_histogram || flags.report_unsorted,
        unsorted: flags.report_unsorted,
        rdma_cm: flags.rdma_cm,
        server_port: flags.port.unwrap_or(DEFAULT_PORT),
        awaits_server: flags.host.is_none(),
        has_mtu: flags.mtu.is_some(),
        is_isolated: flags.has_remote_peer() && target.is_soft && !target.is_shared,
        has_inline_size: flags.inline_size.is_some(),
        further_boots: 0,
        wait_destroy: flags.wait_destroy.unwrap_or(0),
        dlid: flags.dlid.unwrap_or(0),
        immediate: flags.write_with_imm || flags.send_with_imm,
        comm_rdma_cm: flags.comm_rdma_cm,
        has_tos: flags.tos.is_some(),
        tos: flags.tos.unwrap_or(0),
        has_source: flags.bind_source_ip.is_some() && (flags.rdma_cm || flags.comm_rdma_cm),
        prefers_ipv6_gid: flags.ipv6,
        no_enhanced_reorder: flags.no_enhanced_reorder,
        flow_label_count: flags.flow_label.len() as u8,
        pauses_after_rows: flags.all && !flags.report_counters.is_empty(),
        reserved: 0,
        mgid: flags.mgid.map(Into::into).unwrap_or_default(),
        flow_labels: std::array::from_fn(|index| flags.flow_label.get(index).copied().unwrap_or(0)),
    };
    settings.size = settle_size(&settings, size, device, port, notes)?;
    settle_send_queue(&mut settings, flags, device, notes)?;
    if settings.is_two_sided() {
        settings.rx_depth = settle_receive_depth(&settings, flags, device, notes)?;
    }
    settle_rate(&mut settings, flags, notes);
    check_limits(&settings, target.description)?;
    Ok(settings)
}

fn settle_size(
    settings: &Settings,
    size: Option<u32>,
    device: &DeviceAttr,
    port: &PortAttr,
    notes: &mut Notes,
) -> Result<u32> {
    let (is_datagram, mtu) = (settings.transport == Transport::Ud, settings.mtu);
    let most = if is_datagram { mtu } else { port.max_message_size };
    Ok(match size {
        Some(size) if size > most && is_datagram => {
            refuse!("-s {size} is over the MTU of {mtu}, and a UD message is one packet")
        }
        Some(size) if size > most => {
            refuse!(
                "-s {size} is over the {most} bytes that a message may have on {}",
                device.name()
            )
        }
        Some(size) => size,
        None if settings.all_sizes && is_datagram => {
            notes
                .add(format!("-a stops at the MTU, {mtu} bytes, since a UD message is one packet"));
            mtu
        }
        None if settings.all_sizes => LAST_SIZE.min(most),
        None if settings.verb == Verb::Atomic => 8,
        None if settings.kind == Kind::Latency => 2,
        None => most.min(65536),
    })
}

fn default_inline(kind: Kind, verb: Verb, transport: Transport, target: &Target<'_>) -> u32 {
    match (verb, transport) {
        _ if kind != Kind::Latency || !target.gains_by_inline() => 0,
        (Verb::Write, _) => 220,
        (Verb::Send, Transport::Ud) => 188,
        (Verb::Send, _) => 236,
        _ => 0,
    }
}

fn settle_reads(verb: Verb, flags: &Flags, device: &DeviceAttr, notes: &mut Notes) -> Result<u8> {
    let most = device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).min(u8::MAX.into());
    Ok(match (verb, flags.outs) {
        (Verb::Send | Verb::Write, _) => 1,
        (Verb::Atomic, _) if !device.features.contains(DeviceFeatures::ATOMICS) => {
            refuse!("atomics are unsupported on {}", device.name())
        }
        (_, Some(outs)) if outs > most || outs == 0 => {
            notes.add(format!(
                "-o {outs} is changed to {most}, the most that {} allows",
                device.name()
            ));
            most
        }
        (_, outs) => outs.unwrap_or(most),
    } as u8)
}

/// How many messages each QP carries, as far as the depth of a queue is concerned.
fn messages(settings: &Settings) -> u32 {
    settings.iterations.try_into().ok().filter(|&count| count > 0).unwrap_or(u32::MAX)
}

fn settle_send_queue(
    settings: &mut Settings,
    flags: &Flags,
    device: &DeviceAttr,
    notes: &mut Notes,
) -> Result<()> {
    let (list, is_latency) = (settings.post_list, settings.kind == Kind::Latency);
    let usual = if is_latency { 1 } else { device.max_qp_wr.min(128).max(list) };
    let depth = flags.tx_depth.unwrap_or(usual).min(messages(settings));
    // With a list that is longer than the queue, perftest never posts.
    settings.tx_depth = depth.max(list);
    match flags.tx_depth {
        Some(given) if given < list => {
            notes.add(format!("-t {given} is raised to {list}, so that a list of -l fits"))
        }
        Some(given) if given > depth => {
            notes.add(format!("-t {given} is lowered to {depth}, the number of iterations"))
        }
        _ => {}
    }

    let is_large = settings.size > 8192 && !settings.all_sizes && !settings.events;
    settings.cq_moderation = match flags.cq_mod {
        Some(given) if given > depth => {
            notes.add(format!("-Q {given} is lowered to {depth}, the send depth"));
            depth
        }
        Some(given) => given,
        None if list > 1 => list,
        None if is_latency || is_large => 1,
        None => depth.min(100),
    };
    if list > 1 && !list.is_multiple_of(settings.cq_moderation) {
        refuse!(
            "-l {list} is not a multiple of the CQ moderation (-Q), which is {}",
            settings.cq_moderation
        );
    }
    Ok(())
}

fn settle_receive_depth(
    settings: &Settings,
    flags: &Flags,
    device: &DeviceAttr,
    notes: &mut Notes,
) -> Result<u32> {
    let Settings { kind, transport, qps, use_srq, tx_depth, .. } = *settings;
    // UC and UD drop what finds no receive, so twice the send depth must be posted.
    let lossy = kind == Kind::Bandwidth && transport != Transport::Rc;
    let (sharing, queues) = if use_srq { (qps, 1) } else { (1, qps) };
    let least = sharing * if lossy { messages(settings).min(2 * tx_depth) } else { 1 };
    let most = messages(settings).saturating_mul(sharing);
    let (depth, reason) = match flags.rx_depth {
        None => {
            let usual = if lossy { (16000 / queues).max(512) } else { 512 };
            return Ok(usual.min(most).min(device.max_qp_wr).max(least));
        }
        Some(given) if given < sharing => {
            refuse!("-r {given} is below -q {qps}: each QP needs a shared receive")
        }
        Some(given) if given < least => (least, format!("{transport} would lose messages")),
        Some(given) if given > most => (most, "there are no more messages".into()),
        Some(given)
            if given % 2 == 1
                && given < device.max_qp_wr
                && !settings.all_sizes
                && !settings.endless =>
        {
            (given + 1, "perftest makes it even".into())
        }
        Some(given) => return Ok(given),
    };
    notes.add(format!("-r {} is changed to {depth}: {reason}", flags.rx_depth.unwrap_or(0)));
    Ok(depth)
}

fn settle_rate(settings: &mut Settings, flags: &Flags, notes: &mut Notes) {
    let Some(limit) = flags.rate_limit else { return };
    if flags.limiter() == Some(Limiter::Hw) {
        settings.static_rate =
            RATES.iter().find(|(rate, _)| *rate == limit).map_or(0, |rate| rate.1);
        return;
    }
    match flags.rate_units.unwrap_or(RateUnit::Gigabits) {
        RateUnit::Messages => settings.message_rate = limit,
        RateUnit::Mebibytes => settings.byte_rate = limit * f64::from(1 << 20),
        RateUnit::Gigabits => settings.byte_rate = limit * 1e9 / 8.0,
    }
    let (list, given) = (settings.post_list, flags.burst_size.filter(|&burst| burst > 0));
    settings.burst_size = given.unwrap_or(settings.tx_depth / list * list).next_multiple_of(list);
    if let Some(given) = given.filter(|&given| given != settings.burst_size) {
        notes.add(format!(
            "--burst_size {given} is raised to {}, a multiple of -l",
            settings.burst_size
        ));
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use univerbs_soft_hca::SoftHca;

    use univerbs_device::Description;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        flags: Flags,
    }

    /// No device here has a hardware limiter, so soft0 poses as an HCA.
    #[test]
    fn a_hardware_limit_becomes_the_static_rate() {
        let description = &Description::of(&mut SoftHca::default()).unwrap();
        let target = Target { description, is_soft: false, is_shared: false };
        let rate = |limit| {
            let flags = Command::parse_from(["bw", "write", "--rate_limit", limit]).flags;
            settle(Kind::Bandwidth, &flags, &target).map(|run| run.boots[0].static_rate).ok()
        };
        assert_eq!([rate("2.5"), rate("100"), rate("3")], [Some(2), Some(16), None]);
    }
}
