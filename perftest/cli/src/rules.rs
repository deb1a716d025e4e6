//! From flags to the settings in effect. Defaults adapt to the other flags. A value that the user
//! has given is never changed: if it cannot be used, the command is refused.

use anyhow::{Result, bail};
use perftest::{AtomicKind, EXACT_SAMPLES, Kind, LAST_SIZE, Role, Settings, Transport, Verb};
use univerbs_device::rates::RATES;
use univerbs_device::{
    Description, DeviceAttr, DeviceFeatures, LinkLayer, Mtu, PortAttr, PortState,
};

use crate::error::refuse;
use crate::flags::{self, AtomicType, Figure, Flags, Limiter, RateUnit};

const MELLANOX: u32 = 0x02c9;
const DEFAULT_PORT: u16 = 18515;

/// The device that a benchmark is to run on.
pub struct Target<'a> {
    /// Its limits and ports, as a guest sees them.
    pub description: &'a Description,
    /// Whether it is soft0.
    pub is_soft: bool,
    /// Whether a service holds it, so that the guests of other commands can reach it.
    pub is_shared: bool,
}

/// The settings that `flags` ask for, with both ends in one guest.
pub fn settle(kind: Kind, flags: &Flags, target: &Target<'_>) -> Result<Settings> {
    let description = target.description;
    let verb = match flags.verb {
        flags::Verb::Send => Verb::Send,
        flags::Verb::Write => Verb::Write,
        flags::Verb::Read => Verb::Read,
        flags::Verb::Atomic => Verb::Atomic,
    };
    let transport =
        flags.connection.unwrap_or(if flags.mcg { Transport::Ud } else { Transport::Rc });
    check_combination(kind, verb, transport, flags)?;
    let (device, port) = (&description.device, active_port(description, flags.ib_port)?);
    let mtu = settle_path(flags, device, port)?;

    let duration = flags.duration.unwrap_or(if flags.run_infinitely { 5 } else { 0 });
    let margin = flags.margin.unwrap_or(if flags.run_infinitely { 0 } else { duration / 4 });
    if duration > 0 && margin >= duration.div_ceil(2) {
        refuse!(
            "-f {margin} leaves nothing of -D {duration}: the duration must be more than twice the margin"
        );
    }
    let iterations = flags.iters.unwrap_or(if (kind, verb) == (Kind::Bandwidth, Verb::Write) {
        5000
    } else {
        1000
    });
    let has_remote_peer = flags.server || flags.host.is_some();
    let mut settings = Settings {
        iterations: if duration == 0 { iterations } else { 0 },
        byte_rate: 0.0,
        message_rate: 0.0,
        size: settle_size(kind, verb, transport, mtu, flags)?,
        duration,
        margin,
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
        pkey_index: flags.pkey_index,
        kind,
        verb,
        transport,
        atomic: if flags.atomic_type == Some(AtomicType::CmpAndSwap) {
            AtomicKind::CompareSwap
        } else {
            AtomicKind::FetchAdd
        },
        role: Role::Both,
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
        outstanding_reads: settle_reads(verb, flags, device)?,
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
        is_isolated: has_remote_peer && target.is_soft && !target.is_shared,
        has_inline_size: flags.inline_size.is_some(),
        further_boots: 0,
        wait_destroy: 0,
        dlid: 0,
        immediate: false,
        comm_rdma_cm: false,
        has_tos: false,
        tos: 0,
        has_source: false,
        prefers_ipv6_gid: false,
        no_enhanced_reorder: false,
        flow_label_count: 0,
        reserved: [0; 2],
        mgid: Default::default(),
        flow_labels: Default::default(),
    };
    settle_queues(&mut settings, flags, description)?;
    settle_rate(&mut settings, flags, target)?;
    Ok(settings)
}

