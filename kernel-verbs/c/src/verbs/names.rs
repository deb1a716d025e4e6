//! The names of codes, and link rates as numbers. Programs and their tests match these strings, so
//! they are part of the interface.

use core::ffi::{CStr, c_char, c_int};

/// The code, the megabits a second, and the multiple of 2.5 Gb/s or -1.
const RATES: [(c_int, c_int, c_int); 23] = [
    (2, 2_500, 1),
    (3, 10_000, 4),
    (4, 30_000, 12),
    (5, 5_000, 2),
    (6, 20_000, 8),
    (7, 40_000, 16),
    (8, 60_000, 24),
    (9, 80_000, 32),
    (10, 120_000, 48),
    (11, 14_062, -1),
    (12, 56_250, -1),
    (13, 112_500, -1),
    (14, 168_750, -1),
    (15, 25_781, -1),
    (16, 103_125, -1),
    (17, 206_250, -1),
    (18, 309_375, -1),
    (19, 28_125, 11),
    (20, 53_125, 20),
    (21, 425_000, 160),
    (22, 637_500, 240),
    (23, 850_000, 320),
    (24, 1_275_000, 480),
];

fn name(names: &[&'static CStr], code: c_int) -> *const c_char {
    usize::try_from(code).ok().and_then(|code| names.get(code)).unwrap_or(&c"unknown").as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_node_type_str(code: c_int) -> *const c_char {
    const NAMES: &[&CStr] = &[
        c"unknown",
        c"InfiniBand channel adapter",
        c"InfiniBand switch",
        c"InfiniBand router",
        c"iWARP NIC",
        c"usNIC",
        c"usNIC UDP",
        c"unspecified",
    ];
    name(NAMES, code)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_port_state_str(code: c_int) -> *const c_char {
    const NAMES: &[&CStr] =
        &[c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer"];
    name(NAMES, code)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_event_type_str(code: c_int) -> *const c_char {
    const NAMES: &[&CStr] = &[
        c"CQ error",
        c"local work queue catastrophic error",
        c"invalid request local work queue error",
        c"local access violation work queue error",
        c"communication established",
        c"send queue drained",
        c"path migrated",
        c"path migration request error",
        c"local catastrophic error",
        c"port active",
        c"port error",
        c"LID change",
        c"P_Key change",
        c"SM change",
        c"SRQ catastrophic error",
        c"SRQ limit reached",
        c"last WQE reached",
        c"client reregistration",
        c"GID table change",
        c"WQ fatal",
    ];
    name(NAMES, code)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_wc_status_str(code: c_int) -> *const c_char {
    const NAMES: &[&CStr] = &[
        c"success",
        c"local length error",
        c"local QP operation error",
        c"local EE context operation error",
        c"local protection error",
        c"Work Request Flushed Error",
        c"memory management operation error",
        c"bad response error",
        c"local access error",
        c"remote invalid request error",
        c"remote access error",
        c"remote operation error",
        c"transport retry counter exceeded",
        c"RNR retry counter exceeded",
        c"local RDD violation error",
        c"remote invalid RD request",
        c"aborted error",
        c"invalid EE context number",
        c"invalid EE context state",
        c"fatal error",
        c"response timeout error",
        c"general error",
        c"TM error",
        c"TM software rendezvous",
    ];
    name(NAMES, code)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_rate_to_mbps(code: c_int) -> c_int {
    RATES.iter().find(|rate| rate.0 == code).map_or(-1, |rate| rate.1)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_rate_to_mult(code: c_int) -> c_int {
    RATES.iter().find(|rate| rate.0 == code).map_or(-1, |rate| rate.2)
}

#[unsafe(no_mangle)]
pub extern "C" fn mbps_to_ibv_rate(mbps: c_int) -> c_int {
    RATES.iter().find(|rate| rate.1 == mbps).map_or(0, |rate| rate.0)
}

#[unsafe(no_mangle)]
pub extern "C" fn mult_to_ibv_rate(multiple: c_int) -> c_int {
    RATES.iter().find(|rate| rate.2 == multiple && multiple > 0).map_or(0, |rate| rate.0)
}
