//! What a run has measured so far, and under which conditions. Tables and JSON are made from this.

use perftest::report::{BandwidthRow, Connected, LatencyRow, Rates};
use perftest::{Key, Settings};

use crate::flags::Flags;

/// What runs the benchmark, in the words that the report shows.
pub struct GuestInfo {
    /// The value of `--guest`.
    pub kind: String,
    /// The accelerator in effect, if the guest is a virtual machine.
    pub accelerator: Option<String>,
    /// The value of `--data-path`.
    pub data_path: String,
    /// All of these, for the table's header.
    pub summary: String,
}

/// A run, as far as it has come.
pub struct Run<'a> {
    pub flags: &'a Flags,
    pub settings: Settings,
    pub device: String,
    pub guest: GuestInfo,
    pub addresses: Vec<[Key; 2]>,
    pub connected: Option<Connected>,
    pub rows: Vec<Row>,
}

pub struct Row {
    pub figures: Figures,
    /// In seconds, with -H or -U.
    pub samples: Vec<f64>,
    pub cpu_percent: Option<f64>,
}

#[derive(Clone, Copy)]
pub enum Figures {
    Latency(LatencyRow),
    Bandwidth(BandwidthRow),
}

pub fn both_directions(row: &BandwidthRow) -> Rates {
    Rates {
        peak: row.local.peak + row.remote.peak,
        average: row.local.average + row.remote.average,
    }
}