fn check_combination(kind: Kind, verb: Verb, transport: Transport, flags: &Flags) -> Result<()> {
    if let Some(refusal) = &flags.lacking.0 {
        refuse!("{refusal}");
    } else if let Some(flag) = flags.foreign_to(kind) {
        refuse!("{flag} is not a flag of `univerbs {kind}`");
    }
    let (sends, fetches) = (verb == Verb::Send, matches!(verb, Verb::Read | Verb::Atomic));
    let (latency, reliable) = (kind == Kind::Latency, transport == Transport::Rc);
    let needs = [
        (transport == Transport::Ud && !sends, "UD (-c UD, -g) carries only send"),
        (transport == Transport::Uc && fetches, "-c UC carries only send and write"),
        (flags.mcg && transport != Transport::Ud, "-g needs -c UD"),
        (
            flags.mcg && (flags.bidirectional || flags.qp > Some(1)),
            "-g takes one QP and one direction: drop -b and -q",
        ),
        (flags.use_srq && !sends, "--use-srq is only for send"),
        (
            flags.rx_depth > Some(1) && !sends,
            "-r is only for send: the other verbs post no receives",
        ),
        (flags.inline_size > Some(0) && fetches, "-I is only for send and write"),
        (flags.outs.is_some() && !fetches, "-o is only for read and atomic"),
        (flags.atomic_type.is_some() && verb != Verb::Atomic, "-A is only for atomic"),
        (
            verb == Verb::Atomic && (flags.all || flags.size.is_some_and(|size| size != 8)),
            "an atomic always has 8 bytes: drop -a and -s",
        ),
        (
            flags.events && latency && verb == Verb::Write,
            "-e is not for `lat write`: a WRITE gives its target no completion",
        ),
        (flags.perform_warm_up && sends, "--perform_warm_up is only for write, read and atomic"),
        (
            flags.qp_timeout.is_some() && !reliable,
            "-u is only for RC: nothing else is acknowledged",
        ),
        (
            flags.retry_count.is_some() && !reliable,
            "--retry_count is only for RC: nothing else is sent again",
        ),
        (
            flags.port.is_some() && !flags.server && flags.host.is_none() && !flags.rdma_cm,
            "-p needs --server, a HOST or -R",
        ),
        (flags.bind.is_some() && !flags.server && !flags.rdma_cm, "--bind needs --server or -R"),
        (flags.rdma_cm && !reliable, "-R is only for RC"),
        (
            flags.rdma_cm
                && flags.rate_limit.is_some()
                && flags.rate_limit_type != Some(Limiter::Sw),
            "-R takes its rate from the path: add --rate_limit_type SW",
        ),
        (
            flags.output.is_some_and(|figure| (figure == Figure::Latency) != latency),
            "--output takes latency for lat, and bandwidth or message_rate for bw",
        ),
        (
            flags.rate_limit_type == Some(Limiter::Pp),
            "--rate_limit_type PP needs raw Ethernet, which is unsupported: use SW",
        ),
        (
            flags.burst_size.is_some() && flags.rate_limit_type != Some(Limiter::Sw),
            "--burst_size needs --rate_limit_type SW",
        ),
    ];
    if let Some((_, reason)) = needs.iter().find(|(broken, _)| *broken) {
        refuse!("{reason}");
    } else if (flags.report_histogram || flags.report_unsorted)
        && flags.iters > Some(EXACT_SAMPLES as u64)
    {
        refuse!("-H and -U list at most {EXACT_SAMPLES} samples: lower -n");
    }
    Ok(())
}

fn active_port(description: &Description, number: u8) -> Result<&PortAttr> {
    let name = description.device.name();
    let Some(port) = description.ports.get(usize::from(number) - 1) else {
        refuse!(
            "-i {number}: {name} has no such port; its ports are 1 to {}",
            description.ports.len()
        );
    };
    if port.state != PortState::ACTIVE {
        bail!(
            "port {number} of {name} is {}: bring it up, or pick another with -d and -i",
            port.state
        );
    }
    Ok(port)
}

