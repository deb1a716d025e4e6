//! The record in which perftest 26.01 states its parameters, and insists on its peer's. Later
//! versions skip this step with a peer that announces a version as old as ours.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use crate::{AtomicKind, Kind, Settings, Transport, Verb};

/// Its length in a perftest that was built with mlx5's headers, as distributions' are.
pub(crate) const BYTES: usize = 320;
/// Its length in other builds.
pub(crate) const SHORT_BYTES: usize = 312;
/// The place of `max_qp_rd_atom`, in the copy of `ibv_device_attr` that follows the parameters.
const MOST_READS_OFFSET: usize = 224;
/// What perftest states as its duration when it counts messages.
const DEFAULT_DURATION: u32 = 5;

/// Each parameter with its flags, its offset, its length, and our value.
fn parameters(settings: &Settings) -> [(&'static str, usize, usize, u64); 14] {
    let Settings { verb, immediate, duration, endless, .. } = *settings;
    let verb_code = match verb {
        Verb::Send => u64::from(immediate),
        Verb::Write => 2 + u64::from(immediate),
        Verb::Read => 4,
        Verb::Atomic => 5,
    };
    let transport = match settings.transport {
        Transport::Rc => 0,
        Transport::Uc => 1,
        Transport::Ud => 2,
    };
    // perftest leaves its default count in place in an endless run that has no -D.
    let iterations = match (endless && duration == DEFAULT_DURATION, verb) {
        (true, Verb::Write) => 5000,
        (true, _) => 1000,
        (false, _) => settings.iterations,
    };
    [
        ("-a, --run_infinitely", 0, 4, if endless { 2 } else { settings.all_sizes.into() }),
        ("-c", 4, 4, transport),
        ("the verb", 8, 4, verb_code),
        ("the test", 12, 4, (settings.kind == Kind::Bandwidth).into()),
        ("-A", 16, 4, (verb == Verb::Atomic && settings.atomic == AtomicKind::FetchAdd).into()),
        ("-D", 20, 4, (duration > 0).into()),
        ("--report_gbits", 24, 4, (!settings.gbits).into()),
        ("-s", 32, 8, settings.size.into()),
        ("-n", 40, 8, iterations),
        ("--aes_xts", 48, 4, 0),
        ("-q", 52, 4, settings.qps.into()),
        ("-D", 56, 4, if duration == 0 { DEFAULT_DURATION } else { duration }.into()),
        ("-R, -z", 60, 4, settings.has_cm_control().into()),
        ("--no_enhanced_reorder", 68, 4, settings.no_enhanced_reorder.into()),
    ]
}

/// Our record. Its last word, which is zero, tells an mlx5 peer to deliver messages in order.
pub(crate) fn record(settings: &Settings) -> [u8; BYTES] {
    let mut record = [0; BYTES];
    for (_, offset, length, value) in parameters(settings) {
        record[offset..][..length].copy_from_slice(&value.to_be_bytes()[8 - length..]);
    }
    record[MOST_READS_OFFSET..][..4]
        .copy_from_slice(&u32::from(settings.outstanding_reads).to_ne_bytes());
    record
}

/// The flags in which the peer's record differs from ours.
pub(crate) fn differences(settings: &Settings, theirs: &[u8; BYTES]) -> Option<String> {
    let ours = record(settings);
    let mut names: Vec<_> = (parameters(settings).into_iter())
        .filter(|&(_, offset, length, _)| ours[offset..][..length] != theirs[offset..][..length])
        .map(|(name, ..)| name)
        .collect();
    names.sort_unstable();
    names.dedup();
    (!names.is_empty()).then(|| format!("the two ends differ in {}", names.join("; ")))
}
