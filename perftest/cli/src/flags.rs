//! perftest's flags, with its names and ranges. `rules` says which go together.

use std::path::PathBuf;

use clap::{Arg, Args, ValueEnum, value_parser};
use perftest::{Kind, MAX_INLINE, LAST_SIZE};

use crate::lacking::Lacking;

const ROLES: &str = "Roles (with none, both ends run in one guest)";
const WORK: &str = "Work";
const QUEUES: &str = "Queues";
const PATH: &str = "Path";
const RATE: &str = "Rate limit";
const REPORT: &str = "Report";

/// The end of the help of `univerbs lat`.
pub const LATENCY_EXAMPLES: &str = "\
Examples:
  univerbs lat write -a                        every size, with both ends in one guest
  univerbs lat send -c UD --guests 2 --verify  two guests, checking every byte
  univerbs lat read -d mlx5_0 --server         in place of `ib_read_lat -d mlx5_0`
  univerbs lat read -d mlx5_0 node1            in place of `ib_read_lat -d mlx5_0 node1`";

/// The end of the help of `univerbs bw`.
pub const BANDWIDTH_EXAMPLES: &str = "\
Examples:
  univerbs bw write -a --json > write.json     every size, saved for `univerbs plot`
  univerbs bw write -s 2 -l 16 -D 4            the message rate
  univerbs bw send -b -d mlx5_0 --server       in place of `ib_send_bw -b -d mlx5_0`
  univerbs bw send -b -d mlx5_0 node1          in place of `ib_send_bw -b -d mlx5_0 node1`";

/// The flags of a benchmark.
#[derive(Args, Clone, Debug)]
#[command(
    about = None,
    args_override_self = true,
    infer_long_args = true,
    allow_negative_numbers = true,
    version
)]
pub struct Flags {
    /// The operation
    #[arg(value_enum)]
    pub verb: Verb,
    /// Be the client of the server at this address, which may be stock perftest
    #[arg(conflicts_with_all = ["server", "guests"])]
    pub host: Option<String>,

    /// Be the server, and wait for a client, which may be stock perftest
    #[arg(long, conflicts_with = "guests", help_heading = ROLES)]
    pub server: bool,
    /// The address that the server listens on [default: 0.0.0.0]
    #[arg(long, value_name = "ADDR", conflicts_with = "host", help_heading = ROLES)]
    pub bind: Option<String>,
    /// The server's port [default: 18515]
    #[arg(short, long, value_parser = value_parser!(u16).range(1..), help_heading = ROLES)]
    pub port: Option<u16>,
    /// Connect the QPs, and exchange their keys, through the RDMA connection manager
    #[arg(short = 'R', long = "rdma_cm", conflicts_with_all = ["mtu", "sl", "gid_index", "pkey_index", "tclass", "mcg"], help_heading = ROLES)]
    pub rdma_cm: bool,
    /// With 2, each end has a guest of its own
    #[arg(long, value_name = "1|2", value_parser = value_parser!(u8).range(1..=2), help_heading = ROLES)]
    pub guests: Option<u8>,
    /// The server sends, and the client receives
    #[arg(long, help_heading = ROLES)]
    pub reversed: bool,

