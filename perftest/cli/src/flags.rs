//! perftest's flags, with its names and ranges. `refusals` and `overrides` say how they combine.

use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;

use clap::{Arg, Args};
use perftest::{Kind, MAX_INLINE};

use crate::unused::Unused;
use crate::values::*;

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
  univerbs lat write --sizes 64,4K --repeat 5  the median and the spread of five boots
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
    #[arg(short, long, value_parser = number::<u16>(1..=65535), help_heading = ROLES)]
    pub port: Option<u16>,
    /// Connect the QPs, and exchange their keys, through the RDMA connection manager
    #[arg(short = 'R', long = "rdma_cm", help_heading = ROLES)]
    pub rdma_cm: bool,
    /// Only exchange the keys through the connection manager, in place of TCP
    #[arg(short = 'z', long = "comm_rdma_cm", alias = "com_rdma_cm", help_heading = ROLES)]
    pub comm_rdma_cm: bool,
    /// The address that the client connects from, or that the server listens on
    #[arg(long = "bind_source_ip", value_name = "ADDR", help_heading = ROLES)]
    pub bind_source_ip: Option<IpAddr>,
    /// Listen on, or connect to, an IPv6 address
    #[arg(long = "ipv6-addr", help_heading = ROLES)]
    pub ipv6_addr: bool,
    /// With 2, each end has a guest of its own
    #[arg(long, value_name = "1|2", value_parser = number::<u8>(1..=2), help_heading = ROLES)]
    pub guests: Option<u8>,
    /// The server sends, and the client receives
    #[arg(long, help_heading = ROLES)]
    pub reversed: bool,

    /// Every size from 2 to 2^21 bytes; to 2^23 with a stock peer; on UD, to the MTU
    #[arg(short, long, help_heading = WORK)]
    pub all: bool,
    /// The message size, such as 4096, 4K or 0x1000 [default: 2 for lat, 65536 for bw, 8 for atomics]
    #[arg(short, long, value_parser = parse_message_size, help_heading = WORK)]
    pub size: Option<u32>,
    /// Several sizes, such as 64,4K,1M, each in a boot of its own
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = clap::ArgAction::Set, value_parser = parse_message_size, conflicts_with_all = ["all", "size", "run_infinitely"], help_heading = WORK)]
    pub sizes: Vec<u32>,
    /// Measure in this many fresh boots, and report the median, the lowest and the highest
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = number::<u16>(1..=1000), conflicts_with = "run_infinitely", help_heading = WORK)]
    pub repeat: u16,
    /// Messages on each QP [default: 1000; 5000 for bw write]
    #[arg(short = 'n', long, value_parser = number::<u64>(5..=1 << 32), help_heading = WORK)]
    pub iters: Option<u64>,
    /// Run for this long, in place of a number of messages
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = number::<u32>(1..=i32::MAX as u64), help_heading = WORK)]
    pub duration: Option<u32>,
    /// Do not measure this much at either end of the duration [default: a quarter of it]
    #[arg(short = 'f', long, value_name = "SECONDS", value_parser = number::<u32>(0..=i32::MAX as u64), help_heading = WORK)]
    pub margin: Option<u32>,
    /// Run until Ctrl-C, with a row for each duration [default: 5 seconds]
    #[arg(long = "run_infinitely", help_heading = WORK)]
    pub run_infinitely: bool,
    /// Send in both directions at once
    #[arg(short, long, help_heading = WORK)]
    pub bidirectional: bool,
    /// Add immediate data to each WRITE, which then takes a receive
    #[arg(long = "write_with_imm", help_heading = WORK)]
    pub write_with_imm: bool,
    /// Add immediate data to each SEND
    #[arg(long = "send_with_imm", help_heading = WORK)]
    pub send_with_imm: bool,
    /// The atomic operation [default: FETCH_AND_ADD]
    #[arg(short = 'A', long = "atomic_type", value_enum, ignore_case = true, value_name = "TYPE", help_heading = WORK)]
    pub atomic_type: Option<AtomicType>,
    /// Fill each send queue once before measuring
    #[arg(long = "perform_warm_up", help_heading = WORK)]
    pub perform_warm_up: bool,
    /// Pause between round trips; the pause is not measured
    #[arg(long = "latency_gap", value_name = "MICROSECONDS", value_parser = number::<u32>(0..=u32::MAX.into()), help_heading = WORK)]
    pub latency_gap: Option<u32>,
    /// Check every payload byte and atomic result. The figures then include the checking
    #[arg(long, help_heading = WORK)]
    pub verify: bool,
    /// perftest's nearest flag to --verify, which stands in for it
    #[arg(long = "data_validation", hide = true)]
    pub data_validation: bool,
    /// Keep the QPs for this long after the traffic
    #[arg(long = "wait_destroy", value_name = "SECONDS", value_parser = number::<u32>(0..=u32::MAX.into()), help_heading = WORK)]
    pub wait_destroy: Option<u32>,
    /// The cores of the guests, as in --pin
    #[arg(long = "pin_cores", value_name = "LIST", hide = true)]
    pub pin_cores: Option<String>,
    /// Run the guests and the proxy on the cores of this NUMA node
    #[arg(long = "numa_node", value_name = "NODE", conflicts_with = "pin_cores", help_heading = WORK)]
    pub numa_node: Option<u32>,

    /// The transport: RC, UC or UD [default: RC]
    #[arg(short, long, value_name = "TYPE", value_parser = parse_transport, help_heading = QUEUES)]
    pub connection: Option<perftest::Transport>,
    /// The number of QPs [default: 1]
    #[arg(short, long, value_name = "COUNT", value_parser = number::<u32>(1..=16384), help_heading = QUEUES)]
    pub qp: Option<u32>,
    /// The depth of each send queue [default: 1 for lat, 128 for bw]
    #[arg(short, long, value_name = "DEPTH", value_parser = number::<u32>(1..=15000), help_heading = QUEUES)]
    pub tx_depth: Option<u32>,
    /// The depth of each receive queue, or of the shared one [default: 512; more for bw on UC and UD]
    #[arg(short, long, value_name = "DEPTH", value_parser = number::<u32>(1..=16384), help_heading = QUEUES)]
    pub rx_depth: Option<u32>,
    /// Post lists of this many requests [default: 1]
    #[arg(short = 'l', long = "post_list", value_name = "COUNT", value_parser = number::<u32>(0..=15000), help_heading = QUEUES)]
    pub post_list: Option<u32>,
    /// Ignored, once it has passed perftest's checks
    #[arg(long = "recv_post_list", value_parser = number::<u32>(0..=i32::MAX as u64), hide = true)]
    pub recv_post_list: Option<u32>,
    /// Signal one send in this many [default: 100; 1 above 8192 bytes; the list with -l]
    #[arg(short = 'Q', long, value_name = "COUNT", value_parser = number::<u32>(1..=1024), help_heading = QUEUES)]
    pub cq_mod: Option<u32>,
    /// Send messages of up to this size inline [default: about 200 for lat, if the device gains by it]
    #[arg(short = 'I', long = "inline_size", value_name = "BYTES", value_parser = number::<u32>(0..=MAX_INLINE.into()), help_heading = QUEUES)]
    pub inline_size: Option<u32>,
    /// Outstanding READs or atomics [default: the device's most]
    #[arg(short, long, value_name = "COUNT", value_parser = number::<u32>(0..=i32::MAX as u64), help_heading = QUEUES)]
    pub outs: Option<u32>,
    /// Sleep on completion events, in place of polling
    #[arg(short, long, help_heading = QUEUES)]
    pub events: bool,
    /// Ignored, once it has passed perftest's checks
    #[arg(short = 'X', long, value_parser = number::<u32>(0..=2048), hide = true)]
    pub vector: Option<u32>,
    /// Receive through one shared receive queue
    #[arg(long, help_heading = QUEUES)]
    pub use_srq: bool,
    /// Register each QP's memory by itself
    #[arg(long = "mr_per_qp", help_heading = QUEUES)]
    pub mr_per_qp: bool,
    /// Send to a multicast group, on UD
    #[arg(short = 'g', long, help_heading = QUEUES)]
    pub mcg: bool,
    /// The GID of that group, as 16 bytes with colons between them or as an IPv6 address
    #[arg(short = 'M', long = "MGID", value_name = "GID", value_parser = parse_group, help_heading = QUEUES)]
    pub mgid: Option<Ipv6Addr>,

    /// The device's port
    #[arg(short, long, value_name = "PORT", default_value_t = 1, value_parser = number::<u8>(1..=255), help_heading = PATH)]
    pub ib_port: u8,
    /// Address by GID, from this one [default: by LID on InfiniBand, a routable GID on RoCE]
    #[arg(short = 'x', long, value_name = "INDEX", value_parser = number::<u8>(0..=64), help_heading = PATH)]
    pub gid_index: Option<u8>,
    /// On RoCE, prefer a GID that is an IPv6 address
    #[arg(long, help_heading = PATH)]
    pub ipv6: bool,
    /// Send to this LID, in place of the one that the peer gives
    #[arg(long, value_name = "LID", value_parser = number::<u16>(0..=65535), help_heading = PATH)]
    pub dlid: Option<u16>,
    /// The path MTU: 256, 512, 1024, 2048 or 4096 [default: that of the --route-data, else the port's]
    #[arg(short, long, value_parser = number::<u32>(0..=i32::MAX as u64), help_heading = PATH)]
    pub mtu: Option<u32>,
    /// The service level [default: that of the --route-data, else 0]
    #[arg(short = 'S', long, value_parser = number::<u8>(0..=15), help_heading = PATH)]
    pub sl: Option<u8>,
    /// Wait 4 µs × 2^EXPONENT for an acknowledgement [default: 14]
    #[arg(short = 'u', long, value_name = "EXPONENT", value_parser = number::<u8>(0..=31), help_heading = PATH)]
    pub qp_timeout: Option<u8>,
    /// Retries after a timeout [default: 7]
    #[arg(long = "retry_count", value_name = "COUNT", value_parser = number::<u8>(0..=7), help_heading = PATH)]
    pub retry_count: Option<u8>,
    /// The index of the P_Key
    #[arg(long = "pkey_index", value_name = "INDEX", value_parser = number::<u16>(0..=65535), help_heading = PATH)]
    pub pkey_index: Option<u16>,
    /// The traffic class in the GRH
    #[arg(long, value_name = "CLASS", value_parser = number::<u8>(0..=255), help_heading = PATH)]
    pub tclass: Option<u8>,
    /// The type of service, which sets the traffic class with -R
    #[arg(short = 'T', long, value_parser = number::<u8>(0..=255), help_heading = PATH)]
    pub tos: Option<u8>,
    /// The flow label in the GRH. QPs take the labels of a list in turn
    #[arg(long = "flow_label", value_name = "LIST", value_delimiter = ',', action = clap::ArgAction::Set, value_parser = number::<u32>(0..=0xf_ffff), help_heading = PATH)]
    pub flow_label: Vec<u32>,
    /// Messages always arrive in order here. A stock peer of 26.01 insists that both ends say so
    #[arg(long = "no_enhanced_reorder", alias = "no_ddp", hide = true)]
    pub no_enhanced_reorder: bool,

    /// The most that an end sends, in --rate_units
    #[arg(long = "rate_limit", value_name = "RATE", value_parser = parse_positive, help_heading = RATE)]
    pub rate_limit: Option<f64>,
    /// Who keeps to it: the HCA, or the benchmark [default: HW]
    #[arg(long = "rate_limit_type", value_enum, ignore_case = true, value_name = "TYPE", help_heading = RATE)]
    pub rate_limit_type: Option<Limiter>,
    /// M for MiB/s, g for Gbit/s, p for messages a second [default: g]
    #[arg(long = "rate_units", value_enum, value_name = "UNIT", help_heading = RATE)]
    pub rate_units: Option<RateUnit>,
    /// Messages between the pauses of the SW limiter [default: the send depth]
    #[arg(long = "burst_size", value_name = "COUNT", value_parser = number::<u32>(0..=i32::MAX as u64), help_heading = RATE)]
    pub burst_size: Option<u32>,

    /// Print one JSON document in place of the table
    #[arg(long, conflicts_with = "output", help_heading = REPORT)]
    pub json: bool,
    /// Print comma-separated values in place of the table, with the settings on every line
    #[arg(long, conflicts_with_all = ["json", "output"], help_heading = REPORT)]
    pub csv: bool,
    /// Print only this figure of each row
    #[arg(long, value_enum, value_name = "FIGURE", help_heading = REPORT)]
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
    #[arg(long, help_heading = REPORT)]
    pub report_both: bool,
    /// Do not measure the peak
    #[arg(short = 'N', long = "noPeak", help_heading = REPORT)]
    pub no_peak: bool,
    /// List every sample, sorted
    #[arg(short = 'H', long, alias = "report-histogrm", help_heading = REPORT)]
    pub report_histogram: bool,
    /// List every sample, in the order of their taking
    #[arg(short = 'U', long, help_heading = REPORT)]
    pub report_unsorted: bool,
    /// Report clock cycles in place of microseconds
    #[arg(short = 'C', long, help_heading = REPORT)]
    pub report_cycles: bool,
    /// Also report how busy the host's processors were, with -D
    #[arg(long = "cpu_util", help_heading = REPORT)]
    pub cpu_util: bool,
    /// Also report the change in these counters of the port, such as counters/port_xmit_data
    #[arg(short = 'W', long, value_name = "LIST", value_delimiter = ',', action = clap::ArgAction::Set, help_heading = REPORT)]
    pub report_counters: Vec<String>,
    /// Fail if the average bandwidth is below this, in the unit of the report
    #[arg(short = 'w', long = "limit_bw", value_name = "BANDWIDTH", value_parser = parse_not_negative, help_heading = REPORT)]
    pub limit_bw: Option<f64>,
    /// Fail if the message rate is below this
    #[arg(short = 'y', long = "limit_msgrate", value_name = "MPPS", value_parser = parse_not_negative, help_heading = REPORT)]
    pub limit_msgrate: Option<f64>,
    /// Do not warn about a governor that changes the processor's frequency
    #[arg(short = 'F', long = "CPU-freq", help_heading = REPORT)]
    pub cpu_freq: bool,

    #[command(flatten)]
    pub(crate) unused: Unused,
}

