//! The combinations of flags that cannot run on any device. Most are those that perftest refuses.

use anyhow::Result;
use perftest::{Kind, MAX_FLOW_LABELS, Transport};
use univerbs_device::rates::RATES;

use crate::error::refuse;
use crate::flags::Flags;
use crate::values::{Figure, Limiter, RateUnit, Verb};

/// perftest's duration where none is given.
pub const DEFAULT_DURATION: u32 = 5;

pub fn check(kind: Kind, flags: &Flags) -> Result<()> {
    if let Some(refusal) = &flags.unused.refusal {
        refuse!("{refusal}");
    }
    check_kind(kind, flags)?;
    check_verb(kind, flags)?;
    check_connection(flags)?;
    check_work(kind, flags)?;
    check_rate(flags)
}

/// Refuses for the first reason that holds.
fn refuse_if<const N: usize>(reasons: [(bool, &str); N]) -> Result<()> {
    match reasons.into_iter().find(|(holds, _)| *holds) {
        Some((_, reason)) => refuse!("{reason}"),
        None => Ok(()),
    }
}

fn check_kind(kind: Kind, flags: &Flags) -> Result<()> {
    let foreign: &[(bool, &str)] = match kind {
        Kind::Latency => &[
            (flags.bidirectional, "-b"),
            (flags.no_peak, "-N"),
            (flags.run_infinitely, "--run_infinitely"),
            (flags.qp > Some(1), "-q above 1"),
            (flags.post_list > Some(1), "-l above 1"),
            (flags.recv_post_list > Some(1), "--recv_post_list above 1"),
            (flags.rate_limit_type == Some(Limiter::Sw), "--rate_limit_type SW"),
        ],
        Kind::Bandwidth => &[
            (flags.report_histogram, "-H"),
            (flags.report_unsorted, "-U"),
            (flags.report_cycles, "-C"),
            (flags.latency_gap > Some(0), "--latency_gap"),
        ],
    };
    if let Some((_, flag)) = foreign.iter().find(|(given, _)| *given) {
        refuse!("{flag} is not for `univerbs {kind}`");
    }
    refuse_if([(
        flags.output.is_some_and(|figure| (figure == Figure::Latency) != (kind == Kind::Latency)),
        "--output takes latency for lat, and bandwidth or message_rate for bw",
    )])
}

fn check_verb(kind: Kind, flags: &Flags) -> Result<()> {
    let (verb, transport) = (flags.verb, flags.transport());
    let (sends, fetches) = (verb == Verb::Send, matches!(verb, Verb::Read | Verb::Atomic));
    let has_other_size = flags.all && !flags.run_infinitely
        || flags.size.iter().chain(&flags.sizes).any(|&size| size != 8);
    refuse_if([
        (transport == Transport::Ud && !sends, "UD (-c UD, -g) carries only send"),
        (transport == Transport::Uc && fetches, "-c UC carries only send and write"),
        (flags.use_srq && !sends, "--use-srq is only for send"),
        (flags.rx_depth > Some(1) && fetches, "-r is only for send and write"),
        (flags.inline_size > Some(0) && fetches, "-I is only for send and write"),
        (flags.outs.is_some() && !fetches, "-o is only for read and atomic"),
        (flags.atomic_type.is_some() && verb != Verb::Atomic, "-A is only for atomic"),
        (flags.write_with_imm && verb != Verb::Write, "--write_with_imm is only for write"),
        (flags.send_with_imm && !sends, "--send_with_imm is only for send"),
        (verb == Verb::Atomic && has_other_size, "an atomic always has 8 bytes: drop -a and -s"),
        (
            flags.events && kind == Kind::Latency && verb == Verb::Write && !flags.write_with_imm,
            "-e is not for `lat write`: a WRITE gives its target no completion without --write_with_imm",
        ),
        (flags.vector.is_some() && verb == Verb::Write, "-X is not for write"),
        (flags.vector.is_some() && !flags.events, "-X needs -e"),
    ])
}

fn check_connection(flags: &Flags) -> Result<()> {
    if flags.flow_label.len() > MAX_FLOW_LABELS {
        refuse!("--flow_label takes at most {MAX_FLOW_LABELS} labels");
    }
    refuse_if([
        (
            flags.mcg && (flags.bidirectional || flags.qp > Some(1)),
            "-g takes one QP and one direction: drop -b and -q",
        ),
        (flags.rdma_cm && flags.mcg, "-R is not for -g: -z exchanges the keys in the same way"),
        (
            flags.rdma_cm && flags.transport() == Transport::Uc,
            "-R is only for RC and UD: -z exchanges the keys in the same way",
        ),
        (flags.tos.is_some() && !flags.rdma_cm, "-T needs -R: without it, use --tclass"),
        (
            flags.bind.is_some() && !flags.server && !flags.rdma_cm && !flags.comm_rdma_cm,
            "--bind needs --server, -R or -z",
        ),
    ])
}

fn check_work(kind: Kind, flags: &Flags) -> Result<()> {
    let duration = flags.duration.unwrap_or(DEFAULT_DURATION);
    if let Some(margin) = flags.margin.filter(|&margin| duration <= 2 * margin) {
        refuse!(
            "-f {margin} leaves nothing of -D {duration}: the duration must be more than twice the margin"
        );
    }
    for (flag, list) in [("-l", flags.post_list), ("--recv_post_list", flags.recv_post_list)] {
        if let (Some(iterations), Some(list @ 2..)) = (flags.iterations(kind), list)
            && !iterations.is_multiple_of(list.into())
        {
            refuse!("-n {iterations} is not a multiple of {flag} {list}");
        }
    }
    let sizes = &flags.sizes;
    if let Some(size) =
        (1..sizes.len()).find(|&at| sizes[..at].contains(&sizes[at])).map(|at| sizes[at])
    {
        refuse!("--sizes has {size} twice: use --repeat to measure it again");
    }
    let verifies = flags.verify || flags.data_validation;
    let warms_up = flags.perform_warm_up && kind == Kind::Bandwidth && !flags.is_two_sided();
    refuse_if([
        (
            flags.all && flags.duration.is_some() && !flags.run_infinitely,
            "-a does not go with -D: list the sizes with --sizes",
        ),
        (
            verifies && flags.run_infinitely,
            "--verify does not go with --run_infinitely: give -D alone",
        ),
        (verifies && warms_up, "--verify does not go with --perform_warm_up"),
    ])
}

fn check_rate(flags: &Flags) -> Result<()> {
    let (limiter, uses_cm) = (flags.limiter(), flags.rdma_cm || flags.comm_rdma_cm);
    let in_hardware = limiter == Some(Limiter::Hw);
    refuse_if([
        (
            limiter == Some(Limiter::Pp),
            "--rate_limit_type PP needs raw Ethernet, which is unsupported: use SW",
        ),
        (flags.burst_size > Some(0) && limiter.is_none(), "--burst_size needs --rate_limit"),
        (in_hardware && uses_cm, "-R and -z take no hardware limit: add --rate_limit_type SW"),
        (
            in_hardware && flags.rate_units == Some(RateUnit::Messages),
            "hardware cannot limit messages a second: add --rate_limit_type SW",
        ),
    ])?;
    let rates = RATES.map(|(rate, _)| rate);
    if in_hardware && flags.rate_limit.is_some_and(|limit| !rates.contains(&limit)) {
        refuse!("a hardware --rate_limit is one of {rates:?} Gbit/s: or add --rate_limit_type SW");
    }
    Ok(())
}