    /// Every size from 2 to 2^21 bytes; on UD, to the MTU
    #[arg(short, long, conflicts_with_all = ["size", "duration", "run_infinitely"], help_heading = WORK)]
    pub all: bool,
    /// The message size, such as 4096, 4K or 0x1000 [default: 2 for lat, 65536 for bw, 8 for atomics]
    #[arg(short, long, value_parser = parse_message_size, help_heading = WORK)]
    pub size: Option<u32>,
    /// Messages on each QP [default: 1000; 5000 for bw write]
    #[arg(short = 'n', long, conflicts_with_all = ["duration", "run_infinitely"], value_parser = value_parser!(u64).range(5..=100_000_000), help_heading = WORK)]
    pub iters: Option<u64>,
    /// Run for this long, in place of a number of messages
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = value_parser!(u32).range(1..=i32::MAX.into()), help_heading = WORK)]
    pub duration: Option<u32>,
    /// Do not measure this much at either end of the duration [default: a quarter of it]
    #[arg(short = 'f', long, value_name = "SECONDS", requires = "duration", conflicts_with = "run_infinitely", help_heading = WORK)]
    pub margin: Option<u32>,
    /// Run until Ctrl-C, with a row for each duration [default: 5 seconds]
    #[arg(long = "run_infinitely", conflicts_with = "verify", help_heading = WORK)]
    pub run_infinitely: bool,
    /// Send in both directions at once
    #[arg(short, long, help_heading = WORK)]
    pub bidirectional: bool,
    /// The atomic operation [default: FETCH_AND_ADD]
    #[arg(short = 'A', long = "atomic_type", value_enum, ignore_case = true, value_name = "TYPE", help_heading = WORK)]
    pub atomic_type: Option<AtomicType>,
    /// Fill each send queue once before measuring
    #[arg(long = "perform_warm_up", conflicts_with = "verify", help_heading = WORK)]
    pub perform_warm_up: bool,
    /// Pause between round trips; the pause is not measured
    #[arg(long = "latency_gap", value_name = "MICROSECONDS", help_heading = WORK)]
    pub latency_gap: Option<u32>,
    /// Check every payload byte and atomic result. The figures then include the checking
    #[arg(long, help_heading = WORK)]
    pub verify: bool,

    /// The transport: RC, UC or UD [default: RC]
    #[arg(short, long, value_name = "TYPE", value_parser = parse_transport, help_heading = QUEUES)]
    pub connection: Option<perftest::Transport>,
    /// The number of QPs [default: 1]
    #[arg(short, long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..=16384), help_heading = QUEUES)]
    pub qp: Option<u32>,
    /// The depth of each send queue [default: 1 for lat, 128 for bw]
    #[arg(short, long, value_name = "DEPTH", value_parser = value_parser!(u32).range(1..=15000), help_heading = QUEUES)]
    pub tx_depth: Option<u32>,
    /// The depth of each receive queue, or of the shared one [default: 512; more for bw on UC and UD]
    #[arg(short, long, value_name = "DEPTH", value_parser = value_parser!(u32).range(1..=16384), help_heading = QUEUES)]
    pub rx_depth: Option<u32>,
    /// Post lists of this many requests [default: 1]
    #[arg(short = 'l', long = "post_list", value_name = "COUNT", value_parser = value_parser!(u32).range(1..=15000), help_heading = QUEUES)]
    pub post_list: Option<u32>,
    /// Signal one send in this many [default: 100; 1 above 8192 bytes; the list with -l]
    #[arg(short = 'Q', long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..=1024), help_heading = QUEUES)]
    pub cq_mod: Option<u32>,
    /// Send messages of up to this size inline [default: about 200 for lat, if the device gains by it]
    #[arg(short = 'I', long = "inline_size", value_name = "BYTES", value_parser = value_parser!(u32).range(..=i64::from(MAX_INLINE)), help_heading = QUEUES)]
    pub inline_size: Option<u32>,
    /// Outstanding READs or atomics [default: the device's most]
    #[arg(short, long, value_name = "COUNT", value_parser = value_parser!(u8).range(1..), help_heading = QUEUES)]
    pub outs: Option<u8>,
    /// Sleep on completion events, in place of polling
    #[arg(short, long, help_heading = QUEUES)]
    pub events: bool,
    /// Receive through one shared receive queue
    #[arg(long, help_heading = QUEUES)]
    pub use_srq: bool,
    /// Register each QP's memory by itself
    #[arg(long = "mr_per_qp", help_heading = QUEUES)]
    pub mr_per_qp: bool,
    /// Send to a multicast group, on UD
    #[arg(short = 'g', long, help_heading = QUEUES)]
    pub mcg: bool,

    /// The device's port
    #[arg(short, long, value_name = "PORT", default_value_t = 1, value_parser = value_parser!(u8).range(1..), help_heading = PATH)]
    pub ib_port: u8,
    /// Address by GID, from this one [default: by LID on InfiniBand, a routable GID on RoCE]
    #[arg(short = 'x', long, value_name = "INDEX", value_parser = value_parser!(u8).range(..=64), help_heading = PATH)]
    pub gid_index: Option<u8>,
    /// The path MTU: 256, 512, 1024, 2048 or 4096 [default: that of the --route-data, else the port's]
    #[arg(short, long, help_heading = PATH)]
    pub mtu: Option<u32>,
    /// The service level [default: that of the --route-data, else 0]
    #[arg(short = 'S', long, value_parser = value_parser!(u8).range(..=15), help_heading = PATH)]
    pub sl: Option<u8>,
    /// Wait 4 µs × 2^EXPONENT for an acknowledgement [default: 14]
    #[arg(short = 'u', long, value_name = "EXPONENT", value_parser = value_parser!(u8).range(..=31), help_heading = PATH)]
    pub qp_timeout: Option<u8>,
    /// Retries after a timeout [default: 7]
    #[arg(long = "retry_count", value_name = "COUNT", value_parser = value_parser!(u8).range(..=7), help_heading = PATH)]
    pub retry_count: Option<u8>,
    /// The index of the P_Key
    #[arg(long = "pkey_index", value_name = "INDEX", default_value_t = 0, help_heading = PATH)]
    pub pkey_index: u16,
    /// The traffic class in the GRH
    #[arg(long, value_name = "CLASS", help_heading = PATH)]
    pub tclass: Option<u8>,

    /// The most that an end sends, in --rate_units
    #[arg(long = "rate_limit", value_name = "RATE", value_parser = parse_positive, help_heading = RATE)]
    pub rate_limit: Option<f64>,
    /// Who keeps to it: the HCA, or the benchmark [default: HW]
    #[arg(long = "rate_limit_type", value_enum, ignore_case = true, value_name = "TYPE", requires = "rate_limit", help_heading = RATE)]
    pub rate_limit_type: Option<Limiter>,
    /// M for MiB/s, g for Gbit/s, p for messages a second [default: g]
    #[arg(long = "rate_units", value_enum, value_name = "UNIT", requires = "rate_limit", help_heading = RATE)]
    pub rate_units: Option<RateUnit>,
    /// Messages between the pauses of the SW limiter [default: the send depth]
    #[arg(long = "burst_size", value_name = "COUNT", requires = "rate_limit", value_parser = value_parser!(u32).range(1..=1 << 20), help_heading = RATE)]
    pub burst_size: Option<u32>,

    /// Print one JSON document in place of the table
    #[arg(long, conflicts_with_all = ["output", "report_cycles", "report_gbits"], help_heading = REPORT)]
    pub json: bool,
    /// Print only this figure of each row
    #[arg(long, value_enum, value_name = "FIGURE", conflicts_with_all = ["report_both", "report_histogram", "report_unsorted", "cpu_util"], help_heading = REPORT)]
    pub output: Option<Figure>,
    /// Also save the report in perftest's JSON layout
    #[arg(long = "out_json", help_heading = REPORT)]
    pub out_json: bool,
    /// Where to save it; implies --out_json [default: perftest_out.json]
    #[arg(long = "out_json_file", value_name = "FILE", help_heading = REPORT)]
    pub out_json_file: Option<PathBuf>,
    /// Report Gbit/s in place of MiB/s
    #[arg(long = "report_gbits", help_heading = REPORT)]
    pub report_gbits: bool,
    /// Also report each direction of -b by itself
    #[arg(long, requires = "bidirectional", help_heading = REPORT)]
    pub report_both: bool,
    /// Do not measure the peak
    #[arg(short = 'N', long = "noPeak", help_heading = REPORT)]
    pub no_peak: bool,
    /// List every sample, sorted
    #[arg(short = 'H', long, alias = "report-histogrm", conflicts_with = "duration", help_heading = REPORT)]
    pub report_histogram: bool,
    /// List every sample, in the order of their taking
    #[arg(short = 'U', long, conflicts_with = "duration", help_heading = REPORT)]
    pub report_unsorted: bool,
    /// Report clock cycles in place of microseconds
    #[arg(short = 'C', long, help_heading = REPORT)]
    pub report_cycles: bool,
    /// Also report how busy the host's processors were
    #[arg(long = "cpu_util", requires = "duration", help_heading = REPORT)]
    pub cpu_util: bool,
    /// Fail if the average bandwidth is below this, in the unit of the report
    #[arg(short = 'w', long = "limit_bw", value_name = "BANDWIDTH", value_parser = parse_positive, help_heading = REPORT)]
    pub limit_bw: Option<f64>,
    /// Fail if the message rate is below this
    #[arg(short = 'y', long = "limit_msgrate", value_name = "MPPS", value_parser = parse_positive, help_heading = REPORT)]
    pub limit_msgrate: Option<f64>,
    /// Do not warn about a governor that changes the processor's frequency
    #[arg(short = 'F', long = "CPU-freq", help_heading = REPORT)]
    pub cpu_freq: bool,

    #[command(flatten)]
    pub(crate) lacking: Lacking,
}