/// Checks the flags of the path against the port, and returns the MTU.
fn settle_path(flags: &Flags, device: &DeviceAttr, port: &PortAttr) -> Result<u32> {
    let (name, most) = (device.name(), port.active_mtu.bytes());
    if let Some(index) = flags.gid_index.filter(|&index| u32::from(index) >= port.gid_table_len) {
        refuse!(
            "-x {index}: the GID table of {name} has {} entries; see `univerbs devices`",
            port.gid_table_len
        );
    } else if flags.pkey_index >= port.pkey_table_len {
        refuse!(
            "--pkey_index {}: the P_Key table of {name} has {} entries",
            flags.pkey_index,
            port.pkey_table_len
        );
    } else if flags.tclass.is_some()
        && port.link_layer == LinkLayer::INFINIBAND
        && flags.gid_index.is_none()
        && !flags.mcg
        && !device.features.contains(DeviceFeatures::GRH_REQUIRED)
    {
        refuse!("--tclass is a field of the GRH, which InfiniBand sends only with -x");
    }
    match flags.mtu {
        Some(mtu) if Mtu::from_bytes(mtu).is_none() => {
            refuse!("-m {mtu}: an MTU is 256, 512, 1024, 2048 or 4096")
        }
        Some(mtu) if mtu > most => refuse!("-m {mtu} is over the MTU of {name}, which is {most}"),
        mtu => Ok(mtu.unwrap_or(most)),
    }
}

fn settle_size(
    kind: Kind,
    verb: Verb,
    transport: Transport,
    mtu: u32,
    flags: &Flags,
) -> Result<u32> {
    let most = if transport == Transport::Ud { mtu } else { LAST_SIZE };
    Ok(match flags.size {
        Some(size) if size > most => {
            refuse!("-s {size} is over the MTU of {mtu}, and a UD message is one packet")
        }
        Some(size) => size,
        None if flags.all => most,
        None if verb == Verb::Atomic => 8,
        None if kind == Kind::Latency => 2,
        None => most.min(65536),
    })
}

/// Like perftest, it sends inline by default only on devices that are known to be faster so.
fn default_inline(kind: Kind, verb: Verb, transport: Transport, target: &Target<'_>) -> u32 {
    match (verb, transport) {
        _ if kind != Kind::Latency
            || target.description.device.vendor_id != MELLANOX && !target.is_soft =>
        {
            0
        }
        (Verb::Write, _) => 220,
        (Verb::Send, Transport::Ud) => 188,
        (Verb::Send, _) => 236,
        _ => 0,
    }
}

fn settle_reads(verb: Verb, flags: &Flags, device: &DeviceAttr) -> Result<u8> {
    let most = device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).min(u8::MAX.into()) as u8;
    Ok(match (verb, flags.outs) {
        (Verb::Send | Verb::Write, _) => 1,
        (Verb::Atomic, _) if !device.features.contains(DeviceFeatures::ATOMICS) => {
            refuse!("atomics are unsupported on {}", device.name())
        }
        (_, Some(outs)) if outs > most => {
            refuse!("-o {outs} is over the {most} that {} allows", device.name())
        }
        (_, outs) => outs.unwrap_or(most),
    })
}

fn settle_queues(settings: &mut Settings, flags: &Flags, description: &Description) -> Result<()> {
    let device = &description.device;
    let Settings { kind, verb, transport, iterations, qps, post_list: list, use_srq, .. } =
        *settings;
    let messages = if iterations == 0 { u32::MAX } else { iterations as u32 };
    if !iterations.is_multiple_of(list.into()) {
        refuse!("-n {iterations} is not a multiple of -l {list}");
    }
    let moderation = flags.cq_mod.unwrap_or(1);
    let tx = flags.tx_depth.unwrap_or(if kind == Kind::Latency {
        1
    } else {
        messages.min(128).min(device.max_qp_wr).max(list).max(moderation)
    });
    if list > tx {
        refuse!("-l {list} is over the send depth, -t {tx}");
    } else if moderation > tx {
        refuse!("-Q {moderation} is over the send depth, -t {tx}");
    } else if list > 1 && !list.is_multiple_of(moderation) {
        refuse!("-l {list} is not a multiple of -Q {moderation}");
    }
    let large = settings.size > 8192 && !settings.all_sizes && !settings.events;
    let usual = if kind == Kind::Latency {
        1
    } else if list > 1 {
        list
    } else if large {
        1
    } else {
        tx.min(100)
    };
    (settings.tx_depth, settings.cq_moderation) = (tx, flags.cq_mod.unwrap_or(usual));

    if verb == Verb::Send {
        // UC and UD drop what finds no receive, so twice the send depth must be posted.
        let lossy = kind == Kind::Bandwidth && transport != Transport::Rc;
        let (sharing, queues) = if use_srq { (qps, 1) } else { (1, qps) };
        let least = sharing * if lossy { messages.min(2 * tx) } else { 1 };
        let usual = if lossy { (16000 / queues).max(512) } else { 512 };
        let usual = usual.min(messages.saturating_mul(sharing)).min(device.max_qp_wr);
        settings.rx_depth = flags.rx_depth.unwrap_or(usual.max(least));
        if settings.rx_depth < least {
            let reason = if lossy {
                format!("{transport} would lose messages")
            } else {
                "each QP needs a shared receive".into()
            };
            refuse!("-r {} is below {least}: {reason}", settings.rx_depth);
        }
    }

    check_limits(settings, flags, description)
}

