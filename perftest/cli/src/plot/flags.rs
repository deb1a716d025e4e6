//! The command line of `univerbs plot`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

const EXAMPLES: &str = "\
Examples:
  univerbs lat write -a --repeat 5 --json > guest.json
  univerbs plot guest.json native.txt -o latency.svg
  univerbs plot q1.json q2.json q4.json --x-axis qps --figure message_rate --linear -o rate.png
  univerbs plot samples.json --figure cdf -o cdf.svg";

/// The flags of `univerbs plot`.
#[derive(Args)]
#[command(about = None, after_help = EXAMPLES)]
pub struct Flags {
    /// Saved output of univerbs or stock perftest: tables, --json, --csv or --out_json
    #[arg(required = true, value_name = "FILE")]
    pub(super) files: Vec<PathBuf>,

    /// The file to write, which ends in .svg or .png
    #[arg(short, long, value_name = "FILE")]
    pub(super) output: PathBuf,

    /// What to draw [default: latency or bandwidth, whichever the files hold]
    #[arg(long, value_enum)]
    pub(super) figure: Option<Figure>,

    /// The setting on the x axis. Its flag's letter will do, as in `--x-axis q`
    #[arg(
        long,
        value_enum,
        value_name = "SETTING",
        default_value = "size",
        allow_hyphen_values = true
    )]
    pub(super) x_axis: Setting,

    /// Make an axis linear, in place of logarithmic. Alone it means the axis of the figure
    #[arg(long, value_enum, value_name = "AXES", num_args = 0..=1, require_equals = true, default_missing_value = "y")]
    pub(super) linear: Option<Axes>,

    /// Give bandwidth in Gbit/s, in place of MiB/s
    #[arg(long = "report_gbits")]
    pub(super) gbits: bool,

    /// The chart's title, which may be empty [default: the test's name]
    #[arg(long)]
    pub(super) title: Option<String>,

    /// A line's name in the legend; give one for each line [default: the file's name]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) label: Vec<String>,

    /// The text along the x axis
    #[arg(long, value_name = "TEXT")]
    pub(super) x_label: Option<String>,

    /// The text along the y axis
    #[arg(long, value_name = "TEXT")]
    pub(super) y_label: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Figure {
    /// The typical latency and the 99th percentile
    Latency,
    /// The distribution of the samples of -H or -U
    Cdf,
    /// The average bandwidth
    Bandwidth,
    /// Messages a second
    MessageRate,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Axes {
    X,
    Y,
    Xy,
}

/// They bear the names of the fields of `--json`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Setting {
    #[value(aliases = ["s", "-s"])]
    Size,
    #[value(aliases = ["q", "-q"])]
    Qps,
    #[value(aliases = ["t", "-t"])]
    TxDepth,
    #[value(aliases = ["r", "-r"])]
    RxDepth,
    #[value(aliases = ["l", "-l"])]
    PostList,
    #[value(aliases = ["Q", "-Q"])]
    CqModeration,
    #[value(aliases = ["I", "-I"])]
    InlineSize,
    #[value(aliases = ["m", "-m"])]
    Mtu,
    #[value(aliases = ["o", "-o"])]
    OutstandingReads,
}

impl Setting {
    /// Its field, and the text along its axis.
    pub fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Size => ("size", "Message size"),
            Self::Qps => ("qps", "Queue pairs"),
            Self::TxDepth => ("tx_depth", "Send queue depth"),
            Self::RxDepth => ("rx_depth", "Receive queue depth"),
            Self::PostList => ("post_list", "Requests in a list"),
            Self::CqModeration => ("cq_moderation", "Sends for each completion"),
            Self::InlineSize => ("inline_size", "Most inline bytes"),
            Self::Mtu => ("mtu", "Path MTU (bytes)"),
            Self::OutstandingReads => ("outstanding_reads", "Outstanding requests"),
        }
    }
}