impl Flags {
    /// The address that a server listens on.
    pub fn bind_address(&self) -> &str {
        self.bind.as_deref().unwrap_or("0.0.0.0")
    }
}

/// Names the flags that only one kind of benchmark has.
macro_rules! only_for {
    ($($kind:ident: $($field:ident $flag:literal),*;)*) => {
        /// Leaves the other kind's flags out of the help. They still parse, to be refused by name.
        pub fn hide_for(kind: Kind) -> impl FnMut(Arg) -> Arg {
            move |arg| {
                let foreign = false $(|| kind != Kind::$kind && [$(stringify!($field)),*].contains(&arg.get_id().as_str()))*;
                if foreign { arg.hide(true) } else { arg }
            }
        }

        impl Flags {
            /// A flag that was given, though `kind` lacks it.
            pub(crate) fn foreign_to(&self, kind: Kind) -> Option<&'static str> {
                $($(if kind != Kind::$kind && is_given(&self.$field) {
                    return Some($flag);
                })*)*
                None
            }
        }
    };
}

only_for! {
    Latency: latency_gap "--latency_gap", report_histogram "-H", report_unsorted "-U", report_cycles "-C";
    Bandwidth: run_infinitely "--run_infinitely", bidirectional "-b", perform_warm_up "--perform_warm_up", qp "-q",
        post_list "-l", cq_mod "-Q", mr_per_qp "--mr_per_qp", rate_limit "--rate_limit", rate_limit_type "--rate_limit_type",
        rate_units "--rate_units", burst_size "--burst_size", report_gbits "--report_gbits", report_both "--report-both",
        no_peak "-N", limit_bw "--limit_bw", limit_msgrate "--limit_msgrate";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Verb {
    Send,
    Write,
    Read,
    Atomic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum AtomicType {
    FetchAndAdd,
    CmpAndSwap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "UPPER")]
pub enum Limiter {
    Hw,
    Sw,
    #[value(hide = true)]
    Pp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum RateUnit {
    #[value(name = "M")]
    Mebibytes,
    #[value(name = "g")]
    Gigabits,
    #[value(name = "p")]
    Messages,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Figure {
    Bandwidth,
    MessageRate,
    Latency,
}

fn parse_message_size(text: &str) -> Result<u32, String> {
    let hexadecimal = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    // A fraction of a byte would be rounded without a word to the user.
    let size = hexadecimal.map_or_else(
        || {
            parse_size::Config::new()
                .with_binary()
                .parse_size(text.trim())
                .ok()
                .filter(|_| !text.contains('.'))
        },
        |digits| u64::from_str_radix(digits, 16).ok(),
    );
    let size = size.filter(|size| (1..=LAST_SIZE.into()).contains(size));
    size.map(|size| size as u32).ok_or(format!(
        "a message has from 1 to {LAST_SIZE} (2^21) bytes, written as in 4096, 4K or 0x1000"
    ))
}

fn parse_transport(text: &str) -> Result<perftest::Transport, String> {
    match text.to_uppercase().as_str() {
        "RC" => Ok(perftest::Transport::Rc),
        "UC" => Ok(perftest::Transport::Uc),
        "UD" => Ok(perftest::Transport::Ud),
        lacking @ ("XRC" | "DC" | "SRD" | "RAWETH") => {
            Err(format!("{lacking} is unsupported: use RC, UC or UD"))
        }
        _ => Err("the transports are RC, UC and UD".into()),
    }
}

fn parse_positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value: &f64| value.is_normal() && *value > 0.0)
        .ok_or("expected a number above zero")
}

fn is_given<T: Default + PartialEq>(value: &T) -> bool {
    *value != T::default()
}