/// Refuses a run that the device, or the quotas of a proxy service, cannot hold.
fn check_limits(settings: &Settings, flags: &Flags, description: &Description) -> Result<()> {
    let device = &description.device;
    let check = |what: &str, wanted: u64, field: &str, most: u64| -> Result<()> {
        match description.quota_flag(field) {
            _ if wanted <= most => Ok(()),
            Some(flag) => refuse!("{what} comes to {wanted}, and the proxy's {flag} allows {most}"),
            None => refuse!("{what} comes to {wanted}, and {} allows {most}", device.name()),
        }
    };
    macro_rules! check {
        ($what:literal, $wanted:expr, $field:ident) => {
            check($what, $wanted.into(), stringify!($field), device.$field.into())
        };
    }
    let is_alone = flags.server || flags.host.is_some() || flags.guests == Some(2);
    let (qps, rx_depth) = (u64::from(settings.qps), u64::from(settings.rx_depth));
    check!("the send depth (-t)", settings.tx_depth, max_qp_wr)?;
    if settings.use_srq {
        check!("the receive depth (-r)", rx_depth, max_srq_wr)?;
    } else {
        check!("the receive depth (-r)", rx_depth, max_qp_wr)?;
    }
    check!("the number of QPs (-q)", if is_alone { qps } else { 2 * qps }, max_qp)?;
    let signalled = qps * u64::from(settings.tx_depth.div_ceil(settings.cq_moderation));
    let receives = if settings.use_srq { rx_depth } else { qps * rx_depth };
    check!("the completion queue (-q, -t, -Q, -r)", signalled + receives, max_cqe)?;
    let region = settings.area_bytes() as u64 * if settings.mr_per_qp { 1 } else { qps };
    check!("the size of a memory region (-s, -q)", region, max_mr_size)
}

fn settle_rate(settings: &mut Settings, flags: &Flags, target: &Target<'_>) -> Result<()> {
    let device = &target.description.device;
    let Some(limit) = flags.rate_limit else { return Ok(()) };
    let unit = flags.rate_units.unwrap_or(RateUnit::Gigabits);
    if flags.rate_limit_type == Some(Limiter::Sw) {
        match unit {
            RateUnit::Messages => settings.message_rate = limit,
            RateUnit::Mebibytes => settings.byte_rate = limit * f64::from(1 << 20),
            RateUnit::Gigabits => settings.byte_rate = limit * 1e9 / 8.0,
        }
        let list = settings.post_list;
        settings.burst_size = flags.burst_size.unwrap_or(settings.tx_depth / list * list);
        if !settings.burst_size.is_multiple_of(list) {
            refuse!("--burst_size {} is not a multiple of -l {list}", settings.burst_size);
        }
        return Ok(());
    }
    if target.is_soft || device.vendor_id == 0xff_ffff {
        refuse!("{} has no hardware rate limiter: add --rate_limit_type SW", device.name());
    }
    match RATES.iter().find(|(rate, _)| unit == RateUnit::Gigabits && *rate == limit) {
        Some(&(_, code)) => settings.static_rate = code,
        None => refuse!(
            "a hardware --rate_limit is one of {:?} Gbit/s: or add --rate_limit_type SW",
            RATES.map(|(rate, _)| rate)
        ),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use univerbs_soft_hca::SoftHca;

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
            settle(Kind::Bandwidth, &flags, &target).map(|settings| settings.static_rate).ok()
        };
        assert_eq!([rate("2.5"), rate("100"), rate("3")], [Some(2), Some(16), None]);
    }
}