impl Flags {
    /// The address that a server listens on.
    pub fn bind_address(&self) -> &str {
        self.bind.as_deref().unwrap_or(if self.ipv6_addr { "::" } else { "0.0.0.0" })
    }

    /// Whether the other end belongs to another command.
    pub fn has_remote_peer(&self) -> bool {
        self.server || self.host.is_some()
    }

    /// Whether the report is perftest's table, or the one figure of `--output`.
    pub(crate) fn prints_text(&self) -> bool {
        !self.json && !self.csv
    }

    pub(crate) fn is_timed(&self) -> bool {
        self.duration.is_some() || self.run_infinitely
    }

    pub(crate) fn is_two_sided(&self) -> bool {
        self.verb == Verb::Send || self.write_with_imm
    }

    pub(crate) fn transport(&self) -> perftest::Transport {
        if self.mcg {
            perftest::Transport::Ud
        } else {
            self.connection.unwrap_or(perftest::Transport::Rc)
        }
    }

    /// The messages on each QP, unless the run is timed.
    pub(crate) fn iterations(&self, kind: Kind) -> Option<u64> {
        let usual = if (kind, self.verb) == (Kind::Bandwidth, Verb::Write) { 5000 } else { 1000 };
        (!self.is_timed()).then(|| self.iters.unwrap_or(usual))
    }

    pub(crate) fn limiter(&self) -> Option<Limiter> {
        self.rate_limit_type.or(self.rate_limit.map(|_| Limiter::Hw))
    }
}

/// Leaves out of the help the flags that do nothing in `kind`. They still parse.
pub fn hide_for(kind: Kind) -> impl FnMut(Arg) -> Arg {
    let hidden = match kind {
        Kind::Bandwidth => "latency_gap report_histogram report_unsorted report_cycles",
        Kind::Latency => {
            "run_infinitely bidirectional perform_warm_up qp post_list cq_mod mr_per_qp rate_limit \
             rate_limit_type rate_units burst_size report_gbits report_both no_peak limit_bw limit_msgrate"
        }
    };
    move |arg| if hidden.split(' ').any(|id| arg.get_id() == id) { arg.hide(true) } else { arg }
}
